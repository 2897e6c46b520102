"""MIMIC-IV 2 and 3: the modules hosp and icu, and MIMIC-IV-Note and MIMIC-CXR-JPG if they are given too."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path

import meds
import polars as pl

from clinmm.data.importers.export import Export, key, number, optional, text, time
from clinmm.data.importers.job import Job
from clinmm.data.importers.mimic import items
from clinmm.data.importers.mimic.tables import DICTIONARIES, TABLES, Mimic
from clinmm.data.importers.source import Source
from clinmm.data.importers.standard_codes import with_code_info, with_glasgow_totals
from clinmm.data.importers.stays import REST_OF_DAY, STAYS, end_of_day, merged, stay_events
from clinmm.data.store import conform

_DEATHS_KNOWN = timedelta(days=365)
"""MIMIC-IV has the deaths of so long after a patient's last discharge. It has no other outcome of that time."""


def read(paths: Sequence[Path], job: Job) -> Iterator[pl.DataFrame]:
    export = Export(paths, job, ["patients", "admissions", "icustays", *DICTIONARIES, *TABLES])
    for name in ("patients", "admissions"):
        export.require(name, "MIMIC-IV")
    export.expect("icustays", "diagnoses_icd", "labevents", "chartevents")
    patients = export.read_all("patients", subject_id=key, gender=text, anchor_age=number, anchor_year=number, dod=time)
    patients = export.deduplicated("patients", patients, "subject_id")
    listed = pl.col("subject_id").is_in(patients["subject_id"].implode())
    admissions = job.keep(_admissions(export), listed, "rows of admissions of an unlisted patient")
    icu = export.read_all("icustays", subject_id=key, intime=time, outtime=time, first_careunit=optional(text))
    icu = icu.select("subject_id", start="intime", end="outtime", site="first_careunit")
    icu = job.keep(conform(icu, STAYS), listed, "rows of icustays of an unlisted patient")

    born = pl.datetime(pl.col("anchor_year") - pl.col("anchor_age"), 1, 1)
    births = patients.select("subject_id", time=born, code=pl.lit(meds.birth_code))
    yield job.keep(births, pl.col("time").is_not_null(), "births with no year")
    yield patients.drop_nulls("gender").select("subject_id", code="GENDER//" + pl.col("gender").str.to_uppercase())
    deaths = [
        admissions.select("subject_id", since="deathtime", time=end_of_day(pl.col("deathtime"))),
        patients.select("subject_id", since="dod", time=pl.col("dod") + REST_OF_DAY),
    ]
    hospital = merged(conform(admissions, STAYS), job, "hospital stays")
    yield stay_events(hospital, merged(icu, job, "ICU stays"), pl.concat(deaths).drop_nulls())
    living = hospital.join(pl.concat(deaths).drop_nulls(), on="subject_id", how="anti")
    followed = living.group_by("subject_id").agg(time=pl.col("end").max() + _DEATHS_KNOWN).drop_nulls()
    yield followed.with_columns(code=pl.lit("DEATH_FOLLOW_UP_END"))

    coded = pl.when(pl.col("end").is_not_null()).then(pl.max_horizontal("start", "end", "deathtime"))
    mimic = Mimic(export, admissions.select("subject_id", "hadm_id", discharge=coded))
    for name, table in TABLES.items():
        for events in table(mimic, name) if name in export else ():
            yield with_code_info(export.valid_events(name, events, listed), job, items.info_of)


def _admissions(export: Export) -> pl.DataFrame:
    table = export.read_all(
        "admissions",
        subject_id=key,
        hadm_id=key,
        admittime=time,
        dischtime=time,
        deathtime=time,
        hospital_expire_flag=number,
    )
    return export.deduplicated("admissions", table, "hadm_id").with_columns(
        start=end_of_day(pl.col("admittime")),
        end=end_of_day(pl.col("dischtime")),
        died=pl.col("hospital_expire_flag") == 1,
    )


SOURCE = Source(
    "MIMIC-IV",
    read,
    site_columns={"first_careunit": "unit"},
    finish=partial(with_glasgow_totals, parts=items.GLASGOW_PARTS),
)
