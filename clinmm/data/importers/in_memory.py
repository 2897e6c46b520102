"""Importing a table that is in memory, by the same code as one in a file."""

import re
import tempfile
from pathlib import Path

import polars as pl

from clinmm.data.importers import Columns, Imported, Job, import_sites
from clinmm.runtime.errors import ClinmmError

_FIRST_ROW = 2
"""The number of a file's first row, which follows its header."""


def import_frame(
    table: pl.DataFrame,
    out: Path,
    job: Job | None = None,
    columns: Columns | None = None,
    *,
    overwrite: bool = False,
    recipe: Path | None = None,
    new_recipe: bool = False,
) -> Imported:
    """Import as `import_sites` does. An error names a row by its position in the table, counting from 0."""
    if table.is_empty():
        raise ClinmmError("The frame has no rows, or no columns. Check how it was read or filtered.")
    with tempfile.TemporaryDirectory(prefix="clinmm-") as scratch:
        path = Path(scratch, "site.parquet")
        table.write_parquet(path, compression="lz4", statistics=False)
        try:
            return import_sites(
                "table", [path], out, job, columns, overwrite=overwrite, recipe=recipe, new_recipe=new_recipe
            )
        except ClinmmError as error:
            place = rf"(?<={re.escape(str(path))}, row )\d+"
            text = re.sub(place, lambda row: str(int(row[0]) - _FIRST_ROW), str(error))
            raise ClinmmError(text.replace(str(path), "The frame")) from None
