"""Which column of a plain table is the id, the time or a measurement: as the user says, or by its name and cells."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

import meds

from clinmm.data.importers.cells import date_code
from clinmm.data.importers.header import words
from clinmm.data.importers.options import Role
from clinmm.data.importers.recipe import FileFormat
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.time_column import is_dated
from clinmm.runtime.errors import ClinmmError
from clinmm.study.spellings import age_unit

_NUMBER = "(id|identifier|nbr|nr|no|num|number|key|code)"
_PATIENT = "(subject|subj|patient|patienten|paciente|paziente|person|participant|proband)"
PATIENT_ID = (
    rf"(unique ?)?({_PATIENT} ?({_NUMBER}|nummer|uuid)?|(pat|pt) ?(id|nbr|nr|no|num|number))"
    rf"|id (du |del )?{_PATIENT}"
    r"|(patient )?mrn|u?subjid|(unique)?pid|medical record (number|no)|nhs (number|no)"
)
"""Names that say whose id a column holds. A bare `id` may count the rows, and `pt` is a clotting time."""
IDENTIFIER = rf"(.* )?({_NUMBER}|uuid|guid|case|encounter)|[a-z]*id|row|index|rownames|record|chart|"
_MOST_ROWS_EACH = 20
"""A first column whose values repeat more often, such as an age, is offered as the id only for its name."""
_OCCASIONS = "visit|admission|admit|encounter|event|chart|index|measurement|sample|result"
_TIMES = rf"(({_OCCASIONS}) ?)?(date ?time|date|time)|date of ({_OCCASIONS})|timestamp"
_OFFSETS = rf"(({_TIMES}|offset) ?)?(in )?(minutes?|hours?|days?)?(?<=.)"
_START = r"\b(date)?(admi(t|ss)|enrol|inclu|rand|baseline|index|consent|recruit|arriv|aufnahme|visit|encounter)"


@dataclass(frozen=True)
class Columns:
    """The options that only `clinmm import table` has."""

    subject: str | None = None
    time: str | None = None
    label: str | None = None
    positive: Sequence[str] = ()
    code: str | None = None
    value: str | None = None
    unit: str | None = None
    exclude: Sequence[str] = ()
    category: Sequence[str] = ()
    one_row_per_patient: bool = False
    unknown: Sequence[str] = ()
    known: Sequence[str] = ()
    predict_after: str | None = None
    follow_up: str | None = None
    follow_up_unit: str | None = None
    competing: Sequence[str] = ()
    predict_from: Sequence[str] = ()
    label_from: Sequence[str] = ()

    def check(self) -> None:
        """Raise if the options contradict each other."""
        if self.subject and self.one_row_per_patient:
            raise ClinmmError("--subject and --one-row-per-patient both say who the patients are. Give one of them.")
        if not self.label and (flags := [flag for flag in ("positive", "unknown", "known") if getattr(self, flag)]):
            raise ClinmmError(f"--{flags[0]} is a value of the label's column. Name that column with --label.")
        if self.follow_up and not self.label:
            raise ClinmmError("--follow-up needs a column that says how each follow-up ended. Name it with --label.")
        if (self.competing or self.follow_up_unit) and not self.follow_up:
            flag = "--competing" if self.competing else "--follow-up-unit"
            raise ClinmmError(f"{flag} is for a table with times of follow-up. Name their column with --follow-up.")
        if (self.value or self.unit) and not self.code:
            raise ClinmmError("--value and --unit are for one row per measurement. Name its column with --code.")
        named = [*self.roles(), *set(self.exclude)]
        if twice := [name for name in named if named.count(name) > 1]:
            raise ClinmmError(f"Two options name the column {twice[0]}. Give it to one of them.")

    def roles(self) -> list[str]:
        """The names of the columns that are the id, the time, the label and its follow-up, and a measurement."""
        names = (self.subject, self.time, self.label, self.follow_up, self.code, self.value, self.unit)
        return [name for name in names if name]


def with_found_roles(
    columns: Columns, rows: Rows, site: str | None, format: FileFormat, *, is_new: bool, needs_start: bool
) -> Columns:
    """The columns with the roles that the user left out filled in.

    If the `format` `is_new`, the roles are inferred and recorded in it. Otherwise they are taken from it.
    A table that `needs_start`, or has dates of birth and no ages, takes a date such as that of enrolment as its time.
    """
    taken = format.roles
    columns = replace(columns, **{role: name for role, name in taken.items() if not getattr(columns, role)})  # type: ignore[arg-type]
    free = [name for name in rows.table.columns if name not in (*columns.roles(), site)]

    def find(role: Role, pattern: str, among: Sequence[str] = free) -> str | None:
        found = [name for name in among if re.fullmatch(pattern, words(name))]
        if len(found) > 1:
            raise ClinmmError(f"{rows.path}: the {role} could be {' or '.join(found)}. Name it with --{role}.")
        taken.update(dict.fromkeys([role], found[0]) if found else {})
        return next(iter(found), None)

    # Even under --one-row-per-patient: if that is true the id changes nothing, and if not it keeps epsilon true.
    columns = replace(columns, subject=columns.subject or find("subject", PATIENT_ID))
    if is_new and not columns.code and "code" in free and {"value", "numeric_value"} & set(free):
        columns = replace(columns, code=find("code", "code"))
    if not columns.subject and (columns.code or not columns.one_row_per_patient):
        raise missing_id_error(rows, free, may_be_rows=not columns.code)
    if not is_new:
        return columns
    if columns.code:
        value = columns.value or find("value", "numeric value") or find("value", "value|result")
        columns = replace(columns, value=value, unit=columns.unit or find("unit", "units?|(value)?uom"))
    dated = [name for name in free if "date" in name or rows.table[name].dtype.is_temporal()]
    dated += [name for name in free if name not in dated and re.fullmatch(_TIMES, words(name)) and is_dated(rows, name)]
    dated = [name for name in dated if rows.text(name).count()]
    time = columns.time or find("time", _TIMES, dated)
    if not time and columns.code:
        time = find("time", _OFFSETS)
    elif not time and (time := _start_date(rows, columns.subject, free, is_needed=needs_start)):
        taken["time"] = time
    return replace(columns, time=time)


def is_a_start(column: str) -> bool:
    """Whether a column of times is named for the start of care, and not for an outcome."""
    return bool(re.search(_START, words(column)))


def _start_date(rows: Rows, subject: str | None, free: Sequence[str], *, is_needed: bool) -> str | None:
    """Return the column that dates the start of each row, if one is needed. Without one, a date of birth is no age."""
    births = [name for name in free if date_code(name) == meds.birth_code and is_dated(rows, name)]
    births = [] if any(age_unit(name) and rows.text(name).count() for name in free) else births
    if not births and not is_needed:
        return None
    dated = [name for name in free if date_code(name) == name and is_dated(rows, name)]
    starts = [name for name in dated if is_a_start(name)]
    repeats = subject and rows.table.select(subject, *starts).is_duplicated().any()
    if len(starts) == 1 and not rows.text(starts[0]).has_nulls() and not repeats:
        return starts[0]
    if not (starts or (births and dated)):
        return None
    offers = " or ".join(f"--time {shlex.quote(name)}" for name in (starts or dated)[:4])
    unwanted = " ".join(f"--exclude {shlex.quote(name)}" for name in [*births, *(starts if is_needed else ())])
    raise ClinmmError(
        f"{rows.path}: on which date is the prediction made?"
        + (f" {births[0]} gives an age only at a date." if births else "")
        + f"\nName its column, and rows that lack it are left out: {offers}\nTo do without, add: {unwanted}"
    )


def missing_id_error(rows: Rows, names: Sequence[str], *, may_be_rows: bool) -> ClinmmError:
    """The error that asks for the patient's id. Counting one patient as several would make epsilon false."""
    likely = [name for name in names if re.fullmatch(IDENTIFIER, words(name))]
    likely = likely or [name for name in names[:1] if _MOST_ROWS_EACH * rows.text(name).n_unique() > len(rows)]
    offers = " or ".join(f"--subject {shlex.quote(name)}" for name in likely[:4]) or "--subject COLUMN"
    lines = [
        f"{rows.path}: which column is the patient's id? Privacy is counted by patient, so clinmm does not guess.",
        f"The columns are: {', '.join(names[:60])}.",
        f"If one of them is the same on all of a patient's rows, name it, as in: {offers}",
        *["If no patient has more than one row, add: --one-row-per-patient"] * may_be_rows,
    ]
    return ClinmmError("\n".join(lines))
