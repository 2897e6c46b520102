"""What did privacy cost? The study's folds again: without noise, on pooled patients, and with the logistic baseline.

Only a simulation can do this, since it holds every site's patients. Nothing here is private.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from clinmm.data.site import Cohort
from clinmm.evaluation.metrics import Scored, TaskMetrics, metrics_of
from clinmm.methods.method import Weights
from clinmm.models.network import Network
from clinmm.models.saved import SavedModel
from clinmm.planning.plan import Plan, make_plan
from clinmm.report.comparison import COMPARISON, STUDY, comparison_report
from clinmm.runtime.files import write_json
from clinmm.simulate.in_process import train_one
from clinmm.simulate.stages import Report
from clinmm.site_results import scored_cohort
from clinmm.site_results.paired import mean_over_sites, paired_differences
from clinmm.statistics.estimates import Estimates
from clinmm.study.schema import Study


@dataclass(frozen=True)
class Alternative:
    title: str
    study: Study
    pooled: bool = False
    """One machine holds the patients of all training sites."""


def alternatives(study: Study) -> dict[str, Alternative]:
    """Each changes one thing. Those that would be the study itself are left out."""
    exact = study.model_copy(update={"privacy": study.privacy.model_copy(update={"enabled": False})})
    plain = study.model.model_copy(update={"name": "logistic", "package": None, "graph": None})
    logistic = study.model_copy(update={"model": plain})
    found = {
        "without_dp": Alternative("Without privacy noise", exact),
        "pooled": Alternative("Pooled data", exact, pooled=True),
        "logistic": Alternative("Logistic baseline", logistic),
    }
    return {name: each for name, each in found.items() if each.pooled or each.study != study}


def write_comparison(
    folder: Path,
    results: Mapping[str, Any],
    plan: Plan,
    cohorts: Mapping[str, Cohort],
    scored: Mapping[str, Weights],
    seed: int | None,
    report: Report,
    start: SavedModel | None = None,
) -> None:
    """`scored` has, for each site, the study's model that never saw it."""
    kind, others = metrics_of(plan.study), alternatives(plan.study)
    labelled = {site: cohorts[site].labelled() for site in plan.sites}
    each = (len(plan.trainings) - 1) * plan.study.training.rounds

    def advance(name: str, done: int) -> None:
        report(f"Comparing: {others[name].title.lower()}", list(others).index(name) * each + done, len(others) * each)

    def outputs(study: Study, weights: Mapping[str, Weights]) -> dict[str, Scored]:
        network, found = Network(study), {}
        for site in plan.sites:
            network.set_weights(torch.tensor(weights[site]))
            found[site] = scored_cohort(network, cohorts[site])
        return found

    patients = {site: cohort.inputs.patient.numpy() for site, cohort in labelled.items()}
    own = outputs(plan.study, scored)
    models = {STUDY: {"title": "The study", **_summed_up(kind, {s: kind.exact(own[s], patients[s]) for s in own})}}
    for name, other in others.items():
        begun = start if other.study.model.name == plan.study.model.name else None
        found = outputs(other.study, held_out_models(other, labelled, seed, partial(advance, name), begun))
        exact = {site: kind.exact(found[site], patients[site]) for site in own}
        gains = {site: paired_differences(kind, found[site], own[site], patients[site]) for site in own}
        models[name] = {"title": other.title, **_summed_up(kind, exact), "difference": _summed_up(kind, gains)}
    comparison = {"study": results["study"], "private": False, "synthetic": results["synthetic"], "models": models}
    folder.mkdir()
    write_json(folder / COMPARISON, comparison)
    comparison_report(comparison).write(folder)


def held_out_models(
    alternative: Alternative,
    cohorts: Mapping[str, Cohort],
    seed: int | None,
    on_round: Callable[[int], None],
    start: SavedModel | None = None,
) -> dict[str, Weights]:
    """For each site, the model of the fold that leaves it out."""
    plan, models = make_plan(alternative.study, list(cohorts)), dict[str, Weights]()
    for index, training in enumerate(plan.trainings[:-1]):
        groups = [training.sites] if alternative.pooled else [(site,) for site in training.sites]
        sites = {group[0]: [cohorts[site] for site in group] for group in groups}
        models |= dict.fromkeys(training.held_out, train_one(plan, index, sites, seed, start, on_round))
    return models


def _summed_up(kind: TaskMetrics, by_site: Mapping[str, Estimates]) -> dict[str, Any]:
    keys = [measure.key for measure in kind.measures]
    return {
        "sites": {site: {key: metrics.get(key) for key in keys} for site, metrics in by_site.items()},
        "mean": {key: mean_over_sites([metrics.get(key) for metrics in by_site.values()]) for key in keys},
    }
