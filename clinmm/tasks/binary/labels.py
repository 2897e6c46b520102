"""Whether an outcome happened."""

from collections import Counter
from collections.abc import Iterator
from datetime import timedelta

import polars as pl

from clinmm.data.cohort import follow_stays
from clinmm.data.mapping.file import NAME
from clinmm.data.mapping.findings import Finding
from clinmm.data.schedule import PAST_MAX_STAYS
from clinmm.data.task_labels import TaskLabels, many_left_out
from clinmm.study.meds_names import DEATH
from clinmm.study.schema import Study

_DOUBTFUL, _IMPLAUSIBLE = 0.1, 0.25
"""Late outcomes, as shares of those in time. So many patients do not die within a day of leaving hospital."""
_LEAST_DEATHS = 5


class Labels(TaskLabels):
    wants = (
        "yes or no, as a binary task needs. "
        "Import the table with --positive, give label files that have boolean_value, or make the task multiclass."
    )
    most_doubtful = _IMPLAUSIBLE
    doubts_outcomes = True

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        if self.task.labels:
            self.unknown = "have no label"

    def listed(self) -> pl.Expr:
        return pl.col("boolean_value")

    def problem(self, stays: pl.DataFrame) -> str | None:
        if stays["label"].n_unique() > 1:
            return None
        return (
            f"one outcome only: {'all' if stays['label'][0] else 'none'} of its {len(stays):,} stays have "
            f"{self.task.labels or self.task.outcome!r}. Check the task's outcome. If the site is too small to "
            "have both, import with --pool-below to join it to others, or move the folder out."
        )

    def doubtful(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.Series:
        return self._late(events) if self._is_of_deaths else super().doubtful(stays, events)

    def suspect_events(self, events: pl.DataFrame) -> dict[str, int]:
        return {"late": len(self._late(events))}

    @property
    def _is_of_deaths(self) -> bool:
        return (self.task.outcome, self.task.discharge) == (DEATH, "HOSPITAL_DISCHARGE")

    def _late(self, events: pl.DataFrame) -> pl.Series:
        """The `subject_id` of each stay that would have the outcome if it ended a day later."""
        task = self.task
        if task.labels or not task.ends_at_discharge or {*task.outcome_codes} & {*task.index_codes}:
            return events["subject_id"].clear()
        discharge = pl.col("discharge")
        is_late = pl.col("outcome").is_between(discharge, discharge + timedelta(days=1), "right")
        late = follow_stays(events, task).filter(pl.col("excluded").is_null(), ~pl.col("label"), is_late)
        return late.unique(["subject_id", "index_time"])["subject_id"]

    def findings(self, stays: pl.DataFrame, excluded: Counter[str], suspect: Counter[str]) -> Iterator[Finding]:
        task = self.task
        if task.labels:
            remedy = f"Check why {task.labels} is blank. If a blank means no, fill it in."
            yield from many_left_out(excluded[self.unknown], stays, excluded, self.unknown, remedy)
        if task.every:
            remedy = "Raise task.max_stays, and lower task.max_times if need be."
            yield from many_left_out(excluded[PAST_MAX_STAYS], stays, excluded, PAST_MAX_STAYS, remedy)
        late = suspect["late"]
        if late <= 1 or late <= _DOUBTFUL * (outcomes := int(stays["label"].sum())):
            return
        text = f"{late:,} stays have {task.outcome} just after {task.discharge}, and so lack it."
        remedy = f"If it happened in the stay but is dated up to a day late, map an event with its true time in {NAME}."
        if self._is_of_deaths:
            remedy = (
                f"If they died in hospital, map their kind of discharge to HOSPITAL_DISCHARGE//DIED in {NAME}. "
                'Or predict death within a time, such as task.horizon = "30d".'
            )
        is_error = self._is_of_deaths and late >= max(_LEAST_DEATHS, _IMPLAUSIBLE * outcomes)
        yield Finding("outcome", text, remedy, is_error=is_error)
