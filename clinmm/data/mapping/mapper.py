"""Applying a site's mapping to its events, and counting what it did."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clinmm.data.mapping.file import read_mapping
from clinmm.data.mapping.routes import Route, Router
from clinmm.data.missing_codes import SUSPECTS
from clinmm.data.store import CODES, read_parquet
from clinmm.study.meds_names import CODES_FILE
from clinmm.study.schema import Study

if TYPE_CHECKING:
    from clinmm.models.inputs import Inputs

_PAIR = ["code", "unit"]
_EFFECTS = pl.Schema(
    {
        "to": pl.String(),
        "to_unit": pl.String(),
        "low": pl.Float32(),  # As values are stored, so that if_at_least = 0.1 takes a recorded 0.1.
        "high": pl.Float32(),
        "is_banded": pl.Boolean(),
        "factor": pl.Float64(),
        "offset": pl.Float64(),
        "is_age": pl.Boolean(),
        "keeps_values": pl.Boolean(),
    }
)
_TABLE = pl.Schema({"code": pl.String(), "unit": pl.String(), "route": pl.UInt32(), **_EFFECTS})
_OLDEST_HOURS = 2e6
_MICROSECONDS_IN_HOUR = 3600e6


@dataclass(frozen=True)
class RouteUsage:
    """How many events and patients took one route, and a histogram of their values."""

    route: Route
    events: int
    patients: int
    numbers: int
    """How many of the events had a value."""
    values: NDArray[np.float64]
    """The distinct values as recorded, in order. Empty where they were not kept.

    They have three digits, but for those such as 9999 that may be a code for no value.
    """
    counts: NDArray[np.int64]
    untimed: int = 0


class Mapper:
    """Converts each shard of a site's events to the study's codes and units, and counts what it did."""

    keeps_all_values = False

    def __init__(self, site: Path, study: Study) -> None:
        codes = read_codes(site)
        described = codes.filter(pl.col("description") != "").unique("code", keep="first")
        self.descriptions: dict[str, str] = dict(described.select("code", "description").iter_rows())
        self.router = Router(study, read_mapping(site), codes)
        self._routes: list[Route] = []
        self._table = _TABLE.to_frame()
        self._totals = pl.DataFrame(schema={"route": pl.UInt32} | dict.fromkeys(("e", "p", "n", "u"), pl.Int64))
        self._histogram = pl.DataFrame(schema={"route": pl.UInt32, "value": pl.Float32, "count": pl.Int64})

    def apply(self, events: pl.DataFrame, *, count: bool = True) -> pl.DataFrame:
        """The events in the study's codes and units. It never raises: a value in a refused unit becomes missing."""
        self._add_routes(events.select(_PAIR).unique().join(self._table, _PAIR, "anti", nulls_equal=True))
        rows = events.join(self._table.select(*_PAIR, "route"), _PAIR, nulls_equal=True, maintain_order="left_right")
        value = pl.col("numeric_value")
        if self._table["is_banded"].any():
            in_band = (value >= self._effect("low")) & (value < self._effect("high"))
            no_value = self._effect("low").is_null()
            fits = pl.when(value.is_finite()).then(in_band).otherwise(no_value)
            rows = rows.filter(~self._effect("is_banded") | fits)
        if count:
            self._count(rows)
        converted = value.cast(pl.Float64) * self._effect("factor") + self._effect("offset")
        if self._table["is_age"].any():
            lived = pl.when(converted.abs() < _OLDEST_HOURS).then(converted) * _MICROSECONDS_IN_HOUR
            born = pl.col("time") - lived.cast(pl.Duration("us"))
            rows = rows.with_columns(
                time=pl.when(self._effect("is_age") & value.is_not_null()).then(born).otherwise("time")
            )
        rows = rows.with_columns(code=self._effect("to"), unit=self._effect("to_unit"), numeric_value=converted)
        return rows.drop_nulls("code").drop("route").cast({"numeric_value": pl.Float32})

    def note_stays(self, stays: pl.DataFrame, events: pl.DataFrame, inputs: "Inputs") -> None:
        """Take the stays and inputs that were made of what `apply` last returned. Only a subclass needs them."""

    @cached_property
    def usage(self) -> list[RouteUsage]:
        """The usage of each route over all shards, the busiest first. Read it only after the last `apply`."""
        table = self._histogram.sort("route", "value")
        values, counts = table["value"].cast(pl.Float64).round_sig_figs(6).to_numpy(), table["count"].to_numpy()
        starts = np.searchsorted(table["route"].to_numpy(), np.arange(len(self._routes) + 1))
        found = []
        for route, events, patients, numbers, untimed in self._totals.iter_rows():
            own = slice(starts[route], starts[route + 1])
            found.append(RouteUsage(self._routes[route], events, patients, numbers, values[own], counts[own], untimed))
        return sorted(found, key=lambda each: (-each.events, each.route.code, str(each.route)))

    def unmapped(self) -> dict[str, list[RouteUsage]]:
        """The usage of each code that the study does not read and the mapping does not mention, commonest first."""
        used = {each.route.code for each in self.usage if each.route.is_read or each.route.by == "mapping"}
        groups = defaultdict(list)
        for usage in self.usage:
            if usage.route.code not in used:
                groups[usage.route.code].append(usage)
        return dict(sorted(groups.items(), key=lambda item: -sum(each.events for each in item[1])))

    def name_of(self, code: str) -> str:
        """The code's description, or an empty text if that says no more than the code."""
        description = self.descriptions.get(code, "")
        return "" if description.replace(", ", "//") in code else description[:100]

    def _effect(self, name: str) -> pl.Expr:
        return pl.lit(self._table[name]).gather(pl.col("route"))

    def _add_routes(self, pairs: pl.DataFrame) -> None:
        """If one route fails, none is added, so that the others keep their numbers."""
        rows = []
        routes = [route for pair in pairs.iter_rows() for route in self.router.routes(*pair)]
        for number, route in enumerate(routes, len(self._routes)):
            low, high = route.band if isinstance(route.band, tuple) else (None, None)
            unit = self.router.study.features[route.number].unit if route.number else None
            factor = None if route.refusal else route.convert.factor
            effects = (route.to, unit or route.unit or route.recorded, low, high, route.band != "any", factor)
            flags = (route.convert.offset, route.is_age, bool(route.features) or route.by == "mapping")
            rows.append((route.code, route.recorded, number, *effects, *flags))
        if rows:
            self._table = pl.concat([self._table, pl.DataFrame(rows, _TABLE, orient="row")], rechunk=True)
            self._routes += routes

    def _count(self, rows: pl.DataFrame) -> None:
        value = pl.col("numeric_value")
        totals = rows.group_by("route").agg(
            e=pl.len(), p=pl.col("subject_id").n_unique(), n=value.is_finite().sum(), u=pl.col("time").null_count()
        )
        self._totals = pl.concat([self._totals, totals], how="vertical_relaxed").group_by("route").sum()
        kept = value.is_finite() & (pl.lit(True) if self.keeps_all_values else self._effect("keeps_values"))
        distinct = rows.select("route", value).filter(kept).group_by("route", value).len("count")
        short = pl.when(value.is_in(pl.Series(SUSPECTS).implode())).then(value).otherwise(value.round_sig_figs(3))
        rounded = distinct.select("route", short.alias("value"), "count")
        self._histogram = pl.concat([self._histogram, rounded], how="vertical_relaxed").group_by("route", "value").sum()


def read_codes(site: Path) -> pl.DataFrame:
    """Each code's description and standard codes, where the site has MEDS's list of codes."""
    path = site / CODES_FILE
    codes = read_parquet(path, CODES, ["code"], "a list of codes") if path.exists() else CODES.to_frame()
    return codes.drop_nulls("code")
