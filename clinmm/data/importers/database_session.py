"""Streaming a database's tables through SQLAlchemy, in one transaction that only reads."""

import sqlite3
import threading
import warnings
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from zoneinfo import available_timezones

import polars as pl
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlalchemy.engine.reflection import ObjectKind

from clinmm.data.importers.database import PASSWORD, Database
from clinmm.data.importers.rows import MISSING
from clinmm.runtime.errors import ClinmmError

BLOCK_BYTES = 8 << 20
BLOCK_ROWS = 20_000
CONNECT_SECONDS = 20
_DRIVERS = {
    "postgresql": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "mariadb": "mysql+pymysql",
    "oracle": "oracle+oracledb",
}
_MYSQL = ["SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", "START TRANSACTION READ ONLY, WITH CONSISTENT SNAPSHOT"]
_BEGIN = {
    "postgresql": ["SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY", "SET LOCAL DateStyle = ISO"],
    "mysql": _MYSQL,
    "mariadb": _MYSQL,
    "oracle": ["SET TRANSACTION READ ONLY"],
    "sqlite": ["BEGIN"],
}
"""How a transaction that sees one state of the database begins. Any other database is asked for SERIALIZABLE."""
_DAY = 86_400
Table = sa.TableClause


class Session:
    """One connection. It can stream one table at a time."""

    def __init__(self, database: Database, time_zone: str | None) -> None:
        self._database = database
        remedy = f"Check the address, the user and the password. The password may be given in {PASSWORD}."
        with self._errors("cannot connect", remedy):
            self._connection = _engine(database).connect()
        self.kind = self._connection.dialect.name
        self._zone = time_zone
        self._streams = ExitStack()
        self._reading = threading.Lock()

    def close(self) -> None:
        """End any stream, which another thread may be reading ahead, and disconnect."""
        with self._reading, suppress(ClinmmError):
            self._streams.close()
        self._connection.invalidate()

    def begin(self) -> bool:
        """Begin a new transaction, and return whether it is sure to see one state of the database."""
        with self._errors("cannot begin a transaction"):
            self._connection.rollback()
            for statement in _BEGIN.get(self.kind, ()):
                self._connection.exec_driver_sql(statement)
            if self.kind == "postgresql" and not self._zone:
                self._zone = self._connection.exec_driver_sql("SHOW TimeZone").scalar()
            if self.kind not in _BEGIN:
                try:
                    self._connection.execution_options(isolation_level="SERIALIZABLE")
                except (sa.exc.ArgumentError, NotImplementedError):
                    return False
        return True

    def schemas(self) -> list[str]:
        with self._errors("cannot list its schemas"):
            return [name for name in sa.inspect(self._connection).get_schema_names() if name != "information_schema"]

    def tables(self, schema: str | None) -> dict[str, Table]:
        """The tables and views of a schema, or of the user's default one."""
        with self._errors("cannot list its tables"), warnings.catch_warnings(action="ignore"):
            found = sa.inspect(self._connection).get_multi_columns(schema, kind=ObjectKind.ANY)
        return {
            name: sa.table(name, *(sa.column(each["name"], each["type"]) for each in columns), schema=schema)
            for (_, name), columns in found.items()
        }

    def hold(self, table: Table) -> None:
        """Check that the table may be read. Until the transaction ends, nobody can then truncate or drop it."""
        with self._errors(f"cannot read {table.fullname}"):
            self._connection.execute(sa.select(sa.literal_column("1")).select_from(table).limit(0)).all()

    def stream(self, table: Table, names: list[str], where: sa.ColumnElement[bool]) -> Iterator[pl.DataFrame]:
        """Yield blocks of these columns. Numbers and PostgreSQL's times have their types, and the rest is text."""
        blocks = self._streams.enter_context(closing(self._blocks(table, names, where)))
        while True:
            with self._reading:
                block = next(blocks, None)
            if block is None:
                return
            yield block

    def _blocks(self, table: Table, names: list[str], where: sa.ColumnElement[bool]) -> Generator[pl.DataFrame]:
        types = {name: table.c[name].type for name in names}
        query = sa.select(*(sa.type_coerce(table.c[name], sa.types.NullType()) for name in names)).where(where)
        can_copy = self._connection.dialect.driver == "psycopg" and self.kind == "postgresql"
        with self._errors(f"cannot read {table.fullname}"):
            for block in self._copied(query, types) if can_copy else self._fetched(query, names):
                yield pl.DataFrame([self._typed(cells, types[cells.name], table) for cells in block])

    def _fetched(self, query: sa.Executable, names: list[str]) -> Iterator[pl.DataFrame]:
        with self._connection.execute(query.execution_options(yield_per=BLOCK_ROWS)) as result:
            for rows in result.partitions():
                columns = ([None if cell is None else str(cell) for cell in cells] for cells in zip(*rows, strict=True))
                yield pl.DataFrame(dict(zip(names, columns, strict=True)), dict.fromkeys(names, pl.String))

    def _copied(self, query: sa.GenerativeSelect, types: Mapping[str, object]) -> Iterator[pl.DataFrame]:
        """PostgreSQL's COPY, which makes no Python object of a cell, and is several times quicker."""
        dialect = postgresql.dialect(paramstyle="named")  # type: ignore[no-untyped-call]
        text = query.compile(dialect=dialect, compile_kwargs={"literal_binds": True})
        schema = {name: pl.Int64 if isinstance(kind, sa.Integer) else pl.String for name, kind in types.items()}
        cursor: Any = self._connection.connection.cursor()
        with cursor, cursor.copy(f"COPY ({text}) TO STDOUT (FORMAT csv)") as rows:
            block = bytearray()
            for row in rows:
                block += row
                if len(block) > BLOCK_BYTES:
                    yield pl.read_csv(bytes(block), has_header=False, schema=schema)
                    block.clear()
        if block:
            yield pl.read_csv(bytes(block), has_header=False, schema=schema)

    def _typed(self, cells: pl.Series, kind: object, table: Table) -> pl.Series:
        name = cells.name.lower()
        if cells.dtype != pl.String:
            return cells
        if self.kind == "postgresql" and isinstance(kind, sa.Date | sa.DateTime):  # 'infinity' becomes null.
            if isinstance(kind, sa.Date):
                return cells.str.to_date("%F", strict=False)
            if not kind.timezone:
                return cells.str.to_datetime("%F %T%.f", time_unit="us", strict=False)
            # Before standard time, offsets had seconds.
            times = cells.str.replace(r"([+-]\d\d:\d\d):\d\d$", "$1").str.to_datetime("%F %T%.f%#z", strict=False)
            return times.dt.convert_time_zone(self._zone if self._zone in available_timezones() else "UTC")
        if not isinstance(kind, sa.Integer | sa.Numeric | sa.Float):
            return cells
        if name.endswith("_id"):  # A float would round a long id.
            return cells.str.replace(r"\.0*$", "")
        numbers = cells.cast(pl.Float64, strict=False)
        if self.kind == "sqlite" and name.endswith(("_date", "_datetime")):
            # OHDSI's tools store a time in SQLite as the seconds since 1970.
            seconds = pl.when(name.endswith("_datetime") | (numbers % _DAY == 0)).then(numbers.round().cast(pl.Int64))
            return pl.select(pl.coalesce(pl.from_epoch(seconds).cast(pl.String), cells).alias(cells.name)).to_series()
        if len(wrong := cells.filter(numbers.is_null() & ~cells.is_in(["", *MISSING]))):
            raise ClinmmError(
                f"{table.fullname}, column {name}: {wrong[0][:60]!r} is not a number. Correct it, or make it NULL."
            )
        return numbers

    @contextmanager
    def _errors(self, what: str, remedy: str = "Show this to the database's administrator.") -> Iterator[None]:
        """Drivers raise errors of every class, and some quote the address."""
        try:
            yield
        except (ClinmmError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, ImportError | sa.exc.NoSuchModuleError):
                remedy = "Check the address's first word, and install SQLAlchemy's driver for that database with pip."
            cause = self._database.without_secrets(str(getattr(error, "orig", None) or error)).strip()
            raise ClinmmError(f"{self._database}: {what} ({cause.partition(chr(10))[0][:300]}). {remedy}") from None


def _engine(database: Database) -> sa.Engine:
    if database.scheme == "sqlite":
        if not (path := Path(database.database)).is_file():
            raise ClinmmError(f"{database}: there is no file {path}. Write an absolute path as sqlite:////PATH.")
        uri = f"{path.resolve().as_uri()}?mode=ro"
        return sa.create_engine(
            "sqlite://", creator=lambda: sqlite3.connect(uri, uri=True, check_same_thread=False), poolclass=sa.NullPool
        )
    driver, settings = _DRIVERS.get(database.scheme, database.scheme), database.settings
    if driver == _DRIVERS["postgresql"]:
        settings = {"connect_timeout": str(CONNECT_SECONDS), **settings, "client_encoding": "utf8"}
    user, password, host = (part or None for part in (database.user, database.password, database.host))
    url = sa.URL.create(driver, user, password, host, database.port, database.database or None, settings)
    return sa.create_engine(url, poolclass=sa.NullPool)
