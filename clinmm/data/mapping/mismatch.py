"""Finding values that are probably in another unit than they claim, or are another test.

It knows no analyte in particular. It compares a code's values with the feature's public centre, scale and range, and
tries the units in common use on those that do not fit.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median as middle_of

import numpy as np
from numpy.typing import NDArray

from clinmm.data.mapping.concepts import concept_of
from clinmm.data.mapping.mapper import RouteUsage
from clinmm.data.mapping.routes import Route
from clinmm.data.mapping.units import Conversion, find_conversion, spelling
from clinmm.study.features import Feature

LEAST_VALUES = 20
LEAST_PATIENTS = 10
LEAST_SHARE = 0.01
_NEAR, FAR, _VERY_FAR, _BETTER_BY = 1.5, 3.0, 4.0, 1.25  # In units of the feature's scale.
_LARGE_GROUP = 300
_STEP = 0.025  # Of the histogram, in powers of ten.
_VALLEY = 0.3  # A valley is at most this share of the lower of the two peaks beside it.
_EVERYDAY_UNITS = ("Cel", "[degF]", "kg", "[lb_av]", "cm", "m", "[in_i]", "mm[Hg]", "kPa", "%", "1", "a", "mo", "d")


@dataclass(frozen=True)
class Mismatch:
    """A group of a code's values, or all of them, that do not fit the feature. Its numbers are as recorded."""

    count: int
    median: float
    unit: str | None
    """The unit in which they would fit, if there is one."""
    side: int = 0
    """-1 for a group below `edge`, 1 for one above it, and 0 for all of the values."""
    edge: float = 0.0

    @property
    def is_whole(self) -> bool:
        """Whether it covers all of the code's values, and not only an outlying group."""
        return not self.side


def quantile(values: NDArray[np.float64], counts: NDArray[np.int64], share: float = 0.5) -> float:
    """A quantile of sorted values that occur `counts` times each."""
    return float(values[np.searchsorted(counts.cumsum(), share * counts.sum())])


def is_possible(feature: Feature, values: NDArray[np.float64] | float) -> NDArray[np.bool_]:
    """Whether each value is within the feature's range."""
    low, high = feature.range or (-math.inf, math.inf)
    slack = 1e-6 * max(abs(low), abs(high))
    return np.asarray((values >= low - slack) & (values <= high + slack))


def find_mismatches(usage: RouteUsage, name: str, feature: Feature) -> list[Mismatch]:
    """The outlying groups of a route's values or, if there is none and the median does not fit, all values."""
    route, values, counts = usage.route, usage.values, usage.counts
    if feature.elapsed or route.refusal or counts.sum() < LEAST_VALUES or usage.patients < LEAST_PATIENTS:
        return []
    found = [part for side in (-1, 1) for part in _outlying_groups(usage, side, name, feature)]
    if found and sum(part.count for part in found) <= (1 - LEAST_SHARE) * counts.sum():
        return found
    median = quantile(values, counts)
    unit = better_unit(median, route.convert, name, feature)
    if unit or (median and not is_possible(feature, route.convert(median))):
        return [Mismatch(int(counts.sum()), median, unit)]
    return []


def are_unlikely(values: NDArray[np.float64], route: Route, feature: Feature) -> NDArray[np.bool_]:
    """Whether each recorded value, on its own, is impossible, an unexpected 0, or far likelier in another unit."""
    converted = np.asarray(route.convert(values))
    unlikely = ~is_possible(feature, converted) | ((values == 0) & is_zero_unusual(feature))
    if route.stated:
        return unlikely
    rest = np.flatnonzero(~unlikely)
    steps, places = np.unique(feature.scaled(converted[rest], np).round(1), return_inverse=True)

    def is_far(value: float) -> bool:
        recorded = (value - route.convert.offset) / route.convert.factor
        is_very_far = distance_from_centre(feature, value) > _VERY_FAR and not feature.long_tail
        return is_very_far or bool(better_unit(recorded, route.convert, str(route.number), feature))

    unlikely[rest] = np.array([abs(step) > _NEAR and is_far(feature.unscaled(step)) for step in steps], bool)[places]
    return unlikely


def is_zero_unusual(feature: Feature) -> bool:
    """Whether the study expects a number to be far from 0."""
    return feature.log or abs(feature.scaled(0)) > _NEAR


