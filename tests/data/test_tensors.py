import math
from dataclasses import fields
from pathlib import Path
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clinmm.data.cohort import find_stays
from clinmm.data.tensors import build_inputs
from clinmm.models.inputs import Inputs
from clinmm.study.features import Feature
from clinmm.study.model import Model
from clinmm.study.schema import Study
from clinmm.tasks.binary.config import Config
from tests.support import event_table

TASK = Config(index="IN", observe="12h", outcome="OUT", horizon="1d")
NUMBER = {"range": [0.1, 100.0], "centre": 10.0}
FEATURES = {
    "pulse": Feature(modality="vitals", codes=["HR", "PULSE"], unit="/min", scale=5.0, **NUMBER),
    "urea": Feature(modality="labs", codes=["BUN"], scale=1.0, log=True, **NUMBER),
    "heart": Feature(modality="codes", codes=["I50*"]),
    "age": Feature(modality="static", codes=["MEDS_BIRTH"], unit="d", scale=5.0, elapsed=True, **NUMBER),
    "weight": Feature(modality="static", codes=["KG"], scale=5.0, **NUMBER),
}
STUDY = Study(name="test", task=TASK, features=FEATURES, model=Model(name="timegraph", steps=3))
EVENTS = st.lists(
    st.tuples(
        st.integers(1, 3),
        st.none() | st.integers(-3, 26),
        st.sampled_from(["IN", "HR", "HR", "PULSE", "BUN", "I50.9", "KG", "OTHER"]),
        st.sampled_from([None, math.nan, math.inf, -1.0, 2.0, 9.5, 14.0, 90.0]),
    ),
    max_size=60,
).map(lambda rows: [(1, 0, "IN", None), *rows])


def build(rows):
    events = event_table(*rows)
    return build_inputs(events, find_stays(events, TASK), STUDY, Path())


def same(first, second):
    return all(torch.equal(getattr(first, field.name), getattr(second, field.name)) for field in fields(Inputs))


def readings(rows, who, codes, start, end, scale):
    """(hour, normalised value) in order of time, with readings at one hour averaged."""
    by_hour = {}
    for subject, hour, code, value in rows:
        hour = -math.inf if hour is None else hour
        if subject == who and code in codes and start <= hour <= end and value is not None and 0.1 <= value <= 100:
            by_hour.setdefault(hour, []).append(max(-4, min(4, scale(value))))
    return [(hour, fmean(values)) for hour, values in sorted(by_hour.items())]


@given(EVENTS)
def test_inputs_equal_a_plain_loop_over_the_events(rows):
    inputs, _ = build(rows)
    stays = sorted({(who, hour) for who, hour, code, _ in rows if code == "IN" and hour is not None})
    assert inputs.patient.tolist() == [who for who, _ in stays]
    measured = [(("HR", "PULSE"), lambda x: (x - 10) / 5), (("BUN",), lambda x: math.log(x / 10))]
    for row, (who, start) in enumerate(stays):

        def step_of(hour, start=start):
            return 0 if hour is None or hour <= start + 4 else 1 if hour <= start + 8 else 2

        for column, (codes, scale) in enumerate(measured):
            found, carried = readings(rows, who, codes, start, start + 12, scale), 0
            values = [value for _, value in found]
            summary = [0] * 8
            if found:
                slots = {max(1, math.ceil((hour - start) * 4)) for hour, _ in found}
                charting = [math.log(1 + len(slots)), (found[-1][0] - start) / 12, 1]
                summary = [fmean(values), values[0], values[-1], min(values), max(values), *charting]
            assert inputs.summaries[row, column].tolist() == pytest.approx(summary, abs=1e-5)
            own = inputs[row : row + 1].measurements
            assert own[:, 0].diff().ge(0).all()
            one_by_one = [part for hour, value in found for part in ((hour - start) / 12, column, value)]
            assert own[own[:, 1] == column].flatten().tolist() == pytest.approx(one_by_one, abs=1e-5)
            for step in range(3):
                now = [value for hour, value in found if step_of(hour) == step]
                carried = fmean(now) if now else carried
                assert inputs.seen[row, step, column] == bool(now)
                assert inputs.values[row, step, column] == pytest.approx(carried, abs=1e-5)
        coded = {step_of(h) for s, h, code, _ in rows if (s, code) == (who, "I50.9") and (h is None or h <= start + 12)}
        assert inputs.codes[row, :, 0].tolist() == [step in coded for step in range(3)]
        weights = readings(rows, who, ["KG"], -math.inf, start + 12, lambda x: (x - 10) / 5)
        assert inputs.known[row, 1] == bool(weights)
        assert inputs.static[row, 1] == pytest.approx(weights[-1][1] if weights else 0, abs=1e-5)


@given(EVENTS, st.randoms())
def test_a_stay_depends_on_neither_the_future_nor_other_patients_nor_the_order_of_rows(rows, random):
    own_past = [row for row in rows if row[0] == 1 and (row[1] is None or row[1] <= 12)]
    first_index = min(hour for _, hour, code, _ in own_past if code == "IN" and hour is not None)
    own_past = [row for row in own_past if row[1] is None or row[1] <= first_index + 12]
    random.shuffle(rows)
    assert same(build(rows)[0][:1], build(own_past)[0][:1])


def test_age_is_the_time_from_birth_to_the_index_event():
    assert build([(1, 0, "IN"), (1, -24 * 20, "MEDS_BIRTH")])[0].static[0, 0] == (20 - 10) / 5


def test_impossible_values_are_missing_and_counted_but_the_ends_of_the_range_are_kept():
    inputs, impossible = build([(1, 0, "IN"), (1, 1, "HR", 735.0), (1, 2, "HR", 0.0), (1, 2, "BUN", 0.1)])
    assert inputs.seen.any(1).tolist() == [[False, True]]
    assert impossible == {"pulse": 2}


CELLS = st.tuples(*(st.sampled_from([None, *each]) for each in ("FM", ("YES", "NO"), (0.0, 1.0), (5.0, 20.0))))


@given(st.lists(st.lists(CELLS, min_size=1, max_size=4), min_size=1, max_size=3), st.sampled_from(["VISIT", "visit"]))
def test_a_tables_row_gives_its_own_cells_and_the_latest_sex(patients, row_code):
    features = {
        "a": Feature(modality="static", codes=["sex//F"]),
        "b": Feature(modality="static", codes=["smoker"]),
        "c": Feature(modality="static", codes=["shock"], scale=0.5),
        "d": Feature(modality="static", codes=["KG"], scale=5.0, **NUMBER),
        "e": Feature(modality="static", codes=["smoker//YES"], history=True),
    }
    rows, expected = [], []
    for who, visits in enumerate(patients):
        known_sex, has_smoked = None, False
        for hour, (sex, smoker, shock, weight) in enumerate(visits):
            rows += [(who, hour, row_code)]
            words, numbers = {"sex": sex, "smoker": smoker}, {"shock": shock, "KG": weight}
            rows += [(who, hour, f"{name}//{word}", None, None, word) for name, word in words.items() if word]
            rows += [(who, hour, name, number) for name, number in numbers.items() if number is not None]
            known_sex, has_smoked = sex or known_sex, has_smoked or smoker == "YES"
            expected.append(
                [known_sex == "F", smoker == "YES", 2 * (shock or 0), ((weight or 10) - 10) / 5, has_smoked]
            )
    task, events = Config(index=row_code, observe="0m", outcome="OUT", horizon="1d"), event_table(*rows)
    study = Study(name="test", task=task, features=features)
    assert build_inputs(events, find_stays(events, task), study, Path())[0].static.tolist() == expected
