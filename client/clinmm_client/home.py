"""The site's state folder: its keys, policy, ledger and studies. None of it leaves the site."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from clinmm.data.ids import FORMER_IDS, SOURCE_IDS
from clinmm.privacy.ledger import Ledger
from clinmm.privacy.lifetime import Account
from clinmm.runtime.database import Mode
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import json_text, read_json, read_text
from clinmm.runtime.service import write_private
from clinmm.transport.connection import Connection
from clinmm.transport.tls import Credentials, load_key
from clinmm.transport.wire import Wire
from clinmm_client.policy import Policy, read_opt_outs, read_policy

ENROLMENT, SIGNING_KEY, LEDGER = "enrolment.json", "signing.key", "ledger.sqlite"
POLICY, OPT_OUT = "policy.toml", "opt-out.txt"
ACCEPTED = "accepted"
"""The folder with the policy and the opt-out list as they were last in force."""
RESTORE = "Restore it from a backup, with `clinmm-client restore FILE`"
Content = TypeVar("Content")


class Enrolment(Wire):
    site: str
    address: str
    data: str
    proxy: str | None
    authority: str
    certificate: str
    key: str

    @property
    def certificate_expires(self) -> datetime:
        return x509.load_pem_x509_certificate(self.certificate.encode()).not_valid_after_utc

    def connect(self) -> Connection:
        return Connection(self.address, Credentials(self.authority, self.certificate, self.key), self.proxy)

    def save(self, home: Path) -> None:
        write_private(home / ENROLMENT, json_text(self.model_dump()))


class Home:
    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        if not (path / ENROLMENT).exists() and not (path / LEDGER).exists():
            raise ClinmmError(f"{path}: no site is enrolled here. Run `clinmm-client enrol`, or give the right --home.")
        self.path = path
        self.ledger = open_ledger(path / LEDGER, "read" if read_only else "write")
        self._accepted: dict[str, tuple[int, ...]] = {}

    def close(self) -> None:
        self.ledger.close()

    @cached_property
    def site(self) -> str:
        return self.enrolment.site

    @property
    def enrolment(self) -> Enrolment:
        return _current(self.path / ENROLMENT, read_enrolment)

    @property
    def policy(self) -> Policy:
        return _current(self.path / POLICY, read_whole_policy)

    def keep_accepted(self) -> None:
        """Copy the policy and the opt-out list if they are in force, so that it will show if either is cut short."""
        for name, in_force in ((POLICY, lambda: self.policy), (OPT_OUT, lambda: self.opt_outs)):
            path = self.path / name
            with suppress(ClinmmError, OSError):  # Each stance says so.
                if (stamp := _stamp(path)) != self._accepted.get(name):
                    content = path.read_bytes()
                    in_force()
                    if stamp == _stamp(path) and content != _accepted_text(path):
                        write_private(self.path / ACCEPTED / name, content)
                    self._accepted[name] = stamp

    def account(self, without: str = "") -> Account:
        """Return the site's account or, where each patient has one, that of a new patient."""
        policy = self.policy
        return self.ledger.account(policy.lifetime, by_patient=policy.patient_accounts, without=without)

    @property
    def opt_outs(self) -> frozenset[int]:
        data = Path(self.enrolment.data)
        patterns = (f"{site}{name}" for site in ("", "*/") for name in (SOURCE_IDS, FORMER_IDS))
        stamps = tuple(_stamp(path) for pattern in patterns for path in data.glob(pattern))
        listed = _current(self.path / OPT_OUT, _read_opt_outs, data if stamps else None, stamps)
        if listed and _has_row_numbers(data):
            raise ClinmmError(
                f"{self.path / OPT_OUT} lists patients, but the ids in {data} are row numbers, which shift when a row "
                "is added. Import the table with a column of ids (--subject). Or delete those patients' rows from it, "
                "import it again, and empty the list."
            )
        return listed

    @cached_property
    def signing_key(self) -> Ed25519PrivateKey:
        return read_signing_key(self.path / SIGNING_KEY)

    def folder(self, study: str) -> Path:
        return self.path / "studies" / study


def open_ledger(path: Path, mode: Mode) -> Ledger:
    """A home's ledger holds at least its enrolment, so one with no entry has been emptied."""
    ledger = Ledger(path, mode)
    if not ledger.database.row("SELECT 1 FROM audit LIMIT 1"):
        ledger.close()
        raise ledger.database.damaged("it has been emptied")
    return ledger


def read_signing_key(path: Path) -> Ed25519PrivateKey:
    try:
        key = load_key(read_text(path, 10_000))
    except (ClinmmError, ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise ClinmmError(f"{path} is missing or damaged. {RESTORE}, or delete it and enrol again.")
    return key


def read_enrolment(path: Path) -> Enrolment:
    try:
        enrolment = Enrolment.model_validate({key: value for key, value in read_json(path).items() if key != "format"})
        load_key(enrolment.key)
        for pem in (enrolment.authority, enrolment.certificate):
            x509.load_pem_x509_certificate(pem.encode())
    except (ClinmmError, ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise ClinmmError(f"{path} is damaged, or from a later clinmm. {RESTORE}, or enrol again.") from None
    return enrolment


def require_whole(path: Path) -> None:
    """Refuse a policy or an opt-out list that is only the beginning of the one last in force."""
    text = path.read_bytes().rstrip()
    accepted = _accepted_text(path).rstrip()
    if accepted != text and accepted.startswith(text):
        raise ClinmmError(
            f"{path} has lost its end, so this site will release nothing. Copy {path.parent / ACCEPTED / path.name} "
            "over it. If you removed the end yourself, write a new # line in its place."
        )


def _accepted_text(path: Path) -> bytes:
    copy = path.parent / ACCEPTED / path.name
    return copy.read_bytes() if copy.is_file() else b""


def read_whole_policy(path: Path) -> Policy:
    require_whole(path)
    return read_policy(path)


def _read_opt_outs(path: Path, data: Path | None, stamps: object) -> frozenset[int]:
    """`data` is the site's folder where its patients' ids are text, and `stamps` change when those do."""
    require_whole(path)
    if data is None:
        return read_opt_outs(path)
    from clinmm.data.store import find_sites

    tables = (site.source_ids(name) for site in find_sites(data) for name in (SOURCE_IDS, FORMER_IDS))
    listed = read_opt_outs(path, (pair for table in tables for pair in table.iter_rows()))
    # A snapshot may hold such a patient under the id that they had before a merge.
    pairs = (pair for site in find_sites(data) for pair in site.merged_ids().tolist())
    return listed | {former for patient, former in pairs if patient in listed}


def _has_row_numbers(data: Path) -> bool:
    from clinmm.data.store import find_sites

    return data.is_dir() and any(site.has_row_numbers() for site in find_sites(data))


def _current(path: Path, read: Callable[..., Content], *more: Hashable) -> Content:
    """The file as it is now, read again only when it or `more` has changed."""
    if not path.is_file():
        raise ClinmmError(f"{path} is missing, so this site will release nothing. {RESTORE}, or enrol again.")
    return _cached(path, read, _stamp(path), *more)


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


@lru_cache(maxsize=8)
def _cached(path: Path, read: Callable[..., Any], stamp: tuple[int, ...], *more: Hashable) -> Any:
    return read(path, *more)
