"""What a study leaves behind: results.json, the report and the model. All come from released values."""

from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clinmm.evaluation.clusters import released_by_patient
from clinmm.evaluation.comparators import over_sites, released_at_site
from clinmm.evaluation.flow import FLOW, Flow
from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.results import (
    Outcome,
    PrivacyRecord,
    ReleaseRecord,
    Results,
    SiteRecord,
    TrainingRecord,
    Validation,
)
from clinmm.evaluation.settings import StudySettings
from clinmm.evaluation.subgroups import subgroups_of
from clinmm.evaluation.table_one import table_one
from clinmm.evaluation.table_one_sums import TableOneLayout
from clinmm.models.network import Network
from clinmm.models.reliance import reliance
from clinmm.models.saved import SavedModel
from clinmm.planning.plan import Plan
from clinmm.report.card import save_model
from clinmm.report.shared import RESULTS, shared_report
from clinmm.statistics.estimates import Estimates, Floats, whole_numbers
from clinmm.statistics.meta_analysis import pooled_metrics
from clinmm_server.coordinator import Coordinator
from clinmm_server.progress import Log, Progress


def write_results(
    folder: Path, coordinator: Coordinator, *, seeded: bool, saved: SavedModel | None = None, stopped: str | None = None
) -> dict[str, Any]:
    """Write a study's results, report and model, and return the results as they are stored.

    A study that `stopped` early, for this reason, leaves what it had found until then, and no model. `saved` is the
    model of a study that only validates.
    """
    frozen = coordinator.frozen
    plan = coordinator.plan
    progress = coordinator.progress
    study = plan.study
    counts = {site: whole_numbers(np.array(one.counts)) for site, one in progress.counts.items()}
    overall = _validation(plan, progress, "evaluation")
    groups = subgroups_of(study) if study.evaluation.subgroups else []
    results = Results(
        clinmm=version("clinmm"),
        study=StudySettings.of(study, hash=frozen.hash, model_hash=frozen.model_hash),
        features=dict(sorted(Counter(feature.modality for feature in study.of_model().features.values()).items())),
        weights=len(Network(study).weights()) * study.has_model,
        synthetic=bool(saved and saved.synthetic) or any(member.origin == "synthetic" for member in frozen.roster),
        seeded=seeded,
        stopped=stopped,
        sites={
            member.name: SiteRecord(
                origin=member.origin,
                trains=member.trains,
                seen=bool(saved and member.name in saved.seen_at),
                left=progress.gone.get(member.name),
                classes=counts.get(member.name),
            )
            for member in frozen.roster
        },
        privacy=_privacy(plan, progress) if plan.private else None,
        held_out=overall.held_out,
        pooled=overall.pooled,
        subgroups={group.title: _validation(plan, progress, "subgroups", index) for index, group in enumerate(groups)},
        comparators={name: _comparator(plan, progress, name) for name in study.comparators},
        flow=Flow.of(study, _released(plan, progress, FLOW)),
        outcome=_outcome(plan, progress),
        table_one=table_one(TableOneLayout(study), _released(plan, progress, "characteristics")),
        trainings=[_training(plan, index, progress) for index in range(len(plan.trainings))],
        **(_of_final_model(coordinator) if plan.trainings and not stopped else {}),
    )
    results.write(folder / RESULTS)
    if plan.trainings and not stopped:
        save_model(folder / "model", study.of_model(), coordinator.model, results, coordinator.start)
    shared_report(results).write(folder)
    return results.model_dump(exclude_unset=True)


def _of_final_model(coordinator: Coordinator) -> dict[str, Any]:
    network = Network(coordinator.plan.study.of_model())
    network.set_weights(torch.tensor(coordinator.model))
    effects = [each._asdict() for each in reliance(network)]
    return coordinator.method.results(coordinator.state) | ({"reliance": effects} if effects else {})


def _training(plan: Plan, index: int, progress: Progress) -> TrainingRecord:
    training = plan.trainings[index]
    log = progress.logs.get(index, Log())
    return TrainingRecord(
        given_up=log.given_up,
        rounds_completed=log.completed,
        rounds_skipped=log.skipped,
        rounds_missed={site: n for site in training.sites if (n := log.completed - log.summed[site])},
        updates_at_bound=log.saturated,
        **{**vars(training), "calibration": None, **log.details},
    )


