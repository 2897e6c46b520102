"""The interface that all encoders of notes and images have."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from clinmm.runtime.errors import ClinmmError

Vector = NDArray[np.float32]
Shares = TypeVar("Shares")


@dataclass(frozen=True)
class Embedder(Generic[Shares]):
    """From one note's UTF-8 text, or one image file's content, to its embedding: a sum over words or regions."""

    read: Callable[[bytes], Vector]
    shares: Callable[[bytes, Vector], Shares]
    """Given a slope, each word's or region's part in its product with the embedding, scaled to length 1."""

    def __call__(self, content: bytes) -> Vector:
        return self.read(content)


def length(vector: Vector) -> float:
    """Return what to divide by for a length of 1. Zeros stay zeros."""
    return float(np.sqrt(np.square(vector).sum())) or 1.0


class UnreadableError(Exception):
    """One note or image cannot be read. It counts as missing, and the others go on."""


def require_extra(extra: str, module: str) -> None:
    """Raise, with the command that installs clinmm's `extra`, unless this module is installed."""
    if not find_spec(module):
        raise ClinmmError(
            f"This needs clinmm's {extra} extra, and {module} is not installed. "
            f'In clinmm\'s source folder, run: pip install --constraint constraints.txt ".[{extra}]"'
        )
