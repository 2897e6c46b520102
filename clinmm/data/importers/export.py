"""Reading an exported database: folders with one file, or several parts, for each table."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import polars as pl

from clinmm.data.importers.job import Job
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.table_file import SUFFIXES, TableFile, table_name
from clinmm.runtime.errors import ClinmmError

Column = Callable[[Rows, str], pl.Series]
"""How a column is read: `text`, `number`, `time` or `key`, perhaps inside `optional`."""
text: Column = Rows.text
number: Column = Rows.number
time: Column = Rows.time
SEVERAL_EXPORTS = "If these are several hospitals' exports, name each one's folder and add --site-by file."
_MOST_NAMES_SHOWN = 40


def key(rows: Rows, column: str) -> pl.Series:
    """A column of ids as text, without the `.0` that pandas adds in a column that has gaps."""
    return rows.text(column).str.strip_suffix(".0")


def plain_number(cells: pl.Expr) -> pl.Expr:
    """The number in a cell of free text, if that is all it holds. `<0.01` is 0.01 and `40%` is 40."""
    value = cells.str.strip_chars("<>=% ").str.replace(r"^(-?\d+),(\d\d?)$", "$1.$2").cast(pl.Float64, strict=False)
    return pl.when(value.is_finite()).then(value)


@dataclass(frozen=True)
class _Optional:
    read: Column

    def __call__(self, rows: Rows, column: str) -> pl.Series:
        return self.read(rows, column)


def optional(read: Column) -> Column:
    """Mark a column as one that the file may lack, in which case it is null."""
    return _Optional(read)


def find_files(paths: Sequence[Path], suffixes: tuple[str, ...], job: Job) -> list[Path]:
    """The files in or among `paths`, each once. A gzipped file that was unpacked beside itself is passed over."""
    found = {}
    for path in paths:
        root = path.resolve()
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            parts = file.parts[len(path.parts) :]
            hidden = any(part.startswith((".", "_", "~$")) for part in parts)
            if file.name.lower().endswith(suffixes) and not hidden and not file.is_dir():
                found[file.resolve() if file.is_symlink() else root.joinpath(*parts)] = file
    packed = {file for file in found.values() if file.suffix == ".gz" and file.with_suffix("").resolve() in found}
    if packed:
        job.remarks.append("Where a file is there both gzipped and unpacked, the unpacked one was read.")
    return [file for file in found.values() if file not in packed]


class Export:
    """The files of an exported database's tables called `names`. The user is told which others were not read.

    The `unquoted` tables, when tabs separate their cells, have quotation marks only as text.
    """

    def __init__(self, paths: Sequence[Path], job: Job, names: Collection[str], unquoted: Collection[str] = ()) -> None:
        self._unquoted = unquoted
        self.job, self.where = job, ", ".join(map(str, paths))
        self.files: dict[str, list[Path]] = defaultdict(list)
        homes: dict[str, tuple[Path, str]] = {}
        others = set()
        for file in find_files(paths, SUFFIXES, job):
            name, home = _table_of(file, names)
            if name not in names:
                others.add(name)
                continue
            if homes.setdefault(name, (home, file.suffix)) != (home, file.suffix):
                raise ClinmmError(
                    f"{self.files[name][0]} and {file} are both the table {name}. Keep one. {SEVERAL_EXPORTS}"
                )
            self.files[name].append(file)
        self.files = dict(self.files)
        if others:
            more = ", and more" if len(others) > _MOST_NAMES_SHOWN else ""
            job.remarks.append(f"These tables are not imported: {', '.join(sorted(others)[:_MOST_NAMES_SHOWN])}{more}.")

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def require(self, name: str, format: str) -> None:
        """Raise unless the export has this table, which `format` needs."""
        if name not in self:
            raise ClinmmError(
                f"{self.where}: has no table {name} ({name}.csv, .csv.gz or .parquet), which {format} needs. "
                "Give the folder that holds the whole export."
            )

    def expect(self, *names: str) -> None:
        """Tell the user if tables that most studies need are not there."""
        if absent := [name for name in names if name not in self]:
            self.job.remarks.append(f"The export lacks these tables: {', '.join(absent)}.")

    def folder(self, name: str) -> Path:
        """The folder from which this table's relative paths start."""
        return self.files[name][0].resolve().parent

    def narrowed(self, column: str, ids: pl.Series) -> Self:
        """An export that may pass over the rows whose `column` holds none of these integers. Files cannot."""
        return self

    def tables(self, name: str, required: Sequence[str]) -> Iterator[TableFile]:
        """Yield each part of the table."""
        for file in self.files.get(name, ()):
            yield TableFile(file, self.job, required, name=name, bare_tabs=name in self._unquoted)

    def read(self, name: str, /, **columns: Column) -> Iterator[pl.DataFrame]:
        """Yield batches of these columns, or nothing if the export lacks the table."""
        spare = [column for column, read in columns.items() if isinstance(read, _Optional)]
        required = [column for column in columns if column not in spare]
        for table in self.tables(name, required):
            for rows in table.batches(required, spare):
                yield _typed(rows, columns)

    def read_all(self, name: str, /, **columns: Column) -> pl.DataFrame:
        """These columns of a table that fits in memory, such as one with a row for each patient, stay or code."""
        none = Rows(Path(name), pl.DataFrame(schema=dict.fromkeys(columns, pl.String)), self.job)
        return pl.concat([_typed(none, columns), *self.read(name, **columns)])

    def deduplicated(self, name: str, table: pl.DataFrame, column: str) -> pl.DataFrame:
        """The table with one row for each id in `column`. Raises if two rows of one id differ."""
        table = self.job.keep(table, pl.col(column).is_not_null(), f"rows of {name} with no {column}")
        table = self.job.keep(table, pl.struct(pl.all()).is_first_distinct(), f"repeated rows of {name}")
        if len(twice := table[column].filter(table[column].is_duplicated())):
            raise ClinmmError(
                f"{self.files[name][0]}: {column} {twice[0]} has two rows that differ. Keep one. {SEVERAL_EXPORTS}"
            )
        return table

    def valid_events(self, name: str, events: pl.DataFrame, listed: pl.Expr) -> pl.DataFrame:
        """The events that have a time, a code, and a patient who is `listed` in the export."""
        events = self.job.keep(events, listed, f"rows of {name} of an unlisted patient")
        events = self.job.keep(events, pl.col("time").is_not_null(), f"rows of {name} with no time")
        return self.job.keep(events, pl.col("code").is_not_null(), f"rows of {name} with no code")


def _typed(rows: Rows, columns: dict[str, Column]) -> pl.DataFrame:
    return pl.DataFrame({column: read(rows, column) for column, read in columns.items()})


def _table_of(file: Path, names: Collection[str]) -> tuple[str, Path]:
    """The table's name and folder: `measurement` for cdm.measurement_003.csv or measurement/part-3.parquet."""
    own = table_name(file).lower()
    bare = re.sub(r"[-_.](part[-_]?)?\d+(-of-\d+)?\b", "", own).rpartition(".")[2].replace("-", "_")
    if bare in names:
        return bare, file.parent
    if re.search(r"\d", own):
        for folder in file.parents:
            if (name := folder.name.lower().removesuffix(".parquet")) in names:
                return name, folder
            if "=" not in folder.name:
                break
    return bare or own, file.parent
