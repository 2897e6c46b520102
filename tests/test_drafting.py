"""From a researcher's own table to a report and predictions."""

import csv
import json
import shlex
import shutil

import numpy as np
import polars as pl
import pytest

from clinmm.data.importers import Columns, Job, import_sites
from clinmm.data.site import load_cohort, outcome_problem
from clinmm.data.store import find_sites, write_sites
from clinmm.data.synthetic import write_synthetic_sites
from clinmm.drafting import draft_study
from clinmm.drafting.classes import ordered_classes
from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import parse_study
from clinmm.study.schema import Synthetic
from tests.support import event_table, succeed

HOSPITALS = ["Königsberg", "North", "St. Mary's", "West"]


def patients(count=1200):
    """Invented. Age, lactate and smoking raise the risk; the last five columns would spoil a study."""
    random = np.random.default_rng(0)
    age, lactate, smoker = random.normal(65, 12, count), random.lognormal(0.5, 0.7, count), random.random(count) < 0.3
    died = random.random(count) < 1 / (1 + np.exp(2.5 - (age - 65) / 12 - 1.5 * np.log(lactate) - smoker))
    hospital = np.arange(count) % 4
    return pl.DataFrame(
        {
            "MRN": ["=1+1", *(f"{number:06}" for number in range(1, count))],
            "Hospital": np.array(HOSPITALS)[hospital],
            "Age": age.round(),
            "Lactate (mmol/L)": lactate.round(1) + 0.1,
            'Smoker "now"': np.where(smoker, "yes", "no"),
            "Died": died.astype(int),
            "Destination": np.where(died, "mortuary", random.choice(["home", "care"], count)),
            "Months followed": np.where(died, 0, 6) + random.random(count),
            "Follow-up": random.random(count),
            "Beds": np.array([200, 900, 450, 80])[hospital],
            "Region": np.array(["east", "east", "west", "west"])[hospital],
        }
    )


@pytest.mark.slow
def test_four_hospitals_in_one_spreadsheet_reach_a_report_in_three_commands(tmp_path):
    table = patients()
    table.write_excel(tmp_path / "study.xlsx")
    succeed("import", "table", "study.xlsx", "--site-by", "hospital", "--label", "died", "--out", "sites", cwd=tmp_path)
    succeed("new", "--from", "sites", "--out", "study.toml", cwd=tmp_path)
    succeed("simulate", "study.toml", "--data", "sites", "--out", "run", "--seed", 1, cwd=tmp_path)
    assert len(json.loads((tmp_path / "run/results.json").read_text())["held_out"]) == 4
    exact = [json.loads(path.read_text()) for path in tmp_path.glob("run/sites/*/metrics.json")]
    assert 0.75 < np.mean([site["auroc"]["estimate"] for site in exact]) < 0.9  # Higher would mean a leak.
    assert "Epsilon excludes" in (tmp_path / "run/report.html").read_text()

    table[:3, :5].write_csv(tmp_path / "new.csv")
    import_sites("table", [tmp_path / "new.csv"], tmp_path / "new")
    succeed("predict", "run/model", "new", "--out", "risk.csv", cwd=tmp_path)
    with (tmp_path / "risk.csv").open() as file:
        assert sorted(row["subject_id"] for row in csv.DictReader(file)) == ["'=1+1", "000001", "000002"]


def test_neither_the_outcome_nor_the_site_becomes_a_feature(tmp_path):
    patients().write_csv(tmp_path / "t.csv")
    import_sites("table", [tmp_path / "t.csv"], tmp_path / "sites", Job(site_by="hospital"), Columns(label="died"))
    text, remarks = draft_study(tmp_path / "sites", "mine")
    study = parse_study(text, "draft")
    assert set(study.features) == {"age", "lactate_mmol_l", "smoker_now_no", "smoker_now_yes"}
    assert study.drafted == "from-data"
    assert (study.features["lactate_mmol_l"].log, study.features["lactate_mmol_l"].unit) == (True, "mmol/L")
    assert (study.features["age"].centre, study.features["age"].scale) == pytest.approx((65, 12), abs=1)
    left_out = {remark.split(":")[0].removeprefix("Left out ") for remark in remarks if remark.startswith("Left")}
    assert left_out == {"destination", "months followed", "follow-up", "beds", "region"}
    assert not any(load_cohort(site, study).impossible for site in find_sites(tmp_path / "sites"))


