"""Uploads as integers modulo 2^32, on a scale at which the sum over all sites cannot wrap."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from clinmm.privacy.query import Query, Training

LEAST_NOISE_UNITS = 100
_BLOCK = 1 << 15  # Values at a time, so that every pass over them stays in the cache.


@dataclass(frozen=True)
class FixedPoint:
    """Values within ±bound, from at most `sites` sites. One last word counts the sites that reached the bound."""

    bound: float
    sites: int

    @classmethod
    def of(cls, query: Query, training: Training, stays: float) -> Self:
        """Return a scale that no entry of a site's upload should reach, given the training's released count."""
        if not query.descent:
            room = 1 if query.shareable and query.sigma else 8  # A finer grid keeps a smaller part of the noise.
            return cls(room * query.bound / query.stays * stays + 9 * query.noise, len(training.sites))
        per_step = 8 * query.bound + 9 * query.noise / query.divisor(stays)
        return cls(query.descent.learning_rate * query.descent.steps * per_step, len(training.sites))

    @property
    def limit(self) -> int:
        return (2**31 - 1) // self.sites

    @property
    def unit(self) -> float:
        return self.bound / self.limit

    def encode(self, values: NDArray[np.floating], weight: float = 1.0) -> NDArray[np.uint32]:
        """The words of `weight` times the values."""
        limit, words = self.limit, np.empty(len(values) + 1, np.int32)
        words[-1] = 0
        for start in range(0, len(values), _BLOCK):
            units = np.multiply(values[start : start + _BLOCK], weight * limit / self.bound, dtype=np.float64)
            if not -limit < units.min() <= units.max() < limit:
                words[-1], units = 1, np.nan_to_num(units).clip(-limit, limit)
            words[start : start + len(units)] = np.rint(units, out=units)
        return words.view(np.uint32)

    def encode_wrapping(self, values: NDArray[np.float64]) -> NDArray[np.uint32]:
        """The words of values that hold only part of their noise. A cut at the bound would show where they lie."""
        return np.append(np.rint(values / self.unit), 0).astype(np.int64).astype(np.uint32)

    def decode(self, total: NDArray[np.uint32], weight: float = 1.0) -> tuple[NDArray[np.float64], int]:
        """`weight` times the sum of the values, and how many sites reached the bound."""
        unit = weight * self.bound / self.limit
        return np.multiply(total[:-1].view(np.int32), unit, dtype=np.float64), int(total[-1])


def keeps_noise(query: Query, training: Training, stays: float, sharers: int) -> bool:
    """Return whether a site's part of a shared noise outlasts rounding. Local noise is whole before it is rounded."""
    if sharers == 1:
        return True
    gain = query.descent.learning_rate / query.divisor(stays) if query.descent else 1
    return gain * query.noise / sharers**0.5 >= LEAST_NOISE_UNITS * FixedPoint.of(query, training, stays).unit
