"""Reading the sheet of a spreadsheet that holds the table."""

from collections.abc import Sequence
from pathlib import Path

import fastexcel
import polars as pl

from clinmm.data.importers.header import HEAD_ROWS, Cells, find_header, has_names
from clinmm.data.importers.job import Job
from clinmm.data.importers.recipe import FileFormat
from clinmm.runtime.errors import ClinmmError

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MOST_BYTES = 200_000_000
"""A spreadsheet cannot be streamed."""
MOST_EMPTY_CELLS = 5_000_000
_NO_DAY = "1899-12-31 "
"""The date of a cell that has only a time of day."""


def read_spreadsheet(path: Path, job: Job, expected: Sequence[str], format: FileFormat) -> Cells:
    """The sheet that the format names, or the one with the expected columns, or else the largest."""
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
    head = heads.get(chosen, [])
    header = find_header(path, head, expected)
    cells = sheets.pop(chosen)[header + 1 :].select(pl.all().str.strip_prefix(_NO_DAY))
    if sheets:
        format.sheet = chosen
        job.remarks.append(f"Of {path.name}, only the sheet {chosen} was read, and not {', '.join(sheets)}.")
    return Cells(head, Cells.of(cells).read, header)
