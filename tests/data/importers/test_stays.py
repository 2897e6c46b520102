from datetime import timedelta

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clinmm.data.importers import Job
from clinmm.data.importers.stays import DEATHS, STAYS, at_discharge, merged, stay_events
from tests.data.importers.exports import at, died_in_hospital

START = at("2020-01-01")
spans = st.lists(st.tuples(st.sampled_from("12"), st.integers(0, 30), st.integers(0, 6)), max_size=8)


def day(number):
    return START + timedelta(days=number)


def stays(*rows):
    return pl.DataFrame([(*row, None, None)[:5] for row in rows], STAYS, orient="row")


def slowly_joined(rows):
    whole, last = [], None
    for patient, start, length in sorted(rows):
        if whole and whole[-1][0] == patient and (start < whole[-1][2] or (patient, start) == last):
            whole[-1][2] = max(whole[-1][2], start + length)
        else:
            whole.append([patient, start, start + length])
        last = patient, start
    return [(patient, day(start), day(end)) for patient, start, end in whole]


@given(spans, st.lists(st.tuples(st.sampled_from("12"), st.integers(0, 40)), max_size=6))
def test_stays_are_joined_and_discharge_codes_moved_as_a_plain_loop_does(rows, codes):
    job, expected = Job(), slowly_joined(rows)
    found = merged(stays(*((who, day(start), day(start + length)) for who, start, length in rows)), job, "stays")
    assert found.select("subject_id", "start", "end").rows() == expected
    assert job.left_out.total() == len(rows) - len(expected)

    def moved(who, time):
        return next((end for patient, start, end in expected if patient == who and start <= time <= end), time)

    events = pl.DataFrame([(who, day(n)) for who, n in codes], {"subject_id": str, "time": pl.Datetime}, orient="row")
    assert sorted(at_discharge(events, found, pl.lit(True)).rows()) == sorted(
        (w, moved(w, t)) for w, t in events.rows()
    )


@pytest.mark.parametrize(
    ("died", "since", "until", "label", "death"),
    [
        (None, "01-05", "01-05 23:59:59", True, "01-05 14:00"),
        (True, "01-05", "01-05 23:59:59", True, "01-05 14:00"),
        (False, "01-05", "01-05 23:59:59", False, "01-05 23:59:59"),
        (None, "01-06", "01-06 23:59:59", False, "01-06 23:59:59"),
        (None, "01-01", "01-31 23:59:59", False, "01-31 23:59:59"),
        (True, "01-05 14:20", "01-05 14:20", True, "01-05 14:20"),
        (True, "01-05 09:00", "01-05 09:00", True, "01-05 09:00"),
        (True, None, None, True, "01-05 14:00"),
    ],
)
def test_a_death_in_hospital_is_never_after_the_discharge(died, since, until, label, death):
    hospital = stays(("1", at("2020-01-02 10:00"), at("2020-01-05 14:00"), died))
    deaths = pl.DataFrame([("1", at(f"2020-{since}"), at(f"2020-{until}"))] if since else [], DEATHS, orient="row")
    events = stay_events(hospital, stays(), deaths).cast({"subject_id": pl.Int64})
    assert died_in_hospital(events, "HOSPITAL_ADMISSION") == [label]
    assert events.filter(code="MEDS_DEATH")["time"].to_list() == [at(f"2020-{death}")]


def test_a_dated_admission_is_not_after_that_days_intensive_care():
    hospital = stays(("1", at("2020-01-02 23:59:59"), day(9)), ("2", at("2020-01-02 23:59:59"), day(9)))
    events = stay_events(hospital, stays(("1", at("2020-01-02 11:00"), day(4))), DEATHS.to_frame())
    admissions = events.filter(code="HOSPITAL_ADMISSION").sort("subject_id")["time"].to_list()
    assert admissions == [at("2020-01-02 11:00"), at("2020-01-02 23:59:59")]
