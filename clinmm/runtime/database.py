"""A SQLite file with a format version, which several threads and processes can share."""

import atexit
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from threading import RLock
from typing import Any, Literal
from weakref import WeakSet

from clinmm.runtime.errors import ClinmmError

Mode = Literal["create", "write", "read"]
"""Only "create" takes a missing or empty file for a new one. With "read" the file stays as it is, in its format too."""
_DURABLE = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
_open: WeakSet["Database"] = WeakSet()


class StorageError(ClinmmError):
    pass


class Database:
    """A transaction is on disk when it returns: in the `-wal` file at first, and after a checkpoint in the file."""

    def __init__(self, path: Path, *schemas: str, mode: Mode = "create") -> None:
        """Each schema is the SQL that takes a file to the next format, the first from nothing."""
        self.path = path
        self._lock = RLock()
        self._is_read_only = mode == "read"
        if mode != "create" and not (path.is_file() and path.stat().st_size):  # SQLite would delete its -wal file.
            raise self.damaged("it is missing or empty")
        with self._explained():
            self._connection = _connect(_for_reading(path) if self._is_read_only else path)
            try:
                self._upgrade(schemas, mode)
            except BaseException:
                self._connection.close()
                raise
        _open.add(self)

    def _upgrade(self, schemas: tuple[str, ...], mode: Mode) -> None:
        (version,) = self._connection.execute("PRAGMA user_version").fetchone()
        if version > len(schemas):
            raise ClinmmError(
                f"{self.path}: written in format {version}, which this clinmm cannot read. Upgrade clinmm."
            )
        if not version and mode != "create":
            raise self.damaged("it is empty")
        steps = " ".join(schemas[version:])
        if not self._is_read_only:
            self._connection.executescript(_DURABLE)
        elif steps:
            with closing(self._connection) as stored:
                self._connection = _connect(":memory:")
                stored.backup(self._connection)
        if steps:
            self._connection.executescript(f"BEGIN IMMEDIATE; {steps} PRAGMA user_version = {len(schemas)}; COMMIT;")
        self._connection.execute(f"PRAGMA query_only = {self._is_read_only}")

    def close(self) -> None:
        with self._lock:
            self.checkpoint()
            self._connection.close()
            _open.discard(self)

    def checkpoint(self) -> None:
        """Move what is in the `-wal` file into the file itself, so that a copy of that alone is whole."""
        with self._lock, suppress(sqlite3.Error):  # Whatever it could not move is safe where it is.
            if not self._is_read_only:
                self._connection.execute("PRAGMA wal_checkpoint").fetchall()

    def copy_to(self, path: Path) -> None:
        """Write all of it, as it is at one moment, to a new file."""
        with self._lock, self._explained(), closing(sqlite3.connect(path)) as copy:
            self._connection.backup(copy)

    def check(self) -> None:
        """Read every page, and raise if one is damaged."""
        if self.rows("PRAGMA integrity_check(1)")[0][0] != "ok":
            raise self.damaged("some of its pages are wrong")

    def damaged(self, cause: str) -> StorageError:
        return StorageError(f"{self.path} is damaged: {cause}. Restore it from a backup, with `restore FILE`.")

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
        """From its first statement on, no other process changes what the block sees."""
        with self._lock, self._explained(), self._connection:
            self._connection.execute("BEGIN" if self._is_read_only else "BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # SQLite's message may quote damaged bytes.
            raise StorageError(
                f"{self.path}: {error}. Check the free disk space and the file's permissions. "
                "If it is damaged, restore it from a backup, with `restore FILE`."
            ) from None


@atexit.register
def close_databases() -> None:
    """Close all that are open. No thread can write after this."""
    for database in list(_open):
        database.close()


def _connect(name: Path | str) -> sqlite3.Connection:
    """Text is taken for a URI."""
    connection = sqlite3.connect(
        name, timeout=30, isolation_level=None, check_same_thread=False, uri=isinstance(name, str)
    )
    connection.row_factory = sqlite3.Row
    return connection


def _for_reading(path: Path) -> str:
    """Return the URI that leaves no trace. SQLite's "ro" leaves a new -wal file behind, and "rw" uses an old one up."""
    if path.with_name(f"{path.name}-wal").exists():
        return f"{path.absolute().as_uri()}?mode=ro"
    is_writable = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    return f"{path.absolute().as_uri()}?{'mode=rw' if is_writable else 'immutable=1'}"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
