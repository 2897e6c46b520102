"""A number: the time until an event, or the value in a site's label files."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clinmm.data.cohort import STAY, follow_stays
from clinmm.data.task_labels import TaskLabels
from clinmm.study.features import HOURS_IN
from clinmm.study.schema import Study
from clinmm.tasks.regression.config import Config

NUMBER = pl.coalesce(
    "float_value", "integer_value", pl.col("categorical_value").str.strip_chars().cast(pl.Float64, strict=False)
)
"""Of a row of a label file. An import stores a column of few distinct numbers as classes."""


class Labels(TaskLabels):
    task: Config
    is_number = True
    wants = (
        "numbers, as a regression needs. "
        "Import a column of numbers with --label, or give label files that have float_value."
    )

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self.quantity = self.task.quantity
        if self.task.labels:
            self.unknown = "have no number as their label"

    def found(self, events: pl.DataFrame) -> pl.DataFrame:
        """Return the stays with the time from the prediction to the first of the outcome, death and the horizon."""
        left = pl.min_horizontal("outcome", "death", "end") - pl.col("prediction_time")
        time = left.dt.total_microseconds() / (3600e6 * HOURS_IN[str(self.quantity.unit)])
        is_timed = ~pl.col("untimed") | (pl.min_horizontal("outcome", "end") < pl.col("discharge"))
        label = pl.when(pl.col("label").is_not_null() & is_timed).then(time)
        return follow_stays(events, self.task).select(*STAY, label=label)

    def listed(self) -> pl.Expr:
        return pl.when(NUMBER.is_finite()).then(NUMBER)

    def array(self, stays: pl.DataFrame) -> NDArray[np.float32]:
        return self.quantity.position(stays["label"].to_numpy()).astype(np.float32)

    def contrast(self) -> pl.Expr:
        return pl.col("label") > self.quantity.centre

    def counts(self, stays: pl.DataFrame) -> dict[str, int]:
        (low, high), unit = self.quantity.range, f" {self.quantity.unit}" * bool(self.quantity.unit)
        return {
            f"counted as {low:g}{unit} though lower": int((stays["label"] < low).sum()),
            f"counted as {high:g}{unit} though higher": int((stays["label"] > high).sum()),
        }

    def doubtful(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.Series:
        low, high = self.quantity.range
        return stays.filter(~pl.col("label").is_between(low, high))["subject_id"]

    def problem(self, stays: pl.DataFrame) -> str | None:
        low, high = self.quantity.range
        if 2 * (beyond := sum(self.counts(stays).values())) > len(stays):
            return (
                f"{beyond:,} of its {len(stays):,} stays have a value outside {low:g} to {high:g}. "
                "Check task.quantity.range, and that the site's values are in the study's unit."
            )
        if stays["label"].n_unique() == 1:
            return (
                f"one value only: all of its {len(stays):,} stays have {stays['label'][0]:g}. "
                "Check the task's outcome, or move the folder out."
            )
        return None
