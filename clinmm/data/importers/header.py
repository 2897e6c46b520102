"""A table's cells as a reader gives them, and its header, which may have a title above it."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import polars as pl

from clinmm.runtime.errors import ClinmmError

HEAD_ROWS = 200
"""How many rows a table is judged by."""
MOST_COLUMNS = 5000
_TITLE_ROWS = 30


@dataclass(frozen=True)
class Cells:
    """A table from any source. `read` yields the rows under the header, with the columns at the given indices."""

    head: Sequence[Sequence[str]]
    """The first rows as text. A source that knows its columns' names gives just `[names]`."""
    read: Callable[[Sequence[int]], Iterator[pl.DataFrame]]
    header: int = 0
    """The header's index in `head`."""
    has_types: bool = True
    """False for a text file. Its reader strips the cells itself, and a point in it may separate thousands."""

    @classmethod
    def of(cls, frame: pl.DataFrame) -> Self:
        return cls([frame.columns], lambda picked: frame[:, list(picked)].iter_slices(10_000))


def column_name(header: str) -> str:
    """The name by which a column is known: its header in lower case, with single spaces."""
    return " ".join(unicodedata.normalize("NFKC", header).lower().split())


def words(column: str) -> str:
    """The words of a column's name: `patient id` for `patient_id` or `patient-id:`."""
    return " ".join(re.findall(r"[^\W_]+", column))


def has_names(head: Sequence[Sequence[str]], expected: Sequence[str]) -> bool:
    """Whether one of the first rows has all of the expected column names."""
    return bool(expected) and any(set(expected) <= set(map(column_name, row)) for row in head[:_TITLE_ROWS])


def find_header(path: Path, head: Sequence[Sequence[str]], expected: Sequence[str]) -> int:
    """The index of the first row that has the expected names or, failing that, of the first with the most words."""

    def fitness(index: int) -> tuple[bool, int]:
        names = [column_name(cell) for cell in head[index]]
        words = {name for name in names[1:] if re.match(r"[^\W\d]|\d+[^\W\d]{2}|[_%#]", name)}
        return (True, 0) if has_names([names], expected) else (False, len(words))

    filled = [index for index, row in enumerate(head) if any(map(str.strip, row))]
    if not filled:
        raise ClinmmError(f"{path}: is empty, as a failed export leaves it. Export it again.")
    header = max(filled[:_TITLE_ROWS], key=fitness)
    if not any(map(str.isalpha, "".join(head[header]))):
        raise ClinmmError(f"{path}: has no header. Put the columns' names in its first row.")
    return header
