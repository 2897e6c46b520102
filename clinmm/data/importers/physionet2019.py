"""PhysioNet/CinC Challenge 2019: hourly ICU records with a sepsis label. The hospital is the site."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from clinmm.data.cohort import PERIOD_END, UNTIMED
from clinmm.data.importers.crosswalk import PHYSIONET_2019
from clinmm.data.importers.job import Job
from clinmm.data.importers.offsets import demographics, events, measurements
from clinmm.data.importers.records import RecordFiles, find_records, numbered_batches
from clinmm.data.importers.source import Source
from clinmm.runtime.errors import ClinmmError

_HEADER = (
    "HR O2Sat Temp SBP MAP DBP Resp EtCO2 BaseExcess HCO3 FiO2 pH PaCO2 SaO2 AST BUN Alkalinephos Calcium Chloride "
    "Creatinine Bilirubin_direct Glucose Lactate Magnesium Phosphate Potassium Bilirubin_total TroponinI Hct Hgb PTT "
    "WBC Fibrinogen Platelets Age Gender Unit1 Unit2 HospAdmTime ICULOS SepsisLabel"
)
COLUMNS = _HEADER.split()
_MOST_HOURS = 336
"""A record stops here, or soon after the onset of sepsis, though its stay went on."""
_HOURS_EARLY = 6
"""The publishers' label turns on so long before the onset of sepsis."""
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
    records = RecordFiles(paths, COLUMNS, "|", ends_with_break=False)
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
        labelled=hour.filter(label == 1).min(),
        end=hour.max(),
    )
    is_cut = pl.col("labelled").is_not_null() | (pl.col("end") >= _MOST_HOURS)
    leaving = pl.when(is_cut).then(pl.lit(f"ICU_DISCHARGE//{UNTIMED}")).otherwise(pl.lit("ICU_DISCHARGE"))
    long = rows.unpivot(list(PHYSIONET_2019), index=["site", "subject_id", "ICULOS"]).drop_nulls("value")
    return pl.concat(
        [
            *demographics(stays),
            events(stays.filter(pl.col("HospAdmTime").abs() < 1e6), "HOSPITAL_ADMISSION", pl.col("HospAdmTime")),
            events(stays, "ICU_ADMISSION", 0),
            events(stays.filter(Unit1=1), "ICU_TYPE//MEDICAL", 0),
            events(stays.filter(Unit2=1), "ICU_TYPE//SURGICAL", 0),
            measurements(long, PHYSIONET_2019, hour),
            events(stays.drop_nulls("labelled"), "SEPSIS_LABEL", pl.col("labelled")),
            events(
                stays.drop_nulls("labelled"),
                "SEPSIS_ONSET",
                pl.min_horizontal(pl.col("labelled") + _HOURS_EARLY, "end"),
            ),
            events(stays, leaving, pl.col("end")),
            events(stays, PERIOD_END, pl.col("end")),
        ]
    )


SOURCE = Source(
    title="PhysioNet/CinC Challenge 2019",
    site_columns={"hospital": "hospital"},
    usual_site_by="hospital",
    remark="Septic records end soon after onset, so predict from earlier hours alone, as the built-in studies do.",
    read=read,
    outcome_name="septic",
    count_outcomes=lambda stored: len(stored.filter(code="SEPSIS_LABEL")),
)
