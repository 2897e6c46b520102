"""Streaming a Parquet file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from clinmm.data.importers.header import Cells
from clinmm.data.importers.job import Job
from clinmm.data.store import text_bytes
from clinmm.runtime.errors import ClinmmError

_BATCH_BYTES = 8 << 20


def read_parquet(path: Path, job: Job) -> Cells:
    """The file's cells. A small file can repeat a long text in every row, so its text is measured before it is read."""
    metadata = pq.read_metadata(path)
    header = metadata.schema.to_arrow_schema().names
    limit = max(100_000_000, 100 * path.stat().st_size, 1000 * metadata.num_rows)

    def read(picked: Sequence[int]) -> Iterator[pl.DataFrame]:
        names = [header[index] for index in picked]
        scan = pl.scan_parquet(path, glob=False, hive_partitioning=False).select(pl.nth(picked))
        if nested := [name for name, kind in scan.collect_schema().items() if kind.is_nested() or kind == pl.Binary]:
            raise ClinmmError(f"{path}: the column {nested[0]} holds lists or bytes. Leave it out.")
        size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
        if size <= limit:
            size = max(size, text_bytes(scan))
        if size > limit:
            raise ClinmmError(
                f"{path}: unpacks to {size:,} bytes. The limit is 100 MB, 100 times the file's size or 1,000 bytes "
                "a row, whichever is most. Save it without the column that repeats a long text, or as CSV."
            )
        with pq.ParquetFile(path) as file:
            rows = min(20_000, 1 + _BATCH_BYTES * metadata.num_rows // (size + 1))
            for batch in file.iter_batches(rows, columns=names):
                table = pl.DataFrame(batch.select(names))
                yield table.with_columns(pl.col(pl.Categorical, pl.Enum, pl.Null).cast(pl.String))

    return Cells([header], read)
