"""The noised count on which approval rests: what each patient adds to it, and what its noised sum gives cause to doubt.

The exact findings of a check are only shown. If one of them refused a study, approval would be a test for one patient.
"""

from collections.abc import Iterator, Sequence
from statistics import NormalDist

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clinmm.data.site import MOST_LOST, Cohort
from clinmm.data.task_labels import TaskLabels, labels_of
from clinmm.planning.approval import FAULTS, approval_query, fault_names
from clinmm.study.schema import Study

MANY = 0.25
"""The share of a site's patients that a fault may touch, unless `_limits` gives it another."""
FALSE_ALARMS = 0.001
"""The chance that noise alone shows a fault, of any kind, that touches nobody."""
SMALL_COHORT, LOW_RATE = 100, 0.05
"""Noise alone hardly ever makes so many patients pass for none, or so common an outcome for one that nobody has."""
_OF_OUTCOME, _OF_FAULTS = 0.6, 0.8
"""How a patient with a fault shares a norm of 1. One with none puts it all on their outcome."""
_MOST_FAULTS = 2


def approval_rows(study: Study, cohort: Cohort, faults: pl.DataFrame) -> tuple[pl.Series, NDArray[np.float32]]:
    """Return the cohort's patients, and what each adds to the approval query. `faults` is a `FaultFinder`'s."""
    names, size = fault_names(study), approval_query(study).size
    assert size
    patients = cohort.stays["subject_id"].unique().sort()
    labelled = cohort.stays.drop_nulls("label").select("subject_id", outcome=cohort.target.contrast().to_physical())
    if study.task.every:  # An outcome shows only in a stay's last rows.
        labelled = labelled.group_by("subject_id").max()
    outcomes = np.zeros((len(patients), size - len(names)), np.float32)
    np.add.at(outcomes, (_places(patients, labelled), labelled["outcome"].cast(pl.Int64).to_numpy()), 1)
    outcomes /= outcomes.sum(1, keepdims=True).clip(1)

    has = np.zeros((len(patients), len(names)), bool)
    faults = faults.filter(pl.col("subject_id").is_in(patients.implode()))
    has[_places(patients, faults), faults["fault"].cast(pl.Enum(names)).to_physical().to_numpy()] = True
    has[~outcomes.any(1)] &= np.array(names) == "lost"  # No model will read the rest of such a patient's record.
    has[has.sum(1) > _MOST_FAULTS] = np.array(names) == "several"
    count = has.sum(1, keepdims=True, dtype=np.float32)
    shares = has * _OF_FAULTS / np.sqrt(count.clip(1))
    uncounted, returning = names.index("uncounted"), names.index("returning")
    shares[:, returning] = shares[:, uncounted] * outcomes[:, 0]
    shares[:, uncounted] -= shares[:, returning]
    rows = np.hstack([outcomes * np.where(count, _OF_OUTCOME, 1), shares])
    return patients, rows.astype(np.float32) * np.float32(1 - 1e-6)  # So that rounding leaves the norm within 1.


def _places(patients: pl.Series, table: pl.DataFrame) -> NDArray[np.intp]:
    return np.searchsorted(patients.to_numpy(), table["subject_id"].to_numpy())


def doubts(study: Study, sums: Sequence[float], noise: float) -> list[str]:
    """Return a sentence on each fault that touches many patients, given only the noised sum and its noise's size."""
    names, target = fault_names(study), labels_of(study)
    outcomes, faults = np.split(np.array(sums), [-len(names)])
    least = NormalDist().inv_cdf(1 - FALSE_ALARMS / len(names)) * noise
    limits = _limits(target, outcomes.clip(0), (faults[names.index("returning")] + 2 * noise) / _OF_FAULTS)
    usual = MANY * max(0, outcomes.sum())
    found = [
        f"Many patients {FAULTS.get(name) or _misread(study, name.removeprefix('feature '))}."
        for name, touched in zip(names, faults, strict=True)
        if touched > max(least, _OF_FAULTS * limits.get(name, usual) + 3 * noise)
    ]
    return found or [*_too_few(target, outcomes, noise)]


def _limits(target: TaskLabels, outcomes: NDArray[np.float64], returning: float) -> dict[str, float]:
    """How many patients each of some faults may touch."""
    everyone, with_outcome = outcomes.sum(), outcomes[1:].sum()
    return {
        "lost": everyone * MOST_LOST / (1 - MOST_LOST),
        "labels": target.most_doubtful * (with_outcome if target.doubts_outcomes else everyone),
        "uncounted": with_outcome * max(0.45, 1.5 * returning / max(1, outcomes[0])),
        "returning": np.inf,
        "blank": 0.6 * everyone,
    }


def _misread(study: Study, name: str) -> str:
    if study.features[name].range:
        return f"have values of {name} that are in a wrong or unknown unit, impossible, or 0"
    return f"have no file of {name} that can be read"


def _too_few(target: TaskLabels, outcomes: NDArray[np.float64], noise: float) -> Iterator[str]:
    def passes_for_none(counts: NDArray[np.float64], usual: float) -> bool:
        spread = noise * len(counts) ** 0.5
        return bool(counts.sum() < min(max(3 * spread, 0.5), usual - 3.5 * spread))

    rarer = outcomes[1:] if target.may_all_contrast else np.sort(outcomes)[:-1]
    if passes_for_none(outcomes, SMALL_COHORT):
        yield "The cohort is empty, or too small to tell from an empty one."
    elif target.has_outcome and passes_for_none(rarer, LOW_RATE * outcomes.sum()):
        yield "All of the cohort's patients have the same outcome, or so nearly all that noise hides the rest."
