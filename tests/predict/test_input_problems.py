from collections import Counter
from datetime import timedelta

import meds
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clinmm.cli.predict import predict
from clinmm.data.store import write_sites
from clinmm.models.random_inputs import random_network
from clinmm.models.saved import write_model
from clinmm.predict import Predictor, evaluate
from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import parse_study
from tests.support import START, event_table

TABLE = """
name = "table"
drafted = "from-data"
task = { labels = "died", observe = "0h" }
model.name = "logistic"
[features]
age = { modality = "static", codes = ["age"], range = [0, 120], centre = 60, scale = 10 }
smoker = { modality = "static", codes = ["smoker"] }
treated = { modality = "static", codes = ["treated//YES"] }
ward_icu = { modality = "static", codes = ["ward//ICU"] }
ward_other = { modality = "static", codes = ["ward//MED", "ward//SURG"], reference = true }
diag_a = { modality = "static", codes = ["diag//A"] }
diag_other = { modality = "static", codes = ["diag"], reference = true }
"""
EVENTS = """
name = "events"
task = { index = "IN", observe = "24h", outcome = "MEDS_DEATH", horizon = "30d" }
model.name = "logistic"
[features]
age = {modality="static", codes=["MEDS_BIRTH"], unit="a", elapsed=true, range=[18, 110], centre=60, scale=9}
male = { modality = "static", codes = ["GENDER//M"] }
black = { modality = "static", codes = ["RACE//BLACK"] }
white = { modality = "static", codes = ["RACE//WHITE"] }
ph = { modality = "labs", codes = ["PH"], range = [6.5, 8], centre = 7.4, scale = 0.1 }
"""
YEAR = 8766


def saved(folder, text):
    study = parse_study(text, "")
    folder.mkdir()
    write_model(folder, study, random_network(study).weights().numpy(), {"synthetic": False, "trained_at": []}, [])
    return folder


def site(folder, *events):
    write_sites(folder, [("here", event_table(*events))], "hospital", "test")
    return folder / "here"


def table(folder, *rows):
    """From (patient, day, cells), as a table of visits is imported."""
    events = [(who, 24 * day, "VISIT") for who, day, _ in rows]
    for who, day, cells in rows:
        for column, cell in cells.items():
            event = (f"{column}//{cell}", None, None, cell) if isinstance(cell, str) else (column, cell)
            events.append((who, 24 * day, *event))
    here = site(folder, *events)
    (here / "labels").mkdir()
    labels = [(who, START + timedelta(days=day), False) for who, day, _ in rows]
    pl.DataFrame(labels, ["subject_id", "prediction_time", "boolean_value"], orient="row").write_parquet(
        here / "labels/died.parquet"
    )
    return here


def test_each_row_of_a_table_says_what_the_model_lacked_and_the_summary_counts_them(tmp_path, capsys):
    rows = {
        None: (1, 0, {"age": 50, "smoker": 0, "ward": "SURG", "diag": "RARE", "unread": "X"}),
        "impossible value: age; unseen category: ward = NEW": (2, 0, {"age": 999, "smoker": 1, "ward": "NEW"}),
        "no inputs": (2, 1, {"unread": "X"}),
        "no inputs; unseen category: ward = NEW": (3, 0, {"ward": "NEW", "age": "UNKNOWN"}),
        "unseen category: age = OLD; unseen category: smoker = 9": (4, 0, {"age": "OLD", "smoker": 9}),
        "unseen category: treated = JA; unseen category: ward = 3": (
            5,
            0,
            {"smoker": "NO", "treated": "JA", "ward": 3},
        ),
    }
    predict(saved(tmp_path / "model", TABLE), table(tmp_path / "sites", *rows.values()), tmp_path / "risk.csv")
    assert pl.read_csv(tmp_path / "risk.csv")["warning"].to_list() == list(rows)
    said = capsys.readouterr().out
    for part in ("in 5 of them", "categories: ward = NEW (2 stays), ", "values: age (1 stay)", "Empty rows: 2 stays"):
        assert part in said


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("events") / "model", EVENTS)


def test_only_a_column_of_several_listed_levels_has_unseen_ones(model, tmp_path):
    facts = [(1, None, "GENDER//F"), (1, None, "RACE//ASIAN"), (2, None, "RACE//WHITE"), (2, 30, "RACE//OTHER")]
    predictor = Predictor(model)
    cohort = predictor.read(site(tmp_path, (1, 0, "IN"), (2, 0, "IN"), (1, 1, "PH", 7.4), *facts))
    assert predictor.problems(cohort).rows() == [(0, "unseen category", "RACE = ASIAN")]


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 130), st.integers(-30, 30), st.sampled_from([6.5, 7.4, 735])), max_size=6))
def test_the_impossible_values_are_those_that_the_inputs_left_out(model, tmp_path_factory, patients):
    events = [(99, 0, "IN"), (99, None, "GENDER//M")]
    for who, (age, hour, ph) in enumerate(patients):
        events += [(who, -age * YEAR, meds.birth_code), (who, 0, "IN"), (who, 2 * YEAR, "IN"), (who, hour, "PH", ph)]
    predictor = Predictor(model)
    cohort = predictor.read(site(tmp_path_factory.mktemp("sites"), *events))
    assert Counter(predictor.problems(cohort).filter(problem="impossible value")["name"]) == cohort.impossible


def test_a_saved_model_is_told_how_far_other_data_reach_and_nothing_else(model, tmp_path):
    events = [event for who in range(30) for event in ((who, 0, "IN"), (who, 1, "PH", 7 + who / 50))]
    here = site(tmp_path / "sites", *events, *((who, 99, "MEDS_DEATH") for who in range(12)))
    with pytest.raises(ClinmmError, match=r"--set task\.data_until"):
        evaluate(model, here, tmp_path / "out")
    with pytest.raises(ClinmmError, match="can change only"):
        evaluate(model, here, tmp_path / "out", settings=["task.horizon=1d"])
    found = evaluate(model, here, tmp_path / "out", settings=["task.data_until=2024-12-31"])
    assert found["sites"]["here"]["classes"] == [18, 12]
