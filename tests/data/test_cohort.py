import pytest

from clinmm.data.cohort import find_stays
from clinmm.tasks.binary.config import Config
from tests.support import event_table

IN, OUT, DEATH = "ICU_ADMISSION", "HOSPITAL_DISCHARGE", "MEDS_DEATH"


def stays(events, **task):
    table = event_table(*[(1, hours, code) for hours, code in events])
    found = find_stays(table, Config(**{"index": IN, "observe": "12h", "outcome": "SEPSIS", **task}))
    return [excluded or label for excluded, label in found.select("excluded", "label").iter_rows()]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([(0, IN), (13, "SEPSIS"), (20, OUT)], [True]),
        ([(0, IN), (20, "SEPSIS"), (20, OUT)], [True]),
        ([(0, IN), (21, "SEPSIS"), (20, OUT)], [False]),
        ([(0, IN), (12, OUT)], [False]),
        ([(0, IN), (30, DEATH)], [False]),
        ([(0, IN), (13, "SEPSIS")], [True]),
        ([(0, IN)], [None]),
        ([(0, IN), (20_000, IN), (20_020, "SEPSIS"), (20_030, OUT)], [None, True]),
        ([(0, IN), (0, OUT), (99, IN), (120, "SEPSIS"), (130, OUT)], ["had left by the prediction time", True]),
        ([(0, IN), (50, IN), (70, "SEPSIS"), (90, OUT)], [True, True]),
        ([(0, IN), (12, "SEPSIS"), (20, OUT)], ["had the outcome by the prediction time"]),
        ([(0, IN), (11, OUT)], ["had left by the prediction time"]),
        ([(0, IN), (5, DEATH), (20, OUT)], ["had died by the prediction time"]),
        ([(0, IN), (15, "SEPSIS"), (20, OUT), (100, IN), (130, OUT)], [True, False]),
        ([(0, IN), (20, OUT), (20, IN), (40, "SEPSIS"), (50, OUT)], [False, True]),
        ([(0, IN + "//MICU"), (0, IN + "//BED 4"), (0, IN + "_FORM"), (None, IN), (20, OUT)], [False]),
    ],
)
def test_until_discharge(events, expected):
    assert stays(events) == expected


def test_a_fixed_horizon_counts_from_the_prediction_and_past_discharge():
    assert stays([(0, IN), (5, OUT), (36, "SEPSIS")], horizon="1d", data_until="2021-01-01") == [True]
    assert stays([(0, IN), (5, OUT), (37, "SEPSIS")], horizon="1d", data_until="2021-01-01") == [False]


def test_a_horizon_past_the_end_of_the_data_gives_no_label_whatever_happened():
    events = [(0, IN), (100, IN), (115, "SEPSIS")]
    assert stays(events, horizon="1d", data_until="2020-01-06") == [False, None]


def test_an_admission_is_not_its_own_readmission():
    assert stays([(0, IN), (100, IN)], outcome=IN, horizon="30d", data_until="2021-01-01") == [True, False]
