"""What did privacy cost? The study's folds again: without noise, on pooled patients, and with the logistic baseline.

Only a simulation can do this, since it holds every site's patients. Nothing here is private.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clinmm.data.site import Cohort
from clinmm.evaluation.comparison import COMPARISON, STUDY, comparison_report
from clinmm.evaluation.kind import Kind, Metrics, Scored
from clinmm.evaluation.kinds import kind_of
from clinmm.evaluation.local import scored_cohort
from clinmm.evaluation.local.paired import mean_over_sites, paired_differences
from clinmm.files import write_json
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network, starting_weights
from clinmm.privacy.randomness import Randomness
from clinmm.simulate.stages import Report
from clinmm.study.plan import Plan, Training, make_plan
from clinmm.study.schema import Study
from clinmm_client.learner import Learner
from clinmm_client.participant import Weights, randomness_of, round_name
from clinmm_server.optimiser import Lasso, Optimiser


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
) -> None:
    """`scored` has, for each site, the study's model that never saw it."""
    kind, others = kind_of(plan.study), alternatives(plan.study)
    labelled = {site: cohorts[site].labelled() for site in plan.sites}
    total, done = len(others) * (len(plan.trainings) - 1) * plan.study.training.rounds, 0

    def advance(title: str) -> None:
        nonlocal done
        report(f"Comparing: {title.lower()}", done := done + 1, total)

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
        found = outputs(other.study, held_out_models(other, labelled, seed, partial(advance, other.title)))
        exact = {site: kind.exact(found[site], patients[site]) for site in own}
        gains = {site: paired_differences(kind, found[site], own[site], patients[site]) for site in own}
        models[name] = {"title": other.title, **_summed_up(kind, exact), "difference": _summed_up(kind, gains)}
    comparison = {"study": results["study"], "private": False, "synthetic": results["synthetic"], "models": models}
    folder.mkdir()
    write_json(folder / COMPARISON, comparison)
    comparison_report(comparison).write(folder)


def held_out_models(
    alternative: Alternative, cohorts: Mapping[str, Cohort], seed: int | None, on_round: Callable[[], None]
) -> dict[str, Weights]:
    """For each site, the model of the fold that leaves it out."""
    plan, models = make_plan(alternative.study, list(cohorts)), dict[str, Weights]()
    for index, training in enumerate(plan.trainings[:-1]):
        groups = [training.sites] if alternative.pooled else [(site,) for site in training.sites]
        learners = {group[0]: Learner(plan, *_joined([cohorts[site] for site in group])) for group in groups}
        models |= dict.fromkeys(training.held_out, _trained(plan, index, training, learners, seed, on_round))
    return models


def _trained(
    plan: Plan,
    index: int,
    training: Training,
    learners: Mapping[str, Learner],
    seed: int | None,
    on_round: Callable[[], None],
) -> Weights:
    """The arithmetic of a federation, without its messages, masks and ledgers."""

    def stream(site: str, release: str) -> Randomness:
        return randomness_of(seed, site, release)

    counts = {site: learner.count(stream(site, "count")) for site, learner in learners.items()}
    kind = kind_of(plan.study)
    sizes = {site: max(1.0, float(count[: len(kind.classes)].sum())) for site, count in counts.items()}
    rates = kind.rates(np.sum(list(counts.values()), 0))
    optimiser = Optimiser.start(starting_weights(plan.study, rates, seed))
    lasso = Lasso.of(plan, training, sum(sizes.values()))
    for number in range(plan.study.training.rounds):
        updates = [
            each.update(optimiser.weights, sizes[site], stream(site, round_name(index, number)), training.noise_sharers)
            for site, each in learners.items()
        ]
        optimiser.step(np.average(updates, 0, list(sizes.values())), number, plan.study.training, lasso)
        on_round()
    return optimiser.model


def _joined(cohorts: Sequence[Cohort]) -> tuple[Inputs, torch.Tensor]:
    """Two sites may use one number for different patients, so each gets a new one."""
    if len(cohorts) == 1:
        return cohorts[0].inputs, cohorts[0].labels
    parts = [
        replace(each.inputs, patient=each.inputs.patient.unique(return_inverse=True)[1] * len(cohorts) + number)
        for number, each in enumerate(cohorts)
    ]
    return Inputs.join(parts), torch.cat([each.labels for each in cohorts])


def _summed_up(kind: Kind, by_site: Mapping[str, Metrics]) -> dict[str, Any]:
    keys = [measure.key for measure in kind.measures]
    return {
        "sites": {site: {key: metrics.get(key) for key in keys} for site, metrics in by_site.items()},
        "mean": {key: mean_over_sites([metrics.get(key) for metrics in by_site.values()]) for key in keys},
    }
