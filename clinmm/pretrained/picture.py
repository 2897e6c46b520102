"""What the decoders of all image formats share."""

import numpy as np
from numpy.typing import NDArray

from clinmm.pretrained.embedder import UnreadableError

Picture = NDArray[np.float32]
MOST_PIXELS = 80_000_000


def check_size(pixels: int) -> None:
    if pixels > MOST_PIXELS:
        raise UnreadableError(f"more than the limit of {MOST_PIXELS:,} pixels")


def min_max_scaled(values: Picture, real: NDArray[np.bool_] | bool = True) -> Picture:
    """The values from 0 at the darkest `real` pixel to 1 at the brightest, for a file that gives no window."""
    if not np.any(real):
        return np.zeros_like(values)
    low, high = values.min(initial=np.inf, where=real), values.max(initial=-np.inf, where=real)
    return (values - low) / (high - low or 1)
