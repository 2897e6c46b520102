"""A method's state on disk. SQLite would write each vector twice, in small pages."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import ValidationError

from clinmm.methods.method import State
from clinmm.runtime.database import Database, StorageError
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import sync
from clinmm_server.progress import Progress

_CHECKSUM = "checksum of the checkpoint"


class DamagedStudyError(ClinmmError):
    """It pauses one study, and leaves what is stored of it as it is."""

    def __init__(self, what: object) -> None:
        super().__init__(
            f"{what} is missing or damaged. Stop the server and run `clinmm-server restore FILE`, "
            "or give the study up with `clinmm-server cancel`."
        )


def stored_progress(database: Database, study: str) -> Progress | None:
    row = database.row("SELECT json FROM progress WHERE study = ?", study)
    try:
        return Progress.model_validate_json(row["json"]) if row else None
    except ValidationError:
        raise DamagedStudyError(f"Its progress in {database.path}") from None


class Checkpoints:
    """Each file is named after the progress that it belongs to: write it, store that progress, and then `tidy`.

    A crash at any point leaves the file of the stored progress whole.
    """

    def __init__(self, home: Path, study: str) -> None:
        self.folder = home / f"checkpoint-{study[:16]}"

    def write(self, progress: Progress, state: State) -> None:
        path = self.path(progress)
        try:
            if not self.folder.exists():
                self.folder.mkdir()
                sync(self.folder.parent)
            # safetensors writes memory as it lies, which would transpose a matrix that is stored by column.
            state = {name: np.asarray(array, order="C") for name, array in state.items()}
            safetensors.numpy.save_file(state | {_CHECKSUM: np.array([_checksum(state)])}, path)
            sync(path)
            sync(self.folder)
        except (OSError, safetensors.SafetensorError) as error:
            raise StorageError(f"{path}: {error}. Check the free disk space and the folder's permissions.") from None

    def read(self, progress: Progress) -> State | None:
        """None before the first training."""
        if not progress.logs:
            return None
        try:
            state = safetensors.numpy.load_file(self.path(progress))
            stored = state.pop(_CHECKSUM).tolist()
        except (OSError, KeyError, TypeError, safetensors.SafetensorError):
            raise DamagedStudyError(self.path(progress)) from None
        if stored != [_checksum(state)]:
            raise DamagedStudyError(self.path(progress))
        return state

    def tidy(self, progress: Progress) -> None:
        for path in set(self.folder.iterdir()) - {self.path(progress)}:
            path.unlink()

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def path(self, progress: Progress) -> Path:
        training = max(progress.logs)
        return self.folder / f"training-{training}-round-{progress.logs[training].rounds}.safetensors"


def _checksum(state: State) -> int:
    total = 0
    for name, values in sorted(state.items()):
        total = zlib.crc32(np.ascontiguousarray(values).data, zlib.crc32(f"{name} {values.dtype}".encode(), total))
    return total
