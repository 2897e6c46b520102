"""Survival studies from a table with times of follow-up."""

import numpy as np
import polars as pl
import pytest

import clinmm
from clinmm.data.labels import read_labels
from clinmm.data.site import load_cohort, outcome_problem
from clinmm.data.store import find_sites
from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import parse_study

STUDY = """name = "s"
[task]
kind = "survival"
labels = "status"
observe = "0m"
horizon = "100d"
{}
[features]
age = {{ modality = "static", codes = ["age"], range = [0, 120], centre = 60, scale = 10 }}
"""


def imported(status, time, name="seen", **options):
    frame = pl.DataFrame({"mrn": range(len(status)), "age": 60, "status": status, name: time})
    return clinmm.Sites.from_frame(frame, subject="mrn", label="status", follow_up=name, **options)


def labels(sites):
    found = read_labels(find_sites(sites.path)[0], "status").sort("subject_id")
    return found.select("integer_value", "float_value", "categorical_value").rows()


def test_a_label_keeps_its_days_and_its_competing_event_and_a_blank_gives_none():
    sites = imported(["no", "dead", "Transplant", "dead", None], [1, 2, 3, None, 5], competing="transplant")
    assert labels(sites) == [(0, 1, None), (1, 2, None), (2, 3, "TRANSPLANT"), *[(None, None, None)] * 2]
    assert "1 rows have no label, as their seen is blank." in sites.remarks
    assert "seen" not in {code for shard in find_sites(sites.path)[0].shards() for code in shard["code"]}
    later = pl.DataFrame({"mrn": [1, 2], "age": 70, "status": ["dead", "transplant"], "seen": [9, 8]})
    assert labels(clinmm.Sites.from_frame(later, recipe=sites)) == [(1, 9, None), (2, 8, "TRANSPLANT")]
    assert labels(clinmm.Sites.from_frame(later.select("mrn", "age"), recipe=sites)) == [(None, None, None)] * 2


@pytest.mark.parametrize(
    ("name", "time", "unit", "days"),
    [
        ("seen", [2, 2], None, 2),
        ("Follow-up (months)", [2, 2], None, 60.875),
        ("fu_yrs", [2, 2], "w", 14),
    ],
)
def test_the_unit_is_the_given_one_or_else_the_columns(name, time, unit, days):
    assert labels(imported([0, 1], time, name, follow_up_unit=unit)) == [(0, days, None), (1, days, None)]


@pytest.mark.parametrize(
    ("status", "time", "options", "message"),
    [
        ([0, 1], [3, -1], {}, "row 1, column seen: '-1' is a negative follow-up"),
        ([0, 1], ["3", "soon"], {}, "'soon' is not a number"),
        ([0, 1], [3, 900], {"follow_up_unit": "y"}, "longer than a life"),
        ([0, 1], [3, 4], {"follow_up_unit": "m"}, "one of min, h, d, w, mo and y"),
        ([0, 1], [None, None], {}, "seen is empty"),
        ([1, 2], [3, 4], {}, "Name the outcome with positive"),
        ([0, 1, 2], [3, 4, 5], {}, "any event that rules it out with competing"),
        ([0, 1], [3, 4], {"competing": 2}, "no status is 2"),
    ],
)
def test_what_is_wrong_or_unclear_stops_the_import(status, time, options, message):
    with pytest.raises(ClinmmError, match=message):
        imported(status, time, **options)


def test_only_a_patients_first_row_is_predicted_from():
    frame = pl.DataFrame({"mrn": [1, 1, 2], "day": [30, 0, 0], "age": 60, "status": [1, 1, 0], "futime": [90, 90, 50]})
    sites = clinmm.Sites.from_frame(frame, subject="mrn", time="day", label="status", follow_up="futime")
    found = read_labels(find_sites(sites.path)[0], "status")
    assert (found["float_value"].to_list(), found["prediction_time"].n_unique()) == ([90, 50], 1)


def test_a_study_must_name_the_competing_events_and_leaves_out_impossible_times():
    sites = imported([0, 1, 2, 1, 1, 1], [10, 20, 30, 101, 50, 60], competing=2)
    (site,) = find_sites(sites.path)
    (path,) = site.path.glob("labels/status/*.parquet")
    pl.read_parquet(path).with_columns(pl.col("float_value").replace({50.0: -50.0, 60.0: np.nan})).write_parquet(path)
    unnamed = parse_study(STUDY.format(""), "s")
    assert "task.competing does not name" in outcome_problem(load_cohort(site, unnamed).labelled(), unnamed)
    cohort = load_cohort(site, parse_study(STUDY.format('competing = ["2"]'), "s")).labelled()
    assert cohort.labels.numpy() == pytest.approx(np.array([[0.1, 0], [0.2, 1], [0.3, 2], [1, 0]]))
    assert cohort.excluded == {"have no follow-up, or no known end to it": 2}


@pytest.mark.slow
@pytest.mark.parametrize("competing", [0, 0.25])
def test_a_private_study_of_a_table_gives_calibrated_risks(competing):
    """Most of the hazard comes early, and patients are censored throughout."""
    random = np.random.default_rng(0)
    size = 8000
    features = random.normal(size=(4, size))
    hazard = 0.35 * np.exp([0.7, 0.5, -0.3, 0] @ features)
    rivals = random.exponential(size=size) / (1e-9 + competing * np.exp(0.5 * features[3]))
    ends = np.stack([random.uniform(0, 1.8, size), (random.exponential(size=size) / hazard) ** 2, rivals])
    columns = {"mrn": range(size), "status": ends.argmin(0), "seen": 365 * ends.min(0)}
    frame = pl.DataFrame(columns | dict(zip("abcd", features, strict=True)))
    options = {"competing": 2} if competing else {}
    sites = clinmm.Sites.from_frame(frame, subject="mrn", label="status", follow_up="seen", deal=4, **options)
    run = clinmm.Study.draft(sites).replace(task={"horizon": "365d"}).simulate(sites, seed=0)
    root = np.linspace(0, 1, 201)[1:, None] - 0.0025
    true = (hazard * np.exp(-hazard * root - competing * np.exp(0.5 * features[3]) * root**2)).mean(0)
    risks = run.model.predict(frame)["risk"].to_numpy()
    assert risks.mean() == pytest.approx(true.mean(), rel=0.06)
    assert np.abs(risks - true).mean() < 0.03