@pytest.mark.parametrize("classes", [["2", "9", "10"], ["LOW", "MODERATE", "HIGH"]])
def test_a_label_with_several_values_gives_classes(tmp_path, classes):
    table, (best, middle, worst) = patients(400), map(pl.lit, classes)
    grade = pl.when(pl.col("Died") == 1, pl.col("Age") > 75).then(worst).when(pl.col("Died") == 1).then(middle)
    table = table.with_columns(grade=grade.otherwise(best), Notes=pl.lit("Seen"), Died=None)
    table.with_columns(Autopsy=pl.col("grade") == worst).write_csv(tmp_path / "t.csv")
    import_sites("table", [tmp_path / "t.csv"], tmp_path / "sites", Job(site_by="hospital"), Columns(label="grade"))
    text, remarks = draft_study(tmp_path / "sites", "mine")
    study = parse_study(text, "draft")
    assert (study.task.kind, study.task.classes) == ("multiclass", classes)
    assert set(study.features) == {"age", "lactate_mmol_l", "smoker_now_no", "smoker_now_yes"}
    assert any(remark.startswith("Left out notes") for remark in remarks)
    cohorts = [load_cohort(site, study).labelled() for site in find_sites(tmp_path / "sites")]
    assert sum(cohort.classes[classes[-1]] for cohort in cohorts) == (table["grade"] == classes[-1]).sum()


def test_one_of_several_label_files_can_be_named(tmp_path):
    patients(100).write_csv(tmp_path / "t.csv")
    import_sites("table", [tmp_path / "t.csv"], tmp_path / "sites", columns=Columns(label="died"))
    shutil.copytree(tmp_path / "sites/t/labels/died", tmp_path / "sites/t/labels/other")
    with pytest.raises(ClinmmError, match=r"died, other.*--labels"):
        draft_study(tmp_path / "sites", "mine")
    assert parse_study(draft_study(tmp_path / "sites", "mine", labels="other")[0], "draft").task.labels == "other"


def test_sites_with_stays_get_a_study_of_death_in_hospital(tmp_path):
    write_synthetic_sites(tmp_path, Synthetic(sites=2, patients=150))
    study = parse_study(draft_study(tmp_path, "mine")[0], "draft")
    assert (study.task.index, study.task.outcome, study.task.horizon) == ("ICU_ADMISSION", "MEDS_DEATH", "discharge")
    assert {"age", "heart_rate"} <= set(study.features)
    assert not any(outcome_problem(load_cohort(site, study).labelled(), study) for site in find_sites(tmp_path))


def test_a_table_with_no_label_is_drafted_as_a_description(tmp_path):
    patients(20).write_csv(tmp_path / "t.csv")
    import_sites("table", [tmp_path / "t.csv"], tmp_path / "sites")
    study = parse_study(draft_study(tmp_path / "sites", "mine")[0], "draft")
    assert (study.task.kind, study.model.name) == ("none", "none")


@pytest.mark.parametrize(
    "classes",
    [
        ["-1", "0.5", "10"],
        ["none", "Mild", "MODERATE", "severe"],
        ["very low risk", "low risk", "intermediate risk", "high_risk"],
        ["Stage I", "Stage II", "Stage IV"],
        ["grade 2", "grade 10"],
        ["good", "fair", "poor", "dead"],
    ],
)
def test_a_plain_order_of_classes_needs_no_question(classes):
    assert ordered_classes(classes[1:] + classes[:1], (), "y") == classes


@pytest.mark.parametrize("classes", [["NO", ">30", "<30"], ["home", "o'clock care", "-x"], ["low", "mild", "high"]])
def test_any_other_order_is_asked_for_with_flags_that_can_be_pasted(classes):
    with pytest.raises(ClinmmError, match="from best to worst") as error:
        ordered_classes(classes, (), "y")
    pasted = [flag.removeprefix("--class=") for flag in shlex.split(str(error.value).rpartition(": ")[2])]
    assert ordered_classes(classes, [name.lower() for name in reversed(pasted)], "y") == classes[::-1]
    with pytest.raises(ClinmmError, match="each class of y once"):
        ordered_classes(classes, classes[1:], "y")