def outlying_sites(spreads: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """The sites whose values hardly overlap the others', with the usual median. Spreads are `p10`, `median`, `p90`."""
    spreads, found = {site: own for site, own in spreads.items() if own["p10"] > 0}, {}
    for site, own in spreads.items() if len(spreads) > 1 else ():
        among = [each for at, each in spreads.items() if at != site or len(spreads) > 2]
        usual = {key: middle_of(each[key] for each in among) for key in own}
        is_apart = own["p10"] > usual["p90"] or own["p90"] < usual["p10"]
        if is_apart and not 1 / 1.5 < own["median"] / usual["median"] < 1.5:
            found[site] = usual["median"]
    return found


def better_unit(median: float, now: Conversion, name: str, feature: Feature) -> str | None:
    """The unit in common use that makes this median typical, if it is clearly not so as it is read now."""
    near = _NEAR if is_possible(feature, now(median)) else _VERY_FAR
    limit = min(near, _distance(feature, now(median)) - _BETTER_BY)
    if limit <= 0 or not spelling(feature.unit):
        return None
    concept, distances = concept_of(name, feature), {}
    for unit in concept.units if concept else _EVERYDAY_UNITS:
        if convert := find_conversion(unit, feature.unit or "", concept):
            distances[unit] = _distance(feature, convert(median))
    best = min(distances, key=distances.__getitem__, default=None)
    return best if best and distances[best] < limit else None


def distance_from_centre(feature: Feature, value: float) -> float:
    """How many scales a value is from the centre, allowing for the long tail of a feature such as a volume."""
    centre, scale = feature.centre or 0, feature.scale or 1
    if feature.log or not 0 < centre < value:
        return _distance(feature, value)
    return math.log(value / centre) * centre / scale


def _distance(feature: Feature, value: float) -> float:
    centre, scale = feature.centre or 0, feature.scale or 1
    if feature.log:
        return abs(math.log(value / centre)) / scale if value > 0 else math.inf
    return abs(value - centre) / scale


def _outlying_groups(usage: RouteUsage, side: int, name: str, feature: Feature) -> Iterator[Mismatch]:
    """The groups of values that lie far below the centre (-1) or far above it (1), the farthest first."""
    convert, positive = usage.route.convert, usage.values > 0
    values, counts = usage.values[positive], usage.counts[positive]
    centre = ((feature.centre or 0) - convert.offset) / convert.factor
    while edge := _valley(values, counts, centre, side):
        apart = values < edge if side < 0 else values >= edge
        if not apart.any() or (edge < 10 and (values % 1 == 0).all()):  # Small counts have gaps by nature.
            return
        count, median = int(counts[apart].sum()), quantile(values[apart], counts[apart])
        is_one_value = counts[apart].max() > 0.5 * count  # Such as 999, or an analyser's limit.
        if not is_one_value and count >= max(LEAST_VALUES, LEAST_SHARE * usage.numbers):
            unit, distance = better_unit(median, convert, name, feature), distance_from_centre(feature, convert(median))
            # A few very ill patients, measured often, also make a small group of far but possible values.
            is_large = count >= min(_LARGE_GROUP, 0.1 * usage.numbers)
            if not is_possible(feature, convert(median)) or (is_large and distance > (FAR if unit else _VERY_FAR)):
                yield Mismatch(count, median, unit, side, edge)
        values, counts = values[~apart], counts[~apart]


def _valley(values: NDArray[np.float64], counts: NDArray[np.int64], centre: float, side: int) -> float | None:
    """The value that best splits those on one side of the centre into two modes, if there are two.

    A change of unit multiplies, so on a logarithmic axis it moves a group of values without changing its shape.
    """
    if centre <= 0 or not len(values):
        return None
    bins = side * np.round(np.log10(values / centre) / _STEP).astype(int)
    reach = np.abs(bins).max() + 3
    density = np.convolve(np.bincount(bins + reach, counts, 2 * reach + 1), np.ones(3), "same")
    lower_peak = np.minimum(np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1])
    depth = np.where(density < _VALLEY * lower_peak, lower_peak - density, 0)[reach:]
    if depth.max() < LEAST_VALUES / 2:
        return None
    floor = np.flatnonzero(depth >= 0.98 * depth.max())
    floor = np.split(floor, np.flatnonzero(np.diff(floor) > 1) + 1)[0]
    return _roundest(*sorted(centre * 10 ** (side * _STEP * (floor[[0, -1]] + [-0.5, 0.5]))))


def _roundest(low: float, high: float) -> float:
    middle = math.sqrt(low * high)
    options = (float(f"{middle:.{digits}g}") for digits in (1, 2, 3))
    return next((option for option in options if low <= option <= high), float(f"{middle:.3g}"))
