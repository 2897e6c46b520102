"""The events of each eICU table, as `patientunitstayid`, `offset` and the event's own columns.

Where a row has both a time of the event and a time of its entry, it has the later. Columns that tell of the stay's
end, such as `activeupondischarge`, `drugstopoffset` and APACHE's actual outcomes, are never read.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from clinmm.data.importers.crosswalk import APACHE_LABS
from clinmm.data.importers.eicu.items import APACHE_VITALS
from clinmm.data.importers.export import Export, key, number, optional, plain_number, text

Events = Iterator[pl.DataFrame]
STAY = "patientunitstayid"
APACHE_DAY = 24 * 60
"""APACHE takes the worst values of a stay's first day, so none is known before that day ends."""


@dataclass(frozen=True)
class LongTable:
    """A table with a row for each event."""

    offsets: Sequence[str]
    names: Sequence[str]
    """The columns that name the item. A `|` in them parts the levels of a path."""
    values: Sequence[str] = ()
    """The first that is filled counts."""
    unit: str | None = None
    under: str = ""
    """A pattern for the start of every path, which is dropped."""

    def __call__(self, export: Export, table: str) -> Events:
        texts = dict.fromkeys(filter(None, [*self.names, *self.values, self.unit]), text)
        name = pl.concat_str(self.names, separator="|", ignore_nulls=True).replace("", None)
        if self.under:
            name = name.str.replace(f"^{self.under}", "")
        if "/" in self.under:
            name = name.str.replace_all("s/p", "post", literal=True).str.replace_all("/", "|", literal=True)
        nothing = pl.lit(None, pl.String)
        value, unit = pl.coalesce(*self.values, nothing), self.unit or nothing
        for rows in export.read(table, patientunitstayid=key, **dict.fromkeys(self.offsets, number), **texts):
            rows = rows.select(
                STAY,
                offset=pl.max_horizontal(self.offsets),
                name=name,
                words=value,
                numeric_value=plain_number(value),
                unit=unit,
            )
            words = pl.when(pl.col("numeric_value").is_null()).then("words")
            yield rows.with_columns(text_value=words, **_named(table, pl.col("name")))


@dataclass(frozen=True)
class WideTable:
    """A table with a column for each item. One with no `offset` is APACHE's, in which -1 is missing."""

    columns: Sequence[str]
    offset: str | None = None
    flags: Sequence[str] = ()

    def __call__(self, export: Export, table: str) -> Events:
        items = [*self.columns, *self.flags]
        columns = dict.fromkeys(items, optional(number)) | ({self.offset: number} if self.offset else {})
        for rows in export.read(table, patientunitstayid=key, **columns):
            if not self.offset:
                rows = rows.with_columns(pl.col(self.columns).replace(-1, None))
            rows = rows.with_columns(
                *(pl.when(pl.col(flag) == 1).then(flag) for flag in self.flags), offset=self.offset or APACHE_DAY
            )
            rows = export.job.keep(
                rows, pl.any_horizontal(pl.col(items).is_not_null()), f"rows of {table} with no value"
            )
            yield from by_column(rows, table, items)


def by_column(rows: pl.DataFrame, table: str, items: Sequence[str]) -> Events:
    """Yield the events of each of these columns of a wide table."""
    for item in items:
        code = pl.lit(f"EICU//{table}//{item}")
        yield rows.drop_nulls(item).select(STAY, "offset", code=code, description=pl.lit(item), numeric_value=item)


def _named(table: str, path: pl.Expr) -> dict[str, pl.Expr]:
    return {
        "code": f"EICU//{table}//" + path.str.replace_all("|", "//", literal=True),
        "description": path.str.replace_all("|", ", ", literal=True),
    }


def _examination(export: Export, table: str) -> Events:
    """Yield the physical examination, with each score's value taken off the end of its path."""
    long = LongTable(["physicalexamoffset"], ["physicalexampath"], ["physicalexamtext"], under=_EXAMINATION)
    for events in long(export, table):
        yield events.with_columns(**_named(table, pl.col("name").str.replace(r"(\|GCS(?:\|\w+ Score)?)\|\d+$", "$1")))


def _diagnoses(export: Export, table: str) -> Events:
    """Yield each diagnosis by name, and by its ICD codes. V codes, and E codes with three digits, are ICD-9's."""
    icd = pl.col("icd9code")
    system = (
        pl.when(icd.str.contains(r"^\d\d\.")).then(pl.lit("ICD9PROC/"))
        .when(icd.str.contains(r"^(\d|V|E\d{3})")).then(pl.lit("ICD9CM/"))
        .otherwise(pl.lit("ICD10CM/"))
    )  # fmt: skip
    named = _named(table, pl.col("diagnosisstring"))
    for rows in export.read(table, patientunitstayid=key, diagnosisoffset=number, diagnosisstring=text, icd9code=text):
        rows = rows.rename({"diagnosisoffset": "offset"})
        yield rows.with_columns(**named)
        coded = rows.select(STAY, "offset", icd.str.extract_all(r"[A-Z0-9][A-Z0-9.]+")).explode("icd9code")
        yield coded.drop_nulls("icd9code").with_columns(code=system + icd.str.replace(".", "", literal=True))


