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
from clinmm.evaluation.exact import AcrossSites, ComparedModel, Comparison
from clinmm.evaluation.metrics import Scored, TaskMetrics, exact_estimates, metrics_of
from clinmm.methods.method import Weights
from clinmm.models.network import Network
from clinmm.models.saved import SavedModel
from clinmm.planning.plan import Plan, make_plan
from clinmm.report.comparison import COMPARISON, STUDY, comparison_report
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
    """Return the studies to compare with. Each changes one thing, and none is the study itself."""
    off = study.privacy.model_copy(update={"enabled": False})
    exact = study.model_copy(update={"privacy": off, "training": study.training.for_privacy(off, study.task)})
    plain = study.model.model_copy(update={"name": "logistic", "package": None, "graph": None})
    logistic = study.model_copy(update={"model": plain})
    found = {
        "without_dp": Alternative("Without privacy noise", exact),
        "pooled": Alternative("Pooled data", exact, pooled=True),
        "logistic": Alternative("Logistic baseline", logistic),
    }
    if study.model.method:
        del found["logistic"]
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
    """Train and score the alternatives, and report them. `scored` has each site's model, which never saw it."""
    metrics = metrics_of(plan.study)
    same_folds = plan.study.evaluation.model_copy(update={"folds": len(plan.trainings) - 1})
    fixed = {name: each for name, each in plan.study.comparators.items() if not each.model}
    others = alternatives(plan.study.model_copy(update={"evaluation": same_folds, "comparators": fixed}))
    labelled = {site: cohorts[site].labelled() for site in plan.sites}
    each = (len(plan.trainings) - 1) * plan.study.training.rounds

    def advance(name: str, done: int) -> None:
        report(f"Comparing: {others[name].title.lower()}", list(others).index(name) * each + done, len(others) * each)

    def outputs(study: Study, weights: Mapping[str, Weights]) -> dict[str, Scored]:
        network = Network(study)
        found = {}
        for site in plan.sites:
            network.set_weights(torch.tensor(weights[site]))
            found[site] = scored_cohort(network, cohorts[site])
        return found

    patients = {site: cohort.inputs.patient.numpy() for site, cohort in labelled.items()}

    def measured(found: Mapping[str, Scored]) -> AcrossSites:
        exact = {s: exact_estimates(metrics.measures, metrics.statistics(found[s]), patients[s]) for s in found}
        return _with_mean(metrics, exact)

    own = outputs(plan.study, scored)
    models = {STUDY: ComparedModel(title="The study", **dict(measured(own)))}
    for name, other in others.items():
        begun = start if other.study.model.name == plan.study.model.name else None
        found = outputs(other.study, held_out_models(other, labelled, seed, partial(advance, name), begun))
        gains = {site: paired_differences(metrics, found[site], own[site], patients[site]) for site in own}
        models[name] = ComparedModel(title=other.title, difference=_with_mean(metrics, gains), **dict(measured(found)))
    comparison = Comparison(study=results["study"], private=False, synthetic=results["synthetic"], models=models)
    folder.mkdir()
    comparison.write(folder / COMPARISON)
    comparison_report(comparison).write(folder)


def held_out_models(
    alternative: Alternative,
    cohorts: Mapping[str, Cohort],
    seed: int | None,
    on_round: Callable[[int], None],
    start: SavedModel | None = None,
) -> dict[str, Weights]:
    """Return, for each site, the model of the fold that leaves it out."""
    plan = make_plan(alternative.study, list(cohorts))
    models: dict[str, Weights] = {}
    for index, training in enumerate(plan.trainings[:-1]):
        groups = [training.sites] if alternative.pooled else [(site,) for site in training.sites]
        sites = {group[0]: [cohorts[site] for site in group] for group in groups}
        models |= dict.fromkeys(training.held_out, train_one(plan, index, sites, seed, start, on_round))
    return models


def _with_mean(metrics: TaskMetrics, by_site: Mapping[str, Estimates]) -> AcrossSites:
    mean = {m.key: mean_over_sites([found.get(m.key) for found in by_site.values()]) for m in metrics.measures}
    return AcrossSites(sites=by_site, mean=mean)
