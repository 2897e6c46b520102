"""Parsing dates and times. A cell is cut into its date and its time of day, and Polars reads each."""

from datetime import datetime, timedelta

import polars as pl

from clinmm.data.importers.options import DateOrder

_ISO = {"%Y-%m-%d %H:%M:%S": (19, False), "%Y-%m-%dT%H:%M:%S": (19, False), "%Y-%m-%d": (10, None)}
"""The usual layouts, which are read whole, each with its length and whether it has a zone."""
_DATE = r"^(?:\d{8}|\d{4}\W\w+?\W\d\d?|.{3,17}?\d{4})"
_LAYOUTS = {
    "%Y %m %d": r"(1[89]|2[0-2])\d{6}|\d{4} \d+ \d+",
    "%Y %B %d": r"\d{4} .+ \d+",
    "%d %B %Y": r".+\D\d{4}",
    "%B %d %Y": r".+ \d+ \d{4}",
    "%d %m %Y": r"\d+ \d+ \d{4}",
    "%m %d %Y": r"\d+ \d+ \d{4}",
}
"""Each with the shape that it must have, since Polars alone would take 31 01 24 for a date in the year 24."""
_CLOCK = r"^(?:t|:|,? +)(\d\d?)[:.]?(\d\d)(?:[:.]?(\d\d(?:[.,]\d+)?))? ?([ap]m)?( ?(?:z|utc|gmt)? ?([+-]\d[\d:]*)?)$"
_MIDNIGHT = datetime(2000, 1, 1)


def parse_times(texts: pl.Series, known: set[DateOrder]) -> tuple[pl.DataFrame, set[DateOrder]]:
    """The `time` of each text, whether that is `zoned` and so in UTC, and whether it is `ambiguous`.

    `time` is null for a text that is no time, and `zoned` for a date alone. Also returns the orders of day and month
    that are `known` or that the texts prove: 31/01/2024 proves day-first, and 01/02/2024 nothing.
    """
    for layout, (length, zoned) in _ISO.items():
        if (texts.str.len_bytes() == length).all():
            time = texts.str.to_datetime(layout, time_unit="us", strict=False, cache=False)
            if time.count() == texts.count():
                return time.to_frame("time").with_columns(zoned=pl.lit(zoned, pl.Boolean), ambiguous=False), known
    date = texts.str.extract(_DATE, 0)
    halves = pl.select(date=date, clock=pl.lit(texts).str.strip_prefix(pl.lit(date)))
    dates = _dates(date)
    orders = known | _orders(dates)
    table = halves.join(dates, "date", "left", maintain_order="left")
    table = table.join(_clocks(halves["clock"]), "clock", "left", maintain_order="left")
    return table.select(
        time=pl.coalesce("day", "month-first" if orders == {"month-first"} else "day-first") + pl.col("since_midnight"),
        zoned="zoned",
        ambiguous=pl.col("day-first").ne_missing(pl.col("month-first")) & (len(orders) != 1),
    ), orders


def _dates(texts: pl.Series) -> pl.DataFrame:
    """Each distinct `date` as a `day` or, if it is such as 01/02/2024, as both `day-first` and `month-first`."""
    tidy = _tidy("date").str.replace_all(r"(\d)(st|nd|rd|th)|(sep)t\b", "$1$3").str.replace_all(r"[-/., ]+", " ")
    *plain, day_first, month_first = (
        _read(pl.when(tidy.str.contains(f"^({shape})$")).then(tidy), layout) for layout, shape in _LAYOUTS.items()
    )
    readings = {"day": pl.coalesce(plain), "day-first": day_first, "month-first": month_first}
    return texts.unique().to_frame("date").with_columns(**readings)


def _orders(dates: pl.DataFrame) -> set[DateOrder]:
    day, month = dates["day-first"].is_not_null(), dates["month-first"].is_not_null()
    has_points = dates["date"].str.contains(".", literal=True)
    proofs: dict[DateOrder, pl.Series] = {"day-first": day & (~month | has_points), "month-first": month & ~day}
    return {order for order, proof in proofs.items() if proof.any()}


def _clocks(texts: pl.Series) -> pl.DataFrame:
    """Each distinct `clock`, or what follows a date, as the time `since_midnight` and whether it is `zoned`."""
    parts = texts.unique().to_frame("clock").with_columns(_tidy("clock").str.extract_groups(_CLOCK).struct.unnest())
    hour, minute, second, half, zone, offset = (pl.col(str(group)) for group in range(1, 7))
    clock = pl.format(
        "2000-01-01 {}:{}:{}{}", hour, minute, second.fill_null("00").str.replace(",", "."), half.fill_null("")
    )
    clock = clock.str.replace(r"1 24:00:00[.0]*$", "2 00:00:00").str.replace(r" 00?(:.*am)$", " 12$1")
    offset = offset.fill_null("+00").str.replace(r"^(.)(\d(:?\d\d)?)$", "${1}0$2")
    shift = _read("2000-01-01 00:00" + offset, "%F %R%#z").dt.replace_time_zone(None) - _MIDNIGHT
    since = pl.coalesce(_read(clock, "%F %T%.f"), _read(clock, "%F %I:%M:%S%.f%p")) - _MIDNIGHT + shift
    since = pl.when(clock="").then(timedelta(0)).when(shift.abs() <= timedelta(hours=14)).then(since)
    return parts.select("clock", since_midnight=since, zoned=zone.str.strip_chars() != "")


def _tidy(column: str) -> pl.Expr:
    return pl.col(column).str.normalize("NFKC").str.to_lowercase()


def _read(texts: pl.Expr, layout: str) -> pl.Expr:
    return texts.str.to_datetime(layout, time_unit="us", strict=False)
