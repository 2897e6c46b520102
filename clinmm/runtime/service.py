"""What the two long-running commands share: a private home, one process for each home, and a log."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import RotatingFileHandler
from pathlib import Path

from filelock import FileLock, Timeout

from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import new_file
from clinmm.runtime.terminal import plain

log = logging.getLogger("clinmm")
log.addHandler(logging.NullHandler())
log.propagate = False  # Importing Opacus gives the root logger a handler.


def make_home(home: Path) -> None:
    """Make a folder that only its owner can enter."""
    home.mkdir(parents=True, exist_ok=True, mode=0o700)
    if home.stat().st_uid == os.getuid():
        home.chmod(0o700)


def write_private(path: Path, content: str | bytes, *, overwrite: bool = True) -> None:
    """Write a file that only its owner can read, and that is on disk, whole, when this returns."""
    with new_file(path, overwrite=overwrite) as draft:
        draft.touch(0o600)
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())


def is_running(home: Path) -> bool:
    """Whether a `run` command holds this home's lock."""
    try:
        with FileLock(home / "run.lock", timeout=0):
            return False
    except Timeout:
        return True


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))


@contextmanager
def running(home: Path, log_name: str) -> Iterator[None]:
    """Hold the home's lock, and log to standard output and to a file of at most 4 x 10 MB."""
    try:
        held = FileLock(home / "run.lock").acquire(timeout=2)
    except Timeout:
        raise ClinmmError(f"{home}: another `run` is using this home. Stop it first, or give another --home.") from None
    handlers: list[logging.Handler] = [
        logging.StreamHandler(sys.stdout),
        RotatingFileHandler(home / log_name, "a", 10_000_000, 3, "utf-8"),
    ]
    logging.raiseExceptions = False  # A full disk is reported by what needs the disk.
    log.setLevel(logging.INFO)
    for handler in handlers:
        handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
        log.addHandler(handler)
    with held:
        try:
            yield
        finally:
            for handler in handlers:
                log.removeHandler(handler)
