"""Releasing means of bounded values, such as each patient's error or recall, with intervals that hold the noise.

    means = Means(Bounded("mae", 0, 60, share=2), Bounded("coverage", 0, 1))
    rows = means.contributions({"mae": errors, "coverage": covered})  # [B, means.cells], each of norm at most 1.
    found = means.released(noised_sum, noise)  # A `Mean` under each key, or None where too few patients count.
    found["mae"].estimate("log")

Give `weights` where a mean is over some stays only, or is a ratio of sums: hits / codes is the mean of each stay's
hits / codes, weighted by its codes / the most that a stay can have. `statistics` gives the same means exactly.

A value v, scaled to [0, 1], adds its weight times ((1 - v)^2, sqrt(14) v (1 - v), v^2). That has a norm of at most 1,
and gives the count, the sum and the sum of squares for hardly more noise than the first two alone would take.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from clinmm.statistics.estimates import Estimate, Floats, Scale, Statistic, interval, ratio, too_few

_MIDDLE = 14**0.5
_COUNT, _SUM, _SQUARES = np.array([[1, 2 / _MIDDLE, 1], [0, 1 / _MIDDLE, 1], [0, 0, 1]])


@dataclass(frozen=True)
class Bounded:
    """A value whose mean is released. One beyond `low` or `high` counts as that end, and NaN as `high`."""

    key: str
    low: float
    high: float
    share: float = 1.0
    """Of the release's precision, relative to the others'."""

    def clipped(self, values: ArrayLike) -> Floats:
        return np.fmin(np.asarray(values, np.float64), self.high).clip(self.low)


@dataclass(frozen=True)
class Mean:
    """A released mean, with what its interval needs."""

    value: float
    patients: float
    """The sum of the weights."""
    spread: float
    """The variance of one patient's value."""
    noise_variance: float
    bounds: Bounded

    def estimate(self, scale: Scale) -> Estimate:
        """Return the mean with its interval, which errs on the wide side with weights below 1."""
        variance = self.spread / self.patients + self.noise_variance
        found = interval(self.value, variance, scale)
        return replace(found, low=max(found.low, self.bounds.low), high=min(found.high, self.bounds.high))


class Means:
    """Several bounded values whose means share one release."""

    def __init__(self, *values: Bounded) -> None:
        self.values, self.cells = values, 3 * len(values)
        shares = np.array([each.share for each in values], np.float64)
        self._gains = np.sqrt(shares / shares.sum())

    def contributions(self, values: Mapping[str, ArrayLike], weights: Mapping[str, ArrayLike] | None = None) -> Floats:
        """Return what each stay adds, [B, cells], from [B] values by key and any [B] weights from 0 to 1."""
        cells = []
        for each, gain in zip(self.values, self._gains, strict=True):
            own = (each.clipped(values[each.key]) - each.low) / (each.high - each.low)
            parts = np.stack([np.square(1 - own), _MIDDLE * own * (1 - own), np.square(own)])
            cells.append(gain * parts * _weights(each, weights, len(own)))
        return np.vstack(cells).T

    def released(self, summary: Floats, noise: float) -> dict[str, Mean | None]:
        parts = zip(self.values, summary.reshape(-1, 3), self._gains, strict=True)
        return {each.key: _mean(each, cells / gain, noise / gain) for each, cells, gain in parts}

    def statistics(
        self, values: Mapping[str, ArrayLike], weights: Mapping[str, ArrayLike] | None = None
    ) -> dict[str, Statistic | None]:
        """Return the exact means of the same clipped values, with a slope for each stay."""
        found = {}
        for each in self.values:
            own = each.clipped(values[each.key])
            weight = _weights(each, weights, len(own))
            found[each.key] = ratio(np.ones(len(own)), weight * own, weight)
        return found


def _weights(of: Bounded, weights: Mapping[str, ArrayLike] | None, stays: int) -> Floats:
    given = np.asarray((weights or {}).get(of.key, np.ones(stays)), np.float64)
    return np.nan_to_num(given).clip(0, 1)


def _mean(of: Bounded, cells: Floats, noise: float) -> Mean | None:
    if (patients := float(cells @ _COUNT)) < too_few(noise, 2):
        return None
    value, width = float(np.clip(cells @ _SUM / patients, 0, 1)), of.high - of.low
    spread = float(np.clip(cells @ _SQUARES / patients - value**2, 0, value * (1 - value)))
    noise_variance = float(np.square(noise * (_SUM - value * _COUNT) / patients).sum())
    return Mean(of.low + width * value, patients, spread * width**2, noise_variance * width**2, of)
