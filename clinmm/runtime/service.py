"""What the two long-running commands share: a private home, one process for each home, and a log."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from logging.handlers import RotatingFileHandler
from pathlib import Path

from filelock import FileLock, Timeout

from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import new_file, sync
from clinmm.runtime.terminal import plain

log = logging.getLogger("clinmm")
log.addHandler(logging.NullHandler())
log.propagate = False  # Importing Opacus gives the root logger a handler.


def make_home(home: Path) -> None:
    """Make a folder that only its owner can enter."""
    home.mkdir(parents=True, exist_ok=True, mode=0o700)
    if home.stat().st_uid == os.getuid():
        home.chmod(0o700)
    sync(home.absolute().parent)


def write_private(path: Path, content: str | bytes, *, overwrite: bool = True) -> None:
    """Write a file that only its owner can read, and that is on disk, whole, when this returns."""
    with new_file(path, overwrite=overwrite) as draft:
        draft.touch(0o600)
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def is_running(home: Path) -> bool:
    """Whether a `run` command holds this home's lock. It writes nothing, as `FileLock` would."""
    import fcntl

    try:
        with (home / "run.lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def locked(home: Path) -> AbstractContextManager[object]:
    """Take the lock that only one `run` or `restore` can hold."""
    try:
        return FileLock(home / "run.lock").acquire(timeout=2)
    except Timeout:
        raise ClinmmError(f"{home}: another `run` is using this home. Stop it first, or give another --home.") from None


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))


@contextmanager
def running(home: Path, log_name: str) -> Iterator[None]:
    """Hold the home's lock, and log to standard output and to a file of at most 4 x 10 MB."""
    held = locked(home)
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
