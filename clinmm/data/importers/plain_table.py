"""Opening one plain table: its patients' rows, and which column has which role."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Literal

from clinmm.data.importers import redcap
from clinmm.data.importers.column_roles import Columns, with_found_roles
from clinmm.data.importers.job import Job
from clinmm.data.importers.patient_rows import patient_rows, repeated_totals
from clinmm.data.importers.recipe import FileFormat
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.table_file import TableFile
from clinmm.data.importers.time_column import choose_time_unit, has_day_numbers, with_dates
from clinmm.runtime.errors import ClinmmError

TEXT = "text_value"
"""Where MEDS keeps a note, beside the column of numbers."""
Clock = Literal["no times", "an order", "dates", "numbers"]


@dataclass(frozen=True)
class PlainTable:
    """A table that is ready to be read as events."""

    file: TableFile
    format: FileFormat
    columns: Columns
    """With the roles that were found, and without those that are another table's."""
    site: str | None
    free: list[str]
    """The columns that have no role."""
    batches: Iterable[Rows]
    is_beside: bool = False
    """Whether it only adds to the records of another table's patients, and so gives no predictions."""
    has_others: bool = False
    """Whether any table is beside it."""
    is_known: bool = False
    """Whether the user has said that all of its rows are known at the prediction."""
    label_rows: Mapping[int, int] = field(default_factory=dict)
    """For each row whose label was brought from another row of the file, the number of that one."""

    @property
    def clock(self) -> Clock:
        """What its column of times holds."""
        if not self.columns.time:
            return "no times"
        return "an order" if (unit := self.format.time_unit) == "order" else "dates" if unit == "dates" else "numbers"


def open_file(path: Path, name: str, job: Job, expected: Sequence[str]) -> TableFile:
    """Open the file that the recipe calls `name`, whose header should have the `expected` columns."""
    file = TableFile(path, job, expected, name=name)
    if file.is_new and job.recipe.path:
        raise ClinmmError(f"{path}: the recipe has several formats, and none for this file. Name it as before.")
    file.require([*file.format.roles.values(), *filter(None, [file.format.time_of_day])])
    return file


def named_columns(columns: Columns, site: str | None, *, may_lack_label: bool) -> list[str]:
    """Return the columns that the options name, and that must be there."""
    spare = [columns.label, columns.follow_up] if may_lack_label else []
    return [name for name in filter(None, [*columns.roles(), *columns.category, site]) if name not in spare]


def tables_of(file: TableFile, asked: Columns, site: str | None, *, needs_start: bool = False) -> list[PlainTable]:
    """Return the file as one table or, if it is an export of REDCap, as that of its predictions and those beside it.

    A table that `needs_start` takes a date of admission or the like as its time.
    """
    format = file.format
    unread = {*asked.exclude, *redcap.own_columns(file, asked, site)}
    names = [name for name in file.columns if name not in unread]
    batches: Iterator[Rows] = file.batches(names)
    if (first := next(batches, None)) is None:
        raise ClinmmError(f"{file.path}: has a header but no rows. Export it again.")
    export = redcap.Export(file, [first, *batches], asked, site) if redcap.is_export(file.columns) else None
    if export:
        first, asked = export.predictions, export.columns
        names = first.table.columns
        needs_start |= export.has_dated_instruments
    columns = with_found_roles(asked, first, site, format, is_new=file.is_new, needs_start=needs_start)
    if file.is_new:
        _choose_layout(file, first, columns)
    if columns.time and not format.time_unit:
        raise ClinmmError(f"{file.path}: the recipe does not say what {columns.time} is in.")
    if format.time_unit == "order" and not asked.time:
        raise ClinmmError(
            f"{file.path}: {columns.time} is a number with no unit. Put (hours), (days) or the like in its name, or "
            "(date) for a spreadsheet's day numbers. If it only orders the rows, add: "
            f"--time {shlex.quote(str(columns.time))}"
        )
    taken = (*columns.roles(), site, format.time_of_day, columns.code and TEXT)
    rows = (patient_rows(file, each, columns.subject) for each in chain([first], batches))
    table = PlainTable(file, format, columns, site, [name for name in names if name not in taken], rows)
    if not export:
        return [table]
    has_dates = table.clock == "dates" or (table.clock == "no times" and bool(asked.predict_after))
    instruments = _instruments(table, export.instruments(has_dates=has_dates), taken)
    return [replace(table, label_rows=export.label_rows), *instruments]


def _instruments(main: PlainTable, found: Mapping[str, Rows], taken: Sequence[str | None]) -> Iterator[PlainTable]:
    for name, rows in found.items():
        time = main.format.instruments[name] or None
        columns = Columns(subject=main.columns.subject, time=time, category=main.columns.category)
        free = [column for column in rows.table.columns if column not in (*taken, time)]
        format = main.format.model_copy(update={"time_unit": "dates" if time else None, "time_of_day": None})
        yield PlainTable(main.file, format, columns, main.site, free, [rows], is_beside=True, is_known=not time)


def _choose_layout(file: TableFile, first: Rows, columns: Columns) -> None:
    """Record in the file's format which rows are totals, and the unit of its times."""
    format = file.format
    if not columns.subject:
        format.not_totals = repeated_totals(file, first)
    if columns.time:
        sample = replace(patient_rows(file, replace(first, job=Job()), columns.subject), job=first.job)
        format.day_numbers = [columns.time] * has_day_numbers(sample, columns.time)
        format.time_unit, format.time_of_day = choose_time_unit(with_dates(sample, format.day_numbers), columns.time)
