"""What a draft makes of a table's columns, and what a model and a check then see of them."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score

from clinmm.check import check_sites
from clinmm.data.importers import Columns, Job, import_sites
from clinmm.data.missing_codes import missing_codes
from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites, write_sites
from clinmm.drafting import draft_study
from clinmm.drafting.leaks import leak_by_name
from clinmm.evaluation.subgroups import subgroups_of
from clinmm.models.inputs import Inputs
from clinmm.study.features import names
from clinmm.study.file import load_study, parse_study, study_text
from tests.support import event_table

CASES = Path(__file__).with_name("cases")
COUNT = 300
RANDOM = np.random.default_rng(0)
DIED = RANDOM.random(COUNT) < 0.25
AGE = RANDOM.integers(30, 95, COUNT)
IS_MALE = RANDOM.random(COUNT) < 0.6
HAND_WRITTEN = """
name = "mine"
task = { labels = "died", observe = "0m" }
model = { name = "logistic", steps = 1 }
[features]
"""


class Draft:
    def __init__(self, folder, table, label="died", **columns):
        """`table` is the name of a case, or the columns to put beside `id`, `site` and `died`."""
        path = CASES / table / "in.csv" if isinstance(table, str) else folder / "t.csv"
        if not isinstance(table, str):
            base = {"id": range(COUNT), "site": ["a", "b"] * (COUNT // 2), "died": DIED.astype(int)}
            pl.DataFrame(base | table).write_csv(path)
        import_sites("table", [path], folder / "sites", Job(site_by="site"), Columns("id", label=label, **columns))
        self.sites = find_sites(folder / "sites")
        self.text, self.remarks = draft_study(folder / "sites", "mine")
        self.study = parse_study(self.text, "draft")
        self.columns = {feature.codes[0].partition("//")[0] for feature in self.study.features.values()}
        self.left_out = dict(each[9:].split(": ", 1) for each in self.remarks if each.startswith("Left out "))

    def inputs(self):
        """In order of patient, and their labels."""
        cohorts = [load_cohort(site, self.study) for site in self.sites]
        inputs = Inputs.join([cohort.inputs for cohort in cohorts])
        order = inputs.patient.argsort(stable=True)
        return inputs[order], torch.cat([cohort.labels for cohort in cohorts])[order]

    def column(self, name):
        inputs, at = self.inputs()[0], names(self.study.features, "static").index(name)
        return inputs.static[:, at].numpy(), inputs.known[:, at].numpy()


def findings(study, sites, topic):
    return [each for each in check_sites(study, sites)["findings"] if each["topic"] == topic]


def test_many_columns_of_yes_and_no_crowd_out_nothing(tmp_path):
    draft = Draft(tmp_path, "draft-drops-categories")
    assert draft.columns == {"sex", "grade", *(f"history_{number:02}" for number in range(30))}
    inputs, labels = draft.inputs()
    assert inputs.static.any(0).sum() == 1 + 3 + 30
    auroc = cross_val_score(LogisticRegression(), inputs.static.numpy(), labels.numpy(), scoring="roc_auc").mean()
    assert 0.78 < auroc < 0.9


def test_a_column_is_kept_whole_or_named_with_its_reason(tmp_path):
    place = np.arange(COUNT)
    table = {
        "killip": np.select([place < 6, place < 40], ["IV", "III"], "I"),
        "diag_1": np.where(place % 3 == 0, "428", [f"V{number}" for number in place]),
        "country": ["DE"] * COUNT,
        "transplant": np.where(place < 2, "yes", "no"),
        "local score": [float(each % 7) if each % 2 else None for each in place],
        "wardid": place % 40,
    }
    draft = Draft(tmp_path, table)
    flags = {name for name, feature in draft.study.features.items() if not feature.reference}
    assert flags == {"killip_iii", "killip_iv", "diag_1_428"}
    assert "V1" not in draft.text
    assert draft.left_out == {
        "country": "it does not vary.",
        "transplant": "too few patients differ in it.",
        "local score": "only one site has it.",
        "wardid": "its numbers are ids, and measure nothing.",
    }


def test_zero_or_one_is_a_flag_whose_zero_is_neither_present_nor_missing(tmp_path):
    answers = RANDOM.choice(["0", "1", ""], COUNT)
    draft = Draft(tmp_path, {"shock": answers})
    assert draft.study.features["shock"].range is None
    on, known = draft.column("shock")
    assert np.array_equal(on, answers == "1")
    assert np.array_equal(known, answers != "")
    assert np.array_equal(draft.column("shock_recorded")[0], known)


def test_a_skewed_count_keeps_its_large_values_apart(tmp_path):
    counts = np.r_[0, 1, 4, 10, 21, RANDOM.geometric(0.75, COUNT - 5) - 1]
    draft = Draft(tmp_path, {"admissions": counts})
    scaled = draft.column("admissions")[0][:5]
    assert (np.diff(scaled) > 0.5).all()
    assert [draft.study.features["admissions"].unscaled(each) for each in scaled[:4]] == pytest.approx(
        counts[:4], abs=1e-4
    )


def test_follow_up_and_what_only_the_dead_have_are_left_out(tmp_path):
    draft = Draft(tmp_path, "leak-time-and-early-death", "status")
    assert (draft.columns, set(draft.left_out)) == ({"age"}, {"time", "ddead", "dead2"})
    assert "follow-up" in draft.left_out["time"]


def test_a_leak_is_found_whatever_its_name_but_a_strong_predictor_stays(tmp_path):
    some = RANDOM.random(COUNT) < 0.4
    table = {
        "v1": (DIED & some).astype(int),
        "v2": np.where(DIED & some, RANDOM.integers(1, 30, COUNT).astype(str), ""),
        "v3": np.where(DIED & some, "morgue", RANDOM.choice(["home", "care"], COUNT)),
        "v4": np.where(DIED & some, "", AGE.astype(str)),
        "v5": np.where(DIED & some, AGE, 365),
        "shock": (some & (DIED | (RANDOM.random(COUNT) < 0.12))).astype(int),
    }
    draft = Draft(tmp_path, table)
    assert (draft.columns, set(draft.left_out)) == ({"shock"}, {"v1", "v2", "v3", "v4", "v5"})


def test_a_feature_may_share_a_word_with_the_label(tmp_path):
    draft = Draft(tmp_path, "label-word-in-feature", "status")
    assert draft.columns == {"age", "smoking_status", "performance_status"}


@pytest.mark.parametrize(
    ("label", "leaks", "features"),
    [
        ("status", "futime,rfstime,OS_months,time (days),status2,status_date", "marital status,protime,time to needle"),
        ("died", "los,length of stay,dischargeweight,death30,days followed", "dead space,family history of death"),
        ("stroke", "stroke_type,days to stroke,Überlebenszeit", "stroke volume,prior stroke,age in years"),
        ("readmitted", "readmitted_30,days to readmission", "time_in_hospital,discharge_disposition_id"),
        ("cvd", "TIMEDTH,lenfol,time at risk,last contact", "5-FU,mortality risk,prothrombin time"),
    ],
)
def test_names_that_tell_of_a_leak(label, leaks, features):
    assert [name for name in f"{leaks},{features}".split(",") if leak_by_name(name, label)] == leaks.split(",")


def test_no_name_phone_or_email_that_a_site_holds_is_written_into_a_study(tmp_path):
    rows = []
    for who in range(60):
        words = {"nachname": f"FENNIN{'AB'[who % 2]}", "contact": f"P{who % 3}@EXAMPLE.ORG", "zip": f"6060{who % 2}"}
        rows += [(who, 0, f"{column}//{word}", None, None, word) for column, word in words.items()]
        rows += [(who, 0, "VISIT"), (who, 0, "age", 30.0 + who), (who, 0, "phone", 5550100000.0 + 1000 * who)]
        rows += [(who, 0, "HOSPITAL_ADMISSION"), (who, 99, "HOSPITAL_DISCHARGE"), (who, 1, "last_name//TINDLEWICK")]
        rows += [(who, 99, "MEDS_DEATH")] * (who % 5 == 0)
    write_sites(tmp_path, [("a", event_table(*rows))], "hospital", "test")
    text, remarks = draft_study(tmp_path, "mine")
    assert set(parse_study(text, "draft").features) == {"age"}
    assert not [secret for secret in ("FENNIN", "TINDLE", "@", "6060", "555") if secret in f"{text}{remarks}".upper()]


def test_codes_for_no_value_are_outside_the_ranges_and_are_reported(tmp_path):
    draft = Draft(tmp_path, "missing-as-999")
    pressure, mass = draft.study.features["sbp"], draft.study.features["bmi"]
    assert 200 < pressure.range[1] < 999
    assert (mass.range[0], mass.centre, pressure.centre) == pytest.approx((0, 29, 145), abs=3)
    assert (~draft.column("sbp")[1]).sum() == 37
    assert [each["level"] for each in findings(draft.study, draft.sites, "missing values")] == ["warning"] * 4

    wide = 'sbp = { modality = "static", codes = ["sbp"], range = [0, 2000], centre = 130, scale = 20 }'
    study = parse_study(HAND_WRITTEN + wide, "mine")
    found = findings(study, draft.sites, "missing values")
    assert [(each["level"], "999" in each["text"]) for each in found] == [("error", True)] * 2
    for site, finding in zip(draft.sites, found, strict=True):
        (site.path / "mapping.toml").write_text(finding["line"])
    assert check_sites(study, draft.sites)["findings"] == []
    assert sum(load_cohort(site, study).inputs.known.sum() for site in draft.sites) == 300 - 37


@pytest.mark.parametrize(
    ("real", "codes"),
    [
        (range(90, 200), [9999]),
        (range(18, 91), [99]),
        (range(40, 150), [99]),
        (range(50, 90), [-9, 997, 999.9]),
        (range(2), [9]),
        (range(12), [-1]),
        (range(94, 100), []),
        (range(5, 10), []),
        (range(-5, 5), []),
        (range(-1, 2), []),
        (range(18, 100), []),
        (range(900, 1100), []),
    ],
)
def test_a_code_for_no_value_is_told_from_real_values(real, codes):
    values, counts = np.unique(np.r_[np.repeat(real, 5), np.repeat(codes, 50)], return_counts=True)
    assert [code.value for code in missing_codes(values.astype(float), counts)] == codes


def test_a_site_whose_values_are_all_zero_is_found(tmp_path):
    site, place = np.array(["a", "b", "c"] * (COUNT // 3)), np.arange(COUNT)
    columns = {"urea": AGE, "diabetes": IS_MALE, "rare": place < 12}
    draft = Draft(tmp_path, {"site": site} | {name: values * (site != "b") * 1 for name, values in columns.items()})
    found = findings(draft.study, draft.sites, "all zero")
    assert sorted((each["site"], each["feature"]) for each in found) == [("b", "diabetes"), ("b", "urea")]
    assert np.array_equal(draft.column("urea")[1], site != "b")
    assert [each["feature"] for each in findings(draft.study, draft.sites[1:2], "all zero")] == ["urea"]


@pytest.mark.parametrize(
    ("column", "male", "female", "title"),
    [
        ("Sex", "Male", "Female", "Female"),
        ("Geschlecht", "m", "w", "Female"),
        ("sexo", "H", "M", "Female"),
        ("is_male", "1", "0", "Male"),
        ("female", "no", "yes", "Male"),
        ("sex (1=male, 2=female)", "1", "2", "Female"),
        ("gender", "1", "2", "Gender 2"),
    ],
)
def test_drafted_sex_and_age_give_subgroups(tmp_path, column, male, female, title):
    draft = Draft(tmp_path, {column: np.where(IS_MALE, male, female), "Age (years)": AGE, "gestational age": AGE % 9})
    inputs = draft.inputs()[0]
    groups = {group.title: group.holds(inputs) for group in subgroups_of(draft.study)}
    first, second, young, old = groups.values()
    assert np.array_equal(groups[title], IS_MALE if title == "Male" else ~IS_MALE)
    assert np.array_equal(first, ~second)
    assert np.array_equal(young, AGE < 65)
    assert np.array_equal(old, AGE >= 65)


def test_sites_that_spell_sex_differently_share_its_levels_and_bands_of_age_give_subgroups(tmp_path):
    sex = np.where(np.arange(COUNT) % 2, np.where(IS_MALE, "M", "F"), np.where(IS_MALE, "male", "female"))
    draft = Draft(tmp_path, {"sex": sex, "age": [f"[{age // 10}0-{age // 10 + 1}0)" for age in AGE]})
    groups = {group.title: group.holds(draft.inputs()[0]) for group in subgroups_of(draft.study)}
    assert list(groups) == ["Female", "Male or unknown", "Under 70", "70 and over"]
    assert np.array_equal(groups["Female"], ~IS_MALE)
    assert np.array_equal(groups["70 and over"], AGE >= 70)
    assert np.array_equal(groups["Under 70"], AGE < 70)


def test_a_row_describes_its_own_visit_but_a_model_saved_before_that_reads_on_as_it_was_trained(tmp_path):
    import_sites("table", [CASES / "stale-values/in.csv"], tmp_path / "sites")
    (site,) = find_sites(tmp_path / "sites")
    features = """
        lactate = { modality = "static", codes = ["lactate"], range = [0, 30], centre = 2, scale = 3 }
        ventilated = { modality = "static", codes = ["ventilated//YES"] }
        on_ventilator = { modality = "codes", codes = ["ventilated"] }
    """
    study = parse_study(HAND_WRITTEN + features, "mine")

    def in_2020(study):
        cohort = load_cohort(site, study)
        inputs = cohort.inputs[torch.tensor((cohort.stays["prediction_time"].dt.year() == 2020).to_list())]
        return torch.cat([inputs.static, inputs.known[:, :1], inputs.codes[:, 0]], 1).round(decimals=2)

    assert torch.equal(in_2020(study), torch.tensor([[0.1, 0, 1, 0], [0.1, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]]))
    assert parse_study(study_text(study), "saved") == study
    lines = [line for line in study_text(study).split("\n") if not line.startswith(("history", "any_value"))]
    saved = in_2020(parse_study("\n".join(lines), "saved"))
    assert torch.equal(saved, torch.tensor([[0.1, 0, 1, 1], [0.1, 1, 1, 1], [3.33, 0, 1, 1], [0, 0, 0, 1]]))
    (tmp_path / "study.toml").write_text("\n".join(lines))
    assert load_study(tmp_path / "study.toml") == study


@pytest.mark.parametrize(("hours", "observe", "modality"), [(24 * 90, "0m", "static"), (2, "4h", "labs")])
def test_rows_are_a_series_only_within_a_day_and_what_is_given_once_lasts(tmp_path, hours, observe, modality):
    visit, who = np.arange(COUNT) % 3, np.arange(COUNT) // 3
    table = {
        "id": who,
        "site": who % 2,
        "time (hours)": visit * hours,
        "visit": visit,
        "pulse": AGE + 30,
        "education": np.where(visit == 0, np.where(who % 3, "school", "college"), ""),
    }
    draft = Draft(tmp_path, table, time="time (hours)")
    assert (draft.study.task.observe, draft.study.features["pulse"].modality) == (observe, modality)
    assert np.array_equal(draft.column("education_college")[0], who % 3 == 0)
    assert not draft.study.features["pulse"].history


@pytest.mark.slow
def test_the_diabetes_tables_draft_predicts_as_well_as_all_of_its_columns_do(tmp_path, real_data):
    """One-hot logistic regression on the whole table scores 0.675 at its best penalty."""
    table = next(real_data.glob("uci-diabetes-130/*/diabetic_data.csv"))
    columns = Columns("patient_nbr", "encounter_id", "readmitted", ["<30"])
    import_sites("table", [table], tmp_path / "sites", Job(deal=2), columns)
    study = parse_study(draft_study(tmp_path / "sites", "mine")[0], "draft")
    cohort = [load_cohort(site, study) for site in find_sites(tmp_path / "sites")]
    inputs, labels = Inputs.join([each.inputs for each in cohort]), torch.cat([each.labels for each in cohort])
    model = LogisticRegression(C=0.05, max_iter=300)
    folds = {"groups": inputs.patient.numpy(), "cv": GroupKFold(5), "scoring": "roc_auc"}
    assert cross_val_score(model, inputs.static.numpy(), labels.numpy(), **folds).mean() > 0.67
    assert study.task.max_stays == 8
