"""The MIMIC-IV demo has the same stays and deaths in every format. What is expected comes from its raw tables."""

from collections import Counter

import polars as pl
import pytest

from clinmm.data.codes import matches
from clinmm.data.cohort import find_stays
from clinmm.data.importers import Job, import_sites
from clinmm.data.mapping.mapper import Mapper
from clinmm.data.store import find_sites
from clinmm.study.file import load_study
from clinmm.tasks.binary.config import Config
from tests.data.importers.exports import at

pytestmark = pytest.mark.slow
SOURCES = {"mimic-iv": "", "fhir": "-fhir", "omop": "-omop", "table": "-meds", "meds": "-meds"}
STUDY = load_study("icu-mortality", [])


def raw(real_data, name):
    return pl.read_csv(real_data / name, try_parse_dates=True, infer_schema_length=None)


@pytest.fixture(scope="module", params=SOURCES)
def route(request):
    return request.param


@pytest.fixture(scope="module")
def events(route, real_data, tmp_path_factory):
    """As a study sees them, under MIMIC-IV's own ids."""
    source, out = real_data / f"mimic-iv-demo{SOURCES[route]}", tmp_path_factory.mktemp(route) / "sites"
    if route == "meds":
        (out / "data").mkdir(parents=True)
        pl.read_parquet(source / "*.parquet").rename({"value": "numeric_value"}).write_parquet(out / "data/0.parquet")
    else:
        import_sites(route, [source], out, Job(time_zone="America/New_York" if route == "fhir" else None))
    (site,) = find_sites(out)
    found = pl.concat(map(Mapper(site.path, STUDY).apply, site.shards()))
    if route == "omop":
        people = raw(real_data, "mimic-iv-demo-omop/person.csv")
        return found.with_columns(pl.col("subject_id").replace_strict(*people["person_id", "person_source_value"]))
    return found


def differences(expected, found):
    """What only the tables have, and what only the route has."""
    expected, found = Counter(expected.rows()), Counter(found.rows())
    return sorted((expected - found).elements()), sorted((found - expected).elements())


def test_admissions_and_how_they_ended(route, events, real_data):
    admissions = raw(real_data, "mimic-iv-demo/hosp/admissions.csv.gz")
    expected = admissions.select("subject_id", pl.col("dischtime").dt.date(), pl.col("hospital_expire_flag") == 1)
    assert (len(expected), expected["hospital_expire_flag"].sum()) == (275, 15)
    stays = find_stays(events, Config(index="HOSPITAL_ADMISSION", observe="1h", outcome="MEDS_DEATH"))
    ends = events.filter(matches(["HOSPITAL_DISCHARGE"])).sort("subject_id", "time")["time"].dt.date()
    # The OMOP form starts an admission on arrival, which puts this short one inside the next.
    inside = [(10002930, at("2193-08-05").date(), False)] if route == "omop" else []
    assert differences(expected, stays.select("subject_id", ends, "label")) == (inside, [])


def test_stays_in_intensive_care(route, events, real_data):
    expected = raw(real_data, "mimic-iv-demo/icu/icustays.csv.gz").select("subject_id", "intime")
    assert len(expected) == 140
    # The OMOP form has the table of transfers, and not that of ICU stays. That one also counts two stays that began in
    # a step-down unit, of which the first later moved to an ICU, and leaves out 53 minutes in an ICU.
    step_down = [(10018328, at("2154-04-24 23:03:44")), (10020187, at("2170-02-24 18:18:46"))]
    transfers = [(10018328, at("2154-04-26 05:53:13")), (10037928, at("2177-09-04 12:06:40"))]
    found = events.filter(matches(["ICU_ADMISSION"])).select("subject_id", "time")
    assert differences(expected, found) == ((step_down, transfers) if route == "omop" else ([], []))


def test_deaths(route, events, real_data):
    dead = raw(real_data, "mimic-iv-demo/hosp/patients.csv.gz").select("subject_id", "dod").drop_nulls()
    assert len(dead) == 31
    if route == "omop":  # It has only the deaths in hospital.
        fatal = raw(real_data, "mimic-iv-demo/hosp/admissions.csv.gz").filter(hospital_expire_flag=1)
        dead = dead.join(fatal, on="subject_id", how="semi")
    found = events.filter(code="MEDS_DEATH").select("subject_id", pl.col("time").dt.date())
    assert differences(dead, found) == ([], [])


def test_the_outcomes_of_icu_mortality(events, real_data):
    units = raw(real_data, "mimic-iv-demo/icu/icustays.csv.gz")
    units = units.join(raw(real_data, "mimic-iv-demo/hosp/admissions.csv.gz"), on="hadm_id")
    expected = units.filter(pl.col("deathtime") > pl.col("intime") + pl.duration(hours=48)).select(
        "subject_id", "intime"
    )
    assert len(expected) == 16
    found = find_stays(events, STUDY.task).filter(pl.col("excluded").is_null(), "label")
    assert differences(expected, found.select("subject_id", "index_time")) == ([], [])
