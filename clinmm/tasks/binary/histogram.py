"""The fixed bins of a released histogram, and what its noised sums say about the scores behind them.

Noise on each bin's own count would add up over the bins, and every measure is a sum over many. So a site releases
overlapping sums: a patient adds to their own bin and, less and less, to those below it, with a norm of 1 in all. The
histogram is recovered by undoing that, and the noise of neighbouring bins then largely cancels. This is the matrix
mechanism (Li et al., 2015). The count of events carries 1.4 times the noise of one sum, and not 5 times.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit, ndtr, ndtri

from clinmm.statistics.estimates import Estimate, Floats, NoisedRatio, Scale, Statistic, interval, stretch

EDGES = (-8.0, -7.2, -6.4, -5.8, *np.arange(-26, 7, 2) / 5, 1.7, 2.3, 3.0, 4.0)
"""In log-odds, and closest where clinical risks crowd. Bins of equal width in risk would bias the AUROC."""
_OUTER_WIDTH = 1.5
"""The two open bins are taken to be this wide."""
_OVERLAP = 0.87
"""The inner product of what two patients in neighbouring bins add."""
_PARTS = 8
_MOST_IN_TWO_BINS = 0.95
_DENSITY_BEND, _CALIBRATION_BEND = 0.3, 0.2
"""Prior standard deviations: of the log density's third derivative, and of the calibration curve's second."""
_SLOPE_SPREAD = 1.0
"""That of the calibration slope around 1. It only steadies the fit at a small site."""
_MISFIT = 3.0
"""That of a count around the fit, over what its bin would hold if the scores told nothing. It is kept this loose
because any tighter one trades noise for a shift wherever the real calibration curve bends."""


class Bins:
    """The bins of scores, in log-odds."""

    def __init__(self, thresholds: Sequence[float]) -> None:
        """Each threshold is an edge, and takes the place of a fixed one close to it."""
        own = logit(np.array(thresholds))
        self.edges: Floats = np.unique([*own, *(edge for edge in EDGES if np.all(abs(own - edge) > 0.15))])
        self._ends = np.concatenate([self.edges[:1] - _OUTER_WIDTH, self.edges, self.edges[-1:] + _OUTER_WIDTH])
        self._cuts = np.linspace(self._ends[:-1], self._ends[1:], _PARTS + 1, axis=1)
        self.grid: Floats = (self._cuts[:, 1:] + self._cuts[:, :-1]) / 2
        """[bins, parts]: the score that stands for each part of each bin."""
        self.centres: Floats = self.grid.mean(1)
        places = np.arange(len(self))
        self.overlaps = np.linalg.cholesky(_OVERLAP ** abs(places[:, None] - places))
        """[bins, sums]: what a patient in each bin adds to each released sum."""
        self.recovery = np.linalg.inv(self.overlaps)
        """[sums, bins]: from the sums back to the counts."""
        self.covariance = np.kron(np.eye(2), self.recovery.T @ self.recovery)
        """That of both outcomes' recovered counts, for a noise of 1 on each sum."""

    def __len__(self) -> int:
        return len(self.centres)

    def of(self, logits: Floats) -> NDArray[np.intp]:
        """Return each score's bin. NaN counts as the highest."""
        return np.searchsorted(self.edges, logits, "right")

    def shapes(self, counts: Floats) -> Floats:
        """Return how each count is spread over its bin, going by its neighbours, [2, bins, parts].

        Putting it all at the bin's centre would make ties, which lower the AUROC and flatten the calibration slope.
        The share below each edge is interpolated as a normal quantile, which is exact where scores are normal.
        """
        from scipy.interpolate import PchipInterpolator

        below = np.pad(counts.cumsum(1), ((0, 0), (1, 0)))
        below = ndtri(below / below[:, -1:].clip(min=1e-300)).clip(-6, 6)
        with np.errstate(over="ignore"):  # It divides by a nearly empty bin's slope, and handles the infinity.
            cumulative = PchipInterpolator(self._ends, below, axis=1)
        parts = np.diff(ndtr(cumulative(self._cuts))).clip(min=0) + 1e-12
        return parts / parts.sum(-1, keepdims=True)

    def groups(self, counts: Floats, noise: float) -> NDArray[np.int64]:
        """Return each bin's point on a calibration plot. Neighbours join until each stands above the noise."""
        total, start, groups = counts.sum(0), 0, np.zeros(len(self), np.int64)
        least = max(30, 20 * noise)
        for end in range(1, len(self)):
            if total[start:end].sum() >= max(least, total.sum() / 25) and total[end:].sum() >= least:
                start = end
                groups[end:] += 1
        return groups


def is_crowded(counts: Floats) -> bool:
    """Whether two neighbouring bins hold nearly everyone, or an event shares its bin with most other stays.

    Their counts would put the AUROC near 0.5, whatever it is.
    """
    stays = counts.sum(0)
    are_tied = counts[0] @ counts[1] > 0.5 * counts.sum(1).prod()
    return bool(are_tied or (stays[1:] + stays[:-1]).max() > _MOST_IN_TWO_BINS * stays.sum())


