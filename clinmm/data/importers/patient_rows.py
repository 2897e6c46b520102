"""Leaving out the rows of a plain table that are no patient's, such as units under the header or a total at the end."""

import polars as pl

from clinmm.data.importers.rows import Rows
from clinmm.data.importers.table_file import TableFile

TOTALS = ["total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt", "mean", "average", "median"]


def patient_rows(file: TableFile, rows: Rows, subject: str | None) -> Rows:
    """Return the rows that are patients', and count the others."""
    column = subject or _first_column(file, rows)
    ids = rows.text(column)
    unwanted = {
        "rows of totals": _is_one_of(ids, TOTALS) & ~ids.is_in(file.format.not_totals),
        "repeats of the header": _is_one_of(ids, [file.headers[column]]),
        "rows with no patient id": ids.is_null() & bool(subject),
    }
    for reason, which in unwanted.items():
        rows.job.left_out[reason] += int(which.sum())
    gone = pl.select(pl.any_horizontal(*unwanted.values())).to_series().fill_null(False)
    return rows.filter(~gone) if gone.any() else rows


def repeated_totals(file: TableFile, rows: Rows) -> list[str]:
    """Return the words such as `Average` that begin several rows, and so are a category of the first column."""
    starts = rows.text(_first_column(file, rows))
    return sorted(starts.filter(_is_one_of(starts, TOTALS) & starts.is_duplicated()).unique())


def _first_column(file: TableFile, rows: Rows) -> str:
    return next(name for name in file.columns if name in rows.table)


def _is_one_of(texts: pl.Series, words: list[str]) -> pl.Series:
    cases = (str.lower, str.upper, str.title, str.capitalize, str)
    return texts.is_in([case(word) + end for word in words for case in cases for end in ("", ":")])
