"""Widening a released interval for patients with several stays, whose errors go together.

A site releases how many patients it counted and, for all of their stays and for each of the task's `cluster_groups`,
the number of stays and of pairs of stays that share a patient. If the stays of one patient were alike, the sampling
variance of a mean over a group would be 1 + pairs / stays times that of separate patients. No correlation gives more,
so that is the design effect used, and the intervals err on the wide side.
"""

import numpy as np
from numpy.typing import NDArray

from clinmm.evaluation.metrics import Outcomes, TaskMetrics
from clinmm.statistics.estimates import Estimates, Floats


def cluster_cells(metrics: TaskMetrics) -> int:
    return 3 + 2 * metrics.cluster_groups


def cluster_bound(metrics: TaskMetrics) -> float:
    """Return the largest norm of one patient's `cluster_contributions`. Each stay is in at most one group."""
    return (3 + 2 * bool(metrics.cluster_groups)) ** 0.5


def cluster_contributions(metrics: TaskMetrics, labels: Outcomes, patients: NDArray[np.int64], cap: int) -> Floats:
    """Return each stay's part of its patient, of their stays, and of their ordered pairs of stays, [B, cells].

    Stays and pairs are shares of the most that one patient can have.
    """
    _, patient = np.unique(patients, return_inverse=True)
    groups = np.array([np.ones(len(patient)), *(labels == group for group in range(metrics.cluster_groups))])
    stays = np.array([np.bincount(patient, inside)[patient] for inside in groups])
    return np.vstack([1 / stays[0], groups / cap, groups * (stays - 1) / (cap * (cap - 1))]).T


def released_by_patient(
    metrics: TaskMetrics, summary: Floats, noise: float, sums: Floats, cap: int, *, is_subgroup: bool = False
) -> Estimates:
    """Return `TaskMetrics.released`, with each measure from its effective number of stays (Rao and Scott, 1992).

    Dividing the counts and their noise by a design effect leaves the noise's part of a variance as it is. A subgroup
    may hold all of the site's pairs.
    """
    stays, pairs = sums[1:].reshape(2, -1) * [[cap], [cap * (cap - 1)]]
    stays = stays.clip(min=1)
    found = metrics.released(summary, noise)
    share = min(1, (found["patients"] or 1) / stays[0]) if is_subgroup else 1
    effects = (1 + pairs / stays / share).clip(1, metrics.most_in_groups(cap))
    by_measure = {measure.key: metrics.design_effect(measure, stays, effects) for measure in metrics.measures}
    effective = {effect: metrics.released(summary / effect, noise / effect) for effect in set(by_measure.values())}
    headline = effective[by_measure[metrics.headline.key]]
    found |= {key: headline[key] for key in ("course", "not_estimated") if key in headline}
    if "calibration" in headline:
        scale = by_measure[metrics.headline.key]
        found["calibration"] = [
            each | {"patients": round(scale * each["patients"])} for each in headline["calibration"]
        ]
    if "follow_up" in headline:
        found["follow_up"] |= {"design_effect": by_measure[metrics.headline.key]}
        found["curves"] = [
            wide | {"at_risk": own["at_risk"]} for wide, own in zip(headline["curves"], found["curves"], strict=False)
        ]
    if "ratios" in found:
        ratios = {key: effective[effect].get("ratios", {}).get(key) for key, effect in by_measure.items()}
        found["ratios"] = {key: one for key, one in ratios.items() if one}
    return found | {key: effective[effect][key] for key, effect in by_measure.items()}
