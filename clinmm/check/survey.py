"""Looking for repeated events, repeated patients and doubtful outcomes while a site is read."""

from collections import Counter
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clinmm.data.classes import named_events
from clinmm.data.codes import matches
from clinmm.data.cohort import find_stays
from clinmm.data.mapping.mapper import Mapper
from clinmm.data.mapping.routes import task_codes
from clinmm.data.missing_codes import SUSPECTS
from clinmm.study.schema import Study

LEAST_VALUES = 20
"""Two patients with so many measured values, all the same, are one patient."""


class Survey(Mapper):
    """A mapper that also notes what only a check needs."""

    keeps_all_values = True

    def __init__(self, site: Path, study: Study) -> None:
        super().__init__(site, study)
        self.patients = self.events = self.late_outcomes = 0
        self.repeated: Counter[str] = Counter()
        self.untimed: Counter[str] = Counter()
        self.unnamed: Counter[str] = Counter()
        """Events of the task's outcome or plan that are none of its classes or actions."""
        self._records = [pl.DataFrame(schema={"subject_id": pl.Int64, "record": pl.UInt64})]
        self._values = pl.DataFrame(schema={"code": pl.String, "value": pl.Float32, "count": pl.Int64})

    @property
    def records(self) -> pl.DataFrame:
        """`subject_id` and a hash of the whole `record`, for each patient whose record is long enough to tell."""
        return pl.concat(self._records)

    def histogram(self, code: str) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """A code's values as recorded, in order, and their counts. Only possible codes for no value are exact."""
        own = self._values.filter(code=code).sort("value")
        return own["value"].cast(pl.Float64).to_numpy(), own["count"].to_numpy()

    def apply(self, events: pl.DataFrame, *, count: bool = True) -> pl.DataFrame:
        mapped = super().apply(events, count=count)
        if count:
            self._note(events)
            self._note_values(events)
            self.late_outcomes += _late_outcomes(mapped, self.router.study)
            self.unnamed.update(_unnamed(mapped, self.router.study))
        return mapped

    def _note_values(self, events: pl.DataFrame) -> None:
        value = pl.col("numeric_value")
        distinct = events.filter(value.is_finite()).group_by("code", value).len("count")
        kept = pl.when(value.is_in(pl.Series(SUSPECTS).implode())).then(value).otherwise(value.round_sig_figs(3))
        parts = [self._values, distinct.select("code", kept.alias("value"), "count")]
        self._values = pl.concat(parts, how="vertical_relaxed").group_by("code", "value").sum()

    def _note(self, events: pl.DataFrame) -> None:
        rows = events.select(
            "subject_id", "time", "code", "numeric_value", row=pl.struct(pl.exclude("subject_id")).hash()
        ).with_columns(is_first=pl.struct("subject_id", "row").is_first_distinct())
        self.patients += rows["subject_id"].n_unique()
        self.events += len(rows)
        for counter, which in ((self.repeated, ~pl.col("is_first")), (self.untimed, pl.col("time").is_null())):
            counter.update(dict(rows.filter(which)["code"].value_counts().iter_rows()))
        records = rows.filter("is_first").group_by("subject_id")
        found = records.agg(record=pl.col("row").bitwise_xor(), values=pl.col("numeric_value").drop_nulls().n_unique())
        self._records.append(found.filter(pl.col("values") >= LEAST_VALUES).drop("values"))


def _late_outcomes(events: pl.DataFrame, study: Study) -> int:
    """The stays that would have the outcome if they ended a day later, as when a death has a date but no time."""
    task = study.task
    if task.labels or task.kind != "binary" or task.horizon != "discharge" or task.outcome == task.index:
        return 0
    events = events.select("subject_id", "time", "code").filter(matches(task_codes(study)))
    is_end = matches([task.discharge]) & ~matches([str(task.index), str(task.outcome)])
    later = events.with_columns(pl.when(is_end).then(pl.col("time") + timedelta(days=1)).otherwise("time"))
    now, then = find_stays(events, task), find_stays(later, task)
    return int((now["excluded"].is_null() & ~now["label"] & then["label"]).sum())


def _unnamed(events: pl.DataFrame, study: Study) -> dict[str, int]:
    task, found = study.task, dict[str, int]()
    lists = [(task.outcome, task.classes), *([(task.plan.code, task.plan.actions)] if task.plan else [])]
    for code, names in lists:
        if code and names:
            rows = events.filter(matches([code])).with_columns(subject_id=pl.int_range(pl.len()))
            rows = rows.join(named_events(rows, code, names), "subject_id", "anti")
            value = pl.coalesce(pl.col("text_value").str.head(40), pl.col("numeric_value").cast(pl.String))
            text = pl.concat_str("code", pl.when(code=code).then(value), separator=" ", ignore_nulls=True)
            found |= dict(rows.group_by(text).len().iter_rows())
    return found
