"""Reading the sheet of a spreadsheet that holds the table."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import fastexcel
import polars as pl

from clinmm.data.importers.header import HEAD_ROWS, find_header, has_names
from clinmm.data.importers.job import Job
from clinmm.data.importers.recipe import FileFormat
from clinmm.runtime.errors import ClinmmError

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MOST_BYTES = 200_000_000
"""A spreadsheet cannot be streamed."""
_NO_DAY = "1899-12-31 "
"""The date of a cell that has only a time of day."""


class Spreadsheet:
    """One sheet of a workbook, with the same attributes as `Delimited`.

    It is the sheet that the format names, or the one with the expected columns, or else the largest.
    """

    def __init__(self, path: Path, job: Job, expected: Sequence[str], format: FileFormat) -> None:
        if path.stat().st_size > MOST_BYTES:
            raise ClinmmError(f"{path}: larger than the limit of {MOST_BYTES:,} bytes. Save it as CSV.")
        book = fastexcel.read_excel(path)
        loaded = (book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string") for name in book.sheet_names)
        sheets = {sheet.name: sheet.to_polars() for sheet in loaded if sheet.height and sheet.visible == "visible"}
        heads = {name: cells.head(HEAD_ROWS).fill_null("").rows() for name, cells in sheets.items()}
        fitting = [name for name, head in heads.items() if has_names(head, expected)]
        if format.sheet in sheets:
            fitting = [str(format.sheet)]
        if len(fitting) > 1:
            raise ClinmmError(
                f"{path}: has several sheets that could be the table ({', '.join(fitting)}). "
                "Save each that you want as a file of its own."
            )
        chosen = max(fitting or sheets, key=lambda name: sheets[name].height * sheets[name].width, default="")
        self.head = heads.get(chosen, [])
        self.header = find_header(path, self.head, expected)
        self._cells = sheets.pop(chosen)
        if sheets:
            format.sheet = chosen
            job.remarks.append(f"Of {path.name}, only the sheet {chosen} was read, and not {', '.join(sheets)}.")

    def read(self, picked: Sequence[int]) -> Iterator[pl.DataFrame]:
        cells = self._cells[self.header + 1 :, list(picked)]
        return cells.select(pl.all().str.strip_prefix(_NO_DAY)).iter_slices(10_000)
