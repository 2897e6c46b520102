"""Parsing one file's numbers and dates, in a notation that is inferred from its first rows and kept in the recipe."""

import datetime
from collections.abc import Sequence
from functools import cached_property

import polars as pl

from clinmm.data.importers.numbers import OTHER, SIGNS, MarkCounts, parse_numbers
from clinmm.data.importers.recipe import DateOrder, DecimalMark, FileFormat
from clinmm.data.importers.times import date_orders, parse_times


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
        self._head_marks = MarkCounts.of(self._head).clear
        self._numbers_seen: set[str] = set()
        self._times_seen: set[str] = set()
        if is_new and not has_types and self._head_marks["comma"] > self._head_marks["point"]:
            self.format.decimal = "comma"

    def numbers(self, column: str, texts: pl.Series, asked: DecimalMark | None) -> tuple[pl.Series, pl.Series]:
        """The numbers, and whether each is ambiguous. A decimal mark that was `asked` for holds in every column."""
        if asked:
            return parse_numbers(texts, self._is_decimal(asked, has_thousands=True))
        format = self.format
        mark = OTHER[format.decimal] if column in format.other_decimal else format.decimal
        is_first = self.is_new and column not in self._numbers_seen
        seen = MarkCounts.of(texts) if texts.str.contains(SIGNS[OTHER[mark]], literal=True).any() else None
        if seen and is_first and seen.clear[OTHER[mark]] > seen.clear[mark]:
            mark = OTHER[mark]
            format.other_decimal.append(column)
        if seen and column not in format.thousands and self._shows_thousands(seen, mark):
            format.thousands.append(column)
        is_decimal = self._is_decimal(mark, has_thousands=column in format.thousands)
        if seen and (seen.clear[OTHER[mark]] > seen.count(mark) or (is_first and seen.is_tied)):
            is_decimal = {"point": True} if self._has_types else {}  # The column as a whole belies its mark.
        numbers, ambiguous = parse_numbers(texts, is_decimal)
        if numbers.count():
            self._numbers_seen.add(column)
        return numbers, ambiguous

    def _is_decimal(self, mark: DecimalMark, *, has_thousands: bool) -> dict[DecimalMark, bool]:
        is_decimal = {mark: True} | ({OTHER[mark]: False} if has_thousands else {})
        return is_decimal | {"point": True} if self._has_types else is_decimal

    def _shows_thousands(self, seen: MarkCounts, mark: DecimalMark) -> bool:
        """Whether the other mark, as in 1,250, separates thousands. One odd cell is not enough to show that."""
        other = OTHER[mark]
        if not seen.unclear[other] or seen.clear[other]:
            return False
        has_points = self._has_types or self._head_marks["point"] > min(seen.clear["point"], 1)
        if mark == "point" and has_points and not self._head_marks["comma"]:
            return True
        return seen.has_separators or (seen.clear[mark] > 0 and seen.count(mark) > seen.unclear[other])

    def times(self, texts: pl.Series, asked: DateOrder | None) -> tuple[pl.DataFrame, set[DateOrder]]:
        """The result of `parse_times`, and the orders of day and month that the option, recipe or file gives."""
        known = asked or self.format.dates
        orders = {known} if known else set(self._head_orders)
        parsed = parse_times(texts, orders)
        if not known and len(orders) == 1:
            (self.format.dates,) = orders
        return parsed, orders

    @cached_property
    def _head_orders(self) -> set[DateOrder]:
        return date_orders(self._head)

    def is_timed(self, column: str, times: pl.Series) -> bool:
        """Whether the column has times of day: at least half of its first times are not midnight."""
        if self.is_new and column not in self._times_seen and times.count():
            self._times_seen.add(column)
            if 2 * (times.dt.time() != datetime.time()).sum() >= times.count():
                self.format.timed.append(column)
        return column in self.format.timed
