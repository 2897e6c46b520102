"""Parsing numbers that may have a decimal point or comma, separators of thousands, or a bound such as `<0.01`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from clinmm.data.importers.recipe import DecimalMark

SIGNS: dict[DecimalMark, str] = {"point": ".", "comma": ","}
OTHER: dict[DecimalMark, DecimalMark] = {"point": "comma", "comma": "point"}
_BOUND = r"^(?:[<>]=?|[≤≥])\s*"
_SPACED = r"^[+-]?\d{1,3}(?:[ '\u2019]\d{3})+(?:[.,]\d+)?$"


def _is_written_with(mark: str, thousands: str) -> str:
    return rf"^[+-]?(?:\d*|[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+)(?:[{mark}]\d+)?(?:[eE][+-]?\d+)?$"


def _normalised(texts: pl.Series) -> pl.Series:
    texts = texts.str.normalize("NFKC").str.replace(_BOUND, "").str.replace("\u2212", "-", literal=True)
    return texts.str.replace_all(r"[ '\u2019]", "").zip_with(texts.str.contains(_SPACED), texts)


def _parse_both_ways(texts: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Each text as a number with a decimal point, and as one with a decimal comma. Null where it cannot be."""
    texts = _normalised(texts)

    def read(mark: str, thousands: str) -> pl.Series:
        number = texts.str.replace_all(thousands, "", literal=True).str.replace(mark, ".", literal=True)
        return pl.select(
            pl.when(texts.str.contains(_is_written_with(mark, thousands))).then(number.cast(pl.Float64, strict=False))
        ).to_series()

    return read(".", ","), read(",", ".")


@dataclass(frozen=True)
class MarkCounts:
    """How many cells have each mark where it is `clear` that it is decimal (1,25), and where `unclear` (1,250)."""

    clear: Counter[DecimalMark]
    unclear: Counter[DecimalMark]
    has_separators: bool = False
    """Whether any cell is such as 1,234.5 or 1.234.567."""

    @classmethod
    def of(cls, texts: pl.Series) -> "MarkCounts":
        counts = texts.filter(texts.str.contains_any([".", ","])).rename("text").value_counts()
        if counts.is_empty():
            return cls(Counter(), Counter())
        texts, (point, comma) = counts["text"], _parse_both_ways(counts["text"])
        only = {"point": point.is_not_null() & comma.is_null(), "comma": comma.is_not_null() & point.is_null()}
        clear, unclear, has_separators = Counter[DecimalMark](), Counter[DecimalMark](), False
        for mark, sign in SIGNS.items():
            clear[mark] = int(counts["count"].filter(only[mark]).sum())
            unclear[mark] = int(counts["count"].filter((point != comma) & texts.str.contains(sign, literal=True)).sum())
            has_separators |= texts.filter(only[mark]).str.contains(SIGNS[OTHER[mark]], literal=True).any()
        return cls(clear, unclear, has_separators)

    def count(self, mark: DecimalMark) -> int:
        return self.clear[mark] + self.unclear[mark]

    @property
    def is_tied(self) -> bool:
        """Whether there are decimal points, and just as many decimal commas."""
        return self.clear["point"] == self.clear["comma"] > 0


def parse_numbers(texts: pl.Series, is_decimal: Mapping[DecimalMark, bool]) -> tuple[pl.Series, pl.Series]:
    """The numbers, null where there is none, and whether each is null for being ambiguous. No cell affects another.

    A bound such as `<0.01` is its number. `is_decimal` says, where that is known, what each mark is in such as 1,250.
    """
    plain = texts.cast(pl.Float64, strict=False)
    unusual = (texts.filter(plain.is_null()) if is_decimal.get("point") else texts).drop_nulls().unique()
    if unusual.is_empty():
        return _finite(plain), plain.is_null() & False
    point, comma = _parse_both_ways(unusual)
    differ = (point != comma).fill_null(False)
    as_decimal = {"point": point, "comma": comma}
    read = pl.when(~differ).then(point.fill_null(comma).fill_null(unusual.cast(pl.Float64, strict=False)))
    for mark, decimal in is_decimal.items():
        has_mark = unusual.str.contains(SIGNS[mark], literal=True)
        read = read.when(has_mark).then(as_decimal[mark if decimal else OTHER[mark]])  # type: ignore[assignment]
    found = pl.select(read).to_series()
    numbers = texts.replace_strict(unusual, found, default=plain, return_dtype=pl.Float64)
    return _finite(numbers), texts.is_in(unusual.filter(differ & found.is_null()).implode()).fill_null(False)


def _finite(numbers: pl.Series) -> pl.Series:
    return pl.select(pl.when(numbers.is_finite()).then(numbers)).to_series()
