"""Reading a plain table's column of times, which may hold dates, numbers of hours or days, or only an order."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

import polars as pl

from clinmm.data.importers.header import words
from clinmm.data.importers.recipe import FileFormat, TimeUnit
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.source import ADMISSION

_LIKE_A_DATE = (
    r"^(\d{4}[-/.]\w+[-/.]\d|\d\d?[-/.] ?\d\d?[-/.] ?\d\d"
    r"|\d\d?\W{0,2}[A-Za-z]{3,9}\W{0,2}\d{4}|[A-Za-z]{3,9}\.? \d\d?, \d{4})"
)
_CLOCK = r"^\d\d?:\d\d(:\d\d)?( ?[AaPp][Mm])?$"
_UNITS: dict[TimeUnit, tuple[str, float]] = {
    "seconds": ("seconds?|secs?", 1.0),
    "minutes": ("minutes?|mins?", 60.0),
    "hours": ("hours?|hrs?|h", 3600.0),
    "days": ("days?|d", 86400.0),
    "weeks": ("weeks?", 7 * 86400.0),
    "months": ("months?", 30.4375 * 86400),
    "years": ("years?", 365.25 * 86400),
}
"""How a column's name may give each unit, and its seconds."""
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_COMPACT = r"^(19|20)\d\d(0\d|1[012])[0-3]\d(\d{4}|\d{6})?$"
_DAY_NUMBER = r"^[1-9]\d{4}([.,]\d+)?$"
_ANY_DAY_NUMBER = r"^\d{1,5}([.,]\d+)?$"
"""With those before 1927, which alone would not show that a column holds dates."""
_NAMED_A_DATE = r"\b(\w*date|\w*datum|fecha|dob|dod)\b"


def is_named_a_date(column: str) -> bool:
    """Whether the column's name is such as `visit date`, and gives no unit such as days."""
    return bool(re.search(_NAMED_A_DATE, words(column))) and not _unit_of(column)


def like_dates(rows: Rows, column: str, *, day_numbers: bool = False) -> pl.Series:
    """Whether each cell looks like a date, valid or not. Digits alone count only in a column named as a date."""
    looks = [_LIKE_A_DATE, *([_COMPACT, *[_DAY_NUMBER] * day_numbers] if is_named_a_date(column) else [])]
    return rows.text(column).str.contains("|".join(looks))


def is_dated(rows: Rows, column: str) -> bool:
    """Whether most of the column's first cells look like dates."""
    first = rows.text(column).drop_nulls().head(200)
    return _most(like_dates(replace(rows, table=first.to_frame(column)), column))


def has_day_numbers(rows: Rows, column: str) -> bool:
    """Whether the column holds dates that a spreadsheet saved as its numbers of days."""
    if not is_named_a_date(column):
        return False
    cells = rows.text(column)
    return _most(cells.str.contains(_ANY_DAY_NUMBER)) and cells.str.contains(_DAY_NUMBER).any()


def with_dates(rows: Rows, day_numbers: Sequence[str]) -> Rows:
    """The rows with a spreadsheet's day numbers written as dates. Any other cell stays as it is."""
    dates = []
    for column in set(day_numbers).intersection(rows.table.columns):
        cells = rows.text(column)
        days = replace(rows, table=cells.set(~cells.str.contains(_ANY_DAY_NUMBER).fill_null(True), None).to_frame())
        dates.append(
            _after(_SPREADSHEET_EPOCH, days, column, 86400.0).dt.strftime("%Y-%m-%d %H:%M:%S").fill_null(cells)
        )
    return replace(rows, table=rows.table.with_columns(dates))


def choose_time_unit(rows: Rows, column: str) -> tuple[TimeUnit, str | None]:
    """The unit of the column's times, and the name of any second column that has the time of day."""
    cells, name = rows.text(column), words(column)
    if _most(cells.str.contains(r"^-?[\d.,]+$")) and not (
        _most(cells.str.contains(_COMPACT)) or is_dated(rows, column)
    ):
        return _unit_of(column) or "order", None
    partners = [other for other in rows.table.columns if words(other) == name.replace("date", "time") != name]
    clocks = (other for other in partners if not _most(~rows.text(other).str.contains(_CLOCK)))
    return "dates", next(clocks, None)


def read_times(rows: Rows, column: str, format: FileFormat) -> pl.Series:
    """Each row's time. Where the column only gives an order, the times are a thousandth of a second for each step."""
    if format.time_unit != "dates":
        return _after(ADMISSION, rows, column, _UNITS[format.time_unit][1] if format.time_unit in _UNITS else 1e-3)
    if format.time_of_day:
        day = rows.text(column).str.replace(r" 00:00:00(\.0+)?$", "")
        joined = (day + " " + rows.text(format.time_of_day)).fill_null(day)
        rows = replace(rows, table=joined.to_frame(column))
    return rows.time_known(column)


def _most(are: pl.Series) -> bool:
    return 2 * are.sum() > are.count()


def _unit_of(column: str) -> TimeUnit | None:
    return next((unit for unit, (names, _) in _UNITS.items() if re.search(rf"\b({names})\b", words(column))), None)


def _after(start: datetime, rows: Rows, column: str, unit: float) -> pl.Series:
    """The times at the column's number of units after `start`. Units of a second or more give whole seconds."""
    seconds = rows.number(column) * unit
    rows.refuse(seconds.abs() > (1e12 if unit < 1 else 2e11), column, "is too large for a time. Correct it")
    microseconds = (seconds * 1e6).round() if unit < 1 else seconds.round() * 1e6
    return pl.select(pl.lit(start) + microseconds.cast(pl.Int64).cast(pl.Duration("us"))).to_series().alias(column)
