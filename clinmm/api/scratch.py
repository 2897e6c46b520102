"""A temporary folder for patients' data."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Self


class ScratchFolder:
    """A folder that only this user can open. It is removed when nothing refers to this object, or when Python exits."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="clinmm-")).resolve()
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())

    def __deepcopy__(self, memo: object) -> Self:
        """Share the folder with the copy of its owner, so that it lasts as long as either does."""
        return self


def _remove(path: Path, maker: int) -> None:
    if os.getpid() == maker:  # A forked process has a copy of every object, and owns none of their folders.
        shutil.rmtree(path, ignore_errors=True)
