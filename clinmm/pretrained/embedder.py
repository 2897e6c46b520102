"""The interface that all encoders of notes and images have."""

from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from clinmm.runtime.errors import ClinmmError

Embedder = Callable[[bytes], NDArray[np.float32]]
"""From one note's UTF-8 text, or one image file's content, to its embedding."""


class UnreadableError(Exception):
    """One note or image cannot be read. It counts as missing, and the others go on."""


def require_extra(extra: str, module: str) -> None:
    """Raise, with the command that installs clinmm's `extra`, unless this module is installed."""
    if not find_spec(module):
        raise ClinmmError(
            f"This needs clinmm's {extra} extra, and {module} is not installed. "
            f'In clinmm\'s source folder, run: pip install --constraint constraints.txt ".[{extra}]"'
        )
