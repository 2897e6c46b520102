"""The public samples of OMOP, FHIR, CLIF, MIMIC-IV, eICU and plain tables, through the command."""

import json
import re
from collections import Counter

import pandas as pd
import polars as pl
import pytest

from clinmm.data.codes import matches
from tests.data.importers.exports import died_in_hospital, stored
from tests.support import succeed

pytestmark = pytest.mark.slow
DIAGNOSES = matches(["ICD9CM/*", "ICD10CM/*"])


@pytest.fixture(scope="module")
def imported(real_data, tmp_path_factory):
    def run(format, sample, *options):
        out = tmp_path_factory.mktemp(format) / "sites"
        succeed("import", format, real_data / sample, "--out", out, *options)
        return out

    return run


@pytest.fixture(scope="module")
def mimic(imported):
    return imported("mimic-iv", "mimic-iv-demo")


@pytest.fixture(scope="module")
def regions(imported):
    return imported("eicu", "eicu-demo", "--site-by", "region")


def count(events, *patterns):
    return len(events.filter(matches(patterns)))


def test_mimic(mimic, real_data):
    events = stored(mimic)
    assert events["subject_id"].n_unique() == 100
    assert Counter(died_in_hospital(events, "HOSPITAL_ADMISSION")) == {True: 15, False: 260}
    assert count(events, "ICU_ADMISSION") == count(events, "ICU_DISCHARGE") == 140
    labs = pl.read_csv(real_data / "mimic-iv-demo/hosp/d_labitems.csv.gz")["itemid"]
    assert events["code"].str.extract(r"^MIMIC/(\d+)").cast(pl.Int64).is_in(labs.implode()).sum() == 107_727
    discharges = events.filter(code="HOSPITAL_DISCHARGE")
    assert len(events.filter(DIAGNOSES).join(discharges, on=["subject_id", "time"], how="semi")) == 4506
    assert len(events.filter(DIAGNOSES)) == 4506


def test_mimic_as_fhir_has_the_same_patients_stays_and_hospital_diagnoses(mimic, imported):
    def by_stay(events):
        """Diagnoses by the number of the stay that they end, since only the FHIR form gives times a zone."""
        ends = events.filter(code="HOSPITAL_DISCHARGE").select("subject_id", "time")
        ends = ends.with_columns(stay=pl.col("time").rank("ordinal").over("subject_id"))
        found = events.filter(DIAGNOSES).join(ends, on=["subject_id", "time"], how="left")
        return Counter(found.select("subject_id", "stay", "code").rows())

    def people(events):
        return events.filter(matches(["GENDER", "MEDS_DEATH"])).select("subject_id", "code").rows()

    tables, fhir = stored(mimic), stored(imported("fhir", "mimic-iv-demo-fhir"))
    assert people(fhir) == people(tables)
    for index in ("HOSPITAL_ADMISSION", "ICU_ADMISSION"):
        assert died_in_hospital(fhir, index) == died_in_hospital(tables, index)
    assert not by_stay(tables) - by_stay(fhir)
    assert (by_stay(fhir) - by_stay(tables)).total() == 545  # Those of the emergency department.


@pytest.fixture(scope="module")
def clif(imported):
    return imported("clif", "clif-demo", "--deal", 2, "--time-zone", "Etc/GMT+5")  # The zone that it was made from.


def test_mimic_as_clif_has_the_same_patients_and_deaths_and_some_later_ones(mimic, clif):
    """The CLIF sample has these patients from a later release of MIMIC-IV, with 35 more admissions."""

    def stays(events):
        admitted = events.filter(code="HOSPITAL_ADMISSION").select("subject_id", "time")
        return admitted.with_columns(died=pl.Series(died_in_hospital(events, "HOSPITAL_ADMISSION")))

    def deaths(events):
        return set(events.filter(code="MEDS_DEATH").select("subject_id", pl.col("time").dt.date()).rows())

    def sexes(events):
        return events.filter(matches(["GENDER"])).select("subject_id", "code").rows()

    tables, found = stored(mimic), stored(clif)
    assert sexes(found) == sexes(tables)
    days = [stays(events).with_columns(pl.col("time").dt.date()) for events in (tables, found)]
    assert not Counter(days[0].rows()) - Counter(days[1].rows())
    later = days[1].join(days[0], on=["subject_id", "time"], how="anti")
    assert Counter(later["died"]) == {False: 33, True: 2}
    assert deaths(tables) <= deaths(found)
    assert (len(deaths(tables)), len(deaths(found))) == (31, 36)
    assert {subject for subject, _ in deaths(found) - deaths(tables)} <= set(later["subject_id"])


