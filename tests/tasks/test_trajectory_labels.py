from datetime import timedelta
from pathlib import Path
from statistics import geometric_mean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clinmm.data.task_labels import labels_of
from clinmm.data.tensors import build_inputs
from clinmm.runtime.errors import ClinmmError
from clinmm.study.features import MEASURED, names
from clinmm.study.file import load_study, parse_study, study_text
from clinmm.tasks.trajectory.forecast import MOST_MEASUREMENTS, FollowUp
from tests.support import START, event_table

STUDY = load_study("hematoma")


def stays_of(*scans, study=STUDY):
    """From each patient's (hour, volume). The prediction is at hour 6, and the horizon at hour 78."""
    events = event_table(
        *((who, 0, "STROKE_ADMISSION") for who in range(len(scans))),
        *((who, hour, "HEMATOMA_VOLUME", volume) for who, own in enumerate(scans) for hour, volume in own),
    )
    target = labels_of(study)
    return target, target.completed(target.found(events), events), events


def test_a_course_is_the_possible_values_after_the_prediction_and_within_the_horizon():
    target, stays, _ = stays_of(
        [(-1, 3), (1, 8), (6, 10), (24, 9), (24, 16), (30, 9999), (42, None), (78, 13), (79, 99)]
    )
    expanded, times, values = FollowUp.of(torch.from_numpy(target.array(stays)))
    assert times[0].tolist() == [0.25, 1] + [0] * (MOST_MEASUREMENTS - 2)
    assert target.forecast.value(values[0, :2]).tolist() == pytest.approx([12, 13])
    assert not expanded


@pytest.mark.parametrize(
    ("latest", "later", "expanded"), [(10, 13.3, True), (10, 13.2, False), (60.1, 72.6, True), (60.1, 72.5, False)]
)
def test_either_rise_counts_at_any_later_scan(latest, later, expanded):
    assert stays_of([(1, 5), (2, latest), (12, later), (40, latest)])[1]["label"].to_list() == [expanded]


def test_a_stay_needs_a_start_to_be_forecast_and_a_later_value_to_be_judged():
    target, stays, _ = stays_of([], [(-1, 10), (12, 20)], [(1, 10)], [(None, 10), (1, float("nan")), (9, 3)])
    assert stays["excluded"].is_null().to_list() == [False, False, True, False]
    assert stays["label"][2] is None
    assert target.array(stays_of()[1]).shape == (0, 1 + 2 * MOST_MEASUREMENTS)


def test_a_horizon_past_the_end_of_the_data_gives_no_label():
    study = load_study("hematoma", [f"task.data_until={(START + timedelta(days=2)).date()}"])
    assert stays_of([(1, 10), (12, 20)], study=study)[1]["label"].to_list() == [None]


def test_a_long_series_is_thinned_but_expands_by_any_of_its_values():
    target, stays, _ = stays_of([(1, 10), *((6 + hour, 30 if hour == 2 else 10) for hour in range(1, 73))])
    expanded, times, _ = FollowUp.of(torch.from_numpy(target.array(stays)))
    assert expanded
    assert (72 * times[0]).tolist() == pytest.approx(range(6, 73, 6))


@given(st.lists(st.tuples(st.integers(0, 6), st.floats(0.3, 350)), min_size=1, max_size=5), st.floats(0.3, 350))
def test_the_label_and_the_model_start_from_the_same_value_anywhere_in_the_range(scans, later):
    study = load_study("hematoma").model_dump()
    study["features"]["hematoma_volume"]["scale"] = 0.2
    study = type(STUDY).model_validate(study)
    target, stays, events = stays_of([*scans, (20, later)], study=study)
    inputs = build_inputs(events, stays, study, Path())[0]
    latest = inputs.summaries[:, names(study.features, *MEASURED).index("hematoma_volume"), 2]
    last = [volume for hour, volume in scans if hour == max(scans)[0]]
    assert target.forecast.value(latest).item() == pytest.approx(geometric_mean(last), rel=1e-4)
    highest = FollowUp.of(torch.from_numpy(target.array(stays))).values[:, 0]
    assert target.forecast.expanded(latest, highest).tolist() == stays["label"].to_list()
    assert parse_study(study_text(study), "again") == study


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("task.trajectory.feature=age", "should name one of vitals, labs or scales"),
        ("model.without=labs", "should name one of vitals, labs or scales"),
        ("task.horizon=discharge", 'such as "66h"'),
        ("task.horizon=2d", "reaches its last time"),
        ('task.trajectory.at=["1d", "24h"]', "different times"),
        ('task.trajectory.at=["0h"]', "later than the prediction"),
        ('task.trajectory={feature = "inr", at = ["1d"]}', "needs rise, relative_rise or both"),
        ("task.outcome=MEDS_DEATH", "takes no outcome"),
        ("task.labels=visits", "either index or labels"),
        ("task.kind=binary", 'It needs kind = "trajectory"'),
    ],
)
def test_a_wrong_table_is_explained(setting, message):
    with pytest.raises(ClinmmError, match=message):
        load_study("hematoma", [setting])
