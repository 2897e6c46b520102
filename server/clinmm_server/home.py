"""The coordinator's state folder. Its commands work through this, so there is no port for administration."""

import sqlite3
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm

from clinmm.runtime.database import Database
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import read_text
from clinmm.runtime.service import make_home, write_private
from clinmm.transport.tls import split_address
from clinmm_server.authority import Authority

_SCHEMA = """
CREATE TABLE settings (address TEXT NOT NULL, listen TEXT NOT NULL, certificate_days REAL NOT NULL);
CREATE TABLE invitations (site TEXT PRIMARY KEY, serial TEXT NOT NULL, expires REAL NOT NULL, used_by TEXT);
CREATE TABLE sites (
    name TEXT PRIMARY KEY, origin TEXT NOT NULL, public_key TEXT NOT NULL, signing_key TEXT NOT NULL,
    revoked INTEGER NOT NULL DEFAULT 0, connected INTEGER NOT NULL DEFAULT 0, last_seen REAL, version TEXT
);
CREATE TABLE studies (
    hash TEXT PRIMARY KEY, name TEXT NOT NULL, frozen TEXT NOT NULL, out TEXT NOT NULL, epsilon REAL, delta REAL,
    stage TEXT NOT NULL DEFAULT 'waiting', note TEXT NOT NULL DEFAULT ''
);
CREATE TABLE members (
    study TEXT NOT NULL, site TEXT NOT NULL, signing_key TEXT NOT NULL, stance TEXT NOT NULL DEFAULT 'pending',
    released INTEGER NOT NULL DEFAULT 0, PRIMARY KEY (study, site)
);
CREATE TABLE progress (study TEXT PRIMARY KEY, done INTEGER NOT NULL, total INTEGER NOT NULL, json TEXT NOT NULL);
CREATE TABLE model_files (study TEXT NOT NULL, name TEXT NOT NULL, content BLOB NOT NULL, PRIMARY KEY (study, name));
"""
_FORMAT_2 = """
CREATE TABLE IF NOT EXISTS charges (
    site TEXT NOT NULL, study TEXT NOT NULL, releases INTEGER NOT NULL, json TEXT NOT NULL, PRIMARY KEY (site, study)
);
"""
STATE, AUTHORITY = "state.sqlite", "authority.pem"
PAUSED = "paused: "
"""It begins the note of an open study whose checkpoint is damaged."""


class Home:
    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        if not (path / AUTHORITY).exists() and not (path / STATE).exists():
            raise ClinmmError(f"{path}: not a coordinator's home. Run `clinmm-server init`, or give the right --home.")
        self.path = path
        self.database = Database(path / STATE, _SCHEMA, _FORMAT_2, mode="read" if read_only else "write")
        if not (settings := self.database.row("SELECT * FROM settings")):
            self.close()
            raise self.database.damaged("it has been emptied")
        self.address, self.listen, days = settings
        self.certificate_life = timedelta(days=days)

    @cached_property
    def authority(self) -> Authority:
        return read_authority(self.path / AUTHORITY)

    @classmethod
    def create(cls, path: Path, address: str, listen: str | None = None, certificate_days: float = 365) -> Self:
        host, port = split_address(address)
        if host in ("0.0.0.0", "::"):
            raise ClinmmError(f"Sites cannot dial {host}. Give --address the public name, and {address} to --listen.")
        listen = listen or (address if host in ("localhost", "127.0.0.1", "::1") else f"[::]:{port}")
        split_address(listen)
        if (path / AUTHORITY).exists():
            raise ClinmmError(f"{path} is already a coordinator's home. For another federation, give another --home.")
        make_home(path)
        database = Database(path / STATE, _SCHEMA, _FORMAT_2, mode="write" if (path / STATE).exists() else "create")
        with database.transaction():
            database.change("DELETE FROM settings")
            database.change("INSERT INTO settings VALUES (?, ?, ?)", address, listen, certificate_days)
        database.close()
        write_private(path / AUTHORITY, Authority.create().pem)
        return cls(path)

    def close(self) -> None:
        self.database.close()

    def study(self, name: str) -> sqlite3.Row:
        """By its ID, which is the start of its hash, or by its name."""
        query = "SELECT * FROM studies WHERE name = ?1 OR (length(?1) >= 4 AND substr(hash, 1, length(?1)) = lower(?1))"
        found = self.database.rows(query, name)
        if len(found) != 1:
            raise ClinmmError(f"{len(found) or 'No'} studies match {name!r}. Give an ID from `clinmm-server status`.")
        return found[0]


def read_authority(path: Path) -> Authority:
    try:
        return Authority(read_text(path, 100_000))
    except (ClinmmError, ValueError, TypeError, AssertionError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise ClinmmError(f"{path} is missing or damaged. Restore it from a backup, with `restore FILE`.") from None
