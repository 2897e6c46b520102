"""Table 1: each feature in its own unit, overall, by site and by outcome, from the sites' released sums."""

import math
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from pydantic import Field

from clinmm.evaluation.records import Record
from clinmm.evaluation.table_one_sums import Sums, TableOneLayout
from clinmm.statistics.distributions import Figure, Moments, share_of, standardised_difference
from clinmm.statistics.estimates import Floats

QUANTILES = {"lower_quartile": 0.25, "median": 0.5, "upper_quartile": 0.75}
FIGURE_COLUMNS: dict[str, Any] = {"feature": str, "site": str, "outcome": str, "patients": int, "figure": str}
FIGURE_COLUMNS |= {"estimate": float, "low": float, "high": float, "swamped": bool}
_CLEAR_OF_NOISE = 4
"""Nothing is said of patients whose count is under so many standard deviations of its noise."""


class Description(Record):
    """One feature in one group of patients. A figure is None where the group is too small for it."""

    patients: int
    patients_noise: float = 0.0
    count: int | None = None
    """The patients who have a flag, or a value of a number."""
    missing: Figure | None = None
    """As a share. It is None for a code, whose absence means no."""
    mean: Figure | None = None
    """For a flag, the share of all of the group's patients who have it."""
    sd: Figure | None = None
    lower_quartile: Figure | None = None
    median: Figure | None = None
    upper_quartile: Figure | None = None
    clamped: bool = False
    """Whether so many values lay beyond the feature's `limits` that the mean and the SD are too near the centre."""
    difference: Figure | None = None
    """The standardised difference from all other patients."""


class FeatureRow(Record):
    is_number: bool
    unit: str | None = None
    category: str | None = None
    """The column of which it is a level."""
    limits: list[float] | None = None
    """Under DP, a value beyond them counts as the nearer one."""
    overall: Description
    sites: dict[str, Description] = Field(default_factory=dict)
    outcomes: dict[str, Description] = Field(default_factory=dict)

    def groups(self) -> Iterator[tuple[str | None, str | None, Description]]:
        """Yield each group's site, outcome and description."""
        yield None, None, self.overall
        yield from ((site, None, group) for site, group in self.sites.items())
        yield from ((None, outcome, group) for outcome, group in self.outcomes.items())


def every_figure(table: Mapping[str, FeatureRow]) -> Iterator[tuple[Any, ...]]:
    """Yield each figure as a row of `FIGURE_COLUMNS`."""
    for name, row in table.items():
        for site, outcome, group in row.groups():
            for key in ("missing", "mean", "sd", *QUANTILES, "difference"):
                if one := getattr(group, key):
                    yield name, site, outcome, group.patients, key, one.estimate, one.low, one.high, one.swamped


def table_one(layout: TableOneLayout, released: Mapping[str, tuple[Floats, float]]) -> dict[str, FeatureRow]:
    """Return a row for each feature, from each site's sums and their noise."""
    if not released:
        return {}
    blocks = {site: layout.blocks(*sums) for site, sums in released.items()}
    sites = {site: reduce(add, own) for site, own in blocks.items()}
    outcomes = {title: reduce(add, (own[at] for own in blocks.values())) for at, title in enumerate(layout.classes)}
    everyone = reduce(add, sites.values())

    def beside_the_rest(name: str, group: Sums) -> Description:
        own, moments = describe(layout, name, group)
        others = describe(layout, name, everyone - group, quantiles=False)[1]
        return Description(**own, difference=moments and others and standardised_difference(moments, others))

    return {
        name: FeatureRow(
            is_number=name in layout.numbers,
            unit=layout.features[name].unit,
            category=layout.columns.get(name),
            limits=number.limits.tolist() if (number := layout.numbers.get(name)) and not number.exact else None,
            overall=Description(**describe(layout, name, everyone)[0]),
            sites={site: beside_the_rest(name, group) for site, group in sites.items() if len(sites) > 1},
            outcomes={title: beside_the_rest(name, group) for title, group in outcomes.items()},
        )
        for name in layout.names
    }


def describe(
    layout: TableOneLayout, name: str, group: Sums, *, quantiles: bool = True
) -> tuple[dict[str, Any], Moments | None]:
    """Return the keys of one feature's `Description` in a group, and its moments."""
    noise = group.noise
    patients = float(group.cells[0]) / layout.presence
    patients = patients if noise else round(patients)
    spread = noise / layout.presence
    found: dict[str, Any] = {"patients": max(0, round(patients)), "patients_noise": spread}
    if patients < max(1, _CLEAR_OF_NOISE * spread):
        return found, None
    if name not in layout.numbers:
        errors = np.array([[noise**2 + spread**2 / 4, spread**2 / 2], [spread**2 / 2, spread**2]])
        share = share_of(group.cells[layout.places[name]] + patients / 2, patients, errors)
        if name in layout.recorders:
            blank = group.cells[layout.places[layout.recorders[name]]] + patients / 2
            found["missing"] = share_of(blank, patients, errors)
        return found | {"count": round(share.estimate * patients), "mean": share}, Moments.of_share(share, patients)

    number = layout.numbers[name]
    sums = group.cells[layout.places[name] :][: number.size]
    missing, missing_noise = number.missing(sums, noise)
    count = patients - missing
    count_noise = math.hypot(spread, missing_noise)
    found["missing"] = share_of(missing, patients, np.diag([missing_noise**2, spread**2]))
    found["count"] = round(min(max(0, count), patients))
    if count < max(1, _CLEAR_OF_NOISE * count_noise):
        return found, None
    moments = number.moments(sums, noise, count, count_noise)
    found["mean"] = moments.mean_figure(number.spread, number.range)
    found["sd"] = moments.sd_figure() if count > 1 else None
    found["clamped"] = number.is_clamped(sums, noise, count)
    if quantiles:
        found |= {key: number.quantile(level, sums, noise, count, count_noise) for key, level in QUANTILES.items()}
    return found, moments
