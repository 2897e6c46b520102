"""Whether an outcome happened."""

from pathlib import Path

import polars as pl

from clinmm.data.task_labels import TaskLabels
from clinmm.runtime.errors import ClinmmError


class Labels(TaskLabels):
    def listed(self, labels: pl.DataFrame, site: Path) -> pl.Expr:
        if not labels["boolean_value"].count() and any(labels[name].count() for name in labels.columns[3:]):
            raise ClinmmError(
                f"{site}: the labels {self.task.labels} are not yes or no, as a binary task needs. "
                "Import the table with --positive, give label files that have boolean_value, or make the task "
                "multiclass."
            )
        return pl.col("boolean_value")

    def counts(self, stays: pl.DataFrame) -> dict[str, int]:
        return {"with the outcome": int(stays["label"].sum())}

    def problem(self, stays: pl.DataFrame) -> str | None:
        if stays["label"].n_unique() > 1:
            return None
        return (
            f"one outcome only: {'all' if stays['label'][0] else 'none'} of its {len(stays):,} stays have "
            f"{self.task.labels or self.task.outcome!r}. Check the task's outcome, or move the folder out."
        )
