"""Nobody is called a survivor unless they were followed, and a death in hospital belongs to its stay."""

from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clinmm.check import check_sites
from clinmm.data.cohort import PERIOD_END, PERIOD_START, find_stays
from clinmm.data.importers import import_sites
from clinmm.data.site import input_problem, load_cohort, outcome_problem
from clinmm.data.store import find_sites, write_sites
from clinmm.data.task_labels import labels_of
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from clinmm.study.file import load_study
from clinmm.tasks.binary.config import Config
from tests.support import event_table, study

CASES = Path(__file__).parent.parent / "cases"
IN, OUT, DEATH = "ICU_ADMISSION", "HOSPITAL_DISCHARGE", "MEDS_DEATH"
LAST_SECOND = 24 - 1 / 3600


def labels(events, **task):
    table = event_table(*[(1, hours, code) for hours, code in events])
    found = find_stays(table, Config(**{"index": IN, "observe": "12h", "outcome": DEATH, **task}))
    return [excluded or lost or label for excluded, lost, label in found.select("excluded", "lost", "label").rows()]


@pytest.mark.parametrize(
    ("events", "keys", "expected"),
    [
        ([], {}, "no end"),
        ([(30, "SEPSIS")], {}, True),
        ([], {"data_until": "2021-01-01"}, False),
        ([(60, PERIOD_END)], {}, False),
        ([(59, PERIOD_END)], {}, "left early"),
        ([(59, PERIOD_END)], {"data_until": "2021-01-01"}, "left early"),
        ([(59, PERIOD_END)], {"data_until": "2020-01-02"}, None),
        ([(30, "SEPSIS"), (40, PERIOD_END)], {}, True),
        ([(30, DEATH), (30, PERIOD_END)], {}, False),
        ([(13, PERIOD_END), (50, DEATH)], {}, "left early"),
        ([(20, PERIOD_END), (50, PERIOD_START), (900, PERIOD_END)], {}, "left early"),
        ([(-9, PERIOD_END), (50, PERIOD_START), (900, PERIOD_END)], {}, "left early"),
        ([(-9, PERIOD_END)], {"data_until": "2021-01-01"}, "left early"),
        ([(-9, PERIOD_END), (-5, PERIOD_START), (900, PERIOD_END)], {}, False),
        ([(-5, PERIOD_START), (40, PERIOD_END), (40, PERIOD_START), (900, PERIOD_END)], {}, False),
        ([(-5, PERIOD_START), (LAST_SECOND, PERIOD_END), (24, PERIOD_START), (900, PERIOD_END)], {}, False),
        ([(-5, PERIOD_START), (20, PERIOD_START), (30, PERIOD_END), (900, PERIOD_END)], {}, False),
        ([(20, "SEEN"), (70, "SEEN//PHONE")], {"followed_until": "SEEN"}, False),
        ([(20, "SEEN"), (900, PERIOD_END)], {"followed_until": "SEEN"}, "left early"),
        ([(20, "SEEN"), (50, DEATH)], {"followed_until": "SEEN"}, False),
        ([], {"followed_until": "SEEN", "data_until": "2021-01-01"}, "no end"),
    ],
)
def test_a_fixed_horizon_needs_follow_up(events, keys, expected):
    assert labels([(0, IN), *events], outcome="SEPSIS", horizon="2d", **keys) == [expected]


@given(st.lists(st.tuples(st.integers(13, 99), st.none() | st.integers(13, 99)), min_size=1, max_size=8))
def test_labels_agree_with_a_plain_reading_of_each_patient(patients):
    rows = [(who, 0, IN) for who in range(len(patients))]
    rows += [(who, seen, "SEEN") for who, (seen, _) in enumerate(patients)]
    rows += [(who, ill, "SEPSIS") for who, (_, ill) in enumerate(patients) if ill]
    task = Config(index=IN, observe="12h", outcome="SEPSIS", horizon="2d", followed_until="SEEN")
    expected = [True if ill and ill <= 60 else False if max(seen, ill or 0) >= 60 else None for seen, ill in patients]
    assert find_stays(event_table(*rows), task)["label"].to_list() == expected


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([(36, OUT + "//DIED")], True),
        ([(36, OUT + "//Expired"), (24 + LAST_SECOND, DEATH)], True),
        ([(36, OUT + "//DIED"), (37, DEATH)], True),
        ([(36, OUT + "//DIED"), (900, DEATH)], True),
        ([(0, OUT + "//DIED"), (20, DEATH)], True),
        ([(36, OUT), (24 + LAST_SECOND, DEATH)], True),
        ([(36, OUT + "//20"), (24 + LAST_SECOND, DEATH)], True),
        ([(20, OUT), (0, DEATH)], True),
        ([(36, OUT), (37, DEATH)], False),
        ([(36, OUT + "//HOME"), (24, DEATH)], False),
        ([(36, OUT + "//HOME"), (24 + LAST_SECOND, DEATH)], False),
        ([(36, OUT), (48 + LAST_SECOND, DEATH)], False),
        ([(36, OUT + "//EXPECTED HOME")], False),
        ([(5, OUT + "//DIED"), (LAST_SECOND, DEATH)], "had the outcome by the prediction time"),
    ],
)
def test_a_death_belongs_to_the_stay_that_it_ended(events, expected):
    assert labels([(0, IN), *events]) == [expected]


