"""A number's range, centre and scale, in round figures."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clinmm.study.features import BOUND

_Values = NDArray[np.float64]
_LONGEST_TAIL = math.sinh(BOUND)
"""In scales from the centre. With `long_tail`, values up to there stay apart."""


def scaling(values: _Values, codes: Collection[float] = (), *, is_static: bool = False) -> dict[str, Any]:
    """The `range`, `centre` and `scale` of a feature with these values, and whether it is `log` or `long_tail`.

    The range is well beyond the values, to keep real extremes and to reveal no patient's. It leaves out the `codes`.

    The scale is wide enough that hardly any value reaches the bound of a model's inputs.
    """
    low, middle, high = np.quantile(values, [0.025, 0.5, 0.975])
    least, most, ends = float(values.min()), float(values.max()), np.quantile(values, [0.002, 0.998])
    is_count = is_static and least == 1 and not (values % 1).any()  # Another site may have a count of 0.
    if least > 0 and not is_count and high - middle > 4 * (middle - low) > 0:
        span = [10.0 ** math.floor(math.log10(least) - 0.5), 10.0 ** math.ceil(math.log10(most) + 0.5)]
        scale = _widened(np.log(values.clip(low, high)).std(), np.abs(np.log(ends / middle)).max() / BOUND, 2)
        keys = {"centre": _rounded(middle, 2), "scale": _rounded(scale, 2), "log": True}
    else:
        margin = 5 * (most - least)
        span = [round_outwards(least - margin, -1, margin), round_outwards(most + margin, 1, margin)]
        span[0] = max(span[0], 0.0) if least >= 0 else span[0]
        keys = _linear(values if low == high else values.clip(low, high), values, ends, is_static)
    span[0] = max([span[0], *(_short_of(code, least) for code in codes if code < least)])
    span[1] = min([span[1], *(_short_of(code, most) for code in codes if code > most)])
    return {"range": span, **keys, "centre": min(max(keys["centre"], span[0]), span[1])}


def _linear(bulk: _Values, values: _Values, ends: _Values, is_static: bool) -> dict[str, Any]:
    centre, spread = float(bulk.mean()), float(bulk.std())
    reach, keys = float(np.abs(ends - centre).max()), {}
    if len(np.unique(values)) == 2:
        spread = float(np.ptp(values))  # As far apart as a flag's two inputs.
    elif is_static and reach > BOUND * spread:
        spread, keys = _widened(spread, float(np.abs(values - centre).max()) / _LONGEST_TAIL, 5), {"long_tail": True}
    else:
        spread = _widened(spread, reach / BOUND, 2)
    return {"centre": round(centre, 1 - math.floor(math.log10(spread))), "scale": _rounded(spread, 2), **keys}


def _widened(spread: float, wanted: float, most: float) -> float:
    """The spread widened to `wanted`, but at `most` so many times, so that one typo does not flatten the rest."""
    return min(max(spread, wanted), most * spread)


def _short_of(code: float, nearest: float) -> float:
    """A round figure about halfway from the nearest real value to a code."""
    side, gap = (1 if code > nearest else -1), abs(code - nearest)
    return round_outwards(nearest + side * gap / 2, side, gap / 3)


def round_outwards(end: float, side: int, size: float) -> float:
    """The number rounded up (`side` 1) or down (-1), at the first digit of `size`."""
    digit = 10.0 ** math.floor(math.log10(size))
    return _rounded(side * math.ceil(side * end / digit) * digit, 12) + 0.0


def _rounded(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")
