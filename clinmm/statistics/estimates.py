"""Measures as functions of a table of counts, and their 95% intervals. Released and exact results share them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, logit, ndtri

Floats = NDArray[np.float64]
Estimates = dict[str, Any]
"""An `Estimate` or None under each measure's key, and whatever else the task's report draws."""
FEWEST_PER_CLASS = 10
Scale = Literal["logit", "log", "plain"]
RANGES = {"logit": (0, 1), "log": (0, np.inf), "plain": (-np.inf, np.inf)}
_STRETCHES = {"logit": (-1, 1, 0), "log": (0, 1, 0), "plain": (0, 0, 1)}
Z = float(ndtri(0.975))


@dataclass(frozen=True)
class Estimate:
    """A value with its standard error and its 95% interval."""

    estimate: float
    se: float
    low: float
    high: float


@dataclass(frozen=True)
class PooledEstimate:
    """The average over sites with its 95% interval, and the 95% prediction interval for a new site."""

    estimate: float
    low: float
    high: float
    prediction_low: float
    prediction_high: float
    tau: float
    """The standard deviation between sites, on the measure's scale."""
    i_squared: float
    sites: int


Interval = Estimate | PooledEstimate


@dataclass(frozen=True)
class Measure:
    """A measure of performance, such as the AUROC: how it is named, shown and pooled."""

    key: str
    title: str
    scale: Scale
    """On which it is about normal, for intervals and for pooling."""
    digits: int = 3
    better: Literal["higher", "lower"] | float = "higher"
    """Or the ideal value."""
    meaning: str = ""
    where: str = ""
    """Such as the threshold, which a table of its own states only once."""
    compared: bool = True
    """Whether a difference between two models means that one is better."""

    @property
    def label(self) -> str:
        return f"{self.title} {self.where}".strip()

    def is_informative(self, low: float, high: float) -> bool:
        """Return whether an interval is narrow enough to say anything.

        For an AUROC, a width of 0.5 is all the way from guessing to perfect. An error has a unit, so its ends are
        compared by their ratio.
        """
        return high < 4 * low if self.scale == "log" else high - low < 0.5


@dataclass(frozen=True)
class Statistic:
    """A measure's value on a table of counts, with its gradient for the delta method."""

    value: float
    slopes: Floats
    """How much one more patient in each cell would move the value. Every variance follows from these."""
    out_of: float | None = None
    """For a share of patients, their number."""
    bottom_slopes: Floats | float = 0.0
    """For a ratio, the slopes of the log of its denominator."""


@dataclass(frozen=True)
class NoisedRatio:
    """A measure as the ratio of two released sums, each with Gaussian noise. It can be pooled however small they are.

    top - value * bottom has a mean of zero at the true value, even where the ratio means nothing (Fieller, 1954).
    """

    top: float
    bottom: float
    top_noise: float
    shared_noise: float
    bottom_noise: float
    """The noise's variances, and its covariance."""
    dispersion: float
    """The sampling variance of top - value * bottom, over the value's `stretch`."""

    def variance(self, scale: Scale) -> Floats:
        """Return that of top - value * bottom, as the coefficients of a quadratic in the value."""
        noise = np.array([self.bottom_noise, -2 * self.shared_noise, self.top_noise])
        return noise + self.dispersion * np.array(_STRETCHES[scale])

    def estimate(self, scale: Scale) -> Estimate | None:
        """Return the ratio, with the interval of the values that a score test would not reject.

        That is Fieller's interval, and with no noise Wilson's. There is none unless the denominator stands clear of
        its noise, and some value within the scale's range would do.
        """
        if self.bottom <= Z * self.bottom_noise**0.5:
            return None
        variance = self.variance(scale)
        a, b, c = np.array([self.bottom**2, -2 * self.top * self.bottom, self.top**2]) - Z**2 * variance
        ends = (-b + np.array([-1, 1]) * max(0, b**2 - 4 * a * c) ** 0.5) / (2 * a)
        value, low, high = np.clip([self.top / self.bottom, *ends], *RANGES[scale]).tolist()
        se = max(0.0, float(np.polyval(variance, value))) ** 0.5 / self.bottom
        return Estimate(value, se, min(low, value), max(high, value)) if low < high else None


def stretch(value: ArrayLike, scale: Scale) -> Floats:
    """Return how far a value moves for a step of 1 on its scale. A sampling variance is about proportional to it."""
    return np.polyval(_STRETCHES[scale], np.asarray(value))


def ratio(table: Floats, top: ArrayLike, bottom: ArrayLike, *, share: bool = False) -> Statistic | None:
    """Return one weighted sum of the table over another, or None if the second is not positive."""
    above, below = (np.broadcast_to(np.asarray(weights, float), table.shape) for weights in (top, bottom))
    if (total := float((table * below).sum())) <= 0:
        return None
    value = float((table * above).sum()) / total
    return Statistic(value, (above - value * below) / total, total if share else None, below / total)


def noised_variance(slopes: Floats, counts: Floats, noise: float) -> float:
    """Return the delta method's variance, where each count is Poisson and carries Gaussian noise."""
    return float((np.square(slopes) * (counts.clip(min=0) + noise**2)).sum())


def clustered_variance(slopes: Floats, patients: NDArray[np.int64]) -> float:
    """Return the cluster-robust variance from each stay's slope, with patients as the clusters."""
    return float(np.square(np.bincount(np.unique(patients, return_inverse=True)[1], slopes)).sum())


def interval(value: float, variance: float, scale: Scale, out_of: float | None = None) -> Estimate:
    """Return the value with a 95% interval that is normal on `scale`.

    A share `out_of` some patients gets Wilson's interval, widened by any variance beyond the binomial.
    """
    se, sides = variance**0.5, np.array([-Z, Z])
    value = float(np.clip(value, 0, 1)) if scale == "logit" else value
    if out_of is not None:
        binomial, shrink = value * (1 - value) / out_of, 1 + Z**2 / out_of
        wilson = (value + Z**2 / (2 * out_of) + sides * np.sqrt(binomial + Z**2 / (4 * out_of**2))) / shrink
        ends = (value + np.sign(sides) * np.hypot(wilson - value, Z * max(0, variance - binomial) ** 0.5)).clip(0, 1)
    elif scale == "log" and value > 0:
        ends = value * np.exp(sides * min(se / value, 100))
    elif scale == "logit" and 0 < value < 1:
        ends = expit(logit(value) + sides * se / (value * (1 - value)))
    else:
        ends = (value + sides * se).clip(*RANGES[scale])
    return Estimate(float(value), float(se), float(min(ends[0], value)), float(max(ends[1], value)))


def normal_scores(count: int = 500) -> Floats:
    """Return evenly spaced quantiles of the standard normal distribution, which stand for a sample with no chance."""
    return ndtri((np.arange(count) + 0.5) / count)


def one_hot(places: NDArray[Any], size: int) -> Floats:
    """Return [B, size] zeros, with a 1 at each row's place."""
    return (places[:, None] == np.arange(size)).astype(np.float64)


def whole_numbers(counts: Floats) -> list[int]:
    return [round(max(0.0, count)) for count in counts.tolist()]


def too_few(noise: float, cells: int) -> float:
    """Return the count below which a sum of so many noised cells supports no estimate.

    The margin keeps out a site that only its noise lifted over the line: that same noise would bias its estimates.
    """
    return FEWEST_PER_CLASS + 3 * noise * cells**0.5
