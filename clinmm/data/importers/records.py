"""Reading many small delimited files of one fixed layout, with errors that name the file and the line."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from clinmm.data.importers.export import find_files
from clinmm.data.importers.job import Job
from clinmm.runtime.errors import ClinmmError, raise_problems
from clinmm.runtime.files import read_text

MOST_BYTES = 20_000_000
FILES_AT_A_TIME = 2000
REMEDY = "Download or unpack the publisher's file again."
_PADDING = ' \t"'


def find_records(sources: Sequence[Path], stem: str, suffix: str, job: Job) -> list[Path]:
    """The files whose name, less the suffix, matches the regular expression."""
    return sorted(path for path in find_files(sources, (suffix,), job) if re.fullmatch(stem, path.stem, re.IGNORECASE))


def numbered_batches(paths: Sequence[Path]) -> Iterator[tuple[list[Path], pl.Series]]:
    """Yield batches of one-patient files, with the patient numbers that are in their names."""
    by_number: dict[int, Path] = {}
    problems = []
    for path in paths:
        number = int(path.stem.lstrip("pP"))
        if by_number.setdefault(number, path) is not path:
            problems.append(f"{path}: the same record as {by_number[number]}. Remove one of them.")
    raise_problems(problems)
    numbers = sorted(by_number)
    for start in range(0, len(numbers), FILES_AT_A_TIME):
        batch = numbers[start : start + FILES_AT_A_TIME]
        yield [by_number[number] for number in batch], pl.Series(batch, dtype=pl.Int64)


class RecordFiles:
    """Some delimited files read together. `table` has their cells as text, with each row's `file` index and `line`."""

    def __init__(self, paths: Sequence[Path], columns: Sequence[str], separator: str, *, ends_with_break: bool) -> None:
        self.paths = paths
        texts = [read_text(path, MOST_BYTES) for path in paths]
        if ends_with_break:
            raise_problems(
                [
                    f"{path}: stops without ending its last line, so it may be cut short. {REMEDY}"
                    for path, text in zip(paths, texts, strict=True)
                    if not text.rstrip(" ").endswith("\n")
                ]
            )
        text = pl.col("text")
        self.table = (
            pl.DataFrame({"text": texts})
            .with_row_index("file")
            .with_columns(text.str.split("\n"))
            .with_columns(line=pl.int_ranges(1, text.list.len() + 1, dtype=pl.UInt32))
            .explode("text", "line")
            .filter(text.str.strip_chars(separator + _PADDING) != "")
        )
        is_header, header = pl.col("file").is_first_distinct(), separator.join(columns)
        names = pl.when(is_header).then(text).str.replace_all(f"[{_PADDING}]", "").str.to_lowercase()
        self.refuse(is_header & (names != header.lower()), f"the header should be {header}")
        self.table = self.table.filter(~is_header)
        if empty := set(range(len(paths))) - set(self.table["file"].unique()):
            raise ClinmmError(f"{paths[min(empty)]}: has no rows, so it may be cut short. {REMEDY}")
        self.refuse(
            (text.str.count_matches(separator, literal=True) != len(columns) - 1) | (text.str.len_bytes() > 10_000),
            f"the row does not have {len(columns)} fields, so the file may be cut short or altered",
        )
        cells = self.table["text"].str.split_exact(separator, len(columns) - 1).struct.rename_fields(columns)
        self.table = self.table.hstack(cells.struct.unnest().select(pl.all().str.strip_chars(_PADDING)))

    def parse_numbers(self, columns: Sequence[str]) -> None:
        """Turn these columns into numbers, and `NaN` or nothing into null."""
        number = pl.col(columns).cast(pl.Float64, strict=False)
        self.refuse(pl.any_horizontal(number.is_null() & (pl.col(columns) != "")), "a value is not a number")
        self.table = self.table.with_columns(number.fill_nan(None))

    def refuse(self, wrong: pl.Expr, cause: str) -> None:
        """Stop if any row is wrong, and name the first such line of each file."""
        rows = self.table.filter(wrong.fill_null(True)).unique("file", keep="first", maintain_order=True)
        raise_problems(
            [
                f"{self.paths[file]}, line {line} ({text[:60]!r}): {cause}. {REMEDY}"
                for file, line, text in rows.select("file", "line", "text").iter_rows()
            ]
        )
