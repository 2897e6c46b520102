"""A backup as one private ZIP file, whose manifest says whose it is. Each side's `backup.py` says what goes in."""

import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from clinmm.runtime.database import now
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import json_text, new_file, parse_json
from clinmm.runtime.service import locked, make_home

MOST_BYTES = 50_000_000_000
MOST_FILES = 100_000
_MANIFEST = "clinmm-backup.json"
_NAME = r"\w[\w.-]*(/\w[\w.-]*)*"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError)


@contextmanager
def new_archive(path: Path, command: str, *, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder. When the block succeeds, what it holds becomes a backup that only its owner can read."""
    if path.exists() and not (overwrite and path.is_file() and zipfile.is_zipfile(path)):
        raise ClinmmError(f"{path} already exists. Give another name, or add --overwrite if it is an earlier backup.")
    with new_file(path, overwrite=overwrite) as draft:
        folder = draft.with_name("files")
        folder.mkdir()
        made = now()
        yield folder
        files = files_in(folder)
        _check_size(path, len(files), sum((folder / name).stat().st_size for name in files))
        draft.touch(0o600)
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
            archive.writestr(_MANIFEST, json_text({"command": command, "made": made, "files": files}))
            for name in files:
                archive.write(folder / name, name)


def files_in(folder: Path) -> list[str]:
    """Return the files under a folder, but for hidden and half-written ones."""
    names = (Path(inner, name).relative_to(folder).as_posix() for inner, _, found in os.walk(folder) for name in found)
    return sorted(name for name in names if re.fullmatch(_NAME, name))


def copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


@contextmanager
def unpacked(path: Path, command: str, home: Path) -> Iterator[tuple[Path, str]]:
    """Lock a home, and yield a scratch folder with a backup's files, and the time at which it was made."""
    if not path.is_file():
        raise ClinmmError(f"{path}: there is no such file. Check the path.")
    is_new = not home.exists()
    make_home(home)
    try:
        with locked(home), tempfile.TemporaryDirectory(prefix=".clinmm-partial-", dir=home) as scratch:
            yield Path(scratch), _unpack(path, command, Path(scratch))
    finally:
        if is_new and {each.name for each in home.iterdir()} <= {"run.lock"}:
            shutil.rmtree(home)


def _unpack(path: Path, command: str, folder: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            _check_size(path, len(members), size := sum(member.file_size for member in members))
            if size > shutil.disk_usage(folder).free:
                raise ClinmmError(f"{path} unpacks to {size / 1e6:,.0f} MB. Free that much at {folder.parent}.")
            for member in members:  # A member is never read past the size that it states.
                is_plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                if not is_plain or member.header_offset < 0 or not re.fullmatch(_NAME, member.filename):
                    raise ValueError
            if archive.getinfo(_MANIFEST).file_size > 200 * MOST_FILES:
                raise ValueError
            manifest = parse_json(archive.read(_MANIFEST), path)
            if manifest["command"] != command:
                raise ClinmmError(f"{path} is not a backup of {command}. Restore it with the command that made it.")
            if archive.namelist() != [_MANIFEST, *manifest["files"]]:
                raise ValueError
            archive.extractall(folder, members[1:])
            return str(manifest["made"])
    except (*_DAMAGE, TypeError):
        raise ClinmmError(f"{path} is damaged, or is not a backup that {command} made. Use another copy.") from None


def _check_size(path: Path, files: int, size: int) -> None:
    if files > MOST_FILES or size > MOST_BYTES:
        raise ClinmmError(
            f"{path} is over a backup's limit of {MOST_FILES:,} files and {MOST_BYTES / 1e9:g} GB. "
            "Check that it is the right file. A larger home can be copied while it is stopped."
        )


def is_whole(read: Callable[[Path], object], path: Path) -> bool:
    try:
        read(path)
    except (ClinmmError, FileNotFoundError):
        return False
    return True


def put_in_place(source: Path, home: Path, name: str) -> None:
    """Move a file into a home. What it replaces is kept under replaced/, with any `-wal` file that belongs to it."""
    aside = home / "replaced" / now()[:19].replace(":", "")
    for old in (name, f"{name}-wal", f"{name}-shm"):
        if (home / old).exists():
            (aside / old).parent.mkdir(parents=True, exist_ok=True)
            (home / old).replace(aside / old)
    with new_file(home / name) as draft:
        source.chmod(0o600)
        shutil.move(source, draft)