@dataclass(frozen=True)
class Fit:
    """A smooth, positive fit to a recovered histogram, with what it misses.

    A measure is taken on the fit, and then corrected to first order by the misfit. That undoes the shift which
    smoothing causes, and leaves out only the noise of bins that hold next to nobody of either outcome.
    """

    counts: Floats
    """[2, bins]"""
    shapes: Floats
    misfit: Floats
    """[2 * bins]"""
    jacobian: Floats
    """Of the counts plus the misfit, in the recovered counts."""
    covariance: Floats
    """That of the noise on the recovered counts."""

    @classmethod
    def of(cls, noised: Floats, bins: Bins, noise: float, gain: float = 1.0) -> "Fit":
        """Fit the recovered counts [2, bins]. With no noise they stay as they are.

        `noise` is that on the sums of the outcome. The others' is `gain` times as large.
        """
        noises = np.repeat([gain * noise, noise], len(bins))
        covariance = np.outer(noises, noises) * bins.covariance
        if noise == 0:
            counts = noised.clip(min=0)
            return cls(counts, bins.shapes(counts), np.zeros(counts.size), np.eye(counts.size), covariance)
        means, of_means = smoothed(noised, bins.centres, covariance, noise)
        counts = means.reshape(2, -1)
        # A small site is treated as one of some size, so that its estimates stay nearly linear and can be pooled.
        shares = counts / counts.sum(1, keepdims=True) + counts.sum(0) / counts.sum()
        prior = means + np.square(_MISFIT * counts.sum(1, keepdims=True).clip(min=10 * noise) * shares).ravel()
        kept = prior[:, None] * np.linalg.inv(np.diag(prior) + covariance)
        return cls(
            counts, bins.shapes(counts), kept @ (noised.ravel() - means), kept + of_means - kept @ of_means, covariance
        )

    @property
    def table(self) -> Floats:
        """The counts, spread over the parts of their bins: [2, bins * parts]."""
        return (self.counts[..., None] * self.shapes).reshape(2, -1)

    def estimate(self, one: Statistic, scale: Scale) -> Estimate | None:
        """Return a statistic of `table` with its interval."""
        if self.covariance.any():
            return self.ratio(one, scale).estimate(scale)
        return interval(one.value, float(np.square(self._by_bin(one.slopes)) @ self.counts.ravel()), scale, one.out_of)

    def ratio(self, one: Statistic, scale: Scale) -> NoisedRatio:
        """Return a statistic of `table` with its correction, and with its variances by the delta method."""
        slopes = self._by_bin(one.slopes)
        of_bottom = self._by_bin(np.broadcast_to(one.bottom_slopes, one.slopes.shape))
        bottom = 1 + of_bottom @ self.misfit
        gradients = np.stack([slopes + one.value * of_bottom, of_bottom]) @ self.jacobian
        (top_noise, shared_noise), (_, bottom_noise) = (gradients @ self.covariance @ gradients.T).tolist()
        sampling = np.square(slopes @ self.jacobian) @ self.counts.ravel()
        dispersion = 1 / one.out_of if one.out_of else float(sampling / stretch(one.value, scale).clip(min=1e-9))
        top = float(one.value * bottom + slopes @ self.misfit)
        return NoisedRatio(top, float(bottom), top_noise, shared_noise, bottom_noise, dispersion)

    def slopes(self, one: Statistic) -> Floats:
        """Return the slopes of a corrected statistic in the recovered counts, [2, bins]."""
        return (self._by_bin(one.slopes) @ self.jacobian).reshape(2, -1)

    def _by_bin(self, slopes: Floats) -> Floats:
        return (slopes.reshape(self.shapes.shape) * self.shapes).sum(-1).ravel()


def smoothed(noised: Floats, centres: Floats, covariance: Floats, noise: float) -> tuple[Floats, Floats]:
    """Return means [2 * bins] whose logs are smooth over the bins, and their Jacobian in the noised counts.

    It is penalised Fisher scoring, for Poisson counts with Gaussian noise.
    """
    bins = len(centres)
    log_odds = np.hstack([-np.eye(bins), np.eye(bins)])
    density = _derivative(centres, 3) @ np.eye(bins, 2 * bins) / _DENSITY_BEND
    calibration = _derivative(centres, 2) @ log_odds / _CALIBRATION_BEND
    slope = _derivative(centres, 1).mean(0) @ log_odds / _SLOPE_SPREAD
    penalty = density.T @ density + calibration.T @ calibration + np.outer(slope, slope)
    near = np.exp(-np.square(centres[:, None] - centres))
    log_means = np.log((noised @ (near / near.sum(1, keepdims=True))).ravel().clip(min=0.1 * min(1, noise)))
    for _ in range(30):
        means = np.exp(log_means)
        weights = means[:, None] * np.linalg.inv(np.diag(means) + covariance)
        information = weights * means + penalty + 1e-4 * np.eye(2 * bins)
        score = weights @ (noised.ravel() - means) - penalty @ log_means + slope / _SLOPE_SPREAD
        step = np.linalg.solve(information, score)
        if abs(step * means).max() < 0.05 * noise:
            break
        log_means += step / max(1, abs(step[means > 1e-2]).max(initial=0), step.max() / 4)
    return means, means[:, None] * np.linalg.solve(information, weights)


def _derivative(points: Floats, order: int) -> Floats:
    """The matrix that takes values at the points to their derivative of this order, by divided differences."""
    matrix = np.eye(len(points))
    for step in range(1, order + 1):
        matrix = step * np.diff(matrix, axis=0) / (points[step:] - points[:-step])[:, None]
    return matrix
