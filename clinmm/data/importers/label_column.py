"""Reading a plain table's label as yes or no, as a date, as classes or as a number. The recipe says which."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property

import polars as pl

from clinmm.data.importers.cells import category
from clinmm.data.importers.column_roles import Columns
from clinmm.data.importers.recipe import Label, Recipe
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.time_column import like_dates
from clinmm.runtime.errors import ClinmmError
from clinmm.study.spellings import NO, YES, plain
from clinmm.study.task import MOST_CLASSES
from clinmm.study.words import listed

_MOST_REMEMBERED = 1000
_YES = {"1", "TRUE", "T", "YES", "Y", "POSITIVE"}
_NO = {"0", "FALSE", "F", "NO", "N", "NEGATIVE"}
NO_ANSWER = (
    r"^(U|UN|UK|UNK|UNKN|N/?K|K\.? ?A\.?|N\.?S\.?P\.?|N[./]?D|DK|TBD|LTFU|LFU|\W+)$"
    r"|UNKNOWN|UNSURE|UNCERTAIN|UNCLEAR|UNDETERMINED|MISSING|REFUSED|DECLINED|INAPPLICABLE|^N[./]A\.?$"
    r"|\b(NOT|DON.?T) (KNOWN?|AVAILABLE|APPLICABLE|RECORDED|REPORTED|DOCUMENTED|DONE|ASSESSED|STATED|SURE)\b"
    r"|\bNOT (ASKED|ANSWERED|MEASURED|TESTED|COLLECTED|PERFORMED)\b|\bNO (ANSWER|INFORMATION)"
    r"|\bNO DATA|\bPENDING|\bLOST\b|WITHDR[AE]W"
    r"|UNBEKANNT|KEINE ANGABE|NICHT BEKANNT|FEHLEND|MANQUANT|NON RENSEIGN|SIN DATOS|NO CONSTA|NON NOTO"
    r"|INCONNU|DESCONOCID|DESCONHECID|IGNORADO|SCONOSCIUT|ONBEKEND|UKENDT|OKÄND"
)
_NO_ANSWER_NUMBERS = {"9", "99", "999", "9999", "77", "88", "98", "777", "888", "998", "-1", "-7", "-8", "-9"}
_NO_ANSWER_NUMBERS |= {"-88", "-99", "-999", "-9999"}
_PLACEHOLDER = r"^(0000|1899|1900|9999)([-/.]|\d{4}$)|[-/. ](0000|1899|1900|9999)( |$)"
"""Dates that databases write for "none"."""
_DATE, _UNKNOWN = "a date", "no label"
"""These stand for cells. No cell's own text is in lower case."""


