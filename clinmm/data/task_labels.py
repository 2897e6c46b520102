"""What the data side needs to know about one kind of task."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import polars as pl
import torch

from clinmm.data.cohort import find_stays
from clinmm.study.registry import TASKS
from clinmm.study.schema import Study


class TaskLabels(ABC):
    """A stay's `label` is null where its outcome is unknown, and comes from its own patient's records alone."""

    unknown = "have no discharge or too little follow-up"
    """Why a label is null. It follows "Left out, as they"."""
    keys = "task.observe, task.horizon and task.discharge"
    """The settings to check when no stay is left."""
    columns: tuple[str, ...] = ("label",)
    """What a cohort keeps of each stay, beside its patient and time."""

    def __init__(self, study: Study) -> None:
        self.study, self.task = study, study.task

    def found(self, events: pl.DataFrame) -> pl.DataFrame:
        """The stays in these events, with the columns of `find_stays`. It must not fail, whatever they hold."""
        return find_stays(events, self.task)

    @abstractmethod
    def listed(self, labels: pl.DataFrame, site: Path) -> pl.Expr:
        """The label of each row of a site's label files."""

    def completed(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
        """With the rest of `columns`, whether the stays were found or listed."""
        return stays

    def tensor(self, stays: pl.DataFrame) -> torch.Tensor:
        """What the head's loss takes: float32 [B, ...]."""
        return torch.tensor(stays["label"].to_physical().to_numpy(), dtype=torch.float32)

    def contrast(self) -> pl.Expr:
        """A class for each labelled stay. No drafted feature may give it away, nor `task.max_stays` shift its rate."""
        return pl.col("label")

    def described(self, stays: pl.DataFrame) -> dict[str, Any]:
        """What the site's own report says of all its stays, labelled or not. It joins the exact metrics."""
        return {}

    @abstractmethod
    def counts(self, stays: pl.DataFrame) -> dict[str, int]:
        """A few counts that describe labelled stays, each under the words that follow it."""

    @abstractmethod
    def problem(self, stays: pl.DataFrame) -> str | None:
        """Why these labelled stays can neither train nor validate a model, and the remedy. There is at least one."""


def labels_of(study: Study) -> TaskLabels:
    return TASKS.part(study.task.kind, "Labels")(study)
