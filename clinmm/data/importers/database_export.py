"""A live database as the source of an export's tables."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from copy import copy
from pathlib import Path
from typing import Self

import polars as pl
import sqlalchemy as sa

from clinmm.data.importers.database import Database
from clinmm.data.importers.database_session import Session, Table
from clinmm.data.importers.export import Export
from clinmm.data.importers.header import Cells
from clinmm.data.importers.job import Job
from clinmm.data.importers.table_file import TableFile
from clinmm.runtime.errors import ClinmmError
from clinmm.study.words import listed

Places = Mapping[str, tuple[str | None, str]]
"""The schema of each table, or None for the user's default one, and its name there."""
_LONGEST_LIST = 1000
"""Of values after IN, which Oracle limits."""


class DatabaseExport(Export):
    """The tables and views of a database. Read each to its end before beginning another."""

    def __init__(self, database: Database, session: Session, tables: Mapping[str, Table], job: Job) -> None:
        self.job = job
        self.where = str(database)
        self.files = {name: [Path(table.fullname)] for name, table in tables.items()}
        self._session = session
        self._tables = tables
        self._only: tuple[str, pl.Series] | None = None

    def require(self, name: str, format: str) -> None:
        if name not in self:
            raise ClinmmError(
                f"{self.where}: has no table {name}, which {format} needs, in the schema that was read. "
                f"Name its schema with --schema. The schemas are: {listed(self._session.schemas(), 40)}."
            )

    def folder(self, name: str) -> Path:
        return Path.cwd()

    def narrowed(self, column: str, ids: pl.Series) -> Self:
        export = copy(self)
        export._only = (column, ids) if self._session.kind == "postgresql" or len(ids) <= _LONGEST_LIST else None
        return export

    def tables(self, name: str, required: Sequence[str]) -> Iterator[TableFile]:
        if (table := self._tables.get(name)) is None:
            return
        names = table.c.keys()
        where: sa.ColumnElement[bool] = sa.true()
        for column in table.c:
            is_number = isinstance(column.type, sa.Integer | sa.Numeric)
            if self._only and self._only[0] == column.name.lower() and is_number:
                where = column.in_([sa.literal_column(str(int(value))) for value in self._only[1]])

        def read(picked: Sequence[int]) -> Iterator[pl.DataFrame]:
            return self._session.stream(table, [names[index] for index in picked], where)

        yield TableFile(self.files[name][0], self.job, required, name=name, cells=Cells([names], read))


@contextmanager
def opened(database: Database, job: Job, places: Places, may_be_denied: Collection[str]) -> Iterator[DatabaseExport]:
    """Connect, and yield those of the tables that exist, all as they were at one moment."""
    with closing(Session(database, job.time_zone)) as session:
        tables = _find(database, session, places)
        _check_zones(tables.values(), job)
        # A reload that has truncated a table would look empty to a transaction begun before its end, so wait first.
        for name, table in list(tables.items()):
            session.begin()
            try:
                session.hold(table)
            except ClinmmError:
                if name not in may_be_denied:
                    raise
                job.remarks.append(f"This user may not read {table.fullname}, so it is not imported.")
                del tables[name]
        if not session.begin():
            job.remarks.append(f"{database} gives no snapshot. If it was being loaded meanwhile, import it again.")
        for table in tables.values():
            session.hold(table)
        yield DatabaseExport(database, session, tables, job)


def _find(database: Database, session: Session, places: Places) -> dict[str, Table]:
    schemas, contents = session.schemas(), {}
    for schema in dict.fromkeys(schema for schema, _ in places.values()):
        is_elsewhere = session.kind == "mssql" and "." in (schema or "")  # DATABASE.SCHEMA
        spelled = schema if schema is None or is_elsewhere else _spelled(schema, schemas)
        if schema and not spelled:
            raise ClinmmError(f"{database}: has no schema {schema!r}. Name one of: {listed(schemas, 40)}.")
        contents[schema] = session.tables(spelled)
    return {
        name: contents[schema][found]
        for name, (schema, called) in places.items()
        if (found := _spelled(called, contents[schema]))
    }


def _check_zones(tables: Iterable[Table], job: Job) -> None:
    examples = {
        column.type.timezone: f"{table.fullname}.{column.name}"
        for table in tables
        for column in table.c
        if isinstance(column.type, sa.DateTime) and column.name.lower().endswith("_datetime")
    }
    if len(examples) == 2 and not job.time_zone:
        raise ClinmmError(
            f"{examples[True]} has a time zone, but {examples[False]} has none. "
            "Name the zone of those that have none, such as --time-zone Europe/Berlin."
        )


def _spelled(name: str, names: Collection[str]) -> str | None:
    """The name as the database spells it. Letter case matters only where two names differ in nothing else."""
    alike = [name] if name in names else [each for each in names if each.lower() == name.lower()]
    if len(alike) > 1:
        raise ClinmmError(f"The database has both {alike[0]} and {alike[1]}. Rename one, or make a view called {name}.")
    return alike[0] if alike else None
