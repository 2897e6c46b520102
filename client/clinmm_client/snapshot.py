"""The cohort on which a study was approved. The study runs on it, less later opt-outs, whatever is imported since.

It holds the models' inputs and the labels of patients, so only the home's owner can read it, and it is deleted as soon
as nothing needs it.
"""

import io
import json
import shutil
import time
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock

from clinmm.data.ids import FORMER_IDS, SOURCE_IDS
from clinmm.privacy.ledger import OPEN
from clinmm.runtime.codes import Code, RefusalError
from clinmm.runtime.database import now
from clinmm.runtime.files import new_file
from clinmm.runtime.service import make_home
from clinmm.transport.control import ACTIVE
from clinmm_client.home import OPT_OUT, Home
from clinmm_client.policy import read_opt_outs

if TYPE_CHECKING:
    from clinmm.data.site import Cohort
    from clinmm.study.roster import FrozenStudy
    from clinmm_client.offers import Offers

FOLDER = "snapshots"
KEPT_DAYS = 90
"""After a study has finished, if `export` has not been run by then."""
_FORMAT = 1
_APPLIED = "opt-outs-applied"
_COUNTERS = ("excluded", "impossible", "lost", "suspect")
_DAMAGE = (zipfile.BadZipFile, FileNotFoundError, EOFError, KeyError, ValueError, RuntimeError)


@contextmanager
def taking(home: Home, study: str, cohort: "Cohort", digest: str) -> Iterator[None]:
    """Write the cohort. It takes the place of any earlier snapshot of the study when the block succeeds."""
    import polars as pl

    folder = cohort.folder
    ids = pl.concat(folder.source_ids(name) for name in (SOURCE_IDS, FORMER_IDS))
    details = {
        "format": _FORMAT,
        "version": time.time_ns(),
        "time": now(),
        "digest": digest,
        "folder": [folder.name, str(folder.path), folder.origin],
        "import": _import_time(folder.path) if folder.has_row_numbers() else None,
    }
    with _locked(home), new_file(_path(home, study), overwrite=True) as draft:
        _write(draft, details, cohort, ids.rows())
        (home.path / FOLDER / _APPLIED).unlink(missing_ok=True)  # Someone may have opted out while the data were read.
        yield


def about(home: Home, study: str) -> dict[str, Any]:
    """Return a snapshot's `time`, the data's `digest`, and a `version` that changes with each approval.

    Raises `RefusalError` if the study must be approved again.
    """
    try:
        with zipfile.ZipFile(_path(home, study)) as archive:
            details: dict[str, Any] = json.loads(archive.read("about.json"))
    except _DAMAGE:
        raise _approve_again(study, "the data that were approved are no longer kept here") from None
    if details["format"] != _FORMAT:
        raise _approve_again(study, "another version of clinmm kept its data")
    # Such a patient opts out by having their row deleted, and nothing could find them here. Any import counts, since
    # whether the rows differ would say something about one patient.
    if details["import"] and _import_time(Path(home.enrolment.data)) not in (0, details["import"]):
        raise _approve_again(study, "the data were imported again, and their ids are only row numbers")
    return details


def load(home: Home, frozen: "FrozenStudy") -> "Cohort":
    """Return the approved cohort, without those who have opted out. Raises `RefusalError` as `about` does."""
    with _locked(home):
        return _read(home, frozen)[0]


def delete(home: Home, study: str) -> None:
    with _locked(home):
        _path(home, study).unlink(missing_ok=True)


def tidy(offers: "Offers") -> None:
    """Delete the snapshots that nothing needs, and then what is kept of the patients who have opted out."""
    for path in sorted((offers.home.path / FOLDER).glob("*.zip")):
        if not _is_needed(offers, path.stem):
            delete(offers.home, path.stem)
    _apply_opt_outs(offers)


def _is_needed(offers: "Offers", study: str) -> bool:
    home = offers.home
    state = home.ledger.state(study)
    # A study ends in the ledger just before its last stage is stored.
    is_finished = offers.stages().get(study) in ("finished", *ACTIVE)
    awaits_export = state == "ended" and (is_finished or "evaluation" in home.ledger.releases(study))
    try:
        about(home, study)
        return state in OPEN or (awaits_export and time.time() < _ended(home, study) + KEPT_DAYS * 86400)
    except (RefusalError, FileNotFoundError):
        return False


def _ended(home: Home, study: str) -> float:
    """When the study was first seen to have ended."""
    if not (marker := home.folder(study) / "ended").exists():
        marker.touch()
    return marker.stat().st_mtime


