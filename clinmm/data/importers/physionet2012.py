"""PhysioNet/CinC Challenge 2012: the first 48 hours of ICU stays. The ICU type is the site."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from clinmm.data.codes import matches
from clinmm.data.cohort import UNTIMED
from clinmm.data.importers.crosswalk import PHYSIONET_2012
from clinmm.data.importers.job import Job
from clinmm.data.importers.offsets import demographics, events, measurements
from clinmm.data.importers.records import RecordFiles, find_records, numbered_batches
from clinmm.data.importers.source import Source
from clinmm.runtime.errors import ClinmmError, raise_problems

SITES = {1: "icu1-coronary", 2: "icu2-cardiac-surgery", 3: "icu3-medical", 4: "icu4-surgical"}
_OTHERS = ("RecordID", "Age", "Gender", "ICUType", "MechVent")
_OUTCOME_COLUMNS = ("RecordID", "SAPS-I", "SOFA", "Length_of_stay", "Survival", "In-hospital_death")
_RECORD_HOURS = 48


def read(sources: Sequence[Path], job: Job) -> Iterator[pl.DataFrame]:
    paths, outcome_paths = (find_records(sources, stem, ".txt", job) for stem in (r"\d{1,15}", "Outcomes.*"))
    where = ", ".join(map(str, sources))
    if not paths:
        raise ClinmmError(
            f"{where}: holds no records such as set-a/132539.txt. Give the folder with the unpacked sets."
        )
    if not outcome_paths:
        raise ClinmmError(f"{where}: holds no Outcomes file. Put Outcomes-a.txt beside set-a, and give their folder.")
    outcomes = _read_outcomes(outcome_paths)
    listed = set(outcomes["subject_id"])
    raise_problems(
        [
            f"{path}: has no row in {', '.join(map(str, outcome_paths))}. "
            "Add its set's Outcomes file, or download that file again if it is cut short."
            for path in paths
            if int(path.stem) not in listed
        ]
    )
    for batch, subjects in numbered_batches(paths):
        yield _read_stays(batch, subjects, outcomes, job.left_out)
    job.left_out["rows of the Outcomes files that have no record"] += len(outcomes) - len(paths)


def _read_outcomes(paths: Sequence[Path]) -> pl.DataFrame:
    """Each stay's hour of discharge and of death. The severity scores are never read into events."""
    records = RecordFiles(paths, _OUTCOME_COLUMNS, ",", ends_with_break=False)
    records.parse_numbers(_OUTCOME_COLUMNS)
    record, died, days, survival = (pl.col(_OUTCOME_COLUMNS[index]) for index in (0, 5, 3, 4))
    records.refuse(~died.is_in([0.0, 1.0]), "In-hospital_death should be 0 or 1")
    records.refuse(~record.is_between(0, 1e15) | ~record.is_first_distinct(), "the RecordID is missing or repeated")
    records.refuse((days.abs() > 1e5) | (survival.abs() > 1e5), "a number of days is missing or impossible")
    # Every stay outlasted its record, but lengths are whole days. One of -1 is unknown, and ends just after the record.
    discharge = pl.max_horizontal(days * 24, _RECORD_HOURS + 1)
    death = (
        pl.when(died == 1).then(discharge).when(survival >= 0).then(pl.max_horizontal(survival * 24, discharge + 24))
    )
    code = pl.when(days >= 0).then(pl.lit("HOSPITAL_DISCHARGE")).otherwise(pl.lit(f"HOSPITAL_DISCHARGE//{UNTIMED}"))
    return records.table.select(subject_id=record.cast(pl.Int64), discharge=discharge, leaving=code, death=death)


def _read_stays(paths: list[Path], subjects: pl.Series, outcomes: pl.DataFrame, left_out: Counter[str]) -> pl.DataFrame:
    records = RecordFiles(paths, ("Time", "Parameter", "Value"), ",", ends_with_break=True)
    records.parse_numbers(["Value"])
    time, variable, value = pl.col("Time"), pl.col("variable"), pl.col("value")
    spelling = {name.lower(): name for name in (*PHYSIONET_2012, *_OTHERS)} | {"": ""}
    records.table = records.table.with_columns(
        subject_id=subjects.gather(records.table["file"]),
        variable=pl.col("Parameter").str.to_lowercase().replace_strict(spelling, default=None),
        value=pl.col("Value"),
    )
    records.refuse(~time.str.contains(r"^[0-9]{1,2}:[0-5][0-9]$"), "the time should be HH:MM")
    records.refuse(variable.is_null(), "the parameter is not one of the challenge's")
    records.refuse((variable == "RecordID") & (value != pl.col("subject_id")), "the RecordID is not the file's name")
    has_type = ((variable == "ICUType") & value.is_in([float(number) for number in SITES])).sum().over("file") == 1
    records.refuse(~has_type, "the record needs exactly one ICUType from 1 to 4, so it may be cut short")

    missing = value.is_null() | (value == -1)
    left_out["values marked as missing"] += len(records.table.filter(missing))
    left_out["values with no parameter name"] += len(records.table.filter(~missing, variable == ""))
    rows = records.table.filter(~missing).select("subject_id", "Time", "variable", "value")

    def described(name: str) -> pl.Expr:
        return value.filter(variable == name).first()

    stays = (
        rows.filter(variable.is_in(_OTHERS))
        .group_by("subject_id")
        .agg(site=described("ICUType"), age=described("Age"), gender=described("Gender"))
        .with_columns(pl.col("site").cast(pl.Int64).replace_strict(SITES))
        .join(outcomes, on="subject_id")
    )
    rows = rows.join(stays.select("subject_id", "site"), on="subject_id")
    hours = time.str.head(-3).cast(pl.Float64) + time.str.tail(2).cast(pl.Float64) / 60
    return pl.concat(
        [
            *demographics(stays),
            events(stays, "ICU_ADMISSION", 0),
            measurements(rows, PHYSIONET_2012, hours),
            events(rows.filter(variable == "MechVent", value == 1), "SNOMED/40617009", hours),
            events(stays, pl.col("leaving"), pl.col("discharge")),
            events(stays.drop_nulls("death"), "MEDS_DEATH", pl.col("death")),
        ]
    )


def _deaths_in_hospital(stored: pl.DataFrame) -> int:
    ends = stored.filter(matches(["HOSPITAL_DISCHARGE", "MEDS_DEATH"])).select("subject_id", "time")
    return len(ends) - ends.n_unique()


SOURCE = Source(
    title="PhysioNet/CinC Challenge 2012",
    site_columns={"icutype": "unit"},
    usual_site_by="icutype",
    read=read,
    outcome_name="deaths in hospital",
    count_outcomes=_deaths_in_hospital,
)
