"""PhysioNet/CinC Challenge 2019: hourly ICU records with a sepsis label. The hospital is the site."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from clinmm.data.cohort import PERIOD_END, UNTIMED
from clinmm.data.importers.job import Job
from clinmm.data.importers.offsets import demographics, events, measurements
from clinmm.data.importers.records import Records, find_records, numbered_batches
from clinmm.data.importers.source import Source
from clinmm.runtime.errors import ClinmmError

# In the order of the files' columns. FiO2, lactate and magnesium have the units that their values show
# (medians 0.5, 1.8 and 2.0), which are not those of the challenge's table.
VARIABLES = {
    "HR": ("8867-4", "/min"),
    "O2Sat": ("59408-5", "%"),
    "Temp": ("8310-5", "Cel"),
    "SBP": ("8480-6", "mm[Hg]"),
    "MAP": ("8478-0", "mm[Hg]"),
    "DBP": ("8462-4", "mm[Hg]"),
    "Resp": ("9279-1", "/min"),
    "EtCO2": ("19891-1", "mm[Hg]"),
    "BaseExcess": ("1925-7", "mmol/L"),
    "HCO3": ("1963-8", "mmol/L"),
    "FiO2": ("3150-0", "1"),
    "pH": ("2744-1", "[pH]"),
    "PaCO2": ("2019-8", "mm[Hg]"),
    "SaO2": ("2708-6", "%"),
    "AST": ("1920-8", "U/L"),
    "BUN": ("3094-0", "mg/dL"),
    "Alkalinephos": ("6768-6", "U/L"),
    "Calcium": ("17861-6", "mg/dL"),
    "Chloride": ("2075-0", "mmol/L"),
    "Creatinine": ("2160-0", "mg/dL"),
    "Bilirubin_direct": ("1968-7", "mg/dL"),
    "Glucose": ("2345-7", "mg/dL"),
    "Lactate": ("2524-7", "mmol/L"),
    "Magnesium": ("19123-9", "mg/dL"),
    "Phosphate": ("2777-1", "mg/dL"),
    "Potassium": ("2823-3", "mmol/L"),
    "Bilirubin_total": ("1975-2", "mg/dL"),
    "TroponinI": ("10839-9", "ng/mL"),
    "Hct": ("4544-3", "%"),
    "Hgb": ("718-7", "g/dL"),
    "PTT": ("14979-9", "s"),
    "WBC": ("6690-2", "10*3/uL"),
    "Fibrinogen": ("3255-7", "mg/dL"),
    "Platelets": ("777-3", "10*3/uL"),
}
COLUMNS = (*VARIABLES, "Age", "Gender", "Unit1", "Unit2", "HospAdmTime", "ICULOS", "SepsisLabel")
_MOST_HOURS = 336
"""A record stops here, or soon after the onset of sepsis, though its stay went on."""
_FIRST_OF_HOSPITAL_B = 100_000  # The publisher's folder names vary between downloads; the numbers do not.


def read(sources: Sequence[Path], job: Job) -> Iterator[pl.DataFrame]:
    paths = find_records(sources, r"p\d{1,15}", ".psv", job)
    if not paths:
        raise ClinmmError(
            f"{', '.join(map(str, sources))}: holds no records such as training_setA/p000001.psv. "
            "Give the folder with the unpacked sets."
        )
    for batch, subjects in numbered_batches(paths):
        yield _read_stays(batch, subjects)


def _read_stays(paths: list[Path], subjects: pl.Series) -> pl.DataFrame:
    records = Records(paths, COLUMNS, "|", ends_with_break=False)
    records.parse_numbers(COLUMNS)
    hour, label = pl.col("ICULOS"), pl.col("SepsisLabel")
    records.refuse(~label.is_in([0.0, 1.0]), "SepsisLabel should be 0 or 1, so the file may be cut short")
    records.refuse(~hour.is_between(0, 1e5), "ICULOS should be a number of hours")
    in_b = pl.col("subject_id") >= _FIRST_OF_HOSPITAL_B
    rows = records.table.with_columns(subject_id=subjects.gather(records.table["file"])).with_columns(
        site=pl.when(in_b).then(pl.lit("hospital-b")).otherwise(pl.lit("hospital-a"))
    )
    stays = rows.group_by("site", "subject_id").agg(
        pl.col("Unit1", "Unit2", "HospAdmTime").max(),
        age=pl.col("Age").max(),
        gender=pl.col("Gender").max(),
        onset=hour.filter(label == 1).min(),
        end=hour.max(),
    )
    is_cut = pl.col("onset").is_not_null() | (pl.col("end") >= _MOST_HOURS)
    leaving = pl.when(is_cut).then(pl.lit(f"ICU_DISCHARGE//{UNTIMED}")).otherwise(pl.lit("ICU_DISCHARGE"))
    long = rows.unpivot(list(VARIABLES), index=["site", "subject_id", "ICULOS"]).drop_nulls("value")
    return pl.concat(
        [
            *demographics(stays),
            events(stays.filter(pl.col("HospAdmTime").abs() < 1e6), "HOSPITAL_ADMISSION", pl.col("HospAdmTime")),
            events(stays, "ICU_ADMISSION", 0),
            events(stays.filter(Unit1=1), "ICU_TYPE//MEDICAL", 0),
            events(stays.filter(Unit2=1), "ICU_TYPE//SURGICAL", 0),
            measurements(long, VARIABLES, hour),
            events(stays.drop_nulls("onset"), "SEPSIS_LABEL", pl.col("onset")),
            events(stays, leaving, pl.col("end")),
            events(stays, PERIOD_END, pl.col("end")),
        ]
    )


SOURCE = Source(
    title="PhysioNet/CinC Challenge 2019",
    site_columns={"hospital": "hospital"},
    usual_site_by="hospital",
    remark="Septic records end soon after onset, so predict at a fixed hour, as the sepsis study does.",
    read=read,
    outcome_name="septic",
    count_outcomes=lambda stored: len(stored.filter(code="SEPSIS_LABEL")),
)
