"""`clinmm import`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from clinmm.evaluation.statements import count_text
from clinmm.terminal import Overwrite, print_table, say

if TYPE_CHECKING:
    from clinmm.data.importers import Imported


def _column(help: str) -> Any:
    return typer.Option(metavar="COLUMN", help=f"table: {help}")


def import_(
    format: Annotated[str, typer.Argument(help="table, omop, fhir, mimic-iv, eicu, physionet2012 or physionet2019.")],
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE...", help="The export's files or folders.")],
    out: Annotated[Path, typer.Option(metavar="SITES", help="The folder to make.")],
    site_by: Annotated[
        str | None, typer.Option(metavar="COLUMN|file", help="Make a site of each value of this, or of each SOURCE.")
    ] = None,
    deal: Annotated[int | None, typer.Option(metavar="N", help="Deal the patients at random into N sites.")] = None,
    ids: Annotated[
        Literal["shared", "per-site"] | None, typer.Option(help="Whether an id is the same patient at every site.")
    ] = None,
    dates: Annotated[Literal["day-first", "month-first"] | None, typer.Option(help="How to read 01/02/2024.")] = None,
    time_zone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="The zone of times that name none, such as Europe/Berlin.")
    ] = None,
    subject: Annotated[str | None, _column("the patient's id.")] = None,
    one_row_per_patient: Annotated[
        bool, typer.Option("--one-row-per-patient", help="table: there is no id, and no patient has two rows.")
    ] = False,
    time: Annotated[str | None, _column("each row's time, or a number that orders a patient's rows.")] = None,
    label: Annotated[str | None, _column("the outcome to predict. It never becomes a feature.")] = None,
    positive: Annotated[
        list[str] | None, typer.Option(metavar="VALUE", help="table: the label's value that means the outcome.")
    ] = None,
    code: Annotated[str | None, _column("what was measured, where each row is one measurement.")] = None,
    value: Annotated[str | None, _column("the measurement's value.")] = None,
    unit: Annotated[str | None, _column("the measurement's unit.")] = None,
    exclude: Annotated[list[str] | None, _column("one not to read. May be repeated.")] = None,
    category: Annotated[list[str] | None, _column("one whose numbers name categories. May be repeated.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn source data into one MEDS folder per site."""
    # Polars reads this as it loads. By default it gives memory back between batches, only to fault it in again.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:5000,muzzy_decay_ms:-1")
    from clinmm.data.importers import Columns, Job, import_sites

    job = Job(site_by, deal, ids, dates, time_zone)
    columns = Columns(
        subject, time, label, positive or (), code, value, unit, exclude or (), category or (), one_row_per_patient
    )
    _show_import(import_sites(format, sources, out, job, columns, overwrite=overwrite))
    say(f"Sites: {out}")


def _show_import(imported: "Imported") -> None:
    columns = (imported.patients, imported.outcomes, imported.events)
    rows = [[site, *(count_text(column[site]) for column in columns)] for site in sorted(imported.patients)]
    print_table(["Site", "Patients", imported.outcome_name.capitalize(), "Events"], rows)
    say()
    for reason, count in (+imported.left_out).items():
        say(f"Left out: {count:,} {reason}.")
    for remark in imported.remarks:
        say(remark)
