"""Merging the codes in a table of measurements that differ only in letter case or spacing."""

import unicodedata
from collections import Counter

import polars as pl

from clinmm.data.importers.header import column_name
from clinmm.data.importers.job import Job
from clinmm.data.importers.rows import MISSING, Rows

_COMMONEST = 300
"""How many codes a recipe spells, beside those that its file spelled in several ways."""


class CodeSpellings:
    """Gives each code one spelling: its commonest in a new recipe, or else the one that the recipe has, if any."""

    def __init__(self, job: Job) -> None:
        self._job, self._is_new = job, not job.recipe.path
        self._usual = {column_name(code): code for code in job.recipe.codes}
        self._counts = Counter[str]()

    def read(self, rows: Rows, column: str) -> pl.Series:
        """The column's codes, respelled. `NA` is kept as a code, since it is sodium."""
        codes = rows.table[column] if rows.table[column].dtype == pl.String else rows.text(column)
        changes: dict[str, str | None] = {}
        counts = codes.drop_nulls().rename("code").value_counts().sort("count", "code", descending=True)
        for code, count in counts.rows():
            if code in MISSING and code.lower() != "na":
                changes[code] = None
                continue
            self._counts[code] += count
            composed = unicodedata.normalize("NFC", code)  # macOS stores an accent apart from its letter.
            usual = (self._usual.setdefault if self._is_new else self._usual.get)(column_name(code), composed)
            if usual != code:
                changes[code] = usual
        return codes.replace(changes) if changes else codes

    def conclude(self) -> None:
        """Record the spellings in a new recipe, or remark on the codes that an earlier one left apart."""
        ways = Counter(map(column_name, self._counts))
        several = [key for key, count in ways.items() if count > 1]
        if self._is_new:
            common = [column_name(code) for code, _ in self._counts.most_common(_COMMONEST)]
            self._job.recipe.codes = sorted({self._usual[key] for key in (*common, *several)})
        elif apart := sorted(key for key in several if key not in self._usual):
            self._job.remarks.append(
                f"{len(apart):,} codes that the recipe does not spell, such as {apart[0]}, come in several letter "
                "cases, and were kept apart. --new-recipe would join them."
            )
