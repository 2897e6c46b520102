"""Forecasts of real serial bilirubin at held-out sites, beside two rivals, with DP off and on.

python benchmarks/trajectory.py [--seeds N] [--table FILE.csv] [--set KEY=VALUE]...

Every patient counts the same in a mean, and so do a patient's stays, and a stay's measurements.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import torch
from measure import clinmm, header, real_data, row
from scipy.special import logit
from sparse_gp import SparseGP

from clinmm.data.site import Cohort, load_cohort
from clinmm.data.store import find_sites
from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.results import Results
from clinmm.models.logistic import summarise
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
INDUCING = 48
RIVALS = [*product([("latest", True)], [1, 3, 8]), *product([("latest", False), ("summaries", False)], [3])]
"""The GP's inputs, whether each has its own length scale, and how many independent rows a patient is worth."""
CHOICES = [
    [f"training.rounds={rounds}", f"training.sparsity={sparsity}", *more]
    for rounds, sparsity, *more in [
        *((80, 1), (80, 4), (80, 12), (80, 1, "model.direct=false"), (40, 1), (40, 0.3), (25, 0)),
        (25, 0.5, "training.server_learning_rate=0.05"),
    ]
]
"""What `mskt` may choose among without DP, in the same way as the GP."""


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
        self.features = {
            name: torch.column_stack([self.times[self.real], torch.column_stack([*parts, inputs.static])[self.stay]])
            for name, parts in features.items()
        }

    def by_patient(self, values: torch.Tensor) -> torch.Tensor:
        return torch.bincount(self.patient, self.weight * values)


def sparse_gp(visits: Visits) -> tuple[torch.Tensor, torch.Tensor]:
    """Each site's change from the latest value, by the variant that does best between the other two sites."""
    change = visits.value - visits.latest

    def fitted(variant: tuple[tuple[str, bool], int], rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (inputs, relevance), worth = variant
        x = visits.features[inputs]
        inducing = x[rows][torch.randperm(int(rows.sum()), generator=torch.Generator().manual_seed(0))[:INDUCING]]
        return (
            SparseGP(inducing, relevance=relevance).fit(x[rows], change[rows], worth * visits.weight[rows]).predict(x)
        )

    sites, losses = range(int(visits.site.max()) + 1), torch.zeros(len(RIVALS), 3, 3)
    for (number, variant), site in product(enumerate(RIVALS), sites):
        squared = (fitted(variant, visits.site == site)[0] - change).square()
        losses[number, site] = torch.bincount(visits.site, visits.weight * squared)
    mean, variance = torch.empty(2, len(change), dtype=torch.float64)
    for site in sites:
        first, second = (other for other in sites if other != site)
        variant, own = RIVALS[(losses[:, first, second] + losses[:, second, first]).argmin()], visits.site == site
        print(f"GP without site {site + 1}: {variant}")
        mean[own], variance[own] = (each[own] for each in fitted(variant, ~own))
    return visits.latest + mean, variance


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


def tuned(settings: list[str], cohorts: dict[str, Cohort], seeds: int) -> list[torch.Tensor]:
    """For each seed, each site's outputs under the choice that does best between the other two sites."""

    def outputs(choice: list[str], among: dict[str, Cohort], seed: int) -> dict[str, torch.Tensor]:
        study, found = load_study(STUDY, [*settings, NO_DP, *choice]), {}
        network = Network(study)
        for site, weights in held_out_models(Alternative("", study), among, seed, lambda done: None).items():
            network.set_weights(torch.tensor(weights))
            found[site] = torch.tensor(scored_cohort(network, among[site]).outputs)
        return found

    def error(choice: list[str], pair: dict[str, Cohort]) -> float:
        visits, found = Visits(load_study(STUDY, settings), pair), outputs(choice, pair, 0)
        mean, _ = visits.forecast.moments(torch.cat([found[site] for site in pair]), visits.times)
        return float(visits.by_patient((mean[visits.real] - visits.value).square()).mean())

    best = {}
    for site in cohorts:
        best[site] = min(CHOICES, key=partial(error, pair={name: cohorts[name] for name in cohorts if name != site}))
        print(f"mskt without {site}: {best[site]}")
    return [torch.cat([outputs(best[site], cohorts, seed)[site] for site in cohorts]) for seed in range(seeds)]


def errors_table(visits: Visits, models: dict[str, list[tuple[torch.Tensor, torch.Tensor | None]]]) -> None:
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
    header("Errors, of log bilirubin", "model", "MSE (range of seeds)", "MAE", "coverage", "width")
    for name, runs in models.items():
        errors = [forecast.scale * (mean - visits.value) for mean, _ in runs]
        reaches = [Z * forecast.scale * variance.sqrt() for _, variance in runs if variance is not None]
        covered = [error.abs() <= reach for error, reach in zip(errors, reaches, strict=False)]
        intervals = [spread(covered, ".1%"), spread([2 * reach for reach in reaches], ".2f")] if reaches else ["", ""]
        row(name, spread([error**2 for error in errors]), spread([error.abs() for error in errors]), *intervals)
    header("MSE", "model", f"beside {carried} (95% interval)", f"beside {gp}", "each stay alike", "in (mg/dL)²")
    for name, runs in models.items():
        by_stay = np.mean([np.average((m - visits.value).square(), weights=visits.in_stay) for m, _ in runs])
        in_units = [(forecast.value(mean) - forecast.value(visits.value)).square() for mean, _ in runs]
        row(
            name,
            against(name, carried),
            against(name, gp),
            f"{forecast.scale**2 * by_stay:.3f}",
            spread(in_units, ".1f"),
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


def benchmark(table: Path, settings: list[str], seeds: int, scratch: Path) -> None:
    clinmm("import", "table", table, "--subject", "id", "--time", "day", "--deal", 3, "--out", scratch / "sites")
    study = load_study(STUDY, settings)
    cohorts = {site.name: load_cohort(site, study).labelled() for site in find_sites(scratch / "sites")}
    visits = Visits(study, cohorts)
    print(f"{len(visits.patient.unique())} patients, {len(visits.real):,} stays, {len(visits.stay):,} measurements")
    models = {"last value carried forward": [(visits.latest, None)], "sparse variational GP": [sparse_gp(visits)]}
    chances: dict[str, list[dict[str, torch.Tensor]]] = {}
    for (name, own), seed in product(RUNS.items(), range(seeds)):
        outputs = held_out_outputs(load_study(STUDY, settings + own), cohorts, scratch / f"{name} {seed}", seed)
        mean, covariance = visits.forecast.moments(outputs, visits.times)
        models.setdefault(name, []).append((mean[visits.real], process.variances(covariance)[visits.real]))
        chances.setdefault(name, []).append(risks(visits.forecast, outputs, visits, duration(study.task.horizon)))
    for outputs in tuned(settings, cohorts, seeds):
        mean, covariance = visits.forecast.moments(outputs, visits.times)
        found = (mean[visits.real], process.variances(covariance)[visits.real])
        models.setdefault("mskt, DP off, tuned in each fold", []).append(found)
    errors_table(visits, models)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--table", type=Path, help="another table with the same columns")
    parser.add_argument("--set", action="append", default=[], dest="settings")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        benchmark(
            options.table or real_data() / "pbcseq" / "pbcseq.csv", options.settings, options.seeds, Path(scratch)
        )


if __name__ == "__main__":
    main()
