"""Importing a table that is in memory, by the same code as one in a file."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import polars as pl

from clinmm.data.importers import Columns, Imported, Job, import_sites
from clinmm.data.importers.site_assignment import folder_name
from clinmm.runtime.errors import ClinmmError

_FIRST_ROW = 2
"""The number of a file's first row, which follows its header."""


def import_frame(
    tables: pl.DataFrame | Mapping[str, pl.DataFrame],
    out: Path,
    job: Job | None = None,
    columns: Columns | None = None,
    *,
    overwrite: bool = False,
    recipe: Path | None = None,
    new_recipe: bool = False,
) -> Imported:
    """Import as `import_sites` does. An error names a row by its position in its table, counting from 0.

    Several tables are read as files of their names are.
    """
    named = {"site": tables} if isinstance(tables, pl.DataFrame) else tables
    with tempfile.TemporaryDirectory(prefix="clinmm-") as scratch:
        titles = {}
        for name, table in named.items():
            path = Path(scratch, f"{folder_name(name)}.parquet")
            titles[path] = "The frame" if table is tables else f"The frame {name}"
            if table.is_empty():
                raise ClinmmError(f"{titles[path]} has no rows, or no columns. Check how it was read or filtered.")
            if path.exists() or not folder_name(name):
                raise ClinmmError(f"{titles[path]} needs a name of its own, in letters or digits. Rename it.")
            table.write_parquet(path, compression="lz4", statistics=False)
        try:
            return import_sites(
                "table", list(titles), out, job, columns, overwrite=overwrite, recipe=recipe, new_recipe=new_recipe
            )
        except ClinmmError as error:
            text = str(error)
            for path, title in titles.items():
                place = rf"(?<={re.escape(str(path))}, row )\d+"
                text = re.sub(place, lambda row: str(int(row[0]) - _FIRST_ROW), text).replace(str(path), title)
            raise ClinmmError(text) from None
