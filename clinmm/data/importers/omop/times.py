"""OMOP's times: a date that is required, and a datetime that is midnight or null where the source had none."""

from datetime import date, time

import polars as pl

from clinmm.data.importers.export import Column, optional
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.stays import REST_OF_DAY

_ZONED = r"(?i):\d\d(\.\d*)? ?(z|utc|gmt|[+-]\d)"
_MIDNIGHT = r"(?i)[ T]0?0:00(:00(\.0*)?)? ?[a-z+-]"


def latest_time(rows: Rows, column: str) -> pl.Series:
    """The last moment that each cell can mean, which for a date is the end of its day."""
    times, cells = rows.time(column), rows.table[column]
    is_date = times.dt.time() == time()
    # Midnight in the cell's own zone is no longer midnight in `times`.
    if isinstance(cells.dtype, pl.Datetime) and cells.dtype.time_zone:
        is_date = cells.dt.time() == time()
    elif cells.dtype == pl.String and (zoned := cells.str.contains(_ZONED)).any():
        is_date = cells.str.contains(_MIDNIGHT).zip_with(zoned, is_date)
    return (times + REST_OF_DAY).zip_with(is_date.fill_null(False), times)


def is_open(end: pl.Expr) -> pl.Expr:
    """Whether an end's date stands for "not yet", and so does not say how long anything lasted."""
    return (end.dt.date() == date(2099, 12, 31)) | (end.dt.year() >= 2999)


def span(rows: Rows, column: str) -> pl.Series:
    """The first and the last moment that the cell can mean, as `since` and `time`."""
    return pl.DataFrame({"since": rows.time(column), "time": latest_time(rows, column)}).to_struct()


def time_columns(*stems: str) -> dict[str, Column]:
    """The readers of the columns `STEM_date` and `STEM_datetime`, for each stem."""
    return {
        f"{stem}_{part}": read
        for stem in stems
        for part, read in (("date", latest_time), ("datetime", optional(latest_time)))
    }


def best_time(stem: str) -> pl.Expr:
    """The column `STEM_datetime` where it is filled, and otherwise `STEM_date`."""
    return pl.coalesce(f"{stem}_datetime", f"{stem}_date")