def test_a_cause_of_death_can_be_the_outcome():
    assert labels([(0, IN), (36, OUT + "//DIED"), (37, DEATH + "//CARDIAC")], outcome=DEATH + "//CARDIAC") == [True]
    assert labels([(0, IN), (36, OUT + "//DIED"), (37, DEATH + "//OTHER")], outcome=DEATH + "//CARDIAC") == [False]


def test_deaths_stamped_after_their_discharge_count_in_a_meds_folder():
    (site,) = find_sites(CASES / "meds-death-after-discharge" / "site")
    assert load_cohort(site, load_study("icu-mortality")).stays["label"].to_list() == [True, True, True, False]


def test_people_observed_for_days_are_not_one_year_survivors(tmp_path):
    case = CASES / "omop-observation-period"
    import_sites("omop", [case / "export"], tmp_path / "sites")
    chosen = load_study(str(case / "study.toml"))
    cohort = load_cohort(*find_sites(tmp_path / "sites"), chosen)
    assert cohort.stays["label"].to_list() == [True, False, None, None]
    assert "2 of its 4 stays were lost to follow-up" in outcome_problem(cohort.labelled(), chosen)


def test_a_stay_of_unknown_length_has_an_outcome_but_no_length():
    events = event_table((1, 0, IN), (1, 60, OUT + "//TIME_UNKNOWN"), (2, 0, IN), (2, 72, OUT))
    assert labels_of(load_study("icu-mortality")).found(events)["label"].to_list() == [False, False]
    lengths = labels_of(load_study("length-of-stay", ["task.observe=24h"])).found(events)
    assert lengths["label"].to_list() == [None, 2.0]


def followed_sites(folder, lost):
    """Two sites of 40 patients. Ten die, and so many of the others are last seen after two days."""
    rows = [(who, hours, code, 80) for who in range(40) for hours, code in ((0, IN), (1, "LOINC/8867-4"))]
    rows += [(who, 100, DEATH) if who < 10 else (who, 48 if who < 10 + lost else 900, "SEEN") for who in range(40)]
    write_sites(folder, [(name, event_table(*rows)) for name in "ab"], "hospital", "A test")
    return find_sites(folder)


@pytest.mark.parametrize(
    ("lost", "settings", "message"),
    [
        (0, [], 'add data_until = "YYYY-MM-DD" .* or followed_until = "CODE"'),
        (5, ["task.followed_until=SEEN"], "5 of its 40 stays were lost to follow-up .* Shorten task.horizon"),
        (0, ["task.followed_until=SEEEN"], "check that patients have SEEEN events"),
        (0, ["task.horizon=discharge"], "30 of its 40 stays have no HOSPITAL_DISCHARGE"),
    ],
)
def test_check_fails_and_simulate_refuses_but_predictions_go_on(tmp_path, lost, settings, message):
    sites, chosen = followed_sites(tmp_path / "sites", lost), study("task.horizon=30d", *settings)
    assert not check_sites(chosen, sites)["passed"]
    with pytest.raises(ClinmmError, match=message):
        simulate(chosen, tmp_path / "sites", tmp_path / "run")
    assert input_problem(load_cohort(sites[0], chosen), chosen) is None


def test_a_tenth_may_be_lost_and_they_are_left_out(tmp_path):
    sites, chosen = followed_sites(tmp_path, 4), study("task.horizon=30d", "task.followed_until=SEEN")
    assert check_sites(chosen, sites)["passed"]
    assert load_cohort(sites[0], chosen).labelled().stays["label"].mean() == 10 / 36


@pytest.mark.slow
def test_the_censored_patients_of_pbcseq_are_not_survivors(real_data, tmp_path):
    first = pl.read_csv(real_data / "pbcseq" / "pbcseq.csv", null_values="NA").unique("id", keep="first")
    rows = [row for who in first["id"] for row in ((who, 0, IN), (who, 0, "LOINC/8867-4", 80))]
    rows += [
        (who, 24 * days, DEATH if status == 2 else "SEEN")
        for who, days, status in first["id", "futime", "status"].rows()
    ]
    write_sites(tmp_path, [("mayo", event_table(*rows))], "hospital", "pbcseq")

    def problem(horizon):
        chosen = study("task.observe=0m", f"task.horizon={horizon}", "task.followed_until=SEEN")
        return outcome_problem(load_cohort(*find_sites(tmp_path), chosen).labelled(), chosen)

    assert "130 of its 312 stays were lost to follow-up" in problem("3652d")
    assert problem("1095d") is None
