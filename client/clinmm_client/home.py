"""The site's state folder: its keys, policy, ledger and studies. None of it leaves the site."""

from collections.abc import Callable, Hashable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import ValidationError

from clinmm.data.ids import FORMER_IDS, SOURCE_IDS
from clinmm.privacy.ledger import Ledger
from clinmm.privacy.lifetime import Account
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import json_text, read_json, read_text
from clinmm.runtime.service import write_private
from clinmm.transport.connection import Connection
from clinmm.transport.tls import Credentials, load_key
from clinmm.transport.wire import Wire
from clinmm_client.policy import Policy, read_opt_outs, read_policy

ENROLMENT, SIGNING_KEY, LEDGER = "enrolment.json", "signing.key", "ledger.sqlite"
POLICY, OPT_OUT = "policy.toml", "opt-out.txt"
Content = TypeVar("Content")


class Enrolment(Wire):
    site: str
    address: str
    data: str
    proxy: str | None
    authority: str
    certificate: str
    key: str

    def connect(self) -> Connection:
        return Connection(self.address, Credentials(self.authority, self.certificate, self.key), self.proxy)

    def save(self, home: Path) -> None:
        write_private(home / ENROLMENT, json_text(self.model_dump()))


class Home:
    def __init__(self, path: Path) -> None:
        if not (path / ENROLMENT).is_file():
            raise ClinmmError(f"{path}: no site is enrolled here. Run `clinmm-client enrol`, or give the right --home.")
        if not (path / LEDGER).is_file():
            raise ClinmmError(f"{path / LEDGER} is missing. Restore it from a backup, or enrol again.")
        self.path, self.ledger = path, Ledger(path / LEDGER)
        self.site = self.enrolment.site

    def close(self) -> None:
        self.ledger.close()

    @property
    def enrolment(self) -> Enrolment:
        return _current(self.path / ENROLMENT, _read_enrolment)

    @property
    def policy(self) -> Policy:
        return _current(self.path / POLICY, read_policy)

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


def read_signing_key(path: Path) -> Ed25519PrivateKey:
    try:
        key = load_key(read_text(path, 10_000))
    except ValueError:
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise ClinmmError(f"{path}: damaged. Restore it from a backup, or delete it and enrol again.")
    return key


def _read_enrolment(path: Path) -> Enrolment:
    try:
        return Enrolment.model_validate({key: value for key, value in read_json(path).items() if key != "format"})
    except ValidationError:
        raise ClinmmError(f"{path}: damaged. Restore it from a backup, or enrol again.") from None


def _read_opt_outs(path: Path, data: Path | None, stamps: object) -> frozenset[int]:
    """`data` is the site's folder where its patients' ids are text, and `stamps` change when those do."""
    if data is None:
        return read_opt_outs(path)
    from clinmm.data.store import find_sites

    tables = (site.source_ids(name) for site in find_sites(data) for name in (SOURCE_IDS, FORMER_IDS))
    return read_opt_outs(path, (pair for table in tables for pair in table.iter_rows()))


def _has_row_numbers(data: Path) -> bool:
    from clinmm.data.store import find_sites

    return data.is_dir() and any(site.has_row_numbers() for site in find_sites(data))


def _current(path: Path, read: Callable[..., Content], *more: Hashable) -> Content:
    """The file as it is now, read again only when it or `more` has changed."""
    if not path.is_file():
        raise ClinmmError(f"{path} is missing, so this site will release nothing. Restore it, or enrol again.")
    return _cached(path, read, _stamp(path), *more)


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


@lru_cache(maxsize=8)
def _cached(path: Path, read: Callable[..., Any], stamp: tuple[int, ...], *more: Hashable) -> Any:
    return read(path, *more)
