"""Which column of a plain table is which: as the user named them, or else by their names and first rows."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from clinmm.data.importers.clock import is_dated
from clinmm.data.importers.header import column_name, words
from clinmm.data.importers.rows import Rows
from clinmm.errors import ClinmmError

_NUMBER = "(id|identifier|nbr|nr|no|num|number|key|code)"
_PATIENT = "(subject|subj|patient|patienten|paciente|paziente|person|participant|proband)"
_PATIENT_ID = (
    rf"(unique ?)?({_PATIENT} ?({_NUMBER}|nummer|uuid)?|(pat|pt) ?(id|nbr|nr|no|num|number))"
    rf"|id (du |del )?{_PATIENT}"
    r"|(patient )?mrn|u?subjid|(unique)?pid|medical record (number|no)|nhs (number|no)"
)
"""Names that say whose id a column holds. A bare `id` may count the rows, and `pt` is a clotting time."""
_IDENTIFIER = rf"(.* )?({_NUMBER}|uuid|guid|name|surname|case|encounter)|[a-z]*id|row|index|rownames|"
_OCCASIONS = "visit|admission|admit|encounter|event|chart|index|measurement|sample|result"
_TIMES = rf"(({_OCCASIONS}) ?)?(date ?time|date|time)|date of ({_OCCASIONS})|timestamp"
_OFFSETS = rf"(({_TIMES}|offset) ?)?(in )?(minutes?|hours?|days?)?(?<=.)"


@dataclass(frozen=True)
class Columns:
    """The flags of `clinmm import table`."""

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

    def checked(self) -> "Columns":
        """With the names as a table gives them."""
        if self.subject and self.one_row_per_patient:
            raise ClinmmError("--subject and --one-row-per-patient both say who the patients are. Give one of them.")
        if self.positive and not self.label:
            raise ClinmmError("--positive is a value of the label's column. Name that column with --label.")
        if (self.value or self.unit) and not self.code:
            raise ClinmmError("--value and --unit are for one row per measurement. Name its column with --code.")
        roles = {role: column_name(name) for role, name in vars(self).items() if isinstance(name, str)}
        lists = {role: [column_name(name) for name in getattr(self, role)] for role in ("exclude", "category")}
        columns = replace(self, **roles, **lists)  # type: ignore[arg-type]
        named = [*columns.roles(), *set(columns.exclude)]
        if twice := [name for name in named if named.count(name) > 1]:
            raise ClinmmError(f"Two options name the column {twice[0]}. Give it to one of them.")
        return columns

    def roles(self) -> list[str]:
        return [name for name in (self.subject, self.time, self.label, self.code, self.value, self.unit) if name]


def is_identifier(rows: Rows, column: str) -> bool:
    """Whether the column numbers or names the rows, by its name and by how seldom a value repeats."""
    if column == "unnamed 1":
        return True
    cells = rows.text(column).drop_nulls()
    is_measure = cells.str.contains(r"^\d*[.,]\d*[1-9]").any()
    distinct = cells.n_unique() > max(0.9 * len(cells), 3)
    return bool(re.fullmatch(_IDENTIFIER, words(column))) and distinct and not is_measure


def complete(columns: Columns, rows: Rows, site: str | None) -> Columns:
    """Fill in the roles that the user left out, and say so."""
    free = [name for name in rows.table.columns if name not in (*columns.roles(), site)]

    def find(role: str, pattern: str, among: Sequence[str] = free) -> str | None:
        found = [name for name in among if re.fullmatch(pattern, words(name))]
        if len(found) > 1:
            raise ClinmmError(f"{rows.path}: the {role} could be {' or '.join(found)}. Name it with --{role}.")
        rows.job.remarks += [f"Took the column {name} for --{role}." for name in found]
        return next(iter(found), None)

    subject = columns.subject or find("subject", _PATIENT_ID)
    if not columns.code and "code" in free and {"value", "numeric_value"} & set(free):
        columns = replace(columns, code=find("code", "code"))
    if columns.code:
        value = columns.value or find("value", "numeric value") or find("value", "value|result")
        columns = replace(columns, value=value, unit=columns.unit or find("unit", "units?|(value)?uom"))
    if columns.code and columns.one_row_per_patient:
        raise ClinmmError(f"{rows.path}: has a row for each measurement. Name the patient's id with --subject.")
    if not subject and not columns.one_row_per_patient:
        raise _asking_for_the_id(rows.path, free, may_be_rows=not columns.code)
    dated = [name for name in free if "date" in name or rows.table[name].dtype.is_temporal()]
    dated += [name for name in free if name not in dated and re.fullmatch(_TIMES, words(name)) and is_dated(rows, name)]
    dated = [name for name in dated if rows.text(name).count()]
    time = columns.time or find("time", _TIMES, dated)
    return replace(columns, subject=subject, time=time or (find("time", _OFFSETS) if columns.code else None))


def _asking_for_the_id(path: Path, names: Sequence[str], *, may_be_rows: bool) -> ClinmmError:
    """Taking one patient's rows for several patients would make the stated epsilon false."""
    likely = [name for name in names if re.fullmatch(rf"{_IDENTIFIER}|record|chart", words(name))] or names[:1]
    offers = " or ".join(f"--subject {shlex.quote(name)}" for name in likely[:4]) or "--subject COLUMN"
    lines = [
        f"{path}: which column is the patient's id? Privacy is counted by patient, so clinmm does not guess.",
        f"The columns are: {', '.join(names[:60])}.",
        f"If one of them is the same on all of a patient's rows, name it, as in: {offers}",
        *["If no patient has more than one row, add: --one-row-per-patient"] * may_be_rows,
    ]
    return ClinmmError("\n".join(lines))
