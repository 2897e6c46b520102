"""The prediction times of a task with `every`, and which of them count in training and evaluation.

Whether a time counts follows from the start of the record, and all that count weigh the same. Anything else, such as
a fixed number of times from each stay, would let the length of a record bias the risks.
"""

from typing import Literal

import polars as pl

from clinmm.study.schema import Study
from clinmm.study.table import duration
from clinmm.study.task import TaskConfig

Times = Literal["counted", "all", "first"]
"""The prediction times that are wanted: those that count, all that there are, or only the first of each stay."""
PAST_MAX_STAYS = "came in a later stay than task.max_stays counts"
_PRIME, _MIXER = 10_007, 7_919


def at_each_time(stays: pl.DataFrame, events: pl.DataFrame, task: TaskConfig) -> pl.DataFrame:
    """Return a row for each `prediction_time` that counts, given stays with their `outcome`, `discharge` and `death`.

    A stay that has not ended is followed to its patient's last event. One that ends before its first time keeps that
    row, so that it can be counted as left out.
    """
    assert task.every
    every = duration(task.every)
    start, number, time = pl.col("index_time"), pl.col("number"), pl.col("time")
    early = events.join(stays.group_by("subject_id").agg(start.min()), "subject_id")
    is_early = time.is_null() | (time <= start + every)
    has_number = pl.col("numeric_value").is_not_null()
    # Under a nominal time of admission, nothing may tell patients apart until their first numbers.
    is_bare = ~(is_early & (has_number | (time != start))).any()
    is_drawn_on = is_early | (is_bare & (time == time.filter(has_number).min())).fill_null(False)
    patients = early.group_by("subject_id").agg(latest=time.max(), phase=_scrambled(is_drawn_on) % task.stride)
    microsecond = pl.duration(microseconds=1)
    closed = pl.min_horizontal("discharge", pl.col("death") - microsecond, pl.col("outcome") - microsecond)
    end = pl.coalesce(closed, pl.col("latest") + every - microsecond)
    first = pl.col("phase") + 1
    last = ((end - start).dt.total_microseconds() // pl.lit(every).dt.total_microseconds()).clip(None, task.times)
    rows = stays.join(patients, "subject_id", maintain_order="left")
    rows = rows.with_columns(number=pl.int_ranges(first, pl.max_horizontal(first, last) + 1, task.stride))
    now = start + number * pl.lit(every)
    return rows.explode("number").with_columns(prediction_time=now).drop("latest", "phase", "number")


def _scrambled(is_early: pl.Expr) -> pl.Expr:
    """A number that stands for a random draw, from the start of a patient's record and not from their id."""
    values = (pl.col("numeric_value") * 100).cast(pl.Int64, strict=False)
    totals = ((each.filter(is_early) % _PRIME).sum() for each in (values, pl.col("time").dt.epoch("s")))
    return pl.sum_horizontal(totals) * _MIXER % _PRIME


def within_max_stays(rows: pl.DataFrame, task: TaskConfig) -> pl.DataFrame:
    """Return the rows with all but each patient's first stays `excluded`. The gate then never has to choose."""
    excluded = pl.col("excluded")
    place = pl.when(excluded.is_null()).then("index_time").rank("dense").over("subject_id")
    return rows.with_columns(excluded=pl.when(place > task.max_stays).then(pl.lit(PAST_MAX_STAYS)).otherwise(excluded))


def first_of_each_stay(rows: pl.DataFrame) -> pl.DataFrame:
    """Return each stay's first row that is not `excluded`, or else its first."""
    first = pl.col("excluded").is_null().arg_true().first().fill_null(0)
    return rows.filter((pl.int_range(pl.len()) == first).over("subject_id", "index_time"))


def at_all_times(study: Study) -> Study:
    """Return the study with each of its prediction times counted."""
    return study.model_copy(update={"task": study.task.model_copy(update={"max_times": study.task.times})})
