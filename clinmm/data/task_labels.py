"""The base class of each task's `Labels`, which makes stays and their labels from a site's records."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clinmm.data.cohort import find_stays
from clinmm.data.mapping.findings import Finding
from clinmm.runtime.errors import ClinmmError
from clinmm.study.registry import TASKS
from clinmm.study.schema import Study

MOST_LEFT_OUT = 0.2
"""A check warns when a larger share of a site's stays has no label."""


class TaskLabels:
    """A task's labels. The defaults are those of an outcome that is an event, and is true or false.

    A stay's `label` is null where its outcome is unknown, and comes from its own patient's records alone.
    """

    unknown = "have no discharge or too little follow-up"
    """Why a label is null. It follows "Left out, as they"."""
    keys = "task.observe, task.horizon and task.discharge"
    """The settings to check when no stay is left."""
    columns: tuple[str, ...] = ("label",)
    """What a cohort keeps of each stay, beside its patient and time."""
    has_outcome = True
    is_number = False
    """Whether the label is a number, so that `contrast` only says on which side of its centre a stay is."""
    wants: str | None = None
    """What label files must hold, and the remedy if none of their values is that. It follows "are not"."""
    may_all_contrast = False
    """Whether a model can still learn where `contrast` is true of every stay."""
    most_doubtful = 0.5
    """If a larger share of patients is `doubtful`, a site's labels are wrong."""
    doubts_outcomes = False
    """Whether that is a share of only the patients with the outcome."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.task = study.task

    def found(self, events: pl.DataFrame) -> pl.DataFrame:
        """Return the stays in these events, with the columns of `find_stays`. It must not fail, whatever they hold."""
        return find_stays(events, self.task)

    def listed(self) -> pl.Expr:
        """Return the label of each row of a site's label files, or null."""
        raise ClinmmError(f"A {self.task.kind} task reads no label files. Remove task.labels, and give task.index.")

    def completed(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
        """Return the stays with the rest of `columns`, whether they were found or listed."""
        return stays

    def array(self, stays: pl.DataFrame) -> NDArray[np.float32]:
        """Return the labels as the head's loss takes them, [B, ...]."""
        return stays["label"].to_physical().to_numpy().astype(np.float32)

    def contrast(self) -> pl.Expr:
        """Return a class for each stay. No drafted feature may give it away, nor `task.max_stays` shift its rate."""
        return pl.col("label")

    def described(self, stays: pl.DataFrame) -> dict[str, Any]:
        """Return what the site's own report says of all its stays, labelled or not. It joins the exact metrics."""
        return {}

    def counts(self, stays: pl.DataFrame) -> dict[str, int]:
        """Return a few counts that describe labelled stays, each under the words that follow it."""
        return {"with the outcome": int(stays.select(self.contrast().sum()).item())}

    def problem(self, stays: pl.DataFrame) -> str | None:
        """Return why these labelled stays, at least one, can neither train nor validate a model, and the remedy."""
        return None

    def doubtful(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.Series:
        """Return the `subject_id` of each of a shard's labelled stays whose own record casts doubt on its label."""
        return stays["subject_id"].clear()

    def suspect_events(self, events: pl.DataFrame) -> dict[str, int]:
        """Count, by any name, the events of a shard that nearly gave a label. It must not fail, whatever they hold."""
        return {}

    def findings(self, stays: pl.DataFrame, excluded: Counter[str], suspect: Counter[str]) -> Iterator[Finding]:
        """Yield what looks wrong, given a site's labelled stays, those left out by reason, and `suspect_events`."""
        yield from ()


def many_left_out(lost: int, stays: pl.DataFrame, excluded: Counter[str], why: str, remedy: str) -> Iterator[Finding]:
    """Yield a finding if the `lost` stays are more than `MOST_LEFT_OUT` of all that were found."""
    found = len(stays) + excluded.total()
    if lost > MOST_LEFT_OUT * found:
        yield Finding("outcome", f"{lost:,} of {found:,} stays {why}, which may bias the rest.", remedy)


def labels_of(study: Study) -> TaskLabels:
    return TASKS.part(study.task.kind, "Labels")(study)