def _medication(export: Export, table: str) -> Events:
    """Yield the orders that were not cancelled, by the drug's name or, for the third with none, its HICL number."""
    named = _named(table, pl.coalesce("drugname", "HICL " + pl.col("drughiclseqno")))
    columns = {"drugordercancelled": text, "drugname": text, "drughiclseqno": key, "dosage": text}
    for rows in export.read(table, patientunitstayid=key, drugorderoffset=number, drugstartoffset=number, **columns):
        stands = pl.col("drugordercancelled").str.to_lowercase().ne_missing("yes")
        rows = export.job.keep(rows, stands, "cancelled orders of medication")
        offset = pl.max_horizontal("drugorderoffset", "drugstartoffset")
        yield rows.select(STAY, offset=offset, text_value="dosage", **named)


def _scores(export: Export, table: str) -> Events:
    """Yield the APACHE scores once. Versions IV and IVa have a row each, with the same scores."""
    scores = ["acutephysiologyscore", "apachescore"]
    rows = export.read_all(table, patientunitstayid=key, **dict.fromkeys(scores, number))
    rows = export.job.keep(rows, pl.col(STAY).is_first_distinct(), f"rows of {table} for a second version of APACHE")
    rows = rows.with_columns(pl.col(scores).replace(-1, None), offset=APACHE_DAY)
    rows = export.job.keep(rows, pl.any_horizontal(pl.col(scores).is_not_null()), f"rows of {table} with no value")
    return by_column(rows, table, scores)


def _notes(export: Export, table: str) -> Events:
    """Yield each field of a note's form as a line of text. eICU has removed the notes' prose."""
    path, words = pl.col("notepath"), pl.col("notetext")
    field = path.str.replace(r"^notes/[^/]*/", "").str.replace_all("/", ", ", literal=True)
    line = pl.when(path.str.ends_with(words).fill_null(True)).then(field).otherwise(field + ": " + words)
    columns = dict.fromkeys(("notetype", "notepath", "notetext"), text)
    for rows in export.read(table, patientunitstayid=key, noteoffset=number, noteenteredoffset=number, **columns):
        rows = export.job.keep(rows, ~path.str.contains(_SCREEN_SETTINGS), "rows of note that are screen settings")
        offset = pl.max_horizontal("noteoffset", "noteenteredoffset")
        yield rows.select(STAY, offset=offset, code="NOTE//" + pl.col("notetype"), text_value=line)


_EXAMINATION = "notes/Progress Notes/(Physical Exam/)+"
_FLOWSHEET = r"flowsheet\|Flowsheet Cell Labels\|[^|]*\|"
_SCREEN_SETTINGS = "View and Save|View Options|Include Rx|Skip Screen Options"
_MONITORED = "temperature sao2 heartrate respiration cvp etco2 systemicsystolic systemicdiastolic systemicmean"
_MONITORED += " pasystolic padiastolic pamean st1 st2 st3 icp"
_TAKEN = "noninvasivesystolic noninvasivediastolic noninvasivemean paop cardiacoutput cardiacinput svr svri pvr pvri"
_CHRONIC = "aids hepaticfailure lymphoma metastaticcancer leukemia immunosuppression cirrhosis diabetes"

TABLES: dict[str, Callable[[Export, str], Events]] = {
    "lab": LongTable(
        ["labresultoffset", "labresultrevisedoffset"],
        ["labname"],
        ["labresult", "labresulttext"],
        "labmeasurenamesystem",
    ),
    "customlab": LongTable(["labotheroffset"], ["labothername"], ["labothervaluetext"]),
    "vitalperiodic": WideTable(_MONITORED.split(), "observationoffset"),
    "vitalaperiodic": WideTable(_TAKEN.split(), "observationoffset"),
    "nursecharting": LongTable(
        ["nursingchartoffset", "nursingchartentryoffset"],
        ["nursingchartcelltypevallabel", "nursingchartcelltypevalname"],
        ["nursingchartvalue"],
    ),
    "nurseassessment": LongTable(
        ["nurseassessoffset", "nurseassessentryoffset"], ["cellattributepath"], ["cellattributevalue"], under=_FLOWSHEET
    ),
    "respiratorycharting": LongTable(
        ["respchartoffset", "respchartentryoffset"], ["respchartvaluelabel"], ["respchartvalue"]
    ),
    "intakeoutput": LongTable(
        ["intakeoutputoffset", "intakeoutputentryoffset"], ["cellpath"], ["cellvaluenumeric"], under=_FLOWSHEET
    ),
    "physicalexam": _examination,
    "diagnosis": _diagnoses,
    "admissiondx": LongTable(["admitdxenteredoffset"], ["admitdxpath"], under=r"admission diagnosis\|"),
    "pasthistory": LongTable(
        ["pasthistoryoffset", "pasthistoryenteredoffset"],
        ["pasthistorypath"],
        under="notes/Progress Notes/Past History/",
    ),
    "allergy": LongTable(["allergyoffset", "allergyenteredoffset"], ["allergyname"]),
    "treatment": LongTable(["treatmentoffset"], ["treatmentstring"]),
    "careplangeneral": LongTable(["cplitemoffset"], ["cplgroup", "cplitemvalue"]),
    "medication": _medication,
    "admissiondrug": LongTable(["drugoffset", "drugenteredoffset"], ["drugname"]),
    "infusiondrug": LongTable(["infusionoffset"], ["drugname"], ["drugrate"]),
    "apacheapsvar": WideTable(
        [*APACHE_VITALS, *APACHE_LABS, "eyes", "verbal", "motor", "urine"], flags=["intubated", "vent", "dialysis"]
    ),
    "apachepredvar": WideTable([], flags=_CHRONIC.split()),
    "apachepatientresult": _scores,
    "note": _notes,
}
