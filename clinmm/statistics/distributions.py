"""Shares, means, standard deviations and quantiles from noised sums, with intervals that hold the noise."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from clinmm.statistics.estimates import Floats, NoisedRatio, Z

LARGEST_NOISE = 0.2
"""In standard deviations of the patients' values. A mean or a quantile with more noise than this is swamped."""
LARGEST_SHARE_NOISE = 0.05
_TINY = 1e-4


@dataclass(frozen=True)
class Figure:
    """A value with its 95% interval."""

    estimate: float
    low: float
    high: float
    noise: float = 0.0
    """The standard deviation of the privacy noise in the estimate."""
    swamped: bool = False
    """Whether the noise is so large that only the interval should be read."""

    def __post_init__(self) -> None:
        """Take Python's own types, so that it is the same when it is read back from JSON."""
        vars(self).update({key: (bool if key == "swamped" else float)(value) for key, value in vars(self).items()})


@dataclass(frozen=True)
class Moments:
    """A mean and a variance, with the covariances [2, 2] of their errors from sampling and from noise."""

    mean: float
    variance: float
    sampling: Floats
    noise: Floats

    @classmethod
    def of_share(cls, share: Figure, patients: float) -> Self:
        variance = share.estimate * (1 - share.estimate)
        slopes = np.array([1, 1 - 2 * share.estimate])
        both = np.outer(slopes, slopes)
        return cls(share.estimate, variance, both * variance / patients, both * share.noise**2)

    def mean_figure(self, spread: float, limits: tuple[float, float]) -> Figure:
        """Return the mean. `spread` is a typical standard deviation, by which the noise is judged."""
        margin = Z * math.sqrt(self.sampling[0, 0] + self.noise[0, 0])
        estimate, low, high = np.clip(self.mean + np.array([0, -margin, margin]), *limits).tolist()
        noise = math.sqrt(self.noise[0, 0])
        return Figure(estimate, low, high, noise, noise > LARGEST_NOISE * spread)

    def sd_figure(self) -> Figure:
        """Return the standard deviation. Its interval is made for the variance, whose noise is normal."""
        margin = Z * math.sqrt(self.sampling[1, 1] + self.noise[1, 1])
        estimate, low, high = np.sqrt((self.variance + np.array([0, -margin, margin])).clip(0)).tolist()
        noise = math.sqrt(estimate**2 + math.sqrt(self.noise[1, 1])) - estimate if self.noise[1, 1] else 0.0
        return Figure(estimate, low, max(high, noise), noise, noise > LARGEST_NOISE * estimate)


def share_of(part: float, whole: float, noise: Floats, design_effect: float = 1.0) -> Figure:
    """Return part / whole, where `noise` is the covariance [2, 2] of the two. The whole must be well above zero."""
    ratio = NoisedRatio(part, whole, noise[0, 0], noise[0, 1], noise[1, 1], design_effect * whole)
    share = min(1.0, max(0.0, part / whole))
    slopes = np.array([1, -share]) / whole
    error = math.sqrt(max(0, slopes @ noise @ slopes))
    found = ratio.estimate("logit")
    low, high = (found.low, found.high) if found else (max(0, share - Z * error), min(1, share + Z * error))
    return Figure(share, low, high, error, error > min(LARGEST_SHARE_NOISE, share / 3, (1 - share) / 3))


def standardised_difference(one: Moments, other: Moments) -> Figure | None:
    """Return the difference of two means, over the root of the mean of their variances."""
    if (variance := (one.variance + other.variance) / 2) <= 0:
        return None
    spread = math.sqrt(variance)
    value = (one.mean - other.mean) / spread
    sampling = noise = 0.0
    for sign, group in ((1, one), (-1, other)):
        slopes = np.array([sign / spread, -value / (4 * variance)])
        sampling += max(0, slopes @ group.sampling @ slopes)
        noise += max(0, slopes @ group.noise @ slopes)
    margin = Z * math.sqrt(sampling + noise)
    is_unscaled = math.sqrt(one.noise[1, 1] + other.noise[1, 1]) / 2 > 2 * LARGEST_NOISE * variance
    is_swamped = is_unscaled or math.sqrt(noise) > max(LARGEST_NOISE / 2, abs(value) / 4)
    return Figure(value, value - margin, value + margin, math.sqrt(noise), is_swamped)


def interpolated_quantile(
    level: float, edges: Floats, counts: Floats, total: float, noise: float, total_noise: float
) -> Figure:
    """Return a quantile from noised counts between `edges`, with Woodruff's interval. `total` is their better sum.

    Within a bin the values are taken to follow a piece of a normal curve. The edges should be in standard deviations.
    """
    bins = len(counts)
    shares = np.sort((counts + (total - counts.sum()) / bins).cumsum()[:-1] / total)
    scores = ndtri(np.clip([0, *shares, 1], _TINY, 1 - _TINY)) + 1e-9 * np.arange(bins + 1)
    below = (np.interp(ndtri(level), scores, np.arange(bins + 1)) - np.arange(bins)).clip(0, 1)
    added = noise**2 * bins * below.var() + (total_noise * (below.mean() - level)) ** 2
    error = math.sqrt(added) / total
    margin = Z * math.sqrt(level * (1 - level) / total + error**2)
    levels = (level + np.array([0, -margin, margin, -error, error])).clip(_TINY, 1 - _TINY)
    estimate, low, high, lower, higher = np.interp(ndtri(levels), scores, edges).tolist()
    spread = (higher - lower) / 2
    return Figure(estimate, low, high, spread, spread > LARGEST_NOISE or error > 2 * LARGEST_SHARE_NOISE)


def rounded_quantile(level: float, points: Floats, counts: Floats) -> Figure:
    """Return a quantile of values that were each rounded to one of `points`, with an interval from their ranks."""
    running = counts.cumsum()
    total = running[-1]

    def at(rank: float) -> float:
        """Between two ranks it interpolates, as NumPy does."""
        rank = min(max(rank, 0), total - 1)
        low, high = points[np.searchsorted(running, [math.floor(rank) + 0.5, math.ceil(rank) + 0.5])]
        return float(low + (high - low) * (rank % 1))

    rank = level * (total - 1)
    margin = Z * math.sqrt(total * level * (1 - level))
    return Figure(at(rank), at(math.floor(rank - margin)), at(math.ceil(rank + margin)))
