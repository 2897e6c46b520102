"""Streaming CSV and TSV files, which may be gzipped."""

import csv
import io
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl
import pyarrow as pa
import pyarrow.csv

from clinmm.data.importers.header import HEAD_ROWS, find_header, has_names
from clinmm.runtime.errors import ClinmmError

if TYPE_CHECKING:
    from _csv import Reader

BLOCK_BYTES = 8 << 20
"""Also the limit on the length of a row."""
_HEAD_BYTES = 1 << 20
_SEPARATORS = ",;\t|"


class Delimited:
    """A CSV or TSV file, with its separator detected.

    `head` has the first rows, and `header` is the index of the header among them.
    """

    def __init__(self, path: Path, expected: Sequence[str], *, bare_tabs: bool) -> None:
        self._path, self._bare_tabs = path, bare_tabs
        self.skipped = 0
        """The empty rows that `read` has passed over."""
        with io.TextIOWrapper(self._stream(0), encoding="utf-8", newline="") as file:
            lines = io.StringIO(file.read(_HEAD_BYTES), newline="").readlines()
        csv.field_size_limit(BLOCK_BYTES)
        bare = [line.removeprefix("\ufeff") for line in lines[:1]] + lines[1:]

        def head(separator: str) -> list[list[str]]:
            return list(islice(self._reader(bare, separator), HEAD_ROWS))

        def fitness(separator: str) -> tuple[bool, int, int]:
            """The most rows of one width. The header has it too, which decimal commas alone never give."""
            rows = head(separator)
            widths = Counter(len(row) for row in rows if len(row) > 1)
            return has_names(rows, expected), *max(((n, width) for width, n in widths.items()), default=(0, 0))

        self._separator = max(_SEPARATORS, key=fitness)
        self.head = head(self._separator)
        self.header = find_header(path, self.head, expected)
        reader = self._reader(bare, self._separator)
        deque(islice(reader, self.header + 1), 0)
        self._start = len("".join(lines[: reader.line_num]).encode())
        self._width = len(self.head[self.header])
        self._padded = f"{self._separator} " in lines[reader.line_num - 1]

    def read(self, picked: Sequence[int]) -> Iterator[pl.DataFrame]:
        """Yield blocks of the columns at these indices, as text.

        Polars is the fastest parser, but takes a short row for one with empty cells. So it is used only for as long as
        counting the separators shows that the rows are whole.
        """
        names, start, row = [str(index) for index in picked], self._start, self.header + 1
        with self._stream(start) as stream:
            rest = b""
            while (more := stream.read(BLOCK_BYTES)) or rest:
                end = more.rfind(b"\n") + 1
                block = rest + memoryview(more)[:end]
                if not end or (table := self._plain(block, picked)) is None:
                    break
                rest, start, row = more[end:], start + len(block), row + len(table)
                yield table.select(names)
            else:
                return
        with self._stream(start) as stream:
            for table in (self._with_python if self._padded else self._with_arrow)(stream, names, row):
                self._refuse_swallowed_rows(table)
                yield table

    def _quote(self, separator: str) -> str | None:
        return None if self._bare_tabs and separator == "\t" else '"'

    def _reader(self, lines: Iterable[str], separator: str) -> "Reader":
        quoting = csv.QUOTE_MINIMAL if self._quote(separator) else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=separator, skipinitialspace=True, quoting=quoting)  # type: ignore[arg-type]

    def _stream(self, start: int) -> pa.NativeFile:
        stream = pa.input_stream(self._path, compression="gzip" if self._path.suffix.lower() == ".gz" else None)
        for skipped in range(0, start, BLOCK_BYTES):
            stream.read(min(BLOCK_BYTES, start - skipped))
        return stream

    def _plain(self, block: bytes, picked: Sequence[int]) -> pl.DataFrame | None:
        """The block's rows, if it has no quotation mark and every line has the header's width."""
        line = self._separator.encode() * (self._width - 1) + (b"\r\n" if block.endswith(b"\r\n") else b"\n")
        marks = block.translate(None, bytes(set(range(256)) - {*line, *b'"\r'}))
        if marks != line * (len(marks) // len(line)) or self._width == 1:
            return None
        schema = {str(index): pl.String() for index in range(self._width)}
        try:
            rows = pl.scan_csv(block, has_header=False, separator=self._separator, quote_char=None, schema=schema)
            return rows.select(str(index) for index in picked).collect()
        except pl.exceptions.PolarsError:
            return None

    def _with_arrow(self, stream: pa.NativeFile, names: list[str], rows_before: int) -> Iterator[pl.DataFrame]:
        every, ragged = [str(index) for index in range(self._width)], []

        def skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
            if row.text.strip(f" \t\x1a{self._separator}"):
                ragged.append(self._ragged(rows_before + row.number, row.actual_columns))
                return "error"
            self.skipped += 1
            return "skip"

        reading = pyarrow.csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, column_names=every)
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self._separator,
            quote_char=self._quote(self._separator) or False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=skip_if_blank,
        )
        converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(every, pa.string()), include_columns=names)
        try:
            yield from map(pl.DataFrame, pyarrow.csv.open_csv(stream, reading, parsing, converting))
        except pa.ArrowInvalid:
            if ragged:
                raise ragged[0] from None
            raise

    def _with_python(self, stream: pa.NativeFile, names: list[str], rows_before: int) -> Iterator[pl.DataFrame]:
        """Parse with the `csv` module, since Arrow does not see a quotation mark that follows a space."""
        text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
        reader = enumerate(self._reader(text, self._separator), rows_before + 1)
        while block := list(islice(reader, 10_000)):
            for number, row in block:
                if len(row) != self._width and any(map(str.strip, row)):
                    raise self._ragged(number, len(row))
            rows = [row if len(row) == self._width else [""] * self._width for _, row in block]
            yield pl.DataFrame({name: [row[int(name)] for row in rows] for name in names})

    def _ragged(self, number: int, cells: int) -> ClinmmError:
        return ClinmmError(
            f"{self._path}, row {number}: the header has {self._width} cells, but this row has {cells}. "
            f"The file may be cut short, or a cell that holds {self._separator!r} may lack its quotation marks."
        )

    def _refuse_swallowed_rows(self, table: pl.DataFrame) -> None:
        """Raise if an unclosed quotation mark in the last cell has taken in the rows after it."""
        last, cell = str(self._width - 1), f"[^\\n{self._separator}]*"
        if last in table and self._width > 2 and table[last].str.contains("\n", literal=True).any():
            whole_rows = f"^[^\\n]*(\\n({cell}[{self._separator}]){{{last}}}{cell})+\\s*$"
            if len(swallowed := table[last].filter(table[last].str.contains(whole_rows))):
                raise ClinmmError(
                    f"{self._path}: the quotation mark before {swallowed[0][:30]!r} is never closed. Remove it."
                )