class LabelColumn:
    """Infers the kind of a label column and encodes its values. Every batch is `read` before any is `encoded`."""

    def __init__(self, columns: Columns, recipe: Recipe) -> None:
        self.column, self._recipe, self._is_new = str(columns.label), recipe, recipe.label is None
        self._positive, self._unknown, self._known = map(_cleaned, (columns.positive, columns.unknown, columns.known))
        self._competing = _cleaned(columns.competing)
        self._is_followed = bool(columns.follow_up)
        self._rivals = Counter[str]()
        if twice := self._unknown & (self._positive | self._known) or self._competing & (
            self._positive | self._unknown
        ):
            raise ClinmmError(f"Two options name the label's value {min(twice)}. Give it to one of them.")
        self._seen = Counter[str]()
        self._words = Counter[str]()
        self._places: dict[str, str] = {}
        self._cells, self._numbers, self._unknowns, self._has_marks = 0, 0, 0, False

    def read(self, rows: Rows) -> pl.DataFrame:
        """Count the batch's labels, and return each as a provisional `numeric_value` and `text_value`."""
        if self.column not in rows.table:
            return pl.select(numeric_value=pl.lit(None, pl.Float64), text_value=pl.repeat(_UNKNOWN, len(rows)))
        written = category(rows.table[self.column].cast(pl.String))
        cells = category(rows.text(self.column))
        is_unknown = (written.is_in({*self._unknown, "?"}) | cells.is_in(self._unknown)).fill_null(False)
        is_date = like_dates(rows, self.column, day_numbers=True) & ~cells.str.contains(_PLACEHOLDER)
        cells = cells.set(is_date.fill_null(False), _DATE).set(is_unknown, None)
        rivals = cells.set(~cells.is_in(self._competing).fill_null(False), None)
        self._rivals.update(rivals.drop_nulls())
        cells = cells.set(rivals.is_not_null(), None)
        numbers = pl.Series(dtype=pl.Float64).clear(len(rows))
        if not self._positive and rows.table[self.column].dtype != pl.Boolean:
            numbers = rows.number(self.column, strict=False).set(cells.is_null() | (cells == _DATE), None)
        self._cells += cells.count()
        self._numbers += numbers.count()
        self._unknowns += int(is_unknown.sum())
        self._has_marks |= bool((numbers.is_not_null() & cells.cast(pl.Float64, strict=False).is_null()).any())
        for counts, some in ((self._seen, cells), (self._words, cells.filter(numbers.is_null()))):
            counts.update(dict(some.drop_nulls().rename("cell").value_counts(sort=True).head(_MOST_REMEMBERED).rows()))
        unplaced = [value for value in (*self._words, *self._seen) if value not in self._places]
        for value in sorted(unplaced, key=_is_no_answer, reverse=True)[:MOST_CLASSES]:
            if len(self._places) < _MOST_REMEMBERED and (cells == value).any():
                self._places[value] = rows.locate(cells == value, self.column)
        return pl.DataFrame({"numeric_value": numbers, "text_value": cells.set(is_unknown, _UNKNOWN).fill_null(rivals)})

    @cached_property
    def _label(self) -> Label:
        """The kind of label: the recipe's, or else one inferred from all rows."""
        if self._recipe.label:
            return self._recipe.label
        seen, answered = self._seen, sum(self._seen[value] for value in _YES | _NO)
        if seen[_DATE] > max(seen.values(), default=0) / 2 or seen[_DATE] > 1:
            return Label(kind="date")
        if self._competing and not self._positive and len(rest := set(seen) - _NO) == 1 < len(seen) and rest - _YES:
            self._positive = rest - self._maybe_unknown  # Nothing else is left to be the outcome.
            self._recipe.options.positive = sorted(self._positive)
        if self._positive:
            negative = sorted(set(seen) - _with_synonyms(self._positive))
            return Label(kind="yes or no", values=negative if len(negative) <= MOST_CLASSES else None)
        # A few plain numbers stay classes, which a regression reads too. `2,5` and `> 30` it could not.
        if (len(seen) > MOST_CLASSES or self._has_marks) and self._numbers > 0.9 * self._cells:
            return Label(kind="number")
        is_asked = set(seen) - self._known - self._maybe_unknown <= _YES | _NO or answered > 0.98 * self._cells
        if is_asked and not self._known & set(seen):
            return Label(kind="yes or no")
        return Label(kind="classes", values=sorted(seen))

    @cached_property
    def _maybe_unknown(self) -> set[str]:
        """The values that look like codes for "not known": such a word, or such a number far from the others."""
        values = pl.Series(list(self._seen), dtype=pl.String)
        found = set(values.filter(values.str.contains(NO_ANSWER)))
        answers = {value: plain(value) for value in values if value.isalpha()}
        if YES & {*answers.values()} and NO & {*answers.values()}:  # In any language.
            found |= {value for value in values if answers.get(value) not in YES | NO} - _YES - _NO
        usual = values.filter(~values.is_in(_NO_ANSWER_NUMBERS)).cast(pl.Float64, strict=False).drop_nulls().to_list()
        if len(usual) > 1 or (len(usual) == 1 and usual[0] in (0, 1) and "-1" not in self._seen):
            codes = _NO_ANSWER_NUMBERS & set(values)
            found |= {code for code in codes if int(code) < 0 <= min(usual) or int(code) > 1.4 * max(usual) >= 0}
        return found - self._known - _with_synonyms(self._positive) - {_DATE}

    def encoded(self, labels: pl.DataFrame, *, is_long: bool) -> pl.DataFrame:
        """The labels as stored: 1 or 0 in `numeric_value`, a class in `text_value`, or a number in both.

        A competing event is a 2, with its name.
        """
        cell, kind = pl.col("text_value"), self._label.kind
        known = pl.when(cell != _UNKNOWN).then(cell)
        if kind == "number":
            return labels.with_columns(text_value=known)
        if kind == "classes":
            return labels.with_columns(numeric_value=pl.lit(None, pl.Float32), text_value=known)
        positive = _with_synonyms(self._positive)
        outcome = known.is_in({*positive, _DATE} if kind == "date" else positive or _YES)
        if kind == "date":  # Where each row is a measurement, a patient's date need not be on all of them.
            is_blank = cell.is_null().all().over("subject_id") if is_long else cell.is_null()
            outcome = pl.when(is_blank).then(False).otherwise(outcome)
        competes = cell.is_in(self._competing)
        number = pl.when(competes).then(2).otherwise(outcome.cast(pl.Float32))
        return labels.with_columns(numeric_value=number.cast(pl.Float32), text_value=pl.when(competes).then(cell))

    def conclude(self, where: str) -> list[str]:
        """Raise if the meaning of any value is unclear, and otherwise return remarks on how they were read."""
        seen, label = self._seen, self._label
        if self._is_new and not seen:
            raise ClinmmError(f"{where}: the column {self.column} is empty. Name another with --label.")
        if self._is_new and (absent := [value for value in self._positive if not _with_synonyms({value}) & set(seen)]):
            raise ClinmmError(
                f"{where}: no {self.column} is {absent[0]}. Give --positive one of: {self._with_counts(seen)}."
            )
        if self._is_new and (absent := sorted(self._competing - set(self._rivals))):
            raise ClinmmError(
                f"{where}: no {self.column} is {absent[0]}. Give --competing one of: {self._with_counts(seen)}."
            )
        if unexplained := self._unexplained():
            raise self._error_about(unexplained, where)
        may_be_reversed = not self._positive and "cens" in self.column
        if self._is_followed and (label.kind in ("classes", "number") or may_be_reversed):
            raise ClinmmError(
                f"{where}: {self.column} is {self._with_counts(seen)}. Name the outcome with --positive, and any event "
                "that rules it out with --competing. The other values then mean that follow-up ended with no event."
            )
        if self._is_new and label.kind == "classes" and not 2 < len(seen) <= MOST_CLASSES:
            raise ClinmmError(f"{where}: {self.column} is {self._with_counts(seen)}. Name the outcome with --positive.")
        self._recipe.label = label
        remarks = [f"{self._unknowns:,} rows have no label, as their {self.column} is unknown."] * bool(self._unknowns)
        advice = "For a yes-or-no outcome, name it with --positive."
        if label.kind == "number":
            remarks.append(f"{self.column} is a number, for a regression. {advice}")
        elif label.kind == "classes" and seen:
            remarks.append(f"{self.column} has classes: {self._with_counts(seen)}. {advice}")
        elif self._positive and seen:
            negative = set(seen) - _with_synonyms(self._positive) - {_DATE}
            meaning = "censored" if self._is_followed else "without the outcome"
            remarks.append(f"Labelled as {meaning}: {self._with_counts(negative)}.")
        if self._rivals:
            remarks.append(f"{self._rivals.total():,} rows have a competing event.")
        return remarks

    def _unexplained(self) -> set[str]:
        label, values = self._label, set(self._seen) - _with_synonyms(self._positive)
        if label.kind == "number":
            return self._maybe_unknown | set(self._words)
        values -= self._known
        if label.kind == "date":
            return values - _NO - {_DATE}
        if label.kind == "yes or no" and not self._positive:
            return values - _YES - _NO
        if self._is_new or label.values is None:
            return self._maybe_unknown
        new = values - _with_synonyms(set(label.values))
        return new & (self._maybe_unknown | set(self._words)) if label.kind == "classes" else new

    def _error_about(self, values: set[str], where: str) -> ClinmmError:
        """The error that names the first row of the commonest of these values, and the options to explain them."""
        ranked = sorted(values, key=lambda value: (-self._seen[value], value))[:12]
        first, kind = ranked[0], self._label.kind

        def as_options(option: str, values: Iterable[str] = ranked) -> str:
            return " ".join(f"{option} {shlex.quote(value)}" for value in values)

        place = self._places.get(first, f"{where}, column {self.column}: {first!r}")
        cause = {"date": "is not a date", "number": "is not a number"}.get(kind, "is not in the recipe")
        if kind in ("yes or no", "classes") and (self._is_new or not self._label.values):
            cause = "is neither yes nor no"
        if first in self._maybe_unknown and _is_no_answer(first):
            cause = "may be a code for an unknown outcome"
        lines = [f"{place} {cause}. The label's values are {self._with_counts(self._seen)}."]
        if _DATE in values:
            return ClinmmError(f"{lines[0]} Correct it, or leave the cell empty.")
        lines.append(f"If those rows should have no label, add: {as_options('--unknown')}")
        if kind == "date" or self._positive:
            meaning = "censored, as those lost to follow-up are" if self._is_followed else "without the outcome"
            lines.append(f"If they are {meaning}, add: {as_options('--known')}")
            lines.append(f"If they have it, give: {as_options('--positive', [*sorted(self._positive), *ranked])}")
        elif not (kind == "number" and first in self._words):
            lines.append(f"If it is a real {'value' if kind == 'number' else 'class'}, add: {as_options('--known')}")
        return ClinmmError("\n".join(lines))

    def _with_counts(self, values: Collection[str]) -> str:
        common = [f"{value} ({count:,})" for value, count in self._seen.most_common() if value in values]
        return listed(common, 12) or "none"


def _is_no_answer(value: str) -> bool:
    return value in _NO_ANSWER_NUMBERS or bool(re.search(NO_ANSWER, value))


def _cleaned(values: Iterable[str]) -> set[str]:
    return set(category(pl.Series(list(values), dtype=pl.String).str.strip_chars()))


def _with_synonyms(values: set[str]) -> set[str]:
    """The values with the other words for yes, or for no. A single letter has none: it may mean something else."""
    return values.union(*(group for group in (_YES, _NO) if values & group - {"T", "F", "N", "Y"}))
