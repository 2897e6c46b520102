"""Regression across sites: how often its intervals hold a known truth, how wide they are on GUSTO-I, and its cost.

python benchmarks/regression.py [coverage] [width] [cost]
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from measure import clinmm, header, real_data, row, run_parts
from scipy.special import expit
from threadpoolctl import threadpool_limits

from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.results import Coefficient
from clinmm.methods.method import Summed, method_of
from clinmm.models.inputs import Inputs
from clinmm.models.random_inputs import emptied, random_inputs_for
from clinmm.models.start import starting_weights
from clinmm.planning.plan import Plan, make_plan
from clinmm.study.features import names
from clinmm.study.file import written_study
from clinmm.study.roster import numbered_sites
from clinmm.study.schema import Study

REPLICATES = 1000
NUMBERS = {"age": (62, 12), "pressure": (130, 22), "pulse": (78, 16)}
FLAGS = {"diabetes": 0.2, "female": 0.4, "shock": 0.04}
QUANTITIES = {
    "linear": {"range": [-5, 7], "centre": 1, "scale": 1.5},
    "poisson": {"range": [0, 30], "centre": 2, "scale": 2},
}
GUSTO_COLUMNS = ["day30", "regl", "age", "Killip", "sysbp", "pulse", "pmi", "miloc", "tx"]
GUSTO_MODEL = [
    "model.name=glm",
    'model.terms=[{feature = "sysbp", max = 120}, {feature = "pulse", knots = [50], spline = "linear"}]',
    "features.tx_sk.reference=false",
    "features.tx_sk_tpa.reference=true",
]
GUSTO_TERMS = [
    *("intercept", "tx_sk", "tx_tpa", "age", "killip_ii", "killip_iii", "killip_iv", "sysbp", "pulse"),
    *("pulse_above_50", "pmi_yes", "miloc_other", "miloc_anterior"),
]
"""In the order of the published table."""


@dataclass(frozen=True)
class Scenario:
    family: str
    sites: int
    patients: int
    intercept: float = -2.0
    stays: int = 1
    noise: str = "local"
    folds: int = 0
    competing: bool = False

    def study(self) -> Study:
        features: dict[str, Any] = {name: {"modality": "static", "codes": [name]} for name in (*NUMBERS, *FLAGS)}
        for name, (centre, scale) in NUMBERS.items():
            features[name] |= {"range": [-500, 500], "centre": centre, "scale": scale}
        task: dict[str, Any] = {"labels": "outcome", "observe": "0h", "max_stays": self.stays}
        if self.family in QUANTITIES:
            task |= {"kind": "regression", "quantity": QUANTITIES[self.family]}
        if self.family == "hazards":
            task |= {"kind": "survival", "horizon": "365d", "competing": ["other"] * self.competing}
        terms = [{"feature": "pressure", "knots": [105, 130, 160]}]
        content = {
            "name": "truth",
            "task": task,
            "features": features,
            "model": {"name": "glm", "family": self.family, "steps": 1, "terms": terms},
            "privacy": {"epsilon": 3, "noise": self.noise},
            "evaluation": {"folds": self.folds},
        }
        return written_study(content, "The scenario")


def draw(
    scenario: Scenario, study: Study, random: np.random.Generator
) -> tuple[Inputs, torch.Tensor, dict[str, float]]:
    """Return stays, their labels and the true coefficients, which are drawn anew. The features are correlated."""
    count = scenario.patients
    frailty = random.standard_normal(count)
    scaled = {name: 0.5 * frailty + 0.87 * random.standard_normal(count) for name in NUMBERS}
    scaled |= {name: 1.0 * (random.random(count) < 2 * share * expit(frailty)) for name, share in FLAGS.items()}
    known = random.random(count) > 0.1
    scaled["pulse"] *= known
    values = {name: centre + scale * scaled[name] for name, (centre, scale) in NUMBERS.items()}
    cubes = [(values["pressure"] - knot).clip(min=0) ** 3 for knot in (105, 130, 160)]
    values |= {name: scaled[name] for name in FLAGS} | {"pulse_missing": 1.0 - known}
    values["pressure_cubic"] = (cubes[0] - cubes[1] * 55 / 30 + cubes[2] * 25 / 30) / 55**2
    size = 0.4 if scenario.family == "poisson" else 1
    spreads = {name: 0.4 / NUMBERS[name][1] if name in NUMBERS else 0.5 for name in values} | {"pressure_cubic": 0.015}
    truth = {name: size * spread * random.standard_normal() for name, spread in spreads.items()}
    eta = sum(truth[name] * values[name] for name in truth)
    truth["intercept"] = scenario.intercept - float(np.mean(eta))
    owners = np.repeat(np.arange(count), 1 + random.binomial(scenario.stays - 1, 0.3, count))
    eta = (eta + truth["intercept"])[owners]
    if scenario.family == "logistic":  # A patient's stays often end alike.
        chance = np.where(random.random(len(eta)) < 0.7, random.random(count)[owners], random.random(len(eta)))
        labels = 1.0 * (chance < expit(eta))
    elif scenario.family == "hazards":  # The hazard is flat, so the intercept is the log of its sum by the horizon.
        rivals = np.full(len(eta), 4 if scenario.competing else 1e9)
        times = np.vstack([random.exponential([np.full(len(eta), 3), np.exp(-eta), rivals]), np.ones(len(eta))])
        labels = np.column_stack([times.min(0), times.argmin(0) % 3])
    else:
        skewed = eta + (random.gamma(8, size=len(eta)) - 8) / 8**0.5
        outcomes = random.poisson(np.exp(eta)) if scenario.family == "poisson" else skewed
        labels = study.task.quantity.position(outcomes)  # type: ignore[attr-defined]
    order = names(study.features, "static")
    inputs = replace(
        emptied(random_inputs_for(study, 1, torch.Generator()))[torch.zeros(len(owners), dtype=torch.int64)],
        patient=torch.from_numpy(owners),
        static=torch.tensor(np.column_stack([scaled[name] for name in order])[owners], dtype=torch.float32),
        known=torch.from_numpy(np.column_stack([known | (name != "pulse") for name in order])[owners]),
    )
    return inputs, torch.tensor(labels, dtype=torch.float32), truth


def final_fit(plan: Plan, inputs: Inputs, labels: torch.Tensor, random: np.random.Generator) -> dict[str, Coefficient]:
    """Run the method's own code on both sides of the gate, with the sum of all sites' noise added in one draw."""
    training = plan.trainings[-1]
    sites = len(training.sites)
    method = method_of(plan.study, plan.queries)
    metrics = metrics_of(plan.study)
    truth = metrics.truth(labels.numpy())
    counts = np.append(
        np.bincount(metrics.class_of(truth), minlength=len(metrics.classes)), metrics.tally(truth).sum(0)
    )
    counts = counts + plan.queries["count"].noise * sites**0.5 * random.standard_normal(len(counts))
    stays = counts[: len(metrics.classes)].sum()
    state = method.start(starting_weights(plan.study, metrics.rates(counts), 0), training, stays)
    for number in range(plan.rounds):
        query = plan.query_of(number)
        rows: Any = method.contributions(query, method.weights_for(state, query), None, inputs, labels)  # type: ignore[arg-type]
        noise = query.noise * (sites / training.sharers(query, sites)) ** 0.5
        values = rows(np.arange(len(inputs))).sum(0) + noise * random.standard_normal(query.size)
        method.advance(state, Summed(query, number, values, list(training.sites), 0, stays, noise))
    return method.results(state)["coefficients"]


def errors(scenario: Scenario, replicates: int) -> pl.DataFrame:
    """Return a row for each replicate and term: its `error`, its `se`, and whether it is `marked`."""
    study = scenario.study()
    plan = make_plan(study, numbered_sites(scenario.sites))
    random = np.random.default_rng(scenario.patients + scenario.sites)
    found = []
    for _ in range(replicates):
        inputs, labels, truth = draw(scenario, study, random)
        for name, each in final_fit(plan, inputs, labels, random).items():
            if name in truth and each.estimate is not None:
                found.append((name, each.estimate - truth[name], each.se, bool(each.caution)))
    return pl.DataFrame(found, ["term", "error", "se", "marked"], orient="row")


SCENARIOS = [
    Scenario("logistic", 4, 4000, intercept=-1.5),
    Scenario("logistic", 16, 6000),
    Scenario("logistic", 16, 6000, noise="shared"),
    Scenario("linear", 4, 3000, intercept=1),
    Scenario("linear", 16, 6000, intercept=1),
    Scenario("poisson", 4, 4000, intercept=0.7),
    Scenario("poisson", 16, 6000, intercept=0.7),
    Scenario("logistic", 4, 4000, intercept=-0.5, folds=4),
    Scenario("logistic", 4, 5000, stays=3),
    Scenario("logistic", 4, 1000, intercept=-1.5),
    Scenario("logistic", 16, 40_000, intercept=-3),
    Scenario("hazards", 4, 4000, intercept=-1),
    Scenario("hazards", 16, 12_000, intercept=-1, competing=True),
]


def coverage(folder: Path, scenarios: Sequence[Scenario] = SCENARIOS, replicates: int = REPLICATES) -> None:
    cells = (
        "family",
        "sites",
        "patients",
        "stays",
        "noise",
        "folds",
        "covered",
        "by term",
        "marked",
        "covered of the rest",
    )
    header(f"Coverage of 95% intervals at epsilon 3, over {replicates:,} truths", *cells)
    for each in scenarios:
        with threadpool_limits(1):
            found = errors(each, replicates).with_columns(covered=pl.col("error").abs() < 1.959964 * pl.col("se"))
        by_term = found.group_by("term").agg(pl.col("covered").mean())["covered"].to_numpy()
        shares = found["covered"].mean(), found["marked"].mean(), found.filter(~pl.col("marked"))["covered"].mean()
        covered, marked, rest = (f"{100 * (share or 0):.1f}%" for share in shares)  # type: ignore[operator]
        span = f"{by_term.min():.1%} to {by_term.max():.1%}"
        row(each.family, each.sites, each.patients, each.stays, each.noise, each.folds, covered, span, marked, rest)


def gusto(folder: Path, copies: int = 1) -> list[object]:
    """Import the trial and draft its study. Return the arguments that simulate the published model."""
    sites, study = folder / f"gusto-{copies}", folder / f"gusto-{copies}.toml"
    if not sites.exists():
        table = pl.read_csv(real_data() / "gusto" / "gusto.csv", columns=GUSTO_COLUMNS)
        pl.concat(table.with_columns(pl.col("age") + copy / 7000) for copy in range(copies)).write_csv(
            folder / "gusto.csv"
        )
        roles = "--site-by", "regl", "--label", "day30", "--one-row-per-patient"
        clinmm("import", "table", folder / "gusto.csv", *roles, "--out", sites)
        clinmm("new", "--from", sites, "--out", study)
    settings = [part for setting in GUSTO_MODEL for part in ("--set", setting)]
    return ["simulate", study, "--data", sites, "--out", folder / "run", "--overwrite", *settings]


def width(folder: Path, seeds: int = 5) -> None:
    published = pl.read_csv(real_data() / "gusto" / "reference_coefficients.csv")
    cells = "noise", "median width over the published", "over the seeds", "median error, in published SEs", "marked"
    header(f"GUSTO-I at epsilon 3 with no folds, over {seeds} seeds", *cells)
    for noise in ("local", "shared"):
        runs = []
        for seed in range(seeds):
            clinmm(*gusto(folder), "--set", "evaluation.folds=0", "--set", f"privacy.noise={noise}", "--seed", seed)
            found = json.loads((folder / "run" / "results.json").read_text())["coefficients"]
            runs.append(
                [[found[name]["estimate"], found[name]["se"], "caution" in found[name]] for name in GUSTO_TERMS]
            )
        estimates, ses, marked = np.array(runs).transpose(2, 0, 1)
        ratios = np.median(ses / published["published_se"].to_numpy(), 1)
        misses = np.abs(estimates - published["published_beta"].to_numpy()) / published["published_se"].to_numpy()
        span = f"{ratios.min():.2f} to {ratios.max():.2f}"
        row(noise, f"{ratios.mean():.2f}", span, f"{np.median(misses):.2f}", f"{marked.sum(1).mean():.1f} of 13")


def cost(folder: Path) -> None:
    header("GUSTO-I with each of its 16 regions held out in turn", "patients", "privacy", "seconds", "MB")
    for copies in (1, 10):
        for private in ("true", "false"):
            spent = clinmm(
                *gusto(folder, copies), "--set", "evaluation.folds=16", "--set", f"privacy.enabled={private}"
            )
            privacy = "epsilon 3" if private == "true" else "off"
            row(f"{40_830 * copies:,}", privacy, f"{spent.seconds:.1f}", f"{spent.megabytes:.0f}")


if __name__ == "__main__":
    run_parts(__doc__, {"coverage": coverage, "width": width, "cost": cost})
