"""Reading a plain table's times of follow-up, which make its label the start of a survival study."""

import re

import polars as pl

from clinmm.data.importers.header import words
from clinmm.data.importers.job import Job
from clinmm.data.importers.rows import Rows
from clinmm.runtime.errors import ClinmmError

_UNITS = {
    "minutes": ("minutes?|mins?", 1 / 1440),
    "hours": ("hours?|hrs?|h", 1 / 24),
    "days": ("days?|d", 1.0),
    "weeks": ("weeks?|wks?|w", 7.0),
    "months": ("months?|mos?|mths?", 30.4375),
    "years": ("years?|yrs?|y", 365.25),
}
"""How each unit may be written, and its days."""
_LONGEST = 125 * 365.25


class FollowUp:
    """The column of how long after their first row each patient had the label's event, or was last seen without it."""

    def __init__(self, column: str, unit: str | None) -> None:
        self.column = column
        self._unit = _unit_in(unit.lower(), "^({})$") if unit else _unit_in(words(column), r"\b({})\b")
        if unit and not self._unit:
            raise ClinmmError(f"--follow-up-unit {unit}: give one of min, h, d, w, mo and y.")
        self._rows = 0
        self._blanks = 0

    def read(self, rows: Rows) -> pl.Series:
        """Return each row's days, as the text that a label's `unit` holds."""
        if self.column not in rows.table:
            return pl.Series("unit", dtype=pl.String).clear(len(rows))
        if rows.table[self.column].dtype.is_temporal():
            raise ClinmmError(f"{rows.path}: {self.column} holds dates or times. Give --follow-up a column of numbers.")
        days = rows.number(self.column) * _UNITS[self._unit or "days"][1]
        rows.refuse(days < 0, self.column, "is a negative follow-up. Correct it, or leave the cell empty")
        too_long = f"{self._unit or 'days'} is longer than a life. Correct it, or give --follow-up-unit"
        rows.refuse(days > _LONGEST, self.column, too_long)
        self._rows += len(rows)
        self._blanks += days.null_count()
        return days.cast(pl.String).alias("unit")

    def of_first_rows(self, labels: pl.DataFrame, job: Job) -> pl.DataFrame:
        """Return each patient's first label. A later row's follow-up may count from that row or from the first."""
        labels = labels.with_columns(pl.when(pl.col("unit").is_not_null()).then(pl.col("numeric_value", "text_value")))
        if not self._rows:
            return labels
        is_first = pl.col("time") == pl.col("time").min().over("subject_id")
        return job.keep(labels, is_first, "labels of a patient's later rows, since follow-up begins at the first")

    def conclude(self, where: str) -> list[str]:
        """Return remarks on how the column was read."""
        if not self._rows:
            return []
        if self._blanks == self._rows:
            raise ClinmmError(f"{where}: the column {self.column} is empty. Name another with --follow-up.")
        other = "" if self._unit else " If it is not, give --follow-up-unit."
        blanks = f"{self._blanks:,} rows have no label, as their {self.column} is blank."
        return [
            f"The follow-up, {self.column}, is read in {self._unit or 'days'}.{other}",
            *[blanks] * bool(self._blanks),
        ]


def _unit_in(text: str, pattern: str) -> str | None:
    return next((unit for unit, (names, _) in _UNITS.items() if re.search(pattern.format(names), text)), None)