def _apply_opt_outs(offers: "Offers") -> None:
    """If the opt-out list has changed, delete its patients from the snapshots and from the cache of embeddings.

    Each snapshot is written again, whether or not it held one of them.
    """
    home = offers.home
    status, applied = (home.path / OPT_OUT).stat(), home.path / FOLDER / _APPLIED
    stamp = f"{status.st_mtime_ns} {status.st_ctime_ns} {status.st_size} {len(home.opt_outs)}"
    with _locked(home):
        if applied.exists() and applied.read_bytes() == stamp.encode():
            return
        if patients := set(home.opt_outs):
            from clinmm.pretrained.embedding import forget

            for path in sorted((home.path / FOLDER).glob("*.zip")):
                try:
                    cohort, ids, gone = _read(home, offers.study(path.stem))
                    with new_file(path, overwrite=True) as draft:
                        _write(draft, about(home, path.stem), cohort, ids)
                    patients |= gone
                except RefusalError:
                    stamp = ""  # Its study's text may be fetched again.
            forget(patients)
        applied.write_text(stamp, encoding="ascii")


def _read(home: Home, frozen: "FrozenStudy") -> tuple["Cohort", list[tuple[int, str]], frozenset[int]]:
    """Return the cohort without those who have opted out, the ids that were text, and who has opted out."""
    import polars as pl
    import torch

    from clinmm.data.site import OPTED_OUT, Cohort
    from clinmm.data.store import SiteFolder
    from clinmm.data.task_labels import labels_of
    from clinmm.models.inputs import Inputs

    name, folder, origin = about(home, frozen.hash)["folder"]
    try:
        with zipfile.ZipFile(_path(home, frozen.hash)) as archive:
            rest = json.loads(archive.read("cohort.json"))
            stays = pl.read_ipc(archive.read("stays.arrow"))
            dropped = pl.read_ipc(archive.read("dropped.arrow"))
            arrays = [np.load(io.BytesIO(archive.read(f"{field.name}.npy"))) for field in fields(Inputs)]
    except _DAMAGE:
        _path(home, frozen.hash).unlink(missing_ok=True)
        raise _approve_again(frozen.hash, "the copy of the data that were approved was damaged") from None
    cohort = Cohort(
        SiteFolder(name, Path(folder), origin),
        labels_of(frozen.study),
        stays,
        Inputs(*map(torch.from_numpy, arrays)),
        rest["events"],
        warnings=tuple(rest["warnings"]),
        dropped=dropped,
        **{key: Counter(rest[key]) for key in _COUNTERS},  # type: ignore[arg-type]
    )
    # A later import may lack a patient who has opted out, and with them the spelling of their id.
    gone = home.opt_outs | (read_opt_outs(home.path / OPT_OUT, rest["ids"]) if rest["ids"] else frozenset())
    return cohort.without(gone, OPTED_OUT), rest["ids"], gone


def _write(path: Path, details: dict[str, Any], cohort: "Cohort", ids: list[Any]) -> None:
    """A zip file has a checksum for each of its parts."""
    patients = set(cohort.patients)
    rest = {key: getattr(cohort, key) for key in ("events", *_COUNTERS)}
    rest |= {"warnings": cohort.flow["warnings"], "ids": [pair for pair in ids if pair[0] in patients]}
    path.touch(0o600)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("about.json", json.dumps(details))
        archive.writestr("cohort.json", json.dumps(rest))
        archive.writestr("stays.arrow", cohort.stays.write_ipc(None).getvalue())
        archive.writestr("dropped.arrow", cohort.dropped.write_ipc(None).getvalue())
        for field in fields(cohort.inputs):
            with archive.open(f"{field.name}.npy", "w", force_zip64=True) as part:
                np.save(part, getattr(cohort.inputs, field.name).numpy())


@contextmanager
def _locked(home: Home) -> Iterator[None]:
    make_home(folder := home.path / FOLDER)
    with FileLock(folder / "lock"):
        for left_by_a_crash in folder.glob(".clinmm-partial-*"):
            shutil.rmtree(left_by_a_crash)
        yield


def _path(home: Home, study: str) -> Path:
    return home.path / FOLDER / f"{study}.zip"


def _import_time(data: Path) -> int:
    return max((path.stat().st_mtime_ns for path in data.glob("metadata/clinmm.json")), default=0)


def _approve_again(study: str, why: str) -> RefusalError:
    return RefusalError(
        Code.APPROVE_AGAIN,
        f"Study {study[:8]} waits, since {why}. Run `clinmm-client check`, and then `clinmm-client approve` with its "
        "hash and --anyway. That costs no more of the budget.",
    )
