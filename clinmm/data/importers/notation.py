"""How one file writes numbers and dates. It is settled from the first rows of each column, and kept in the recipe."""

import datetime
from collections.abc import Sequence
from functools import cached_property

import polars as pl

from clinmm.data.importers.numbers import OTHER, SIGNS, Marks, parse_numbers
from clinmm.data.importers.recipe import FileFormat, Mark, Order
from clinmm.data.importers.times import date_orders, parse_times


class Notation:
    """Reads cells by `format`. If that `is_new` it is filled in, from the file's `head` and each column's first batch.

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
        self._proofs = Marks.of(self._head).proved
        self._numbers_seen: set[str] = set()
        self._times_seen: set[str] = set()
        if is_new and not has_types and self._proofs["comma"] > self._proofs["point"]:
            self.format.decimal = "comma"

    def numbers(self, column: str, texts: pl.Series, asked: Mark | None) -> tuple[pl.Series, pl.Series]:
        """As `parse_numbers`. A mark that was `asked` for holds in every column, and the other is a separator."""
        if asked:
            return parse_numbers(texts, self._meanings(asked, has_thousands=True))
        format = self.format
        mark = OTHER[format.decimal] if column in format.other_decimal else format.decimal
        is_first = self.is_new and column not in self._numbers_seen
        seen = Marks.of(texts) if texts.str.contains(SIGNS[OTHER[mark]], literal=True).any() else None
        if seen and is_first and seen.proved[OTHER[mark]] > seen.proved[mark]:
            mark = OTHER[mark]
            format.other_decimal.append(column)
        if seen and column not in format.thousands and self._shows_thousands(seen, mark):
            format.thousands.append(column)
        meanings = self._meanings(mark, has_thousands=column in format.thousands)
        if seen and (seen.proved[OTHER[mark]] > seen.count(mark) or (is_first and seen.is_tied)):
            meanings = {"point": True} if self._has_types else {}  # The column as a whole belies its mark.
        numbers, ambiguous = parse_numbers(texts, meanings)
        if numbers.count():
            self._numbers_seen.add(column)
        return numbers, ambiguous

    def _meanings(self, mark: Mark, *, has_thousands: bool) -> dict[Mark, bool]:
        meanings = {mark: True} | ({OTHER[mark]: False} if has_thousands else {})
        return meanings | {"point": True} if self._has_types else meanings

    def _shows_thousands(self, seen: Marks, mark: Mark) -> bool:
        """Whether the other mark in such as 1,250 is a separator. One odd cell is not enough to show that."""
        other = OTHER[mark]
        if not seen.unsure[other] or seen.proved[other]:
            return False
        has_points = self._has_types or self._proofs["point"] > min(seen.proved["point"], 1)
        if mark == "point" and has_points and not self._proofs["comma"]:
            return True
        return seen.has_separators or (seen.proved[mark] > 0 and seen.count(mark) > seen.unsure[other])

    def times(self, texts: pl.Series, asked: Order | None) -> tuple[pl.DataFrame, set[Order]]:
        """As `parse_times`, with the orders of day and month that were asked for, settled or shown."""
        known = asked or self.format.dates
        orders = {known} if known else set(self._head_orders)
        parsed = parse_times(texts, orders)
        if not known and len(orders) == 1:
            (self.format.dates,) = orders
        return parsed, orders

    @cached_property
    def _head_orders(self) -> set[Order]:
        return date_orders(self._head)

    def is_timed(self, column: str, times: pl.Series) -> bool:
        """Whether the column has times of day: at least half of its first times are not midnight."""
        if self.is_new and column not in self._times_seen and times.count():
            self._times_seen.add(column)
            if 2 * (times.dt.time() != datetime.time()).sum() >= times.count():
                self.format.timed.append(column)
        return column in self.format.timed
