"""Forecasts at held-out sites, beside a sparse Gaussian process (GP) and other rivals.

python benchmarks/trajectory.py [pbcseq] [kidney] [--seeds N] [--table FILE.csv] [--set KEY=VALUE]...

`pbcseq` forecasts serial bilirubin, with DP off and on. `kidney` forecasts urea and creatinine on the second day of
intensive care from the first, in PhysioNet 2012. It trains and chooses on set A, and scores each ICU type's set B with
the models that saw no stay of that type.

Every patient counts the same in a mean, and so do a patient's stays, and a stay's measurements.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from measure import clinmm, header, real_data, row
from scipy.special import logit
from sklearn.ensemble import HistGradientBoostingRegressor
from sparse_gp import SparseGP

from clinmm.data.site import Cohort, load_cohort
from clinmm.data.store import find_sites
from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.results import Results
from clinmm.models.inputs import Layout
from clinmm.models.logistic import Summaries, summarise
from clinmm.models.network import Network
from clinmm.planning.plan import make_plan
from clinmm.predict import Predictor
from clinmm.report.shared import RESULTS
from clinmm.report.statements import estimate_text
from clinmm.simulate.alternatives import Alternative, held_out_models
from clinmm.simulate.in_process import run_in_process
from clinmm.site_results import scored_cohort
from clinmm.statistics.estimates import Z
from clinmm.study.features import MEASURED, names
from clinmm.study.file import load_study
from clinmm.study.schema import Study
from clinmm.study.table import duration
from clinmm.tasks.binary.measures import AUROC, BRIER, OE_RATIO, SLOPE, statistics
from clinmm.tasks.trajectory import process
from clinmm.tasks.trajectory.forecast import FollowUp, Forecast

STUDY = Path(__file__).with_name("pbcseq.toml")
NO_DP = "privacy.enabled=false"
RUNS = {"mskt, DP off": [NO_DP], "mskt, epsilon 8": ["privacy.epsilon=8"]}
KIDNEY = Path(__file__).with_name("kidney.toml")
Moments = tuple[torch.Tensor, torch.Tensor | None]
"""The mean of each measurement, and any variance."""


class Rival(NamedTuple):
    """One way to set up the GP."""

    inputs: str
    relevance: bool = True
    """Whether each input has its own length scale."""
    worth: int = 1
    """How many independent rows a patient is worth."""
    inducing: int = 48


RIVALS = [
    *(Rival("latest", worth=worth) for worth in (1, 3, 8)),
    *(Rival(inputs, relevance=False, worth=3) for inputs in ("latest", "summaries")),
]
KIDNEY_RIVALS = [
    Rival("latest"),
    Rival("trends", inducing=96),
    Rival("all", inducing=96),
    Rival("all", relevance=False, inducing=96),
]


class Visits:
    """Every later measurement of every stay at the sites, normalised, a site after another."""

    def __init__(self, study: Study, cohorts: dict[str, Cohort]) -> None:
        inputs = type(next(iter(cohorts.values())).inputs).join([each.inputs for each in cohorts.values()])
        self.expanded, self.times, values = FollowUp.of(torch.cat([each.labels for each in cohorts.values()]).double())
        self.real, self.forecast = self.times > 0, metrics_of(study).forecast
        self.stay, self.value = self.real.nonzero()[:, 0], values[self.real]
        _, patient, stays = inputs.patient.unique(return_inverse=True, return_counts=True)
        self.patient, self.stay_weight = patient[self.stay], 1 / stays[patient].double()
        self.in_stay = 1 / self.real.sum(1)[self.stay].double()
        self.weight = self.stay_weight[self.stay] * self.in_stay
        self.site = torch.repeat_interleave(torch.tensor([len(each.inputs) for each in cohorts.values()]))[self.stay]
        summaries, column = summarise(inputs), names(study.features, *MEASURED).index(study.task.trajectory.feature)
        self.latest = inputs.summaries[self.stay, column, 2].double()
        features = {"latest": [summaries[..., 1], summaries[:, column, ::2]], "summaries": [summaries.flatten(1)]}
        recent = inputs.values[:, -1 - study.model.steps // 3 :]
        trends = [recent[:, -1] - recent[:, 0], inputs.values[..., column] - inputs.values[:, -1:, column]]
        features["trends"] = [summaries[..., 1], inputs.summaries[:, column], *trends]
        features["all"] = [Summaries(Layout.of(study), study.model).trunk(inputs), *trends]
        self.features = {
            name: torch.column_stack([self.times[self.real], torch.column_stack([*parts, inputs.static])[self.stay]])
            for name, parts in features.items()
        }

    def by_patient(self, values: torch.Tensor) -> torch.Tensor:
        return torch.bincount(self.patient, self.weight * values)


def fitted(visits: Visits, rival: Rival, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return every measurement's mean and variance, by a GP of the change from the latest value at these rows."""
    x = visits.features[rival.inputs]
    x = x[:, x[rows].std(0) > 1e-6]
    inducing = x[rows][torch.randperm(int(rows.sum()), generator=torch.Generator().manual_seed(0))[: rival.inducing]]
    model = SparseGP(inducing, relevance=rival.relevance)
    model.fit(x[rows], (visits.value - visits.latest)[rows], rival.worth * visits.weight[rows])
    change, variance = model.predict(x)
    return visits.latest + change, variance


