"""Finding the numbers, such as 999 and -99, that a column uses to say that there is no value."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_NINES = [99, 999, 9999, 99999, 999999, 99.9, 99.99, 999.9, 999.99, 9999.9, 9999.99]
_HIGH = [*_NINES, 7, 8, 9, 77, 88, 97, 98, 555, 666, 777, 888, 996, 997, 998, 7777, 8888, 9997, 9998]
SUSPECTS = np.array([*_HIGH, *(-code for code in _HIGH), -1, -2, -3, -4, -5, -6], np.float32)
_NEIGHBOURS = 5


@dataclass(frozen=True)
class MissingCode:
    value: float
    count: int
    side: int
    """-1 if it lies below the real values, 1 if above, and 0 if among them."""
    is_certain: bool
    """Whether it is too frequent and too far from the real values to be one of them."""


def missing_codes(values: NDArray[np.float64], counts: NDArray[np.int64]) -> list[MissingCode]:
    """Return the numbers that seem to mean no value, among `values` that are distinct and in order.

    Such a number has a typical shape, and lies apart or is far too frequent.
    """
    is_suspect = np.isin(values.astype(np.float32), SUSPECTS)
    if len(ordinary := values[~is_suspect]) < 2:
        return []
    low, high = -_end(-values[::-1], -ordinary[::-1]), _end(values, ordinary)
    if ordinary[0] >= 0 and not (high <= 10 and (-2 in values or high == 1)):  # Unless a score from -2 to 2 or so.
        low = max(low, 0.0)
    is_real = (low <= values) & (values <= high)
    real, found = values[is_real], []
    for value, count in zip(values[is_suspect].tolist(), counts[is_suspect].tolist(), strict=True):
        side = 1 if value > high else -1 if value < low else 0
        if side:
            nearest = slice(-_NEIGHBOURS, None) if side > 0 else slice(_NEIGHBOURS)
            gap, step = max(value - high, low - value), np.median(np.diff(real[nearest]))
            is_far = gap >= high - low and (abs(value) > 9 or count >= 3)
            is_heaped = count >= max(5, 3 * counts[is_real][nearest].mean()) and gap > 3 * step
            is_only_negative = value < 0 <= low and (count >= max(3, 0.005 * counts.sum()) or low > 10 * step)
            if is_far or is_heaped or is_only_negative:
                is_certain = bool(is_far and count >= 5 and abs(value) > 9)
                found.append(MissingCode(float(f"{value:.6g}"), count, side, is_certain))
        elif abs(value) in _NINES and count >= max(10, 0.02 * counts.sum(), 8 * _beside(value, values, counts)):
            found.append(MissingCode(value, count, 0, False))
    return found


def _end(values: NDArray[np.float64], ordinary: NDArray[np.float64]) -> float:
    """The highest real value. Those that carry on from the ordinary ones are real, as 97 to 99 are of a saturation."""
    end, step = float(ordinary[-1]), np.median(np.diff(ordinary[-_NEIGHBOURS:]))
    for value in values[values > end].tolist():
        end = value if value - end <= 2 * step else end
    return end


def _beside(value: float, values: NDArray[np.float64], counts: NDArray[np.int64]) -> int:
    """The largest count among the nearest whole numbers, which people prefer to the fractions between them."""
    others = np.flatnonzero((values != value) & (values % 1 == 0))
    return int(counts[others[np.abs(values[others] - value).argsort()[:_NEIGHBOURS]]].max(initial=1))
