"""What a study leaves behind: results.json, the report and the model. All come from released values."""

from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from clinmm.evaluation.characteristics import characteristics
from clinmm.evaluation.clusters import released_by_patient
from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.subgroups import subgroups_of
from clinmm.models.network import Network
from clinmm.models.saved import SavedModel
from clinmm.planning.plan import Plan
from clinmm.report.card import save_model
from clinmm.report.shared import RESULTS, RESULTS_FORMAT, shared_report
from clinmm.runtime.files import write_json
from clinmm.statistics.estimates import Estimates, whole_numbers
from clinmm.statistics.meta_analysis import pooled_metrics
from clinmm_server.coordinator import Coordinator
from clinmm_server.progress import Log, Progress


def write_results(
    folder: Path, coordinator: Coordinator, *, seeded: bool, saved: SavedModel | None = None, stopped: str | None = None
) -> dict[str, Any]:
    """A study that `stopped` early, for this reason, leaves what it had found until then, and no model.

    `saved` is the model of a study that only validates.
    """
    frozen, plan, progress = coordinator.frozen, coordinator.plan, coordinator.progress
    study, counts = plan.study, {site: whole_numbers(np.array(one.counts)) for site, one in progress.counts.items()}
    results = {
        "clinmm": version("clinmm"),
        "study": {
            "hash": frozen.hash,
            "model_hash": frozen.model_hash,
            **study.settings(),
        },
        "features": dict(sorted(Counter(feature.modality for feature in study.features.values()).items())),
        "weights": len(Network(study).weights()),
        "synthetic": bool(saved and saved.synthetic) or any(member.origin == "synthetic" for member in frozen.roster),
        "seeded": seeded,
        "stopped": stopped,
        "sites": {
            member.name: {
                "origin": member.origin,
                "trains": member.trains,
                "seen": bool(saved and member.name in saved.seen_at),
                "left": progress.gone.get(member.name),
                "classes": counts.get(member.name),
            }
            for member in frozen.roster
        },
        "privacy": _privacy(plan, progress) if plan.private else None,
        **_evaluated(plan, progress, "evaluation"),
        "subgroups": {
            group.title: _evaluated(plan, progress, "subgroups", index)
            for index, group in enumerate(subgroups_of(study) if study.evaluation.subgroups else ())
        },
        "characteristics": _characteristics(plan, progress),
        "trainings": [_training(plan, index, progress) for index in range(len(plan.trainings))],
    }
    write_json(folder / RESULTS, results, RESULTS_FORMAT)
    if plan.trainings and not stopped:
        save_model(folder / "model", study, coordinator.model, results, coordinator.start)
    shared_report(results).write(folder)
    return results


def _training(plan: Plan, index: int, progress: Progress) -> dict[str, Any]:
    training, log = plan.trainings[index], progress.logs.get(index, Log())
    return {
        **vars(training),
        "held_out": list(training.held_out),
        "sites": list(training.sites),
        "given_up": log.given_up,
        "rounds_completed": log.completed,
        "rounds_skipped": log.skipped,
        "rounds_missed": {site: n for site in training.sites if (n := log.completed - log.summed[site])},
        "updates_at_bound": log.saturated,
        "calibration": None,
        **log.details,
    }


def _evaluated(plan: Plan, progress: Progress, name: str, index: int = 0) -> dict[str, Any]:
    """`held_out` and `pooled`, from one of the summaries that make up a release."""
    kind = metrics_of(plan.study)

    def at(site: str) -> Estimates:
        if site not in progress.summaries:
            return kind.unestimated(progress.unevaluated.get(site, "the study stopped before its turn"))
        releases, noise = progress.summaries[site].releases, plan.evaluations_at(site)[name].noise
        summary, cap = np.reshape(releases[name], (-1, kind.cells))[index], plan.study.task.max_stays
        if cap == 1:
            return kind.released(summary, noise)
        sums = np.array(releases["clusters"])
        found = released_by_patient(kind, summary, noise, sums, cap, is_subgroup=name == "subgroups")
        patients = whole_numbers(sums[:1])[0] if name == "evaluation" else None
        return found | {"stays": found["patients"], "patients": patients}

    held_out = {site: at(site) for site in plan.everyone}
    return {"held_out": held_out, "pooled": pooled_metrics(kind.measures, held_out.values())}


def _characteristics(plan: Plan, progress: Progress) -> dict[str, Any]:
    name: str = "characteristics"
    sites = [site for site in plan.everyone if site in progress.summaries and name in plan.evaluations_at(site)]
    counts = {site: np.array(progress.summaries[site].releases[name]) for site in sites}
    noise = {site: plan.evaluations_at(site)[name].noise for site in sites}
    return characteristics(plan.study, counts, noise) if sites else {}


def _privacy(plan: Plan, progress: Progress) -> dict[str, Any]:
    """A site is charged for all that it was asked for. Its own ledger may show less, and never more."""
    privacy = plan.study.privacy

    def spent(site: str) -> float:
        evaluations = dict.fromkeys(plan.evaluations_at(site), int(site in progress.asked_to_evaluate))
        return plan.spent(site, {"count": 1, **progress.asked.get(site, {}), **evaluations})

    queries = plan.queries or plan.validations
    return {
        "epsilon": privacy.epsilon,
        "delta": privacy.delta,
        "spent": {site: spent(site) for site in plan.everyone},
        "releases": {
            name: {"text": query.text, "share": query.share, "sigma": query.sigma} for name, query in queries.items()
        },
    }
