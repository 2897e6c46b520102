"""Parsing dates and times in the many ways that people write them."""

import polars as pl

from clinmm.data.importers.recipe import DateOrder

_MONTHS = ["january", "february", "march", "april", "may", "june", "july"]
_MONTHS += ["august", "september", "october", "november", "december"]
_MONTH_NUMBERS = {
    spelling: number
    for number, name in enumerate(_MONTHS, 1)
    for spelling in (name, name[:3], name[:4], str(number), f"{number:02}")
}
_CLOCK = (
    r"(?:(?:t|:|,? +)(?<hour>\d{1,2})[:.]?(?<minute>\d\d)(?:[:.]?(?<second>\d\d)(?:[.,](?<fraction>\d{1,9}))?)?"
    r" ?(?<half>[ap]m)?(?: ?(?<zone>z|utc|gmt)? ?(?:(?<sign>[+-])(?<hours>\d\d?):?(?<minutes>\d\d)?)?)?)?$"
)
_EITHER_WAY = r"^(?<day>\d\d?)(?<mark>[-/]|\. ?)(?<month>\d\d?)(?:[-/]|\. ?)(?<year>\d{4})"
_DATES = (
    r"^(?<year>\d{4})[-/.](?<month>\d\d?|[a-z]{3,9})[-/.](?<day>\d\d?)",
    _EITHER_WAY,
    r"^(?<day>\d\d?)(?:st|nd|rd|th|\.)?[-/ ]?(?<month>[a-z]{3,9})[.,]?[-/ ]?(?<year>\d{4})",
    r"^(?<month>[a-z]{3,9})\.? +(?<day>\d\d?)(?:st|nd|rd|th)?,? +(?<year>\d{4})",
    r"^(?<year>(?:1[89]|2[0-2])\d\d)(?<month>\d\d)(?<day>\d\d)",
)
_COMMON = {"%Y-%m-%d %H:%M:%S": (19, False), "%Y-%m-%dT%H:%M:%S": (19, False), "%Y-%m-%d": (10, None)}


def date_orders(texts: pl.Series) -> set[DateOrder]:
    """The orders of day and month that the texts prove: day-first for 31/01/2024, and none for 01/02/2024."""
    parts = texts.str.extract_groups(_EITHER_WAY).struct.unnest().cast({"day": pl.Int8, "month": pl.Int8})
    month_first = (parts["month"] > 12) & (parts["day"] <= 12)
    day_first = (parts["month"] <= 12) & ((parts["day"] > 12) | parts["mark"].str.starts_with("."))
    proofs: dict[DateOrder, pl.Series] = {"day-first": day_first, "month-first": month_first}
    return {order for order, proof in proofs.items() if proof.any()}


def parse_times(texts: pl.Series, orders: set[DateOrder]) -> pl.DataFrame:
    """The `time` of each text, whether that is `zoned` and so in UTC, and whether it is `ambiguous`.

    `time` is null for a text that is no time, and `zoned` for a date alone. `orders` are the orders of day and month
    that have been proved so far, and the texts may add to them.
    """
    for layout, (length, zoned) in _COMMON.items():
        if texts.head(20).str.to_datetime(layout, time_unit="us", strict=False).count() == texts.head(20).count():
            time = texts.str.to_datetime(layout, time_unit="us", strict=False, cache=False)
            if time.count() == texts.count() and (texts.str.len_bytes() == length).all():
                return time.to_frame("time").with_columns(zoned=pl.lit(zoned, pl.Boolean), ambiguous=False)
    distinct = texts.drop_nulls().unique()
    rest, found = distinct.to_frame("text").with_columns(tidy=distinct.str.normalize("NFKC").str.to_lowercase()), []
    for date in _DATES:
        parts = rest.with_columns(pl.col("tidy").str.extract_groups(date + _CLOCK).struct.unnest())
        rest, parts = rest.filter(parts["year"].is_null()), parts.drop_nulls("year")
        unsure = pl.lit(False)
        if date == _EITHER_WAY:
            orders |= date_orders(parts["tidy"])
            unsure = (pl.col("day").cast(pl.Int8) != pl.col("month").cast(pl.Int8)) & (len(orders) != 1)
            if orders == {"month-first"}:
                parts = parts.rename({"day": "month", "month": "day"})
        found.append(parts.select("text", *_assembled(), ambiguous=unsure))
        if rest.is_empty():
            break
    table = texts.to_frame("text").join(pl.concat(found), on="text", how="left", maintain_order="left")
    return table.select("time", "zoned", pl.col("ambiguous").fill_null(False))


def _assembled() -> list[pl.Expr]:
    def number(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Int64).fill_null(0)

    month = pl.col("month").replace_strict(_MONTH_NUMBERS, default=None, return_dtype=pl.String)
    date = pl.concat_str("year", month, "day", separator="-").str.to_datetime("%Y-%m-%d", time_unit="us", strict=False)
    half = pl.col("half")
    hour = pl.when(half.is_null()).then(number("hour")).otherwise(number("hour") % 12 + 12 * (half == "pm"))
    seconds = hour * 3600 + number("minute") * 60 + number("second")
    offset = (number("hours") * 3600 + number("minutes") * 60) * pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    fraction = pl.col("fraction").str.pad_end(6, "0").str.head(6).cast(pl.Int64).fill_null(0)
    valid = (seconds <= 86400) & (number("minute") < 60) & (number("second") <= 60) & (offset.abs() <= 14 * 3600)
    valid &= half.is_null() | (number("hour") <= 12)
    time = pl.when(valid).then(date + pl.duration(seconds=seconds - offset, microseconds=fraction))
    zoned = pl.when(pl.col("hour").is_not_null()).then(pl.coalesce("zone", "sign").is_not_null())
    return [time.alias("time"), zoned.alias("zoned")]
