"""`clinmm import`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from clinmm.report.statements import count_text
from clinmm.runtime.terminal import Overwrite, print_table, say

if TYPE_CHECKING:
    from clinmm.data.importers import Imported


def _column(help: str) -> Any:
    return typer.Option(metavar="COLUMN", help=f"table: {help}")


def _name(help: str) -> Any:
    return typer.Option(metavar="NAME", help=f"omop: {help}")


def _label_value(help: str) -> Any:
    return typer.Option(metavar="VALUE", help=f"table: a value of the label that {help} May be repeated.")


def _event(help: str) -> Any:
    return typer.Option(metavar="EVENT", help=f"table: an event or instrument of REDCap {help} May be repeated.")


def import_(
    format: Annotated[
        str, typer.Argument(help="table, omop, fhir, clif, mimic-iv, eicu, physionet2012 or physionet2019.")
    ],
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE...", help="The export's files or folders, or postgresql://USER@HOST/DATABASE."),
    ],
    out: Annotated[Path, typer.Option(metavar="SITES", help="The folder to make.")],
    site_by: Annotated[
        str | None, typer.Option(metavar="COLUMN|file", help="Make a site of each value of this, or of each SOURCE.")
    ] = None,
    deal: Annotated[int | None, typer.Option(metavar="N", help="Deal the patients at random into N sites.")] = None,
    pool_below: Annotated[
        int | None, typer.Option(metavar="N", help="Join sites of fewer than N patients into pools of at least N.")
    ] = None,
    ids: Annotated[
        Literal["shared", "per-site"] | None, typer.Option(help="Whether an id is the same patient at every site.")
    ] = None,
    dates: Annotated[Literal["day-first", "month-first"] | None, typer.Option(help="How to read 01/02/2024.")] = None,
    decimal: Annotated[Literal["point", "comma"] | None, typer.Option(help="The decimal mark, as in 1,250.")] = None,
    time_zone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="The zone of times that name none, such as Europe/Berlin.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="The encoding of files that are not UTF-8, such as windows-1252.")
    ] = None,
    schema: Annotated[
        str | None, typer.Option("--schema", "--cdm-schema", metavar="NAME", help="omop: the database's schema.")
    ] = None,
    vocabulary_schema: Annotated[str | None, _name("the schema of concept, if that is another.")] = None,
    cohort_schema: Annotated[str | None, _name("the schema of cohort, such as ATLAS's results.")] = None,
    cohort_table: Annotated[str | None, _name("the table or view of cohorts, if it is not called cohort.")] = None,
    subject: Annotated[str | None, _column("the patient's id.")] = None,
    one_row_per_patient: Annotated[
        bool, typer.Option("--one-row-per-patient", help="table: there is no id, and no patient has two rows.")
    ] = False,
    time: Annotated[str | None, _column("each row's time, or a number that orders a patient's rows.")] = None,
    label: Annotated[str | None, _column("the outcome to predict. It never becomes a feature.")] = None,
    positive: Annotated[list[str] | None, _label_value("means the outcome.")] = None,
    unknown: Annotated[
        list[str] | None, _label_value("means that the outcome is not known, and gives no label.")
    ] = None,
    known: Annotated[list[str] | None, _label_value("the import asks about, but is a real answer.")] = None,
    follow_up: Annotated[
        str | None, _column("the time from a patient's first row to the label's event, or to when they were last seen.")
    ] = None,
    follow_up_unit: Annotated[
        str | None,
        typer.Option(metavar="UNIT", help="table: min, h, d, w, mo or y. By default as the column's name says, or d."),
    ] = None,
    competing: Annotated[list[str] | None, _label_value("is an event after which the outcome cannot happen.")] = None,
    predict_after: Annotated[
        str | None,
        typer.Option(
            metavar="LENGTH|last-row",
            help="table: among measurements with times, when to predict: such as 24h after a patient's first row.",
        ),
    ] = None,
    predict_from: Annotated[list[str] | None, _event("that is known at the prediction.")] = None,
    label_from: Annotated[list[str] | None, _event("that has the outcome.")] = None,
    code: Annotated[str | None, _column("what was measured, where each row is one measurement.")] = None,
    value: Annotated[str | None, _column("the measurement's value.")] = None,
    unit: Annotated[str | None, _column("the measurement's unit.")] = None,
    exclude: Annotated[list[str] | None, _column("one not to read. May be repeated.")] = None,
    category: Annotated[list[str] | None, _column("one whose numbers name categories. May be repeated.")] = None,
    overwrite: Overwrite = False,
    recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Read as an earlier import did: a site's metadata/recipe.toml.")
    ] = None,
    new_recipe: Annotated[
        bool, typer.Option("--new-recipe", help="With --overwrite: do not follow the earlier import's recipe.")
    ] = False,
) -> None:
    """Turn source data into one MEDS folder per site."""
    # Polars reads this as it loads. By default it gives memory back between batches, only to fault it in again.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:5000,muzzy_decay_ms:-1")
    os.environ.setdefault("MIMALLOC_ARENA_RESERVE", "64M")  # Arrow would reserve 1 GB, which counts against a cap.
    from clinmm.data.importers import Columns, Job, import_sites

    job = Job(site_by, deal, ids, dates, time_zone, decimal, encoding, pool_below=pool_below)
    job = replace(
        job,
        cdm_schema=schema,
        vocabulary_schema=vocabulary_schema,
        cohort_schema=cohort_schema,
        cohort_table=cohort_table,
    )
    columns = Columns(
        subject=subject,
        one_row_per_patient=one_row_per_patient,
        time=time,
        label=label,
        positive=positive or (),
        unknown=unknown or (),
        known=known or (),
        follow_up=follow_up,
        follow_up_unit=follow_up_unit,
        competing=competing or (),
        predict_after=predict_after,
        predict_from=predict_from or (),
        label_from=label_from or (),
        code=code,
        value=value,
        unit=unit,
        exclude=exclude or (),
        category=category or (),
    )
    _show_import(
        import_sites(format, sources, out, job, columns, overwrite=overwrite, recipe=recipe, new_recipe=new_recipe)
    )
    say(f"Sites: {out}")


def _show_import(imported: "Imported") -> None:
    columns = (imported.patients, imported.outcomes, imported.events)
    rows = [[site, *(count_text(column[site]) for column in columns)] for site in sorted(imported.patients)]
    print_table(["Site", "Patients", imported.outcome_name.capitalize(), "Events"], rows)
    say()
    earlier = f"from {imported.recipe.path}" if imported.recipe.path else "new"
    say(f"Recipe ({earlier}), kept in each site's metadata/recipe.toml for a refresh:")
    for sentence in list(imported.recipe.sentences()) or ["This format left nothing to choose."]:
        say(f"  {sentence}")
    say()
    for note in imported.notes():
        say(note)
