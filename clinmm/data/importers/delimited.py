"""Streaming CSV and TSV files, which may be gzipped, through Arrow's reader."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import compute, csv

from clinmm.data.importers.header import HEAD_ROWS, MOST_COLUMNS, Cells, find_header, has_names
from clinmm.data.importers.job import Job
from clinmm.runtime.errors import ClinmmError

BLOCK_BYTES = 8 << 20
"""Also the limit on the length of a row."""
_FOOTER = r"\(\d+ [^\d()]+\)|Completion time: .*"
"""What sqlcmd and psql print under a table, such as (2 rows affected)."""


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True

    def parse(
        self,
        source: pa.NativeFile,
        width: int,
        may_skip: Callable[[csv.InvalidRow], bool],
        picked: Sequence[int] = (),
        rows_before: int = 0,
    ) -> Iterator[pa.RecordBatch]:
        """Yield the rows of `width` cells, as text. Any other row raises `ArrowInvalid`, unless it `may_skip`."""
        names = [str(index) for index in range(width)]
        reading = csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, column_names=names)
        reading.skip_rows_after_names = rows_before
        parsing = csv.ParseOptions(delimiter=self.separator, newlines_in_values=True, ignore_empty_lines=False)
        parsing.quote_char = '"' if self.quoted else False
        parsing.invalid_row_handler = lambda row: "skip" if may_skip(row) else "error"
        types = dict.fromkeys(names, pa.string())
        converting = csv.ConvertOptions(column_types=types, include_columns=[names[index] for index in picked])
        return iter(csv.open_csv(source, reading, parsing, converting))

    def head(self, text: bytes) -> list[list[str]]:
        """The first rows, whatever their widths. Arrow reads one width at a time, so it gets them padded."""
        others: dict[int, csv.InvalidRow] = {}
        source = pa.BufferReader(self.requoted(text))
        tables = self.parse(source, 1, lambda row: bool(others.setdefault(row.number, row)))
        rows = [[cell] for table in tables for cell in table["0"].to_pylist()]
        wide = list(others.values())[:HEAD_ROWS]
        width = max((row.actual_columns for row in wide), default=1)
        split: list[Any] = [row.text.split(self.separator) for row in wide]  # Enough to refuse a table too wide.
        if width <= MOST_COLUMNS:
            padded = "".join(self.separator * (width - row.actual_columns) + row.text + "\n" for row in wide)
            split = pl.DataFrame(next(self.parse(pa.BufferReader(padded.encode() or b"\n"), width, bool))).rows()
        for row, cells in zip(wide, split, strict=False):
            rows.insert(row.number - 1, list(cells[-row.actual_columns :]))
        return rows[:HEAD_ROWS]

    def requoted(self, text: bytes) -> bytes:
        """The text with the spaces before a quoted cell moved into it. Arrow needs the quotation mark first."""
        cell = rf'(?<![^{self.separator}\r\n])( *)"((?:[^"]|"")*+")'
        return re.sub(cell.encode(), rb'"\1\2', text) if self.quoted else text


def read_delimited(path: Path, job: Job, expected: Sequence[str], bare_tabs: bool) -> Cells:
    """The file's cells as text. Its separator gives the expected names, or else the most rows of one width."""
    with _open(path, job) as file:
        start = codecs.getincrementaldecoder("utf-8-sig")().decode(file.read(1 << 20)).encode()
    start = b"".join(start.splitlines(keepends=True)[: 5 * HEAD_ROWS]) or b"\n"

    def fitness(head: list[list[str]]) -> tuple[bool, int, int]:
        widths = Counter(len(row) for row in head if len(row) > 1)
        return has_names(head, expected), *max(((count, width) for width, count in widths.items()), default=(0, 0))

    dialects = [Dialect(","), Dialect(";"), Dialect("\t", quoted=not bare_tabs), Dialect("|")]
    dialect, head = max(((each, each.head(start)) for each in dialects), key=lambda pair: fitness(pair[1]))
    header = find_header(path, head, expected)
    names, first = [*head, []][header : header + 2]
    if len(first) == len(names) + 1 and first[-1] and re.match(rb'"[^\r\n]*\s+"[\d.]+"', start):
        names.insert(0, "")  # R's write.table begins each row with its quoted number, and gives that column no name.
    if all(first) and re.fullmatch(r"[-+]{3,}", "".join(first)):
        head[header : header + 2] = [], names
        header += 1
        job.left_out["lines of dashes under a header"] += 1
    problems = []

    def may_skip(row: csv.InvalidRow) -> bool:
        text = row.text.strip(f" \t\x1a{dialect.separator}")
        if not text or re.fullmatch(_FOOTER, text):
            job.left_out["lines under a table, such as (2 rows affected)" if text else "empty rows"] += 1
            return True
        problems.append(
            f"{path}, row {row.number}: the header has {len(names)} cells, but this row has {row.actual_columns}. "
            f"The file may be cut short, or a cell that holds {dialect.separator!r} may lack its quotation marks."
        )
        return False

    def read(picked: Sequence[int]) -> Iterator[pl.DataFrame]:
        if len(head) == header + 1 and not start.endswith((b"\n", b"\r")):
            return  # Arrow cannot skip a last line that does not end.
        file = _open(path, job)
        if any(name.startswith(" ") for name in names[1:]):
            lines = io.BufferedReader(file)
            source = pa.PythonFile(lines, "r")
            file = pa.TransformInputStream(source, lambda part: dialect.requoted(bytes(part) + lines.readline()))
        try:
            for table in dialect.parse(file, len(names), may_skip, picked, header + 1):
                _refuse_swallowed_rows(path, table, dialect.separator, len(names))
                yield pl.DataFrame(pa.table(list(map(_stripped, table)), table.column_names))
        except pa.ArrowInvalid as error:
            raise ClinmmError(problems[0]) if problems else error from None

    return Cells(head, read, header, has_types=False)


def _open(path: Path, job: Job) -> pa.NativeFile:
    file = pa.input_stream(path, compression="gzip" if path.suffix.lower() == ".gz" else None)
    return pa.transcoding_input_stream(file, job.encoding or "utf-8", "utf-8")


def _stripped(cells: pa.StringArray) -> pa.StringArray:
    """The cells without spaces around them. Most columns are all visible ASCII, and need no copy."""
    is_visible = np.frombuffer(cells.buffers()[2], np.int8).min(initial=127) > ord(" ")
    return cells if is_visible else compute.utf8_trim_whitespace(cells)


def _refuse_swallowed_rows(path: Path, table: pa.RecordBatch, separator: str, width: int) -> None:
    """Raise if an unclosed quotation mark in the last cell has taken in the rows after it."""
    last = str(width - 1)
    cell = f"[^\\n{separator}]*"
    if last in table.column_names and width > 2 and b"\n" in bytes(table[last].buffers()[2]):
        cells = pl.Series(table[last])
        if len(swallowed := cells.filter(cells.str.contains(f"^.*(\\n({cell}[{separator}]){{{last}}}{cell})+\\s*$"))):
            raise ClinmmError(f"{path}: the quotation mark before {swallowed[0][:30]!r} is never closed. Remove it.")