def _validation(plan: Plan, progress: Progress, query: str, index: int = 0) -> Validation:
    """Return the estimates from one of the summaries that make up a query's release."""
    metrics = metrics_of(plan.study)
    cap = plan.study.task.most_rows

    def at(site: str) -> Estimates:
        if reason := _why_unreleased(plan, progress, site, query):
            return metrics.unestimated(reason * plan.study.has_model)
        releases = progress.summaries[site].releases
        noise = plan.evaluations_at(site)[query].noise
        summary = np.reshape(releases[query], (-1, metrics.cells))[index]
        if cap == 1:
            return metrics.released(summary, noise)
        sums = np.array(releases["clusters"])
        found = released_by_patient(metrics, summary, noise, sums, cap, is_subgroup=query == "subgroups")
        patients = whole_numbers(sums[:1])[0] if query == "evaluation" else None
        return found | {"stays": found["patients"], "patients": patients}

    held_out = {site: at(site) for site in plan.everyone}
    pooled = pooled_metrics(metrics.measures, held_out.values()) if metrics.measures else {}
    return Validation(held_out=held_out, pooled=pooled)


def _comparator(plan: Plan, progress: Progress, name: str) -> Estimates:
    study = plan.study
    comparator = study.comparators[name]

    def at(site: str) -> tuple[Estimates, Estimates]:
        if reason := _why_unreleased(plan, progress, site, "comparators"):
            return metrics_of(study).unestimated(reason), {}
        releases = progress.summaries[site].releases
        sums = np.reshape(releases["comparators"], (len(study.comparators), -1))[sorted(study.comparators).index(name)]
        clusters = np.array(releases["clusters"]) if "clusters" in releases else None
        return released_at_site(study, comparator, sums, plan.evaluations_at(site)["comparators"].noise, clusters)

    return over_sites(study, comparator, {site: at(site) for site in plan.everyone})


def _why_unreleased(plan: Plan, progress: Progress, site: str, query: str) -> str | None:
    if query not in plan.evaluations_at(site):
        return "no training site was held out (evaluation.folds = 0)"
    return None if site in progress.summaries else progress.unevaluated.get(site, "the study stopped before its turn")


def _outcome(plan: Plan, progress: Progress) -> Outcome | None:
    if not (released := _released(plan, progress, "outcome")):
        return None
    estimates = metrics_of(plan.study).outcome_released
    sums, noises = zip(*released.values(), strict=True)
    overall = estimates(np.sum(sums, 0), float(np.linalg.norm(noises)))
    return Outcome(overall=overall, sites={site: estimates(*own) for site, own in released.items()})


def _released(plan: Plan, progress: Progress, query: str) -> dict[str, tuple[Floats, float]]:
    """Return a query's sums and their noise, at each site that has released it."""
    return {
        site: (np.array(progress.summaries[site].releases[query]), plan.evaluations_at(site)[query].noise)
        for site in plan.everyone
        if site in progress.summaries and query in plan.evaluations_at(site)
    }


def _privacy(plan: Plan, progress: Progress) -> PrivacyRecord:
    """A site is charged for all that it was asked for. Its own ledger may show less, and never more."""

    def spent(site: str) -> float:
        if site in progress.unaccounted:
            return plan.spent(site, {name: query.runs for name, query in plan.queries_at(site).items()})
        evaluations = dict.fromkeys(plan.evaluations_at(site), int(site in progress.asked_to_evaluate))
        return plan.spent(site, {"count": 1, **progress.asked.get(site, {}), **evaluations})

    queries = plan.queries or plan.validations
    return PrivacyRecord(
        epsilon=plan.study.privacy.epsilon,
        delta=plan.study.privacy.delta,
        spent={site: spent(site) for site in plan.everyone},
        releases={
            name: ReleaseRecord(text=one.text, share=one.share, sigma=one.sigma) for name, one in queries.items()
        },
    )