def boosted(visits: Visits, rows: torch.Tensor) -> Moments:
    x = visits.features["all"]
    trees = HistGradientBoostingRegressor(
        learning_rate=0.05, max_iter=200, max_leaf_nodes=10, max_features=0.3, max_bins=63, random_state=0
    )
    trees.fit(x[rows], (visits.value - visits.latest)[rows], visits.weight[rows])
    return visits.latest + torch.tensor(trees.predict(x)), None


def sparse_gp(visits: Visits) -> Moments:
    """Return each site's forecasts, by the variant that does best between the other two sites."""
    sites, losses = range(int(visits.site.max()) + 1), torch.zeros(len(RIVALS), 3, 3)
    for (number, variant), site in product(enumerate(RIVALS), sites):
        squared = (fitted(visits, variant, visits.site == site)[0] - visits.value).square()
        losses[number, site] = torch.bincount(visits.site, visits.weight * squared)
    mean, variance = torch.empty(2, len(visits.value), dtype=torch.float64)
    for site in sites:
        first, second = (other for other in sites if other != site)
        variant, own = RIVALS[(losses[:, first, second] + losses[:, second, first]).argmin()], visits.site == site
        print(f"GP without site {site + 1}: {variant}")
        mean[own], variance[own] = (each[own] for each in fitted(visits, variant, ~own))
    return mean, variance


def held_out_outputs(study: Study, cohorts: dict[str, Cohort], run: Path, seed: int) -> torch.Tensor:
    """From the whole federation, as `clinmm simulate` runs it."""
    run.mkdir()
    weights, network = (
        run_in_process(make_plan(study, list(cohorts)), cohorts, run, seed, lambda *_: None),
        Network(study),
    )
    outputs = []
    for site, cohort in cohorts.items():
        network.set_weights(torch.tensor(weights[site]))
        outputs.append(torch.tensor(scored_cohort(network, cohort).outputs))
    return torch.cat(outputs)


def moments(visits: Visits, outputs: torch.Tensor) -> Moments:
    mean, covariance = visits.forecast.moments(outputs, visits.times)
    return mean[visits.real], process.variances(covariance)[visits.real]


def errors_table(title: str, visits: Visits, models: dict[str, list[Moments]]) -> None:
    """Print each model's errors over its seeds. The first model carries the last value, and the second is the GP."""
    forecast = visits.forecast

    def squared(name: str) -> torch.Tensor:
        """By patient, over the seeds."""
        return torch.stack([visits.by_patient((forecast.scale * (m - visits.value)) ** 2) for m, _ in models[name]])

    def spread(values: list[torch.Tensor], form: str = ".3f") -> str:
        each = torch.stack([visits.by_patient(value.double()).mean() for value in values])
        return f"{each.mean():{form}}" + f" ({each.min():{form}} to {each.max():{form}})" * (len(each) > 1)

    def against(name: str, rival: str) -> str:
        own, other = squared(name).mean(0), squared(rival).mean(0)
        ratio = own.mean() / other.mean()
        margin = Z * (own - ratio * other).std() / other.mean() / len(own) ** 0.5
        return "" if name == rival else f"{ratio - 1:+.1%} ({ratio - 1 - margin:+.1%} to {ratio - 1 + margin:+.1%})"

    carried, gp, *_ = models
    header(f"Errors, of log {title}", "model", "MSE (range of seeds)", "MAE", "coverage", "width", "VC")
    for name, runs in models.items():
        errors = [forecast.scale * (mean - visits.value) for mean, _ in runs]
        reaches = [Z * forecast.scale * variance.sqrt() for _, variance in runs if variance is not None]
        covered = [error.abs() <= reach for error, reach in zip(errors, reaches, strict=False)]
        ratios = [(Z * error / reach).square() for error, reach in zip(errors, reaches, strict=False)]
        intervals = [""] * 3
        if reaches:
            intervals = [spread(covered, ".1%"), spread([2 * reach for reach in reaches], ".2f"), spread(ratios, ".2f")]
        squares = spread([error**2 for error in errors], ".4f")
        row(name, squares, spread([error.abs() for error in errors]), *intervals)
    header("MSE", "model", f"beside {carried} (95% interval)", f"beside {gp}", "each stay alike", "in (mg/dL)²")
    for name, runs in models.items():
        by_stay = np.mean([np.average((m - visits.value).square(), weights=visits.in_stay) for m, _ in runs])
        in_units = [(forecast.value(mean) - forecast.value(visits.value)).square() for mean, _ in runs]
        row(
            name,
            against(name, carried),
            against(name, gp),
            f"{forecast.scale**2 * by_stay:.3f}",
            spread(in_units, ".3g"),
        )


