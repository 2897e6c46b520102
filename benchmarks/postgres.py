"""A PostgreSQL server on loopback, for a test or a benchmark, and filling it from an OMOP export."""

import csv
import os
import re
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg
from psycopg.sql import SQL, Identifier

_TYPES = {
    r"(vocabulary|domain|class|relationship|device|production)_id$": "text",
    r"_id$|_of_birth$": "bigint",
    r"_date$": "date",
    r"_datetime$": "timestamp",
    r"^(value_as_number|quantity|range_low|range_high)$": "numeric",
    r"": "text",
}


def programs() -> Path | None:
    """The folder of PostgreSQL's programs, which Debian keeps off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return Path(found).resolve().parent if found else None


@contextmanager
def server(password: str) -> Iterator[str]:
    """Yield the address, with no password, of a new server's database. Its files go when the block ends."""
    folder = programs()
    assert folder, "PostgreSQL is not installed"
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory() as home, socket.socket() as free:
        Path(home, "password").write_text(password)
        for path in (home, Path(home, "password")) if user else ():
            shutil.chown(path, user)
        options = ["--username=owner", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-locale"]
        run = [folder / "initdb", "--no-sync", *options, "data"]
        subprocess.run(run, cwd=home, user=user, check=True, stdout=subprocess.DEVNULL)
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
        free.close()
        settings = "-h 127.0.0.1 -k '' -c fsync=off -c wal_level=minimal -c max_wal_senders=0 -c TimeZone=UTC"
        run = [folder / "pg_ctl", "start", "--wait", "-D", "data", "-l", "log", "-o", f"-p {port} {settings}"]
        subprocess.run(run, cwd=home, user=user, check=True, stdout=subprocess.DEVNULL)
        try:
            yield f"postgresql://owner@127.0.0.1:{port}/postgres"
        finally:
            run = [folder / "pg_ctl", "stop", "--wait", "-D", "data", "--mode", "immediate"]
            subprocess.run(run, cwd=home, user=user, check=True, stdout=subprocess.DEVNULL)


def load(connection: psycopg.Connection, schema: str, files: list[Path]) -> None:
    """Make a table of each CSV file, with the types that the CDM gives its columns."""
    connection.execute(SQL("CREATE SCHEMA IF NOT EXISTS {}").format(Identifier(schema)))
    for path in files:
        with path.open("rb") as file, connection.transaction():
            header = file.readline().decode().lower()
            separator = "\t" if "\t" in header else ","
            columns = [
                SQL("{} {}").format(Identifier(name), SQL(next(_TYPES[end] for end in _TYPES if re.search(end, name))))
                for name in next(csv.reader([header], delimiter=separator))
            ]
            table = Identifier(schema, path.stem.lower())
            connection.execute(SQL("CREATE TABLE {} ({})").format(table, SQL(", ").join(columns)))
            form = "csv" if separator == "," else "text"
            with connection.cursor().copy(SQL(f"COPY {{}} FROM STDIN (FORMAT {form}, FREEZE)").format(table)) as copy:
                while block := file.read(1 << 20):
                    copy.write(block)
