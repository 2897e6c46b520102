"""Updates as integers modulo 2^32, on a scale at which the sum over all sites cannot wrap."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_BLOCK = 1 << 15  # Values at a time, so that every pass over them stays in the cache.


@dataclass(frozen=True)
class FixedPoint:
    """Values within ±bound, from at most `sites` sites. One last word counts the sites that reached the bound."""

    bound: float
    sites: int

    @property
    def limit(self) -> int:
        return (2**31 - 1) // self.sites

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

    def decode(self, total: NDArray[np.uint32], weight: float = 1.0) -> tuple[NDArray[np.float64], int]:
        """`weight` times the sum of the values, and how many sites reached the bound."""
        unit = weight * self.bound / self.limit
        return np.multiply(total[:-1].view(np.int32), unit, dtype=np.float64), int(total[-1])
