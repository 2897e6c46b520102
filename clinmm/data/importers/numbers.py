"""Parsing numbers that may have a decimal point or comma, separators of thousands, or a bound such as `<0.01`."""

from collections import Counter

import polars as pl

from clinmm.data.importers.options import DecimalMark

SIGNS: dict[DecimalMark, str] = {"point": ".", "comma": ","}
OTHER: dict[DecimalMark, DecimalMark] = {"point": "comma", "comma": "point"}
_SPACED = r"^[+-]?\d{1,3}(?:[ '\u2019]\d{3})+(?:[.,]\d+)?$"


def readings(texts: pl.Series) -> pl.DataFrame:
    """Each distinct `text`, its `count`, and its number if the decimal mark is a `point`, and if it is a `comma`."""
    tidy = pl.col("text").str.normalize("NFKC").str.replace(r"^([<>]=?|[≤≥])\s*", "").str.replace("\u2212", "-")
    tidy = pl.when(tidy.str.contains(_SPACED)).then(tidy.str.replace_all(r"[ '\u2019]", "")).otherwise(tidy)

    def read(mark: str, thousands: str) -> pl.Expr:
        plain = tidy.str.replace_all(thousands, "", literal=True).str.replace(mark, ".", literal=True)
        shape = rf"^[+-]?(\d*|[1-9]\d{{0,2}}([{thousands}]\d{{3}})+)([{mark}]\d+)?([eE][+-]?\d+)?$"
        return pl.when(tidy.str.contains(shape)).then(plain.cast(pl.Float64, strict=False))

    return texts.drop_nulls().rename("text").value_counts().with_columns(point=read(".", ","), comma=read(",", "."))


def count_marks(table: pl.DataFrame) -> tuple[Counter[DecimalMark], Counter[DecimalMark]]:
    """How many `readings` have each mark where it is clearly decimal (1,25), and where that is unclear (1,250)."""
    clear, unclear = Counter[DecimalMark](), Counter[DecimalMark]()
    for mark, sign in SIGNS.items():
        clear[mark] = int(table["count"].filter(table[mark].is_not_null() & table[OTHER[mark]].is_null()).sum())
        has_sign = table["text"].str.contains(sign, literal=True)
        unclear[mark] = int(table["count"].filter((table["point"] != table["comma"]) & has_sign).sum())
    return clear, unclear
