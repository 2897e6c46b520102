"""Outcomes that are stamped just after their stay's discharge, and so leave the stay without them."""

from collections.abc import Iterator
from datetime import timedelta

import meds
import polars as pl

from clinmm.data.cohort import follow_stays
from clinmm.data.mapping.file import NAME
from clinmm.data.mapping.findings import Finding
from clinmm.study.task import Task

_DOUBTFUL, _IMPLAUSIBLE = 0.1, 0.25
"""As shares of the outcomes in time. So many patients do not die within a day of leaving hospital."""
_LEAST_DEATHS = 5


def count_late_outcomes(events: pl.DataFrame, task: Task) -> int:
    """The stays that would have the outcome if they ended a day later."""
    if task.labels or task.kind != "binary" or task.horizon != "discharge" or task.outcome == task.index:
        return 0
    is_late = pl.col("outcome") <= pl.col("discharge") + timedelta(days=1)
    return len(follow_stays(events, task).filter(pl.col("excluded").is_null(), ~pl.col("label"), is_late))


def late_outcome_findings(late: int, stays: pl.DataFrame, task: Task) -> Iterator[Finding]:
    if late > 1 and late > _DOUBTFUL * (outcomes := int(stays["label"].sum())):
        text = f"{late:,} stays have {task.outcome} just after {task.discharge}, and so lack it."
        remedy = f"If it happened in the stay but is dated up to a day late, map an event with its true time in {NAME}."
        is_of_deaths = (task.outcome, task.discharge) == (meds.death_code, "HOSPITAL_DISCHARGE")
        if is_of_deaths:
            remedy = (
                f"If they died in hospital, map their kind of discharge to HOSPITAL_DISCHARGE//DIED in {NAME}. "
                'Or predict death within a time, such as task.horizon = "30d".'
            )
        is_error = is_of_deaths and late >= max(_LEAST_DEATHS, _IMPLAUSIBLE * outcomes)
        yield Finding("outcome", text, remedy, is_error=is_error)
