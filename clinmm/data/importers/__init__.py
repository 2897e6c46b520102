"""Importers turn a source's files into one MEDS folder per site. `source` says how to write the reader of a format."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from clinmm.data.importers.engine import Imported, run_import
from clinmm.data.importers.job import Job
from clinmm.data.importers.layout import Columns
from clinmm.data.importers.table import table_source
from clinmm.errors import ClinmmError

__all__ = ["FORMATS", "Columns", "Imported", "Job", "import_sites"]

FORMATS = {
    "omop": "omop",
    "fhir": "fhir",
    "mimic-iv": "mimic",
    "eicu": "eicu",
    "physionet2012": "physionet2012",
    "physionet2019": "physionet2019",
}
"""Each format's name, and the module here that has its `SOURCE`."""


def import_sites(
    format: str,
    sources: Sequence[Path],
    out: Path,
    job: Job | None = None,
    columns: Columns | None = None,
    *,
    overwrite: bool = False,
) -> Imported:
    """Read `sources` into `out`. A failed import leaves `out` as it was. `columns` are for the format `table`."""
    format, job, columns = format.lower(), job or Job(), columns or Columns()
    if format == "table":
        source = table_source(columns, job.site_by)
    elif format not in FORMATS:
        raise ClinmmError(f"There is no format called {format!r}. Name one of: table, {', '.join(FORMATS)}.")
    elif given := [flag for flag, value in vars(columns).items() if value]:
        raise ClinmmError(f"--{given[0].replace('_', '-')} is only for `clinmm import table`. Leave it out.")
    else:
        source = import_module(f"{__name__}.{FORMATS[format]}").SOURCE
    return run_import(source, sources, out, job, overwrite=overwrite)