def test_clif_has_the_measurements_that_pandas_finds(clif, real_data):
    stays = pd.read_parquet(real_data / "clif-demo/clif_hospitalization.parquet")
    events = stored(clif)
    for table, times, name, value in [
        ("labs", ["lab_collect_dttm", "lab_result_dttm"], "lab_category", "lab_value_numeric"),
        ("vitals", ["recorded_dttm"], "vital_category", "vital_value"),
    ]:
        rows = pd.read_parquet(real_data / f"clif-demo/clif_{table}.parquet").merge(stays, on="hospitalization_id")
        moments = rows[times].max(axis=1).dt.tz_convert("Etc/GMT+5").dt.tz_localize(None)
        given = pd.DataFrame(
            [*zip(rows["patient_id"].astype(int), moments, rows[name], rows[value].astype("f4"), strict=True)]
        )
        found = events.filter(matches([f"CLIF//{table}"])).with_columns(pl.col("code").str.split("//").list.last())
        assert len(found) == len(rows)
        kept = Counter(found.select("subject_id", "time", "code", "numeric_value").rows())
        assert not Counter(given.dropna().itertuples(index=False, name=None)) - kept


def test_clif_from_import_to_report_with_no_mapping(clif, tmp_path):
    checked = succeed("check", "icu-mortality", "--data", clif)
    assert re.search(r"\ncreatinine \(mg/dL\) +100% +1\S* +100% ", checked)
    assert "The study can run" in checked
    succeed("simulate", "icu-mortality", "--data", clif, "--out", tmp_path / "run", "--seed", 1)
    assert set(json.loads((tmp_path / "run/results.json").read_text())["held_out"]) == {"dealt-1", "dealt-2"}


def test_synthea_as_omop(imported, real_data):
    events = stored(imported("omop", "synthea-omop"))
    assert events["subject_id"].n_unique() == 28
    assert count(events, "MEDS_DEATH") == 3
    rows = pl.read_csv(real_data / "synthea-omop/MEASUREMENT.csv", infer_schema=False).select(
        pl.col("person_id").cast(pl.Int64),
        pl.col("measurement_date").str.to_date(),
        pl.col("value_as_number").cast(pl.Float32),
    )
    found = events.filter(matches(["LOINC/*", "SNOMED/*"])).select(
        "subject_id", pl.col("time").dt.date(), "numeric_value"
    )
    assert len(rows) == 10_040
    assert not Counter(rows.rows()) - Counter(found.rows())
    # Births, sexes, races, ethnicities and observation periods, deaths, visits and the ends of 69, a week in an
    # emergency room as a stay, conditions, drugs, procedures, devices and the rest.
    assert len(events) == 6 * 28 + 3 + 1791 + 69 + 2 + 470 + 883 + 1649 + 1 + 10_040 + 8099


def test_synthea_as_bulk_fhir(imported):
    events = stored(imported("fhir", "synthea-bulk-fhir"))
    assert events["subject_id"].n_unique() == 13
    assert count(events.drop_nulls("text_value"), "NOTE") == 1215
    assert count(events, "HOSPITAL_ADMISSION", "EMERGENCY_ADMISSION", "VISIT") == 1215 + 2  # Two long emergencies.


def test_german_bundles(imported):
    events = stored(imported("fhir", "mii-fhir"))
    assert events["subject_id"].n_unique() == 12
    assert Counter(died_in_hospital(events, "HOSPITAL_ADMISSION")) == {True: 3, False: 8}


