"""What each patient adds to the sums that Table 1 is made from, and how those sums are read.

The sums have a block for each class of the outcome. In their own block a patient adds their presence, plus or minus a
half for each flag, and for each number either that it is missing or its value, its square and its bin.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from clinmm.evaluation.metrics import metrics_of
from clinmm.models.readings import feature_values, levels_by_column
from clinmm.statistics.distributions import Figure, Moments, interpolated_quantile, rounded_quantile
from clinmm.statistics.estimates import Floats
from clinmm.study.features import BOUND, CODED, EMBEDDED, MEASURED, Feature, names
from clinmm.study.schema import Study

if TYPE_CHECKING:
    from clinmm.models.inputs import Inputs

MOST_FEATURES, MOST_WITHOUT_MODEL = 64, 256
"""Each one raises the noise on all."""
MOST_CLASSES = 6
"""An outcome with more does not divide the table."""
_EDGES = np.array([0.27, 0.56, 0.88, 1.26, 1.8, 2.6, BOUND])
"""Under DP, the bins' edges on each side of a feature's centre, in its scale."""
_NUMBER_NORM = 1.5
"""Of (value, square - 1/2, bin) with a value from -1 to 1. A missing value is given the same weight."""
_MOST_POINTS = 120
_MOST_CLAMPED = 0.01


class Number:
    """The sums of one number: how often it is missing, its values, their squares, and a histogram."""

    def __init__(self, feature: Feature, *, exact: bool) -> None:
        assert feature.range
        self.feature = feature
        self.exact = exact
        self.range = feature.range[0], feature.range[1]
        self.limits = self._at(np.array([-BOUND, BOUND]))
        self.middle = float(self.limits.mean())
        self.reach = float(np.ptp(self.limits)) / 2 or 1.0
        self.spread = float(np.ptp(self._at(np.array([-1.0, 1.0])))) / 2
        if exact:
            self.points = self._round_values()
            self.edges = (self.points[1:] + self.points[:-1]) / 2
        else:
            edges = np.unique(self._at(np.concatenate([-_EDGES, [0], _EDGES])))
            self.edges = edges[(self.range[0] < edges) & (edges < self.range[1])]
            self._ends = np.array([self.limits[0], *self.edges, self.limits[1]])
            self.points = (self._ends[1:] + self._ends[:-1]) / 2
        self.size = 3 + len(self.points)

    def _at(self, scaled: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return np.clip(self.feature.unscaled(scaled, np), *self.range)

    def _round_values(self) -> Floats:
        """Return round values, at most a sixteenth of the scale apart at the centre, and further apart beyond."""
        found = set(self.range)
        for side in (-1, 1):
            value = float(self.feature.centre or 0)
            for _ in range(_MOST_POINTS):
                scaled = self.feature.scaled(value)
                further = self._at(np.array([scaled + side * (1 + scaled**2 / 2) / 16]))[0]
                if further in self.range or further == value:
                    break
                gap = abs(further - value)
                power = 10.0 ** math.floor(math.log10(gap))
                step = power * max(each for each in (1, 2, 5) if each * power <= gap * (1 + 1e-9))
                value = side * step * (math.floor(side * value / step + 1e-6) + 1)
                found.add(float(f"{value:.12g}"))
                if not self.range[0] < value < self.range[1]:
                    break
        return np.unique(np.clip([*found, self.feature.centre or 0], *self.range))

    def write(self, cells: Floats, values: Floats) -> None:
        """Fill zeros [B, size] with what each of these values adds."""
        is_known = np.isfinite(values)
        rows = np.flatnonzero(is_known)
        known = values[rows]
        scaled = (known - self.middle) / self.reach
        scaled = scaled if self.exact else scaled.clip(-1, 1)
        cells[:, 0] = _NUMBER_NORM * ~is_known
        cells[rows, 1] = scaled
        cells[rows, 2] = scaled**2 - 0.5
        cells[rows, 3 + np.searchsorted(self.edges, known)] = 1

    def missing(self, sums: Floats, noise: float) -> tuple[float, float]:
        """Return the count of missing values, and its noise."""
        return float(sums[0]) / _NUMBER_NORM, noise / _NUMBER_NORM

    def moments(self, sums: Floats, noise: float, count: float, count_noise: float) -> Moments:
        """Return the moments of so many values, in their own unit."""
        mean, square = sums[1:3] / count
        slopes = np.array([[1, 0, -mean], [-2 * mean, 1, 2 * mean**2 - square]]) / count
        added = slopes * [noise**2, noise**2, count_noise**2] @ slopes.T
        variance = (square + 0.5 - mean**2 + added[0, 0]) * count / max(1, count - 1)
        weights = (sums[3:] - noise).clip(0) + 1e-9
        distances = self.points - np.average(self.points, weights=weights)
        second, third, fourth = (np.average(distances**power, weights=weights) for power in (2, 3, 4))
        skew, kurtosis = (third / second**1.5, fourth / second**2) if second and variance > 1e-12 else (0, 1)
        sd = math.sqrt(max(0, variance))
        sampling = np.array([[sd**2, skew * sd**3], [skew * sd**3, max(0, kurtosis - 1) * sd**4]]) / count
        units = self.reach ** np.array([[2, 3], [3, 4]])
        return Moments(self.middle + self.reach * mean, self.reach**2 * variance, units * sampling, units * added)

    def quantile(self, level: float, sums: Floats, noise: float, count: float, count_noise: float) -> Figure:
        if self.exact:
            return rounded_quantile(level, self.points, sums[3:])
        ends = self.feature.scaled(self._ends, np)
        found = interpolated_quantile(level, ends, sums[3:], count, noise, count_noise)
        places = np.array([found.estimate, found.low, found.high, found.estimate + found.noise])
        estimate, low, high, further = self._at(places).tolist()
        is_beyond = abs(found.estimate) >= BOUND - 1e-9
        first, own, last = np.searchsorted(self.edges, [low, estimate, high])
        if _is_heaped(sums[3:], np.diff(ends), own, noise):
            estimate = _roundest(*self._ends[own : own + 2])
            low, high = float(self._ends[first]), float(self._ends[last + 1])
            further = estimate + (high - low) / 4
        return Figure(estimate, low, high, further - estimate, found.swamped or is_beyond)

    def is_clamped(self, sums: Floats, noise: float, count: float) -> bool:
        """Return whether clearly more than a few values lay beyond the `limits`, and so counted as those."""
        beyond = sums[3:][[0, -1]][self.limits != self.range]
        return not self.exact and bool((beyond > _MOST_CLAMPED * count + 3 * noise).any())


def _is_heaped(counts: Floats, widths: Floats, at: int, noise: float) -> bool:
    """Return whether a bin is clearly far denser than a neighbour, as with a score of a few whole values."""
    beside = [other for other in (at - 1, at + 1) if 0 <= other < len(counts) and widths[other] > 0]
    return any((counts[other] + 3 * noise) * widths[at] < counts[at] * widths[other] / 3 for other in beside)


def _roundest(low: float, high: float) -> float:
    """Return the number with the fewest digits in a bin, which holds its upper end and not its lower."""
    candidates = (round((low + high) / 2, digits) for digits in range(-9, 13))
    return float(next((each for each in candidates if low < each <= high or low == each == 0), high))


@dataclass(frozen=True)
class Sums:
    """The block of some patients, with the standard deviation of the noise on each of its cells."""

    cells: Floats
    noise: float

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.cells + other.cells, math.hypot(self.noise, other.noise))

    def __sub__(self, part: "Sums") -> "Sums":
        """Return the sums without a part of them."""
        return replace(self, cells=self.cells - part.cells, noise=math.sqrt(max(0, self.noise**2 - part.noise**2)))


class TableOneLayout:
    """Where each feature lies in a block. It follows from the study alone."""

    def __init__(self, study: Study, *, exact: bool = False) -> None:
        """Without DP it is always `exact`: no value is clamped, and the bins are fine."""
        exact = exact or not study.privacy.enabled
        self.features = study.features
        classes = metrics_of(study).classes
        self.classes = classes if 1 < len(classes) <= MOST_CLASSES else ()
        ordered = names(study.features, "static", *MEASURED, *CODED, *EMBEDDED)
        self.names = ordered[: MOST_FEATURES if study.has_model else MOST_WITHOUT_MODEL]
        self.numbers = {name: Number(one, exact=exact) for name in self.names if (one := study.features[name]).range}
        self.columns = {name: column for column, own in levels_by_column(study.features).items() for name in own}
        flags = [name for name in self.names if name not in self.numbers]
        self.recorders = {name: found for name in flags if (found := self._recorders(name))}
        """For each flag that can be missing, the flags of which any one shows that it was recorded."""
        self._flags: list[str | tuple[str, ...]] = [*flags, *dict.fromkeys(self.recorders.values())]
        self.places: dict[str | tuple[str, ...], int] = {key: 1 + at for at, key in enumerate(self._flags)}
        self.block = 1 + len(self._flags)
        for name, number in self.numbers.items():
            self.places[name] = self.block
            self.block += number.size
        rest = len(self._flags) / 4 + len(self.numbers) * _NUMBER_NORM**2
        self.presence = math.sqrt(max(1, rest / 8))
        self.bound = math.sqrt(rest + self.presence**2)
        self.size = self.block * max(1, len(self.classes))

    def _recorders(self, name: str) -> tuple[str, ...]:
        """A code that is absent means no. Only a column of a table can be left blank."""
        feature = self.features[name]
        if name in self.columns:
            return tuple(other for other, column in self.columns.items() if column == self.columns[name])
        is_column = feature.modality == "static" and not feature.any_value and "/" not in "".join(feature.codes)
        return (name,) * is_column

    @cached_property
    def _static(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(names(self.features, "static"))}

    def contributions(self, inputs: "Inputs", classes: NDArray[Any]) -> Floats:
        """Return what each stay adds, [B, size], given the class of its outcome."""
        values = feature_values(self.features, inputs)
        cells = np.zeros((len(inputs), self.block))
        cells[:, 0] = self.presence
        for key in self._flags:
            if isinstance(key, str):
                cells[:, self.places[key]] = values[key] - 0.5
            else:
                cells[:, self.places[key]] = 0.5 - inputs.known.numpy()[:, [self._static[n] for n in key]].any(1)
        for name, number in self.numbers.items():
            number.write(cells[:, self.places[name] :], values[name])
        if not self.classes:
            return cells
        blocks = np.zeros((len(inputs), len(self.classes), self.block))
        blocks[np.arange(len(inputs)), classes.astype(np.int64)] = cells
        return blocks.reshape(len(inputs), self.size)

    def blocks(self, released: Floats, noise: float) -> list[Sums]:
        """Return a site's sums for each class."""
        return [Sums(cells, noise) for cells in np.reshape(released, (-1, self.block))]
