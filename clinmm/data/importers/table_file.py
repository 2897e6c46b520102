"""Streaming a table as people save it: CSV or TSV (also gzipped), Parquet, or a spreadsheet.

The separator and the header are found, under a title if there is one. Column names are in lower case. Rows above the
header and empty rows are counted in `job.left_out`. A row with too few or too many cells stops the import.
"""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from zipfile import BadZipFile

import fastexcel
import polars as pl
import pyarrow as pa

from clinmm.data.importers import labelled_file, spreadsheet
from clinmm.data.importers.cell_parser import CellParser
from clinmm.data.importers.delimited import BLOCK_BYTES, read_delimited
from clinmm.data.importers.grouping import prefetched, rebatched
from clinmm.data.importers.header import MOST_COLUMNS, Cells, column_name
from clinmm.data.importers.job import Job
from clinmm.data.importers.parquet import read_parquet
from clinmm.data.importers.rows import Rows
from clinmm.runtime.errors import ClinmmError

READERS: dict[str, Callable[[Path, Job], Cells]] = {".parquet": read_parquet}
READERS |= dict.fromkeys(labelled_file.SUFFIXES, labelled_file.read_labelled)
"""The reader of each kind of file that names its own columns."""
SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", *READERS, *spreadsheet.SUFFIXES)
BATCH_BYTES = 48 << 20
_DAMAGED = (pa.ArrowException, pl.exceptions.ComputeError, fastexcel.FastExcelError, BadZipFile, zlib.error)


def table_name(path: Path) -> str:
    """The file's name without its suffixes: `Labs` for `Labs.csv.gz`."""
    return re.sub(r"(?i)\.([a-z]{2,7}|sas7bdat)(\.gz)?$", "", path.name)


class TableFile:
    """A table in any supported file. `columns` has the names in lower case, and `headers` the file's spellings."""

    def __init__(
        self,
        path: Path,
        job: Job,
        expected: Sequence[str] = (),
        *,
        name: str = "",
        bare_tabs: bool = False,
        cells: Cells | None = None,
    ) -> None:
        """Open the table that the recipe calls `name`. With `bare_tabs`, a file of tabs has no quoted cells.

        Given its `cells`, the table need not be a file, and `path` only names it in messages.
        """
        self.path, self.job, suffix = path, job, path.suffix.lower()
        self.format, self.is_new = job.recipe.format_of("/".join(filter(None, [job.part, name or table_name(path)])))
        expected = [*expected, *self.format.roles.values()]
        with self._errors():
            if not cells and suffix in READERS:
                cells = READERS[suffix](path, job)
            elif not cells and suffix in spreadsheet.SUFFIXES:
                cells = spreadsheet.read_spreadsheet(path, job, expected, self.format)
            cells = cells or read_delimited(path, job, expected, bare_tabs)
        self._cells = cells
        header = cells.head[cells.header]
        if len(header) > MOST_COLUMNS:
            raise ClinmmError(f"{path}: has more than {MOST_COLUMNS:,} columns. Save it with those that matter.")
        short = {cell.strip() for row in cells.head[cells.header + 1 :] for cell in row if len(cell) < 40}
        self._parser = CellParser(self.format, list(short), is_new=self.is_new, has_types=cells.has_types)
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
        above = self._cells.head[: self._cells.header]
        self.job.left_out["rows above a header"] += sum(any(map(str.strip, row)) for row in above)
        next_row = len(above) + 2
        blocks = self._cells.read([self._names.index(column) for column in wanted])
        with self._errors(), closing(prefetched(rebatched(blocks, BATCH_BYTES))) as tables:
            for table in tables:
                table.columns = wanted
                text = pl.col(pl.String)
                table = table.with_columns(text.str.strip_chars()) if self._cells.has_types else table
                table = table.with_columns(pl.when(text != "").then(text))
                numbers = pl.int_range(next_row, next_row + len(table), eager=True)
                next_row += len(table)
                rows = Rows(self.path, table.with_columns(absent), self.job, numbers, self._parser)
                used = table.select(pl.any_horizontal(pl.all().is_not_null())).to_series() | keep_empty
                self.job.left_out.update({"empty rows": len(table) - int(used.sum())})
                if used.any():
                    yield rows if used.all() else rows.filter(used)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, PermissionError):
            raise
        except (*_DAMAGED, UnicodeError, OSError, EOFError) as error:
            cause = f"cannot be read ({str(error).splitlines()[0][:100]}), so it may be cut short. Export it again"
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                cause = (
                    f"not {self.job.encoding or 'UTF-8'} text. Name its encoding, such as --encoding windows-1252 "
                    "(usual for Excel in western Europe and America) or --encoding utf-16"
                )
            elif "straddl" in str(error):
                cause = f"a row is longer than {BLOCK_BYTES >> 20} MB. Look for a quotation mark that is never closed"
            raise ClinmmError(f"{self.path}: {cause}.") from None
