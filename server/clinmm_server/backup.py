"""Backing the coordinator's home up, and restoring it. When it runs again, `catch_up` skips the rounds it has lost."""

import shutil
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from clinmm.runtime.archive import copy_file, files_in, is_whole, new_archive, put_in_place, unpacked
from clinmm.runtime.database import StorageError
from clinmm.runtime.errors import ClinmmError
from clinmm.transport.control import ACTIVE
from clinmm_server.checkpoints import Checkpoints, DamagedStudyError, stored_progress
from clinmm_server.home import AUTHORITY, STATE, Home, read_authority

COMMAND = "clinmm-server"
_TRIES = 200
_OPEN = f"SELECT hash FROM studies WHERE stage IN {ACTIVE}"


def backup(home: Home, out: Path, *, overwrite: bool = False) -> list[str]:
    """Write the authority, the state, the checkpoints that belong to that state, and results/. Returns any warnings."""
    with new_archive(out, COMMAND, overwrite=overwrite) as folder:
        (folder / AUTHORITY).write_text(home.authority.pem, encoding="utf-8")
        home.database.check()
        for tries_left in reversed(range(_TRIES)):
            with home.database.transaction(), ExitStack() as files:
                # A running study deletes a checkpoint once it has stored the next, but an open file can still be read.
                paths = _checkpoints(home)
                opened = {}
                for path in paths:
                    with suppress(FileNotFoundError):
                        opened[folder / path.relative_to(home.path)] = files.enter_context(path.open("rb"))
                if len(opened) < len(paths) and tries_left:
                    continue
                home.database.copy_to(folder / STATE)
                for target, source in opened.items():
                    target.parent.mkdir()
                    with target.open("wb") as copy:
                        shutil.copyfileobj(source, copy)
                damaged = [study for (study,) in home.database.rows(_OPEN) if not _can_resume(home, folder, study)]
                break
        for name in files_in(home.path / "results"):
            copy_file(home.path / "results" / name, folder / "results" / name)
    return [f"Study {study[:8]} has a damaged checkpoint, so this backup cannot resume it." for study in damaged]


def _checkpoints(home: Home) -> list[Path]:
    paths = []
    for (study,) in home.database.rows(_OPEN):
        with suppress(DamagedStudyError):
            if (progress := stored_progress(home.database, study)) and progress.logs:
                paths.append(Checkpoints(home.path, study).path(progress))
    return paths


def restore(file: Path, path: Path) -> list[str]:
    """Fill a home from a backup, keeping whatever the home still has whole. Returns what the operator must know."""
    with unpacked(file, COMMAND, path) as (copy, made):
        if not (is_whole(read_authority, copy / AUTHORITY) and is_whole(_check_state, copy)):
            raise ClinmmError(f"{file}: its files are damaged, or from a later clinmm. Use another backup.")
        has_authority = is_whole(read_authority, path / AUTHORITY)
        is_foreign = has_authority and (
            read_authority(path / AUTHORITY).certificate != read_authority(copy / AUTHORITY).certificate
        )
        if is_foreign or (path / "enrolment.json").exists():
            raise ClinmmError(f"{path} has another key than {file}, so it is another's home. Give an empty --home.")
        with suppress(StorageError):
            if (path / STATE).exists():
                Home(path, read_only=True).close()  # One from a later clinmm is not damaged, and must not be replaced.
        notes = [f"Restored {path} from the backup of {made}."]
        if is_whole(_check_state, path) and _age(path) >= _age(copy):
            notes += [f"Kept this home's own {STATE}, which is whole and no older.", *_mend_studies(copy, path)]
        else:
            for name in files_in(copy):
                if name.startswith("checkpoint-"):
                    put_in_place(copy / name, path, name)
            put_in_place(copy / STATE, path, STATE)
            notes.append("Revoke again any site that you have revoked since, and invite any that has enrolled since.")
        for name in files_in(copy / "results"):
            if not (path / "results" / name).exists():
                put_in_place(copy / "results" / name, path, f"results/{name}")
        if not has_authority:
            put_in_place(copy / AUTHORITY, path, AUTHORITY)
    return [*notes, f"`{COMMAND} run` will ask the sites where they are, and skip any rounds that it has lost."]


def _check_state(path: Path) -> None:
    with closing(Home(path, read_only=True)) as home:
        home.database.check()


def _age(path: Path) -> tuple[float, int]:
    """Return what only ever grows in a home: when it last heard from a site, and its number of studies."""
    with closing(Home(path, read_only=True)) as home:
        seen, studies = home.database.rows("SELECT max(last_seen), (SELECT count(*) FROM studies) FROM sites")[0]
    return seen or 0.0, studies


def _can_resume(home: Home, folder: Path, study: str) -> bool:
    try:
        if progress := stored_progress(home.database, study):
            Checkpoints(folder, study).read(progress)
    except DamagedStudyError:
        return False
    return True


def _mend_studies(copy: Path, path: Path) -> list[str]:
    """Take each open study whose checkpoint is damaged back to where the backup has it."""
    notes = []
    with closing(Home(path)) as home, closing(Home(copy, read_only=True)) as earlier:
        for (study,) in home.database.rows(_OPEN):
            if _can_resume(home, path, study):
                continue
            row = earlier.database.row("SELECT * FROM progress WHERE study = ?", study)
            if not row or not _can_resume(earlier, copy, study):
                notes.append(f"The backup has no checkpoint of study {study[:8]}. Use a later one, or `cancel` it.")
                continue
            for name in files_in(copy):
                if name.startswith(Checkpoints(copy, study).folder.name):
                    put_in_place(copy / name, path, name)
            with home.database.transaction():
                home.database.change("REPLACE INTO progress VALUES (?, ?, ?, ?)", *row)
                home.database.change("UPDATE studies SET note = '' WHERE hash = ?", study)
            notes.append(f"Study {study[:8]} had a damaged checkpoint, and is back at round {row['done']}.")
    return notes
