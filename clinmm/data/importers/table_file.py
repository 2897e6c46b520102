"""Streaming a table as people save it: CSV or TSV (also gzipped), Parquet, or a spreadsheet.

The separator and the header are found, under a title if there is one. Column names are in lower case. Rows above the
header and empty rows are counted in `job.left_out`. A row with too few or too many cells stops the import.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import fastexcel
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from clinmm.data.importers import spreadsheet
from clinmm.data.importers.cell_parser import CellParser
from clinmm.data.importers.delimited import BLOCK_BYTES, Delimited
from clinmm.data.importers.grouping import prefetched, rebatched
from clinmm.data.importers.header import column_name
from clinmm.data.importers.job import Job
from clinmm.data.importers.rows import Rows
from clinmm.runtime.errors import ClinmmError

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", *spreadsheet.SUFFIXES)
MOST_COLUMNS = 5000
BATCH_BYTES = 48 << 20


def table_name(path: Path) -> str:
    """The file's name without its suffixes: `Labs` for `Labs.csv.gz`."""
    return re.sub(r"(?i)\.[a-z]{2,7}(\.gz)?$", "", path.name)


class _Parquet:
    header = 0

    def __init__(self, path: Path) -> None:
        self._path, self.head = path, [pq.read_schema(path).names]

    def read(self, picked: Sequence[int]) -> Iterator[pl.DataFrame]:
        names = [self.head[0][index] for index in picked]
        with pq.ParquetFile(self._path) as file:
            for batch in file.iter_batches(20_000, columns=names):
                table = pl.DataFrame(batch.select(names))
                if nested := [name for name, kind in table.schema.items() if kind.is_nested() or kind == pl.Binary]:
                    raise ClinmmError(f"{self._path}: the column {nested[0]} holds lists or bytes. Leave it out.")
                yield table.with_columns(pl.col(pl.Categorical, pl.Enum, pl.Null).cast(pl.String))


class TableFile:
    """A table in any supported file. `columns` has the names in lower case, and `headers` the file's spellings."""

    def __init__(
        self, path: Path, job: Job, expected: Sequence[str] = (), *, name: str = "", bare_tabs: bool = False
    ) -> None:
        """Open the table that the recipe calls `name`. With `bare_tabs`, a file of tabs has no quoted cells."""
        self.path, self.job, suffix = path, job, path.suffix.lower()
        self.format, self.is_new = job.recipe.format_of("/".join(filter(None, [job.part, name or table_name(path)])))
        expected = [*expected, *self.format.roles.values()]
        file: _Parquet | spreadsheet.Spreadsheet | Delimited
        with self._errors():
            if suffix in spreadsheet.SUFFIXES:
                file = spreadsheet.Spreadsheet(path, job, expected, self.format)
            else:
                file = _Parquet(path) if suffix == ".parquet" else Delimited(path, expected, bare_tabs=bare_tabs)
        self._file = file
        self._above, header, below = file.head[: file.header], file.head[file.header], file.head[file.header + 1 :]
        if len(header) > MOST_COLUMNS:
            raise ClinmmError(f"{path}: has more than {MOST_COLUMNS:,} columns. Save it with those that matter.")
        cells = {cell.strip() for row in below for cell in row if len(cell) < 40}
        self._parser = CellParser(
            self.format, list(cells), is_new=self.is_new, has_types=not isinstance(file, Delimited)
        )
        self._names = [column_name(cell) or f"unnamed {number}" for number, cell in enumerate(header, 1)]
        self.headers = {name: cell.strip() for name, cell in zip(self._names, header, strict=True)}
        self.columns = list(self.headers)

    def require(self, columns: Sequence[str]) -> None:
        """Raise unless the file has all of these columns."""
        if missing := [column for column in dict.fromkeys(columns) if column not in self.headers]:
            raise ClinmmError(
                f"{self.path}: has no column {', '.join(missing)}. Its columns are: {', '.join(self.columns[:60])}."
            )

    def batches(
        self, columns: Sequence[str], optional: Sequence[str] = (), *, keep_empty: bool = False
    ) -> Iterator[Rows]:
        """Yield batches of these columns. An `optional` column that the file lacks is all null."""
        self.require(columns)
        wanted = [column for column in dict.fromkeys([*columns, *optional]) if column in self.headers]
        if twice := [name for name, count in Counter(self._names).items() if count > 1 and name in wanted]:
            raise ClinmmError(f"{self.path}: two columns are called {twice[0]}. Rename or remove one.")
        absent = [pl.lit(None, pl.String).alias(column) for column in set(optional) - set(wanted)]
        self.job.left_out["rows above a header"] += sum(any(map(str.strip, row)) for row in self._above)
        next_row = len(self._above) + 2
        blocks = self._file.read([self._names.index(column) for column in wanted])
        with self._errors(), closing(prefetched(rebatched(blocks, BATCH_BYTES))) as tables:
            for table in tables:
                table.columns = wanted
                text = pl.col(pl.String)
                table = table.with_columns(text.str.strip_chars()).with_columns(pl.when(text != "").then(text))
                numbers = pl.int_range(next_row, next_row + len(table), eager=True)
                next_row += len(table)
                rows = Rows(self.path, table.with_columns(absent), self.job, numbers, self._parser)
                used = table.select(pl.any_horizontal(pl.all().is_not_null())).to_series() | keep_empty
                self.job.left_out["empty rows"] += len(table) - int(used.sum())
                if used.any():
                    yield rows if used.all() else rows.filter(used)
        if isinstance(self._file, Delimited):
            self.job.left_out["empty rows"] += self._file.skipped

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, PermissionError):
            raise
        except (pa.ArrowException, fastexcel.FastExcelError, csv.Error, UnicodeError, OSError, EOFError) as error:
            cause = f"cannot be read ({str(error).splitlines()[0][:100]}), so it may be cut short. Export it again"
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                cause = "not UTF-8 text. Save it again with the UTF-8 encoding"
            elif "straddl" in str(error):
                cause = f"a row is longer than {BLOCK_BYTES >> 20} MB. Look for a quotation mark that is never closed"
            raise ClinmmError(f"{self.path}: {cause}.") from None
