"""The stays of a task with no outcome."""

import polars as pl

from clinmm.data.task_labels import TaskLabels


class Labels(TaskLabels):
    """Every stay has the same label, so none is left out for want of one."""

    keys = "task.observe"
    has_outcome = False

    def found(self, events: pl.DataFrame) -> pl.DataFrame:
        return super().found(events).drop("lost").with_columns(label=self.listed())

    def listed(self) -> pl.Expr:
        return pl.lit(0, pl.Int8)

    def counts(self, stays: pl.DataFrame) -> dict[str, int]:
        return {}