def risks(forecast: Forecast, outputs: torch.Tensor, visits: Visits, horizon: timedelta) -> dict[str, torch.Tensor]:
    """The paper's formula sums the chance of being over the threshold at each time, times the length of a time step."""
    threshold, grid = forecast.threshold(outputs[:, 0]), (torch.arange(100) + 0.5).expand(len(outputs), -1) / 100
    mean, covariance = forecast.moments(outputs, grid)
    above = torch.special.ndtr((mean - threshold[:, None]) / process.variances(covariance).sqrt()).mean(1)
    units = {"days": timedelta(days=1), "years": timedelta(days=365.25), "horizons": horizon}
    mean, covariance = forecast.moments(outputs, visits.times)
    return {
        "`risk`": forecast.risk(outputs),
        "joint, at the study's times": forecast.scheduled_risk(outputs),
        "joint, at the real visits": process.crossing(mean.where(visits.real, -1e3), covariance, threshold),
        **{f"the paper's, in {name}": -torch.expm1(-above * (horizon / unit)) for name, unit in units.items()},
    }


def risks_table(title: str, visits: Visits, by_seed: list[dict[str, torch.Tensor]]) -> None:
    measures, weight = (OE_RATIO, SLOPE, BRIER, AUROC), visits.stay_weight.numpy()
    rate = np.average(visits.expanded, weights=weight)
    header(f"Risk of expansion, which {rate:.1%} had: {title}", "probability", "mean", *(m.title for m in measures))
    for name in by_seed[0]:
        figures = []
        for risk in (each[name].clamp(1e-9, 1 - 1e-9).numpy() for each in by_seed):
            logits, level = np.unique(logit(risk), return_inverse=True)
            table = np.stack([np.bincount(level, weight * (visits.expanded.numpy() == label)) for label in (0, 1)])
            found = statistics(table, logits, [])
            figures.append(
                [np.average(risk, weights=weight), *(getattr(found[m.key], "value", np.nan) for m in measures)]
            )
        row(name, *(f"{value:.3f}" for value in np.mean(figures, 0)))


def milliseconds(predictor: Predictor, cohort: Cohort) -> float:
    """The median for one stay's whole row of `predict`, from its inputs, with the model loaded."""
    times = []
    for stay in range(60):
        one, start = (
            replace(cohort, stays=cohort.stays[stay], inputs=cohort.inputs[stay : stay + 1]),
            time.perf_counter(),
        )
        predictor.predictions(one)
        times.append(1000 * (time.perf_counter() - start))
    return median(times)


