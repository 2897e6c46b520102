"""A SQLite file with a format version, which several threads and processes can share."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from threading import RLock
from typing import Any

from clinmm.runtime.errors import ClinmmError


class StorageError(ClinmmError):
    pass


class Database:
    """A transaction is on disk when it returns."""

    def __init__(self, path: Path, *schemas: str) -> None:
        """Each schema is the SQL that takes a file to the next format, the first from nothing."""
        self.path, self._lock = path, RLock()
        with self._explained():
            self._connection = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
            self._connection.row_factory = sqlite3.Row
            (version,) = self._connection.execute("PRAGMA user_version").fetchone()
            if version > len(schemas):
                raise ClinmmError(
                    f"{path}: written in format {version}, which this clinmm cannot read. Upgrade clinmm."
                )
            self._connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            if steps := " ".join(schemas[version:]):
                self._connection.executescript(
                    f"BEGIN IMMEDIATE; {steps} PRAGMA user_version = {len(schemas)}; COMMIT;"
                )

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def rows(self, query: str, *values: Any) -> list[sqlite3.Row]:
        with self._lock, self._explained():
            return self._connection.execute(query, values).fetchall()

    def row(self, query: str, *values: Any) -> sqlite3.Row | None:
        return next(iter(self.rows(query, *values)), None)

    def pairs(self, query: str, *values: Any) -> dict[Any, Any]:
        """The rows of two columns, from the first to the second."""
        return {row[0]: row[1] for row in self.rows(query, *values)}

    def change(self, statement: str, *values: Any) -> int:
        """Run one statement, and return how many rows it changed."""
        with self._lock, self._explained():
            return self._connection.execute(statement, values).rowcount

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._lock, self._explained(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise StorageError(
                f"{self.path}: {error}. Check the free disk space and the file's permissions. "
                "If it is damaged, restore it from a backup."
            ) from None


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
