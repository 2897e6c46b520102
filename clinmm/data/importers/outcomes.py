"""A plain table's label, as yes or no, as classes, or as a number. All of its rows together settle which."""

from collections import Counter
from collections.abc import Collection, Sequence

import polars as pl

from clinmm.data.importers.cells import category
from clinmm.data.importers.rows import Rows
from clinmm.errors import ClinmmError
from clinmm.study.task import MOST_CLASSES

_MOST_REMEMBERED = 1000
_YES = {"1", "TRUE", "T", "YES", "Y", "POSITIVE"}
_NO = {"0", "FALSE", "F", "NO", "N", "NEGATIVE"}


class Outcomes:
    def __init__(self, column: str, positive: Sequence[str]) -> None:
        self.column, self._seen = column, Counter[str]()
        self._positive = set(category(pl.Series(positive, dtype=pl.String).str.strip_chars()))
        self._odd_cell = ""
        """The first that is neither yes nor no."""
        self._cells, self._numbers, self._first_word, self._has_marks = 0, 0, "", False

    def read(self, rows: Rows) -> pl.DataFrame:
        cells = category(rows.text(self.column))
        counts = cells.drop_nulls().rename("cell").value_counts(sort=True)
        self._cells += cells.count()
        self._seen.update(dict(counts.head(_MOST_REMEMBERED).iter_rows()))
        if not self._odd_cell and (odd := ~cells.is_in(_YES | _NO)).any():
            self._odd_cell = rows.cell(odd, self.column)
        if self._positive:
            return cells.to_frame("text_value")
        numbers = rows.number(self.column, strict=False)
        self._numbers += numbers.count()
        self._has_marks |= bool((numbers.is_not_null() & cells.cast(pl.Float64, strict=False).is_null()).any())
        if not self._first_word and (words := cells.is_not_null() & numbers.is_null()).any():
            self._first_word = rows.cell(words, self.column)
        return pl.DataFrame({"numeric_value": numbers, "text_value": cells})

    @property
    def _is_number(self) -> bool:
        """A few plain numbers stay classes, which a regression reads too. `2,5` and `> 30` it could not."""
        is_varied = len(self._seen) > MOST_CLASSES or self._has_marks
        return is_varied and self._numbers > 0.98 * self._cells

    def settled(self, labels: pl.DataFrame) -> pl.DataFrame:
        """Once all rows are read: `numeric_value` is 1 or 0, or `text_value` is the class, or a number has both."""
        if self._is_number:
            return labels
        if not (positive := _alike(self._positive) or (not self._odd_cell and _YES)):
            return labels.with_columns(numeric_value=pl.lit(None, pl.Float32))
        is_positive = pl.col("text_value").is_in(positive)
        return labels.with_columns(numeric_value=is_positive.cast(pl.Float32), text_value=pl.lit(None, pl.String))

    def conclude(self, where: str) -> str:
        """What was done with the values, if they made a label at all."""
        seen = self._seen
        if not seen:
            raise ClinmmError(f"{where}: the column {self.column} is empty. Name another with --label.")
        if absent := [value for value in self._positive if not _alike({value}) & set(seen)]:
            raise ClinmmError(
                f"{where}: no {self.column} is {absent[0]}. Give --positive one of: {self._listed(seen)}."
            )
        if self._positive:
            return f"Labelled as without the outcome: {self._listed(set(seen) - _alike(self._positive))}."
        if not self._odd_cell:
            return ""
        if self._is_number and self._first_word:
            raise ClinmmError(f"{self._first_word} is not a number. Correct it, or leave the cell empty.")
        if self._is_number:
            return f"{self.column} is a number, for a regression. For a yes-or-no outcome, name it with --positive."
        if sum(seen[value] for value in _YES | _NO) > 0.98 * seen.total():
            raise ClinmmError(f"{self._odd_cell} is neither yes nor no. Correct it, or add --positive.")
        if not 2 < len(seen) <= MOST_CLASSES:
            raise ClinmmError(f"{where}: {self.column} is {self._listed(seen)}. Name the outcome with --positive.")
        return f"{self.column} has classes: {self._listed(seen)}. For a yes-or-no outcome, name it with --positive."

    def _listed(self, values: Collection[str]) -> str:
        common = [f"{value} ({count:,})" for value, count in self._seen.most_common() if value in values]
        return ", ".join(common[:12]) + (f" and {len(common) - 12:,} more" if len(common) > 12 else "") or "none"


def _alike(values: set[str]) -> set[str]:
    """With the other words for yes, or for no. A single letter may be another word's."""
    return values.union(*(group for group in (_YES, _NO) if values & group - {"T", "F", "N", "Y"}))
