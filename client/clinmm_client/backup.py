"""Backing a site's home up, and restoring it so that no release is repeated and no spending is forgotten."""

import filecmp
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from clinmm.privacy.audit import verified
from clinmm.privacy.ledger import OPEN, Ledger, mechanisms_in
from clinmm.privacy.lifetime import Budget
from clinmm.runtime.archive import copy_file, files_in, is_whole, new_archive, put_in_place, unpacked
from clinmm.runtime.database import StorageError
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import read_json, read_text
from clinmm.runtime.service import write_private
from clinmm_client import snapshot
from clinmm_client.home import (
    ACCEPTED,
    ENROLMENT,
    LEDGER,
    OPT_OUT,
    POLICY,
    SIGNING_KEY,
    Home,
    open_ledger,
    read_enrolment,
    read_signing_key,
    read_whole_policy,
)
from clinmm_client.policy import MOST_OPT_OUT_BYTES
from clinmm_client.policy_log import note_policy

Found = TypeVar("Found")
COMMAND = "clinmm-client"
_RULES = (POLICY, OPT_OUT, f"{ACCEPTED}/{POLICY}", f"{ACCEPTED}/{OPT_OUT}")


def backup(home: Home, out: Path, *, overwrite: bool = False) -> None:
    """Write the keys, the rules, the ledger and the studies. No patient's record goes in."""
    with new_archive(out, COMMAND, overwrite=overwrite) as folder:
        read_enrolment(home.path / ENROLMENT)
        read_signing_key(home.path / SIGNING_KEY)
        home.ledger.database.check()
        home.ledger.database.copy_to(folder / LEDGER)
        for name in (ENROLMENT, SIGNING_KEY, *_RULES, *_study_files(home.path)):
            with suppress(FileNotFoundError):
                copy_file(home.path / name, folder / name)


def _study_files(home: Path) -> list[str]:
    return ["stages.json", *(f"studies/{name}" for name in files_in(home / "studies"))]


def restore(file: Path, home: Path, *, is_latest: bool = False) -> list[str]:
    """Fill a home from a backup, keeping whatever the home still has whole. Returns what the operator must know.

    Unless the backup `is_latest`, the site may since have released anything that its open studies allow.
    """
    with unpacked(file, COMMAND, home) as (copy, made):
        _require_same_site(file, copy, home)
        notes = [f"Restored {home} from the backup of {made}.", *_restore_ledger(copy, home, made, is_latest)]
        for name in _study_files(copy):
            if (copy / name).exists():
                _mend(copy, home, name, read_json if name.endswith(".json") else None)
        policies = (home / ACCEPTED / POLICY, copy / POLICY, copy / ACCEPTED / POLICY)
        if not is_whole(read_whole_policy, home / POLICY):
            if policy := next((each for each in policies if is_whole(read_whole_policy, each)), None):
                put_in_place(policy, home, POLICY)
        elif (copy / POLICY).exists() and not filecmp.cmp(copy / POLICY, home / POLICY, shallow=False):
            notes.append(f"Kept this home's own {POLICY}, which differs from the backup's.")
        _join_opt_outs(copy, home)
        _mend(copy, home, SIGNING_KEY, read_signing_key)
        _mend(copy, home, ENROLMENT, read_enrolment)  # Last, since no client runs without it.
        with closing(Home(home)) as restored, suppress(ClinmmError):
            notes += [
                f"Study {row['hash'][:8]} goes on, once it has its data: copy snapshots/ here, or approve it again."
                for row in restored.ledger.studies()
                if row["state"] == "approved" and not (home / snapshot.FOLDER).exists()
            ]
            note_policy(restored)
    return [*notes, f"Before you start `{COMMAND} run`, bring {OPT_OUT} and {POLICY} up to date."]


def _require_same_site(file: Path, copy: Path, home: Path) -> None:
    """By its key or, where that is damaged, by its enrolment."""

    def identity(folder: Path, by_key: bool) -> object:
        if by_key:
            return read_signing_key(folder / SIGNING_KEY).public_key()
        enrolment = read_enrolment(folder / ENROLMENT)
        return enrolment.site, enrolment.authority

    readers = ((read_signing_key, SIGNING_KEY), (read_enrolment, ENROLMENT), (_check_ledger, LEDGER))
    if damaged := [name for read, name in readers if not is_whole(read, copy / name)]:
        raise ClinmmError(f"{file}: its {damaged[0]} is damaged, or from a later clinmm. Use another backup.")
    by_key = is_whole(read_signing_key, home / SIGNING_KEY)
    is_known = by_key or is_whole(read_enrolment, home / ENROLMENT)
    if (is_known and identity(home, by_key) != identity(copy, by_key)) or (home / "authority.pem").exists():
        raise ClinmmError(f"{home} has another key than {file}, so it is another's home. Give an empty --home.")


