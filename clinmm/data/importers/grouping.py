"""Grouping events by patient through files on disk, so that memory does not grow with the number of events."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
import polars as pl
import pyarrow as pa

SHARD_BYTES = 192 << 20
_CELL_BYTES = 12
"""What a cell takes in memory beside its text."""
_PARTITIONS = 64
_MOST_DEPTH = 4
_Item = TypeVar("_Item")


def by_patient(batches: Iterable[pl.DataFrame], scratch: Path) -> Iterator[pl.DataFrame]:
    """Yield the same rows in tables of about `SHARD_BYTES`, with all rows of a `subject_id` in one table.

    Categorical columns go to disk as their integers, so they must all have the same categories.
    """
    samples: dict[str, pl.Series] = {}

    def as_integers(batch: pl.DataFrame) -> pl.DataFrame:
        # Polars forgets the categories when no series has them.
        samples.update({column.name: column.head(1) for column in batch if column.dtype == pl.Categorical})
        return batch.with_columns(pl.col(list(samples)).to_physical())

    for table in rebatched(_split(map(as_integers, batches), scratch, 0), SHARD_BYTES // 2):
        yield table.with_columns(pl.col(name).cat.to(sample.dtype) for name, sample in samples.items())


def prefetched(items: Iterator[_Item]) -> Generator[_Item]:
    """Yield the same items, making each on another thread while the one before is being used.

    The first is made on this one, where Ctrl-C reaches it, since it may take as long as reading the whole source.
    """
    with ThreadPoolExecutor(1) as pool:
        item = next(items, None)
        while item is not None:
            coming = pool.submit(next, items, None)
            yield item
            item = coming.result()


def _size(table: pl.DataFrame) -> int:
    return int(table.estimated_size()) + _CELL_BYTES * table.height * table.width


def rebatched(tables: Iterable[pl.DataFrame], least: int) -> Iterator[pl.DataFrame]:
    """Yield the same rows, with consecutive tables joined until they take `least` bytes."""
    pending, size = [], 0
    for table in tables:
        pending.append(table)
        size += _size(table)
        if size >= least:
            yield pl.concat(pending, rechunk=True)
            pending, size = [], 0
    if pending:
        yield pl.concat(pending, rechunk=True)


def _split(batches: Iterator[pl.DataFrame], scratch: Path, depth: int) -> Iterator[pl.DataFrame]:
    """Yield tables of whole patients. Rows that do not fit in memory are partitioned on disk, recursively."""
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += _size(batch)
        if size > SHARD_BYTES and depth < _MOST_DEPTH:
            break
    else:
        yield from [pl.concat(held)] if held else []
        return
    first, held = iter(held), []
    for path in _partition(chain(first, batches), scratch, depth):
        with pa.OSFile(str(path)) as file:
            yield from _split(map(pl.DataFrame, pa.ipc.open_stream(file)), scratch, depth + 1)
        path.unlink()


def _partition(batches: Iterable[pl.DataFrame], scratch: Path, depth: int) -> list[Path]:
    """Write the rows to files by a hash of the patient, and return the files' paths."""
    writers = {}
    with ExitStack() as stack:
        for batch in rebatched(batches, SHARD_BYTES // 4):
            parts = (batch["subject_id"].hash(depth) % _PARTITIONS).cast(pl.UInt8).to_numpy()
            rows, counts = batch[np.argsort(parts, kind="stable")].to_arrow(), np.bincount(parts)
            for part in counts.nonzero()[0]:
                table, path = rows.slice(counts[:part].sum(), counts[part]), scratch / f"{depth}-{part:02}.arrow"
                if path not in writers:
                    file = stack.enter_context(pa.OSFile(str(path), "wb"))
                    writers[path] = stack.enter_context(pa.ipc.new_stream(file, table.schema))
                writers[path].write_table(table)
    return sorted(writers)
