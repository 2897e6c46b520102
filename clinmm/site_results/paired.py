"""Differences between two models that scored the same stays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from clinmm.evaluation.metrics import Scored, TaskMetrics
from clinmm.statistics.estimates import Estimate, Estimates, clustered_variance, interval


def paired_differences(metrics: TaskMetrics, first: Scored, second: Scored, patients: NDArray[np.int64]) -> Estimates:
    """Return each measure of the first model less that of the second. For the AUROC this is DeLong's test."""
    others = metrics.statistics(second)
    return {
        key: interval(one.value - other.value, clustered_variance(one.slopes - other.slopes, patients), "plain")
        if one and (other := others.get(key))
        else None
        for key, one in metrics.statistics(first).items()
    }


def mean_over_sites(estimates: Sequence[Estimate | None]) -> Estimate | None:
    """Return the unweighted mean of these very sites, or None unless all have an estimate."""
    found = [one for one in estimates if one]
    if len(found) < len(estimates):
        return None
    variance = sum(one.se**2 for one in found) / len(found) ** 2
    return interval(sum(one.estimate for one in found) / len(found), variance, "plain")
