"""Reading the sheet of a spreadsheet that holds the table."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from functools import reduce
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
MOST_CELLS_IF_SPARSE = 5_000_000
_NO_DAY = "1899-12-31 "
"""The date of a cell that has only a time of day."""


def read_spreadsheet(path: Path, job: Job, expected: Sequence[str], format: FileFormat) -> Cells:
    """The sheet that the format names, or the one with the expected columns, or else the largest."""
    if path.stat().st_size > MOST_BYTES:
        raise ClinmmError(f"{path}: larger than the limit of {MOST_BYTES:,} bytes. Save it as CSV.")
    if zipfile.is_zipfile(path):  # An .xls file is not, and its grid is small.
        _check_extent(path)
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


def _check_extent(path: Path) -> None:
    """Raise if the workbook would take memory out of all proportion. The reader keeps a place for each empty cell."""
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
        limit = max(100_000_000, 100 * path.stat().st_size)
        too_large = ClinmmError(f"{path}: unpacks to over the limit of 100 MB and 100 times its size. Save it as CSV.")
        if sum(part.file_size for part in parts) > limit:
            raise too_large
        shared = b"".join(archive.read(part) for part in parts if part.filename.lower().endswith("sharedstrings.xml"))
        lengths = dict(enumerate(map(len, re.split(rb"<(?:\w+:)?si>", shared)[1:])))
        for xml in map(archive.read, parts):
            if sum(lengths.get(int(index), 0) for index in re.findall(rb't="s"[^<]*<[\w:]+>(\d{1,9})', xml)) > limit:
                raise too_large
            height = width = count = 0
            for row, column in _filled_cells(xml):
                height = max(height, row)
                width = max(width, column)
                count += 1
            if height * width > max(MOST_CELLS_IF_SPARSE, 20 * count):
                raise ClinmmError(
                    f"{path}: a sheet reaches row {height:,} and column {width:,}, past the limit of "
                    f"{MOST_CELLS_IF_SPARSE:,} cells for one that is nearly empty. Ctrl+End leads towards a stray "
                    "cell: delete it, or copy the table to a new file."
                )


def _filled_cells(xml: bytes) -> Iterator[tuple[int, int]]:
    """Yield each filled cell's row and column. Excel writes them down, and OpenDocument leaves them to be counted."""
    for cell in re.finditer(rb""" r=["']([A-Z]{1,9})(\d{1,18})["'][^</>]*>(?!</)""", xml):
        yield int(cell[2]), reduce(lambda number, letter: 26 * number + letter - 64, cell[1], 0)
    row = column = 0
    for tag in re.finditer(rb"<table:(?:covered-)?table(-row|-cell|)(\s[^<>]*)?/?>", xml):
        repeats = re.search(rb'-repeated="(\d{1,18})"', tag[0])
        step = int(repeats[1]) if repeats else 1
        row, column = {b"": (0, 0), b"-row": (row + step, 0), b"-cell": (row, column + step)}[tag[1]]
        if b"office:value" in tag[0]:
            yield row, column
