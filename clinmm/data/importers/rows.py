"""A batch of a table's rows, and its columns as text, numbers or times."""

import datetime
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from clinmm.data.importers.cell_parser import CellParser
from clinmm.data.importers.job import Job
from clinmm.data.importers.stays import REST_OF_DAY
from clinmm.runtime.errors import ClinmmError

MISSING = ["?", "NA", "na", "N/A", "n/a", "N/a", "n.a.", "NULL", "null", "Null", "NaN", "nan", "NAN", "NaT", "<NA>"]
MISSING += ["\\N", ".", "#N/A", "#NV", "#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?"]
_MISSING = pl.Series(MISSING).implode()
NO_NUMBER = ["-", "--", "\u2013", "none", "missing", "unknown", "na", "nan", "null", "inf", "-inf", "infinity"]
_NO_TIME_OF_DAY = r"^[^:]{0,10}$|^[^:]*[1-9]\d{3}$"


@dataclass(frozen=True)
class Rows:
    """A batch of a table's rows, with the file and the row numbers that errors name.

    `table` has each cell as stripped text, or null if it is empty. `NA` is still there, since it may be sodium.

    Parquet's numbers and times keep their types there, so take a column through `text`, `number` or `time`.
    """

    path: Path
    table: pl.DataFrame
    job: Job
    numbers: pl.Series | None = None
    """Each row's number in the file."""
    parser: CellParser = field(default_factory=CellParser)

    def __len__(self) -> int:
        return len(self.table)

    def filter(self, wanted: pl.Series) -> "Rows":
        numbers = None if self.numbers is None else self.numbers.filter(wanted)
        return Rows(self.path, self.table.filter(wanted), self.job, numbers, self.parser)

    def text(self, column: str) -> pl.Series:
        """The column as text, with null for `?`, `NA`, `NULL` and the like."""
        cells = self.table[column]
        if cells.dtype.is_float():
            return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
        cells = cells.cast(pl.String)
        missing = cells.is_in(_MISSING).fill_null(False)
        return cells.set(missing, None) if missing.any() else cells

    def ids(self, column: str) -> pl.Series:
        """The column as ids: text that keeps its leading zeros, but not the `.0` that some programs add."""
        ids = self.text(column)
        if not ids.str.contains_any([".", ","]).any():
            return ids
        rounded = ids.str.contains(r"^\d[.,]\d+[eE]\+\d+$")
        self.refuse(rounded, column, "is an id that has been rounded. Export the column as text")
        return ids.str.replace(r"^(-?\d+)[.,]0$", "$1")

    def number(self, column: str, *, strict: bool = True) -> pl.Series:
        """The column as Float64, with `<0.01` as 0.01. Other text raises or, if not `strict`, is null."""
        cells = self.table[column]
        if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
            return cells.cast(pl.Float64).fill_nan(None)
        texts = self.text(column)
        numbers, ambiguous = self.parser.numbers(column, texts, self.job.decimal)
        self.refuse(
            ambiguous,
            column,
            "could have a decimal mark or a thousands separator. "
            "Name the decimal mark with --decimal point or --decimal comma",
        )
        if strict and numbers.null_count() > texts.null_count():
            wrong = numbers.is_null() & ~texts.str.to_lowercase().is_in(NO_NUMBER)
            self.refuse(wrong, column, "is not a number. Correct it, or leave the cell empty")
        return numbers.alias(column)

    def time(self, column: str, *, strict: bool = True) -> pl.Series:
        """The column as timestamps with no zone. Other text raises or, if not `strict`, is null."""
        cells, job = self.table[column], self.job
        if isinstance(cells.dtype, pl.Datetime):
            has_zone = bool(cells.dtype.time_zone)
            self._check_zones(column, pl.select(pl.when(cells.dt.time() != datetime.time()).then(has_zone)).to_series())
            cells = self._local(cells) if has_zone else cells
        if cells.dtype in (pl.Datetime, pl.Date):
            return cells.cast(pl.Datetime("us"))
        texts = self.text(column)
        (time, zoned, ambiguous), orders = self.parser.times(texts, job.dates)
        remedy = "the dates are in both orders, or against --dates or the recipe. Write them as 2024-01-31"
        if not orders:
            remedy = "nothing in the file says which. Add --dates day-first or --dates month-first"
        self.refuse(ambiguous, column, f"could have the day or the month first, and {remedy}")
        if strict and time.null_count() > texts.null_count():
            wrong = time.is_null() & ~texts.str.to_lowercase().is_in(NO_NUMBER)
            self.refuse(
                wrong, column, "is not a date with a four-digit year. Write it as 2024-01-31 or 2024-01-31 08:30"
            )
        self._check_zones(column, zoned.set(time.is_null(), None))
        if job.time_zone and zoned.any():
            time = self._local(time.dt.replace_time_zone("UTC")).zip_with(zoned.fill_null(False), time)
        return time.alias(column)

    def time_known(self, column: str, *, strict: bool = True) -> pl.Series:
        """The times by which each row was known: as `time`, but a date alone is the end of that day.

        Spreadsheets and Parquet store such a date as midnight, so in a column that is not timed, midnight is one.
        """
        time = self.time(column, strict=strict)
        dates = (time.dt.time() == datetime.time()).arg_true()
        if self.parser.is_timed(column, time):
            dates = dates.filter(self.table[column][dates].cast(pl.String).str.contains(_NO_TIME_OF_DAY))
        return time.scatter(dates, time[dates] + REST_OF_DAY)

    def refuse(self, wrong: pl.Series, column: str, cause: str) -> None:
        """Raise if any row is `wrong`, naming the first. `cause` follows the cell's text, and gives the remedy."""
        if wrong.any():
            others = f" The same goes for {wrong.sum() - 1:,} more rows near it." if wrong.sum() > 1 else ""
            raise ClinmmError(f"{self.locate(wrong, column)} {cause}.{others}")

    def locate(self, which: pl.Series, column: str) -> str:
        """The file, row, column and text of the first of these cells, for an error message."""
        first = which.arg_true()[0]
        row = "" if self.numbers is None else f", row {self.numbers[first]}"
        return f"{self.path}{row}, column {column}: {str(self.table[column][first])[:60]!r}"

    def _local(self, times: pl.Series) -> pl.Series:
        return times.dt.convert_time_zone(self.job.time_zone or "UTC").dt.replace_time_zone(None)

    def _check_zones(self, column: str, zoned: pl.Series) -> None:
        """Raise if the import has met times both with and without a zone, and the user has named none."""
        zone_examples = self.job.zone_examples
        for kind in (True, False):
            if kind not in zone_examples and (zoned == kind).any():
                zone_examples[kind] = self.locate(zoned == kind, column)
        if len(zone_examples) == 2 and not self.job.time_zone:
            raise ClinmmError(
                f"{zone_examples[True]} has a time zone, but {zone_examples[False]} has none. "
                "Name the zone of those that have none, such as --time-zone Europe/Berlin."
            )
