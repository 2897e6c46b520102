"""Parsing one file's numbers and dates, in a notation that is inferred from its first rows and kept in the recipe."""

import datetime
from collections.abc import Sequence
from functools import cached_property

import polars as pl

from clinmm.data.importers.numbers import OTHER, SIGNS, count_marks, readings
from clinmm.data.importers.options import DateOrder, DecimalMark
from clinmm.data.importers.recipe import FileFormat
from clinmm.data.importers.times import parse_times


class CellParser:
    """Parses cells by a `format`. If that `is_new`, it is inferred from the `head` and each column's first batch.

    Where the file `has_types`, as Parquet and spreadsheets do, a point is always a decimal point.
    """

    def __init__(
        self,
        format: FileFormat | None = None,
        head: Sequence[str] = (),
        *,
        is_new: bool = True,
        has_types: bool = False,
    ) -> None:
        self.format, self.is_new, self._has_types = format or FileFormat(), is_new, has_types
        self._head = pl.Series(head, dtype=pl.String)
        self._head_marks = count_marks(readings(self._head))[0]
        self._numbers_seen: set[str] = set()
        self._times_seen: set[str] = set()
        if is_new and not has_types and self._head_marks["comma"] > self._head_marks["point"]:
            self.format.decimal = "comma"

    def numbers(self, column: str, texts: pl.Series, asked: DecimalMark | None) -> tuple[pl.Series, pl.Series]:
        """The numbers, and whether each is ambiguous. A decimal mark that was `asked` for holds in every column."""
        mark = asked or (OTHER[self.format.decimal] if column in self.format.other_decimal else self.format.decimal)
        numbers = texts.cast(pl.Float64, strict=False)
        ambiguous = numbers.is_null() & False
        if mark == "comma" or numbers.count() < texts.count():
            table = readings(texts)
            decided = dict.fromkeys(SIGNS, asked) if asked else self._decide(column, table, mark)
            either = pl.coalesce("point", "comma", pl.col("text").cast(pl.Float64, strict=False))
            read = pl.when((pl.col("point") == pl.col("comma")).fill_null(True)).then(either)
            if self._has_types:
                decided["point"] = "point"
            for written, decimal in decided.items():
                read = read.when(pl.col("text").str.contains(SIGNS[written], literal=True)).then(decimal)  # type: ignore[assignment]
            table = table.with_columns(number=read)
            numbers = texts.replace_strict(table["text"], table["number"], default=None, return_dtype=pl.Float64)
            ambiguous = texts.is_in(table.filter(pl.col("number").is_null()).drop_nulls("point")["text"].implode())
        numbers = pl.select(pl.when(numbers.is_finite()).then(numbers)).to_series()
        if numbers.count():
            self._numbers_seen.add(column)
        return numbers, ambiguous

    def _decide(self, column: str, table: pl.DataFrame, mark: DecimalMark) -> dict[DecimalMark, DecimalMark]:
        """The decimal mark by which to read 1.250, and 1,250, where that is known. The format records what is new."""
        clear, unclear = count_marks(table)
        is_first = self.is_new and column not in self._numbers_seen
        is_mixed = table["text"].str.contains(SIGNS[OTHER[mark]], literal=True).any()
        if is_mixed and is_first and clear[OTHER[mark]] > clear[mark]:
            mark = OTHER[mark]
            self.format.other_decimal.append(column)
        other, own = OTHER[mark], clear[mark] + unclear[mark]
        if is_mixed and (clear[other] > own or (is_first and clear[other] == clear[mark] > 0)):
            return {}  # The column as a whole belies its mark.
        # One odd cell is not enough to show that the other mark separates thousands.
        has_points = self._has_types or self._head_marks["point"] > min(clear["point"], 1)
        shown = mark == "point" and has_points and not self._head_marks["comma"]
        clearly_own = table["text"].filter(table[other].is_null() & table[mark].is_not_null())
        shown |= clearly_own.str.contains(SIGNS[other], literal=True).any()
        shown |= clear[mark] > 0 and own > unclear[other]
        if shown and unclear[other] and not clear[other] and column not in self.format.thousands:
            self.format.thousands.append(column)
        return dict.fromkeys(SIGNS if column in self.format.thousands else [mark], mark)

    def times(self, texts: pl.Series, asked: DateOrder | None) -> tuple[pl.DataFrame, set[DateOrder]]:
        """The result of `parse_times`, and the orders of day and month that the option, recipe or file gives."""
        known = asked or self.format.dates
        parsed, orders = parse_times(texts, {known} if known else self._head_orders)
        if not known and len(orders) == 1:
            (self.format.dates,) = orders
        return parsed, orders

    @cached_property
    def _head_orders(self) -> set[DateOrder]:
        return parse_times(self._head, set())[1]

    def is_timed(self, column: str, times: pl.Series) -> bool:
        """Whether the column has times of day: at least half of its first times are not midnight."""
        if self.is_new and column not in self._times_seen and times.count():
            self._times_seen.add(column)
            if 2 * (times.dt.time() != datetime.time()).sum() >= times.count():
                self.format.timed.append(column)
        return column in self.format.timed
