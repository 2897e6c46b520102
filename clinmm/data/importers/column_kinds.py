"""Inferring from a table's first rows whether each column holds numbers, categories, words or dates."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from clinmm.data.importers import cells
from clinmm.data.importers.column_roles import IDENTIFIER, PATIENT_ID, Columns
from clinmm.data.importers.header import words
from clinmm.data.importers.job import Job
from clinmm.data.importers.personal_data import personal_kind
from clinmm.data.importers.recipe import KINDS, NOT_READ
from clinmm.data.importers.rows import NO_NUMBER, Rows
from clinmm.data.importers.time_column import is_dated, is_named_a_date
from clinmm.runtime.errors import ClinmmError

_MOST_LEVELS = 12
_NO_RESULT = [*NO_NUMBER, "nd", "n/d", "n.d.", "not done", "not measured", "not available", "not known", "unk", "n/k"]
_NEVER_NUMBERS = "race|ethnicity|ethnic group|marital status|blood group"
_RANGE = r"^\d+ ?([-/\u2013]|to|or) ?\d+$|^\d+ ?\+$"


class ColumnKinds:
    """Keeps the recipe's `columns`. A new recipe infers each kind from the first batch where the column has values."""

    def __init__(self, job: Job) -> None:
        self._job, self._kinds = job, job.recipe.columns
        self._is_new, self._met = not job.recipe.path, dict[str, None]()
        self._chosen_in: dict[str, Path] = {}

    def is_open(self, column: str) -> bool:
        """Whether the column's kind is still to be inferred."""
        return self._is_new and column not in self._chosen_in

    def of(self, rows: Rows, free: Sequence[str], columns: Columns, *, has_dates: bool) -> dict[str, str]:
        """The kind of each column that is read, among the `free` ones, which have no role such as id or label."""
        self._met |= dict.fromkeys(free)
        self._kinds |= {column: "category" for column in free if column in columns.category}
        for column in free if self._is_new else ():
            if column in columns.category or self._chosen_in.get(column) == rows.path:
                continue
            if self.is_open(column):
                self._kinds[column] = _kind_of(rows, column, columns, has_dates=has_dates)
            elif self._kinds[column] in ("number", "words"):
                self._compare(rows, column)
            if _has_results(rows, column):
                self._chosen_in[column] = rows.path
        return {column: self._kinds[column] for column in free if self._kinds.get(column) in KINDS}

    def _compare(self, rows: Rows, column: str) -> None:
        """Reconcile a column's kind with its values in another file, without changing what was already read."""
        kind = _kind_of_values(rows, column)
        if self._kinds[column] == "words" and kind == "number" and _has_results(rows, column):
            self._kinds[column] = kind
        elif self._kinds[column] == "number" and kind == "category":
            raise ClinmmError(
                f"{rows.path}: {column} holds categories, but in {self._chosen_in[column]} it holds numbers. "
                f"If those are categories too, add: --category {shlex.quote(column)}"
            )

    def conclude(self, where: str) -> None:
        """Raise if a column that the recipe reads was absent, and tell the user of those that it does not know."""
        options = self._job.recipe.options
        named = {*options.exclude, options.label, options.site_by}
        for column in named.intersection(self._kinds):
            del self._kinds[str(column)]
        if absent := [column for column, kind in self._kinds.items() if kind in KINDS and column not in self._met]:
            excluding = " ".join(f"--exclude {shlex.quote(column)}" for column in absent)
            raise ClinmmError(f"{where}: lacks columns that the recipe reads. To do without them, add: {excluding}")
        if new := [column for column in self._met if column not in self._kinds]:
            self._job.remarks.append(
                f"Columns not read, as the recipe does not have them: {', '.join(new)}. --new-recipe would read them."
            )


def _kind_of(rows: Rows, column: str, columns: Columns, *, has_dates: bool) -> str:
    """The column's entry in the recipe. An empty column is judged by its name."""
    texts = rows.text(column)
    people = rows.text(columns.subject) if columns.subject else pl.int_range(len(rows), eager=True)
    filled = pl.DataFrame({"who": people, "what": texts}).drop_nulls()
    patients = filled["who"].n_unique()
    is_date = is_dated(rows, column) if len(filled) else is_named_a_date(column)
    if not is_date and (held := personal_kind(column, filled["what"], patients)):
        return NOT_READ + held
    if _is_identifier(column, filled["what"]):
        return f"{NOT_READ}they only name or number the rows or the patients"
    if is_date and not has_dates:
        return f"{NOT_READ}dates, and --time names no column of dates"
    if columns.code and filled.n_unique() > 1.5 * patients:
        return f"{NOT_READ}they do not hold one fact about each patient"
    if is_date:
        return "date"
    is_coded = cells.is_coded(column) or column in rows.job.recipe.labelled
    kind = "category" if is_coded else _kind_of_values(rows, column)
    return "category" if kind == "number" and re.fullmatch(_NEVER_NUMBERS, words(column)) else kind


def _has_results(rows: Rows, column: str) -> bool:
    """Whether any cell says more than that there is no result."""
    return not rows.text(column).drop_nulls().unique().str.to_lowercase().is_in(_NO_RESULT).all()


def _kind_of_values(rows: Rows, column: str) -> str:
    """Whether the column holds numbers, words or categories.

    Numbers among words are levels of one category, as in `1/2, 3, 4, 5/6`, unless they are many or the words are few.
    """
    counts = rows.text(column).drop_nulls().rename("text").value_counts()
    counts = counts.filter(~pl.col("text").str.to_lowercase().is_in(_NO_RESULT))
    # Whether a cell is a number does not depend on the decimal mark, so these rows leave that unsettled.
    distinct = Rows(rows.path, counts.select(pl.col("text").alias(column)), Job(decimal="point"))
    counts = counts.with_columns(number=cells.values(distinct, column, column)["numeric_value"])
    numbers, others = counts.drop_nulls("number"), counts.filter(pl.col("number").is_null())
    if numbers.is_empty():
        return "words" if len(others) else "number"
    if len(numbers) > _MOST_LEVELS:
        return "category" if others["text"].str.contains(r"^[A-Za-z]\d").sum() > _MOST_LEVELS else "number"
    if len(numbers) > 1 and numbers["text"].str.contains("^[<>≤≥]").all():
        return "category"
    are_levels = (numbers["number"] % 1 == 0).all() or numbers["count"].sum() >= 2 * len(numbers)
    ranges = others.filter(pl.col("text").str.contains(_RANGE))["count"].sum()
    are_many = ranges > 1 or others["count"].sum() > max(1, counts["count"].sum() / 50)
    return "category" if are_levels and are_many else "number"


def _is_identifier(column: str, texts: pl.Series) -> bool:
    """Whether the column numbers or names the rows or the patients, by its name and by how seldom a value repeats."""
    if column == "unnamed 1" or re.fullmatch(PATIENT_ID, words(column)):
        return True
    is_measure = texts.str.contains(r"^\d*[.,]\d*[1-9]").any()
    is_distinct = texts.n_unique() > max(0.9 * len(texts), 3)
    return bool(re.fullmatch(IDENTIFIER, words(column))) and is_distinct and not is_measure
