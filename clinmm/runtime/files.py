"""Reading users' text, and writing outputs that appear whole or not at all."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from clinmm.runtime.errors import ClinmmError

FORMAT = 1
"""The first version of every stored format. A file whose format has changed since passes its own."""


def read_text(path: Path, most_bytes: int) -> str:
    """Read a UTF-8 file, with or without a byte-order mark and with any line endings."""
    if not path.is_file():
        raise ClinmmError(f"{path}: there is no such file. Check the path.")
    if path.stat().st_size > most_bytes:
        raise ClinmmError(f"{path}: larger than the limit of {most_bytes:,} bytes. Check that it is the right file.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ClinmmError(f"{path}: not UTF-8 text. Save it again with the UTF-8 encoding.") from None


def json_text(content: dict[str, Any], version: int = FORMAT) -> str:
    """The content as JSON for a stored file, with its format version."""
    return json.dumps({"format": version, **content}, indent=2, allow_nan=False) + "\n"


def write_json(path: Path, content: dict[str, Any], version: int = FORMAT) -> None:
    """Write a stored file, with its format version."""
    path.write_text(json_text(content, version), encoding="utf-8")


def read_json(path: Path, newest: int = FORMAT) -> dict[str, Any]:
    """Read what `write_json` wrote, in any version up to `newest`."""
    return parse_json(read_text(path, 50_000_000), path, newest)


def parse_json(text: str | bytes, path: object, newest: int = FORMAT) -> dict[str, Any]:
    """Parse the text of a stored file. Raises if it is damaged, or its format is later than `newest`."""
    try:
        content: dict[str, Any] = json.loads(text)
        version = content["format"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ClinmmError(f"{path}: damaged or cut short. Copy it again from where it was made.") from None
    if version not in range(FORMAT, newest + 1):
        raise ClinmmError(f"{path}: written in format {version}, which this clinmm cannot read. Upgrade clinmm.")
    return content


@contextmanager
def new_file(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` when the block succeeds."""

    def check() -> None:
        if path.is_dir():
            raise ClinmmError(f"{path} is a folder. Give --out the name of a file.")
        if path.exists() and not (overwrite and path.is_file()):
            raise _exists(path)

    with _staged(path, check) as draft:
        yield draft


@contextmanager
def new_folder(path: Path, *, overwrite: bool = False, is_ours: Callable[[Path], bool]) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` when the block succeeds.

    Even with `overwrite`, only a folder that `is_ours` knows as an earlier output is replaced, so that a
    mistyped path cannot delete anything else.
    """

    def check() -> None:
        if path.resolve() == Path.cwd():
            raise ClinmmError(f"{path} is the current folder. Give --out a new folder inside it.")
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return
        if not (path.is_dir() and is_ours(path)):
            raise ClinmmError(f"{path} already exists and holds other things than this output. Choose another --out.")
        if not overwrite:
            raise _exists(path)

    with _staged(path, check) as draft:
        draft.mkdir()
        yield draft


def check_new_folder(path: Path) -> None:
    """Raise unless a folder can be made at `path` later on."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ClinmmError(f"{path} already exists. Choose another --out.")
    if not os.access(nearest := next(parent for parent in path.parents if parent.exists()), os.W_OK):
        raise ClinmmError(f"{nearest} cannot be written to. Choose another --out.")


def sync(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a power cut."""
    if sys.platform == "win32" or path.is_symlink():
        return
    import fcntl

    with suppress(OSError) if path.is_dir() else nullcontext():  # Some file systems cannot sync a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            with suppress(AttributeError, OSError):
                fcntl.fcntl(descriptor, getattr(fcntl, "F_FULLFSYNC"))  # noqa: B009
                return
            os.fsync(descriptor)  # On macOS this stops at the drive's cache, so it is only the second choice.
        finally:
            os.close(descriptor)


def _exists(path: Path) -> ClinmmError:
    return ClinmmError(f"{path} already exists. Choose another --out, or add --overwrite to replace it.")


@contextmanager
def _staged(path: Path, check: Callable[[], None]) -> Iterator[Path]:
    check()
    path = path.resolve()
    nearest = next(parent for parent in path.parents if parent.exists())
    scratch = Path(tempfile.mkdtemp(prefix=".clinmm-partial-", dir=nearest))
    draft, earlier = scratch / "draft", scratch / "earlier"
    try:
        yield draft
        for each in (*draft.rglob("*"), draft) if draft.is_dir() else (draft,):
            sync(each)
        check()  # Something else may have taken the name during a long run.
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            path.rename(earlier)
        draft.replace(path)
        for folder in path.parents[: path.parents.index(nearest) + 1]:
            sync(folder)
    finally:
        if earlier.exists() and not path.exists():
            earlier.rename(path)
        shutil.rmtree(scratch)
