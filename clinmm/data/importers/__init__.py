"""Importers, which turn a source's files into one MEDS folder per site. `source.py` says how to add a format."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from clinmm.data.importers.column_roles import Columns
from clinmm.data.importers.database import Database, is_address, location
from clinmm.data.importers.engine import Imported, run_import
from clinmm.data.importers.job import DATABASE_OPTIONS, OPTIONS, Job
from clinmm.data.importers.options import Options
from clinmm.data.importers.recipe import AFRESH, RECIPE, Recipe, earlier_recipe
from clinmm.data.importers.table import table_source
from clinmm.data.store import is_import
from clinmm.runtime.errors import ClinmmError

__all__ = ["FORMATS", "Columns", "Imported", "Job", "import_sites"]

FORMATS = {
    "omop": "omop",
    "fhir": "fhir",
    "mimic-iv": "mimic",
    "eicu": "eicu",
    "clif": "clif",
    "physionet2012": "physionet2012",
    "physionet2019": "physionet2019",
}
"""Each format's name, and the module here that has its `SOURCE`."""


def import_sites(
    format: str,
    sources: Sequence[str | Path],
    out: Path,
    job: Job | None = None,
    columns: Columns | None = None,
    *,
    overwrite: bool = False,
    recipe: Path | None = None,
    new_recipe: bool = False,
) -> Imported:
    """Read `sources` into `out`. A failed import leaves `out` as it was. `columns` are for the format `table`.

    A source is a path, or a database's address as text.
    The import follows `recipe` or else, unless `new_recipe` is set, that of the import which it replaces.
    """
    format, job, columns = format.lower(), job or Job(), columns or Columns()
    locations = [location(source) for source in sources]
    has_database = any(isinstance(each, Database) for each in locations)
    if (has_database and format != "omop") or is_address(format):
        raise ClinmmError("Only OMOP is read from a database: `clinmm import omop ADDRESS`. Export others to files.")
    if not has_database and any(getattr(job, option) for option in DATABASE_OPTIONS):
        raise ClinmmError("Schemas and --cohort-table are only for a database. Leave them out.")
    if format != "table" and format not in FORMATS:
        raise ClinmmError(f"There is no format called {format!r}. Name one of: table, {', '.join(FORMATS)}.")
    if format != "table" and (flags := [flag for flag, value in vars(columns).items() if value]):
        raise ClinmmError(f"--{flags[0].replace('_', '-')} is only for `clinmm import table`. Leave it out.")
    if recipe and new_recipe:
        raise ClinmmError("--recipe follows a recipe, and --new-recipe makes one. Give one of them.")
    earlier = _named_recipe(recipe, format) if recipe else None
    if not recipe and overwrite and not new_recipe and out.is_dir() and is_import(out):
        earlier = earlier_recipe(out)
    if not earlier or earlier.source != format:
        earlier = Recipe(source=format)
    given = Options.of({option: getattr(job, option) for option in OPTIONS} | vars(columns))
    followed = earlier.with_options(given)
    if earlier.path and not followed.path:
        job.remarks.append("The id, the time or the rows to read have changed, so the recipe was made afresh.")
    options = followed.options.model_dump()
    job = replace(job, recipe=followed, **{option: options.pop(option) for option in OPTIONS})
    try:
        if format == "table":
            source = table_source(Columns(**options), job, may_lack_label=bool(recipe))
        else:
            source = import_module(f"{__name__}.{FORMATS[format]}").SOURCE
        return run_import(source, locations, out, job, overwrite=overwrite)
    except ClinmmError as error:
        if earlier.path:
            afresh = "To make its choices afresh, leave out --recipe." if recipe else AFRESH
            raise ClinmmError(f"{error}\nThis import follows {earlier.path}. {afresh}") from None
        raise


def _named_recipe(place: Path, format: str) -> Recipe:
    if not (recipe := earlier_recipe(place)):
        raise ClinmmError(f"{place}: there is no recipe there. Give --recipe a site's {RECIPE}.")
    if recipe.source != format:
        raise ClinmmError(f"{recipe.path}: is a recipe for `clinmm import {recipe.source}`. Leave out --recipe.")
    return recipe