def test_a_fixed_horizon_asks_for_the_end_of_follow_up_and_the_cap_fits_those_who_return(tmp_path):
    rows = [(who, -24 * 365 * (40 + who), "MEDS_BIRTH") for who in range(40)]
    rows += [(who, 2000 * stay, "HOSPITAL_ADMISSION") for who in range(40) for stay in range(3)]
    rows += [(who, 4100, "MEDS_DEATH") for who in range(10)]
    rows += [(who, 9000, "OBSERVATION_PERIOD_END") for who in range(40)]
    write_sites(tmp_path / "followed", [("a", event_table(*rows))], "hospital", "test")
    write_sites(tmp_path / "not", [("a", event_table(*rows[:-40]))], "hospital", "test")
    with pytest.raises(ClinmmError, match="--data-until YYYY-MM-DD"):
        draft_study(tmp_path / "not", "mine")
    told = parse_study(draft_study(tmp_path / "not", "mine", follow_up={"data_until": "2022-01-01"})[0], "draft")
    assert (told.task.horizon, told.task.data_until, told.task.max_stays) == ("30d", "2022-01-01", 3)
    assert "OBSERVATION" not in draft_study(tmp_path / "followed", "mine")[0].partition("[features]")[2]


def test_no_end_of_a_stay_and_no_untimed_diagnosis_is_drafted(tmp_path):
    random, rows = np.random.default_rng(0), []
    for who in range(200):
        rows += [(who, 0, "HOSPITAL_ADMISSION"), (who, 90, "MEDS_DEATH" if who % 4 == 0 else "HOSPITAL_DISCHARGE")]
        codes = {"VISIT_END//x": -5, "UNIT_END//x": 5, "DISCHARGED_TO//x": -5, "ICD10CM/Q99": None, "ICD10CM/Q98": 1}
        rows += [(who, hours, code) for code, hours in codes.items() if random.random() < 0.4]
    write_sites(tmp_path, [("a", event_table(*rows))], "hospital", "A test")
    assert list(parse_study(draft_study(tmp_path, "s")[0], "s").features) == ["icd10cm_q98"]


def test_one_observation_period_is_not_everyones(tmp_path):
    rows = [(who, 0, "HOSPITAL_ADMISSION") for who in range(20)] + [(0, 900, "OBSERVATION_PERIOD_END")]
    write_sites(tmp_path, [("a", event_table(*rows))], "hospital", "A test")
    with pytest.raises(ClinmmError, match="--data-until"):
        draft_study(tmp_path, "s")


def test_a_rare_value_of_two_is_scaled_as_a_flag_is(tmp_path):
    random = np.random.default_rng(0)
    rare, died = (random.random((2, 4000)) < 0.05).astype(int)
    pl.DataFrame({"mrn": range(4000), "flag": rare, "coded": rare + 1, "died": died}).write_csv(tmp_path / "t.csv")
    import_sites("table", [tmp_path / "t.csv"], tmp_path / "sites", Job(), Columns(label="died"))
    features = parse_study(draft_study(tmp_path / "sites", "s")[0], "s").features
    assert features["coded"].scale == features["flag"].scale == 0.4


def test_a_column_in_another_unit_at_one_site_is_left_out(tmp_path):
    table = patients(400).select(
        "MRN", "Hospital", "Age", "Died", creatinine=np.random.default_rng(0).lognormal(0, 0.3, 400)
    )
    table.with_columns(pl.col("creatinine") * pl.when(Hospital="West").then(88.4).otherwise(1)).write_csv(
        tmp_path / "t.csv"
    )
    import_sites("table", [tmp_path / "t.csv"], tmp_path / "sites", Job(site_by="hospital"), Columns(label="died"))
    text, remarks = draft_study(tmp_path / "sites", "s")
    assert list(parse_study(text, "s").features) == ["age"]
    assert "at West" in remarks[1]