def pbcseq(table: Path, settings: list[str], seeds: int, scratch: Path) -> None:
    clinmm("import", "table", table, "--subject", "id", "--time", "day", "--deal", 3, "--out", scratch / "sites")
    study = load_study(STUDY, settings)
    cohorts = {site.name: load_cohort(site, study).labelled() for site in find_sites(scratch / "sites")}
    visits = Visits(study, cohorts)
    print(f"{len(visits.patient.unique())} patients, {len(visits.real):,} stays, {len(visits.stay):,} measurements")
    models = {"last value carried forward": [(visits.latest, None)], "sparse variational GP": [sparse_gp(visits)]}
    chances: dict[str, list[dict[str, torch.Tensor]]] = {}
    for (name, own), seed in product(RUNS.items(), range(seeds)):
        outputs = held_out_outputs(load_study(STUDY, settings + own), cohorts, scratch / f"{name} {seed}", seed)
        models.setdefault(name, []).append(moments(visits, outputs))
        chances.setdefault(name, []).append(risks(visits.forecast, outputs, visits, duration(study.task.horizon)))
    errors_table("bilirubin", visits, models)
    for name, by_seed in chances.items():
        risks_table(name, visits, by_seed)
    header("What the sites released, first seed", "study", "site", "MSE", "coverage")
    for name in RUNS:
        for site, found in Results.read(scratch / f"{name} 0" / RESULTS).held_out.items():
            row(name, site, estimate_text(found.details["mse"]), estimate_text(found.details["coverage"]))
    header("One prediction", "size", "weights", "ms")
    predictor = Predictor(scratch / f"{next(iter(RUNS))} 0")
    for size in ("compact", "paper"):
        # The time does not depend on what the weights are, so the larger model is not trained.
        predictor._network = Network(load_study(STUDY, [*settings, f"model.size={size}"]))
        row(
            size,
            f"{len(predictor._network.weights()):,}",
            f"{milliseconds(predictor, next(iter(cohorts.values()))):.1f}",
        )


def kidney(settings: list[str], seeds: int, scratch: Path) -> None:
    source = real_data() / "physionet2012"
    clinmm("import", "physionet2012", source, "--out", scratch / "units")
    set_a, set_b = ({int(path.stem) for path in (source / name).glob("*.txt")} for name in ("set-a", "set-b"))
    for feature in ("urea_nitrogen", "creatinine"):
        study = load_study(KIDNEY, [f"task.trajectory.feature={feature}", NO_DP, *settings])
        units = {site.name: load_cohort(site, study).labelled() for site in find_sites(scratch / "units")}
        a, b = (
            {name: own.without(other, "are in the other set") for name, own in units.items()}
            for other in (set_b, set_a)
        )
        both = Visits(study, a | {f"{name} b": own for name, own in b.items()})
        scored = Visits(study, b)
        print(f"{feature}: {len(both.real) - len(scored.real):,} stays in set A, and {len(scored.real):,} in set B")
        models = kidney_rivals(both, len(units))
        network = Network(study)
        for seed in range(seeds):
            outputs = []
            weights = held_out_models(Alternative("", study), a, seed, lambda done: None)
            for name, cohort in b.items():
                network.set_weights(torch.tensor(weights[name]))
                outputs.append(torch.tensor(scored_cohort(network, cohort).outputs))
            models.setdefault(study.model.name, []).append(moments(scored, torch.cat(outputs)))
        errors_table(feature, scored, models)


def kidney_rivals(visits: Visits, units: int) -> dict[str, list[Moments]]:
    """Return the rivals' forecasts for set B. The first `units` sites are set A, and the rest the same units' set B."""
    unit = visits.site % units
    in_a = visits.site < units

    def held_out(fit: Callable[[torch.Tensor], Moments]) -> Moments:
        folds = zip(*(fit(in_a & (unit != each)) for each in range(units)), strict=True)
        return tuple(None if parts[0] is None else torch.stack(parts).gather(0, unit[None])[0] for parts in folds)

    variants = {rival: held_out(partial(fitted, visits, rival)) for rival in KIDNEY_RIVALS}
    errors = {
        rival: np.average((visits.forecast.scale * (mean - visits.value))[in_a] ** 2, weights=visits.weight[in_a])
        for rival, (mean, _) in variants.items()
    }
    for rival, error in errors.items():
        print(f"MSE on set A {error:.4f}: {rival}")
    best = min(errors, key=errors.__getitem__)
    found = {
        "last value carried forward": (visits.latest, None),
        "sparse variational GP": variants[best],
        "boosted trees": held_out(partial(boosted, visits)),
        "the GP, with no unit held out": fitted(visits, best, in_a),
        "boosted trees, with no unit held out": boosted(visits, in_a),
    }
    return {name: [tuple(None if part is None else part[~in_a] for part in parts)] for name, parts in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["pbcseq", "kidney"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--table", type=Path, help="for pbcseq, another table with the same columns")
    parser.add_argument("--set", action="append", default=[], dest="settings")
    options = parser.parse_args()
    parts = {"pbcseq": partial(pbcseq, options.table or real_data() / "pbcseq" / "pbcseq.csv"), "kidney": kidney}
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](options.settings, options.seeds, Path(scratch))


if __name__ == "__main__":
    main()
