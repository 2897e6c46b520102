"""The fixed bins of a released histogram, and what its noised counts say about the scores behind them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from clinmm.statistics.estimates import Floats

EDGES = (-6.0, -5.0, -4.3, -3.7, -3.2, -2.7, -2.2, -1.8, -1.4, -0.95, -0.5, 0.0, 0.7, 1.6, 3.0)
"""In log-odds, and closest where clinical risks crowd. Bins of equal width in risk would bias the AUROC."""
_OUTER_WIDTH = 2.0
"""The two open bins are taken to be this wide."""
_PARTS = 8
_MOST_IN_TWO_BINS = 0.95
_DENSITY_BEND, _CALIBRATION_BEND = 0.3, 0.2
"""Prior standard deviations: of the log density's third derivative, and of the calibration curve's second."""


class Bins:
    """The bins of scores, in log-odds."""

    def __init__(self, thresholds: Sequence[float]) -> None:
        """Each threshold is an edge, and takes the place of a fixed one close to it."""
        own = logit(np.array(thresholds))
        self.edges: Floats = np.unique([*own, *(edge for edge in EDGES if np.all(abs(own - edge) > 0.2))])
        self._ends = np.concatenate([self.edges[:1] - _OUTER_WIDTH, self.edges, self.edges[-1:] + _OUTER_WIDTH])
        self._cuts = np.linspace(self._ends[:-1], self._ends[1:], _PARTS + 1, axis=1)
        self.grid: Floats = (self._cuts[:, 1:] + self._cuts[:, :-1]) / 2
        """[bins, parts]: the score that stands for each part of each bin."""
        self.centres: Floats = self.grid.mean(1)

    def __len__(self) -> int:
        return len(self.centres)

    def of(self, logits: Floats) -> NDArray[np.intp]:
        """Return each score's bin. NaN counts as the highest."""
        return np.searchsorted(self.edges, logits, "right")

    def shapes(self, counts: Floats) -> Floats:
        """Return how each count is spread over its bin, going by its neighbours, [2, bins, parts].

        Putting it all at the bin's centre would make ties, which lower the AUROC and flatten the calibration slope.
        """
        from scipy.interpolate import PchipInterpolator

        with np.errstate(over="ignore"):  # It divides by a nearly empty bin's slope, and handles the infinity.
            cumulative = PchipInterpolator(self._ends, np.pad(counts.cumsum(1), ((0, 0), (1, 0))), axis=1)
        parts = np.diff(cumulative(self._cuts)).clip(min=0) + 1e-9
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
    """Whether two neighbouring bins hold nearly everyone. Their counts would put the AUROC near 0.5, whatever it is."""
    stays = counts.sum(0)
    return bool((stays[1:] + stays[:-1]).max() > _MOST_IN_TWO_BINS * stays.sum())


def denoised(noised: Floats, centres: Floats, noise: float) -> tuple[Floats, Floats]:
    """The expected counts [2, bins] given the noised ones, and the Jacobian of that map over the flattened cells.

    Most of the noise in a measure comes from cells that hold next to nobody, such as events at the lowest scores.
    A count plus noise^2 is about Poisson with mean m + noise^2. We fit log m, smooth over the bins, and give each
    cell the part m / (m + noise^2) of that sum. So a count well above the noise stays as it is, and none is negative.
    """
    if noise == 0:
        return noised.clip(min=0), np.eye(noised.size)
    variance, bins = noise**2, len(centres)
    shifted = (noised.ravel() + variance).clip(min=0)
    density = _derivative(centres, 3) @ np.hstack([np.eye(bins), np.zeros((bins, bins))]) / _DENSITY_BEND
    calibration = _derivative(centres, 2) @ np.hstack([-np.eye(bins), np.eye(bins)]) / _CALIBRATION_BEND
    penalty = density.T @ density + calibration.T @ calibration
    log_means = np.log(noised.ravel().clip(min=min(1, noise)))
    for _ in range(100):
        means = np.exp(log_means)
        kept = means / (means + variance)
        information = np.diag(means * kept + 1e-6) + penalty
        step = np.linalg.solve(information, kept * shifted - means - penalty @ log_means)
        log_means += step / max(1, abs(step[means > 1e-3]).max(initial=0), step.max() / 4)
        if abs(step * means).max() < 1e-3 * noise:
            break
    through_fit = (shifted * kept * (1 - kept))[:, None] * np.linalg.solve(information, np.diag(kept))
    return (kept * shifted).reshape(2, -1), np.diag(kept) + through_fit


def _derivative(points: Floats, order: int) -> Floats:
    """The matrix that takes values at the points to their derivative of this order, by divided differences."""
    matrix = np.eye(len(points))
    for step in range(1, order + 1):
        matrix = step * np.diff(matrix, axis=0) / (points[step:] - points[:-step])[:, None]
    return matrix
