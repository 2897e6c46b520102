"""The error of predicting a site's median for everyone, from a release in which no patient depends on the median.

Each real value is shared between the two fixed knots around it, by its nearness to each. Those sums give the mean
distance of the values from any knot exactly, and the median is where that distance is least.
"""

from dataclasses import dataclass

import numpy as np

from clinmm.statistics.estimates import Floats, noised_variance, ratio
from clinmm.tasks.regression.config import GAIN, Quantity

_STEPS = np.array([*np.arange(1, 9) / 8, 1.25, 1.5, 2, 3])
"""In scales from the centre. Far knots carry most of the noise, so there are few."""


@dataclass(frozen=True)
class Median:
    value: float
    error: float
    sampling_variance: float
    noise_variance: float
    """Both of the `error`."""


class Knots:
    def __init__(self, quantity: Quantity) -> None:
        self.values = quantity.marks([0, *_STEPS, *-_STEPS])
        self._close = quantity.value(GAIN * np.array([-1.5, 1.5]))

    def __len__(self) -> int:
        return len(self.values)

    def shares(self, values: Floats) -> Floats:
        """Return each value's shares of the two knots around it, [B, knots], which add up to 1."""
        place = np.interp(values, self.values, np.arange(len(self)))
        return (1 - np.abs(place[:, None] - np.arange(len(self)))).clip(min=0)

    def median(self, sums: Floats, noise: float) -> Median | None:
        """Return the median with its error, or None where sparse knots would overstate that error."""
        distances = np.abs(self.values[:, None] - self.values)
        best = int(np.argmin(distances @ sums))
        error = ratio(sums, distances[best], 1)
        if error is None or not self._close[0] <= self.values[best] <= self._close[1]:
            return None
        sampling, of_noise = noised_variance(error.slopes, sums, 0), noised_variance(error.slopes, 0 * sums, noise)
        return Median(float(self.values[best]), max(0.0, error.value), sampling, of_noise)