def _check_ledger(path: Path) -> None:
    with closing(open_ledger(path, "read")) as ledger:
        ledger.database.check()
        for _ in verified(ledger.database):
            pass


def _restore_ledger(copy: Path, home: Path, made: str, is_latest: bool) -> list[str]:
    """The home's own ledger stays if it is whole, unless the backup's goes on from it. Either learns from the other."""
    with suppress(StorageError):
        Ledger(home / LEDGER, "read").close()  # One from a later clinmm is not damaged, and must not be replaced.
    keeps_own = is_whole(_check_ledger, home / LEDGER) and not _goes_on_from(copy / LEDGER, home / LEDGER)
    kept, other = (home / LEDGER, copy / LEDGER) if keeps_own else (copy / LEDGER, home / LEDGER)
    with closing(Ledger(kept, "write")) as ledger:
        before = {row["hash"]: row["state"] for row in ledger.studies()}
        ledger.note("restored", backup=made, declared_latest=is_latest, kept_own_ledger=keeps_own)
        if not is_latest:
            ledger.distrust()
        if known := _readable(partial(Ledger, other, "read")):
            with closing(known):
                _learn(ledger, known)
        closed = [row for row in ledger.studies() if row["state"] == "carried over" != before.get(row["hash"])]
    if not keeps_own:
        put_in_place(kept, home, LEDGER)
    notes = [f"Study {row['hash'][:8]} ({row['name']}) now counts in full, and gets nothing more." for row in closed]
    return [f"Kept this home's own {LEDGER}, which is whole."] * keeps_own + notes


def _goes_on_from(later: Path, earlier: Path) -> bool:
    """Whether one ledger's audit log has all of another's, and more."""
    with closing(Ledger(later, "read")) as longer, closing(Ledger(earlier, "read")) as shorter:
        number, last = shorter.database.rows("SELECT number, hash FROM audit ORDER BY number DESC LIMIT 1")[0]
        query = "SELECT number, hash FROM audit WHERE number BETWEEN ? AND ?"
        chain = longer.database.pairs(query, number, number + 1)
    return len(chain) == 2 and chain[number] == last


def _learn(ledger: Ledger, other: Ledger) -> None:
    """Count in full each study of which the other ledger knows more. If it is damaged, go by what can be read."""
    for row in _readable(other.studies) or ():
        study = row["hash"]
        own = ledger.state(study)
        released = _readable(partial(other.count_of_releases, study))
        is_ahead = own in (None, *OPEN) if released is None else released > ledger.count_of_releases(study)
        if is_ahead or row["state"] == "carried over" or (row["state"] in OPEN and own is None):
            stated = None if row["epsilon"] is None else Budget(row["epsilon"], row["delta"])
            ledger.carry_over(study, row["name"], stated, mechanisms_in(row))
        elif row["state"] not in OPEN:
            ledger.end(study, row["name"], row["state"])


def _readable(read: Callable[[], Found]) -> Found | None:
    try:
        return read()
    except ClinmmError:
        return None


def _mend(copy: Path, home: Path, name: str, read: Callable[[Path], object] | None) -> None:
    """With no way to `read` it, a file is one that never changes, so it is damaged if it differs."""
    is_same = (home / name).exists() and filecmp.cmp(copy / name, home / name, shallow=False)
    if not (is_same or (read and is_whole(read, home / name))):
        put_in_place(copy / name, home, name)


def _join_opt_outs(copy: Path, home: Path) -> None:
    """A patient who is on any list stays out. A list that is only the beginning of another may end in half an id."""
    lists = (home / OPT_OUT, home / ACCEPTED / OPT_OUT, copy / OPT_OUT, copy / ACCEPTED / OPT_OUT)
    texts = [_readable(partial(read_text, path, MOST_OPT_OUT_BYTES)) or "" for path in lists]
    first, *others = (text for text in texts if not any(other != text and other.startswith(text) for other in texts))
    listed = set(first.splitlines())
    missing = dict.fromkeys(line for text in others for line in text.splitlines() if line not in listed)
    if missing or first != texts[0]:
        write_private(copy / OPT_OUT, "\n".join([first.rstrip("\n"), *missing, ""]))
        put_in_place(copy / OPT_OUT, home, OPT_OUT)