def test_eicu(regions):
    events = stored(regions)
    assert set(events["site"]) == {"Midwest", "Northeast", "South", "West", "_no-site"}
    assert events["subject_id"].n_unique() == len(events.unique(["subject_id", "site"])) == 1841
    assert count(events, "ICU_ADMISSION") == 2520
    ends = events.filter(matches(["ICU_ADMISSION", "MEDS_DEATH", "HOSPITAL_DISCHARGE"]))
    ends = ends.sort("subject_id", "time", pl.col("code") == "HOSPITAL_DISCHARGE")
    is_admission = pl.col("code") == "ICU_ADMISSION"
    ending = pl.when(~is_admission).then("code").backward_fill().over("subject_id")
    assert len(ends.filter(is_admission & (ending == "MEDS_DEATH"))) == 212
    # The source has one person die in two hospital stays, and a study believes only the first.
    assert Counter(died_in_hospital(events, "ICU_ADMISSION"))[True] == 211


def test_eicu_from_import_to_report(regions, tmp_path):
    settings = ["--set", "task.observe=24h", "--seed", 1]
    succeed("simulate", "icu-mortality", "--data", regions, "--out", tmp_path / "run", *settings)
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert set(results["held_out"]) == {"Midwest", "Northeast", "South", "West"}
    assert "Northeast" in (tmp_path / "run/report.html").read_text()


def test_mimic_as_one_long_table(imported, mimic, real_data):
    events, source = (
        stored(imported("table", "mimic-iv-demo-meds", "--exclude", "table")),
        real_data / "mimic-iv-demo-meds/*.parquet",
    )
    assert (events["subject_id"].n_unique(), len(events)) == (100, 916_166)
    rows = pl.read_parquet(source).select("subject_id", "time", "code", numeric_value="value")
    code = pl.col("code").str.to_lowercase().str.replace_all(r"\s", "")
    kept, given = (table.select(rows.columns).with_columns(code).sort(pl.all()) for table in (events, rows))
    assert kept.equals(given)
    assert count(events, "HOSPITAL_ADMISSION") == 275
    assert count(events, "MEDS_DEATH") == count(stored(mimic), "MEDS_DEATH")


def test_visits_of_a_trial(imported):
    roles = ["--subject", "id", "--time", "day", "--label", "status", "--positive", 2]
    out = imported("table", "pbcseq", *roles, "--exclude", "futime")
    events = stored(out)
    assert (events["subject_id"].n_unique(), count(events, "VISIT")) == (312, 1945)


def test_diabetes_from_import_to_report(imported, tmp_path):
    table = "uci-diabetes-130/dataset_diabetes/diabetic_data.csv"
    sites = imported("table", table, "--label", "readmitted", "--positive", "<30", "--deal", 5)
    labels = pl.read_parquet(sites / "*/labels/readmitted/*.parquet")
    visits = labels["subject_id"].value_counts()["count"]
    assert (len(labels), len(visits), (visits > 1).sum()) == (101_766, 71_518, 16_773)
    assert labels["boolean_value"].sum() == 11_357
    succeed("new", "--from", sites, "--out", tmp_path / "study.toml")
    succeed("simulate", tmp_path / "study.toml", "--data", sites, "--out", tmp_path / "run", "--seed", 1)
    held_out = json.loads((tmp_path / "run/results.json").read_text())["held_out"]
    assert len(held_out) == 5
    assert all(0.6 < site["auroc"]["estimate"] < 0.72 for site in held_out.values())  # Higher would mean a leak.
    report = (tmp_path / "run/report.html").read_text()
    assert "artificial" in report
    assert "drafted from data" in report


def test_eicu_by_hospital_in_pools(imported):
    events = stored(imported("eicu", "eicu-demo", "--site-by", "hospital", "--pool-below", 300))
    sizes = events.group_by("site").agg(pl.col("subject_id").n_unique())["subject_id"]
    assert (len(sizes), sizes.sum()) == (6, 1841)
    assert sizes.min() >= 300
