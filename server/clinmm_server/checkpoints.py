"""A method's state on disk. SQLite would write each vector twice, in small pages."""

import os
import shutil
from pathlib import Path

import safetensors.numpy

from clinmm.methods.method import State
from clinmm.runtime.database import StorageError
from clinmm_server.progress import Progress


class Checkpoints:
    """Each file is named after the progress that it belongs to: write it, store that progress, and then `tidy`.

    A crash at any point leaves the file of the stored progress whole.
    """

    def __init__(self, home: Path, study: str) -> None:
        self._folder = home / f"checkpoint-{study[:16]}"

    def write(self, progress: Progress, state: State) -> None:
        path = self._path(progress)
        try:
            self._folder.mkdir(exist_ok=True)
            safetensors.numpy.save_file(state, path)
            for each in (path, self._folder, self._folder.parent):
                _sync(each)
        except (OSError, safetensors.SafetensorError) as error:
            raise StorageError(f"{path}: {error}. Check the free disk space and the folder's permissions.") from None

    def read(self, progress: Progress) -> State | None:
        """None before the first training."""
        if not progress.logs:
            return None
        try:
            return safetensors.numpy.load_file(self._path(progress))
        except (OSError, safetensors.SafetensorError):
            raise StorageError(
                f"{self._path(progress)} is missing or damaged. Restore the whole home from a backup, "
                "or give the study up with `clinmm-server cancel`."
            ) from None

    def tidy(self, progress: Progress) -> None:
        for path in set(self._folder.iterdir()) - {self._path(progress)}:
            path.unlink()

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, progress: Progress) -> Path:
        training = max(progress.logs)
        return self._folder / f"training-{training}-round-{progress.logs[training].rounds}.safetensors"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
