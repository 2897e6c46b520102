"""The rules of [cohort], against a plain loop over each patient's records."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from clinmm.data.cohort import find_stays
from clinmm.data.rules import with_rules
from clinmm.data.site import load_cohort, outcome_problem
from clinmm.data.store import SiteFolder
from clinmm.data.tensors import build_inputs
from clinmm.runtime.errors import ClinmmError
from clinmm.study.cohort import NOT_FIRST
from clinmm.study.file import parse_study, study_text
from tests.support import START, event_table, study

FEATURES = (
    'features={age = {modality = "static", codes = ["age"], unit = "a", range = [0, 120], centre = 60, scale = 5}, '
    'cancer = {modality = "codes", codes = ["ICD10CM/C*"]}}'
)
TASK = 'task={index = ["IN", "ER"], observe = "10h", outcome = ["MI", "STROKE"], discharge = "OUT"}'
RULES = [
    'cohort.washout="50h"',
    'cohort.include=[{feature = "age", min = 18}, {codes = ["ICD10CM/E11*"], within = "80h"}]',
    'cohort.exclude=[{codes = ["ICD10CM/C*"]}]',
]


def records(seed, count=60):
    random, rows = np.random.default_rng(seed), []
    for who in range(count):
        rows += [(who, -9000, "MEDS_BIRTH"), *[(who, None, "age", float(random.integers(15, 26)))] * (who % 9 > 0)]
        for start in random.choice([100, 200, 300], random.integers(1, 4), replace=False).tolist():
            rows += [(who, start, str(random.choice(["IN", "ER"]))), *[(who, start + 30, "OUT")] * (who % 7 > 0)]
        for code, most in (("ICD10CM/E119", 9), ("ICD10CM/C50", 2), ("MI", 3), ("STROKE", 3)):
            rows += [(who, 10 * int(hour), code) for hour in random.integers(0, 40, random.integers(most))]
    return rows


def slow_reason(rows, who, start, reasons):
    own = [(hour, code, *value) for patient, hour, code, *value in rows if patient == who]
    now, age = start + 10, next((value[0] for _, code, *value in own if code == "age"), None)
    failed = [
        start - min(hour for hour, code, *_ in own if hour is not None and code != "MEDS_BIRTH") < 50,
        age is None or age < 18,
        not any(code == "ICD10CM/E119" and now - 80 <= hour <= now for hour, code, *_ in own),
        any(code == "ICD10CM/C50" and hour <= now for hour, code, *_ in own),
    ]
    return next((reason for reason, fails in zip(reasons, failed, strict=True) if fails), None)


def site(folder, rows):
    (folder / "data").mkdir(parents=True, exist_ok=True)
    event_table(*rows).write_parquet(folder / "data" / "0.parquet")
    return SiteFolder("a", folder, "hospital")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("stays", ["all", "first"])
def test_each_stay_is_left_out_at_the_first_rule_that_it_fails(seed, stays):
    chosen, rows = study(FEATURES, TASK, *RULES, f"cohort.stays={stays}"), records(seed)
    events, reasons = event_table(*rows), chosen.cohort.reasons(chosen.features)
    found = find_stays(events, chosen.task)
    expected = []
    for who, time, why, label in found.select("subject_id", "index_time", "excluded", "label").rows():
        start = (time - START) / timedelta(hours=1)
        first = min(hour for patient, hour, code, *_ in rows if patient == who and code in ("IN", "ER"))
        outcomes = [hour - start for patient, hour, code, *_ in rows if patient == who and code in ("MI", "STROKE")]
        assert bool(why) == any(0 <= after <= 10 for after in outcomes)
        assert why or label is None or who % 7 == 0 or label == any(10 < after <= 30 for after in outcomes)
        is_later = stays == "first" and start > first
        expected.append(NOT_FIRST if is_later else why or slow_reason(rows, who, start, reasons))
    assert len(found) == sum(code in ("IN", "ER") for _, _, code, *_ in rows)
    assert with_rules(found, events, chosen)["excluded"].to_list() == expected
    assert {*reasons, None} <= set(expected)


def test_a_patient_has_the_step_of_the_flow_that_they_would_have_alone(tmp_path):
    chosen, rows = study(FEATURES, TASK, *RULES), records(0, 40)

    def steps(patients, opted_out=()):
        cohort = load_cohort(site(tmp_path, [row for row in rows if row[0] in patients]), chosen, opted_out)
        assert np.array_equal(cohort.steps, cohort.labelled().steps)
        assert gone not in cohort.without([gone], "opted out").patients
        return dict(zip(cohort.patients, cohort.steps.tolist(), strict=True))

    gone = 9
    together = steps(range(40))
    assert together.keys() == set(range(40))
    assert together[gone] < len(chosen.flow_reasons) == max(together.values())
    assert together == steps(range(1)) | steps(range(1, 9)) | steps(range(9, 40))
    assert steps(range(40), [gone]) == {who: step for who, step in together.items() if who != gone}


def test_an_observation_period_decides_the_washout():
    def period(who, start, end):
        return [(who, start, "OBSERVATION_PERIOD_START"), (who, end, "OBSERVATION_PERIOD_END")]

    rows = [row for who in range(5) for row in ((who, 0, "OLD"), (who, 100, "IN"))]
    rows += [*period(0, 50, 900), *period(1, 51, 900), *period(2, 0, 70), *period(2, 70, 900), *period(3, 0, 70)]
    rows += [*period(4, 0, 60), *period(4, 80, 900)]
    chosen, events = study(FEATURES, TASK, RULES[0]), event_table(*rows)
    kept = with_rules(find_stays(events, chosen.task), events, chosen).filter(pl.col("excluded").is_null())
    assert kept["subject_id"].to_list() == [0, 2]


def test_codes_older_than_the_lookback_are_no_features():
    chosen = study(FEATURES, TASK, 'cohort.lookback="50h"')
    events = event_table(*(row for who in (0, 1) for row in ((who, 100, "IN"), (who, 59 + who, "ICD10CM/C50"))))
    inputs, _ = build_inputs(events, find_stays(events, chosen.task), chosen, None)
    assert inputs.codes.flatten(1).any(1).tolist() == [False, True]


def test_a_code_stands_for_its_descendants_in_the_sites_vocabulary(tmp_path):
    rows = [(who, hour, code) for who in (0, 1) for hour, code in ((100, "IN"), (130, "OUT"))]
    folder = site(tmp_path, [*rows, (1, 5, "SNOMED/42343007")])
    (tmp_path / "metadata").mkdir()
    codes = {"code": ["SNOMED/42343007"], "description": [""], "parent_codes": [["SNOMED/84114007"]]}
    pl.DataFrame(codes).write_parquet(tmp_path / "metadata" / "codes.parquet")
    chosen = study(FEATURES, TASK, 'cohort.include=[{codes = ["SNOMED/84114007"]}]')
    assert load_cohort(folder, chosen).stays["subject_id"].to_list() == [1]


def test_an_empty_cohort_is_explained(tmp_path):
    chosen = study(FEATURES, TASK, 'cohort.include=[{feature = "age", min = 99}]')
    problem = outcome_problem(load_cohort(site(tmp_path, records(0, 9)), chosen).labelled(), chosen)
    assert "no stay is left" in problem
    assert "did not have age of at least 99 years" in problem


def test_rules_and_lists_survive_being_written_out():
    chosen = study(FEATURES, TASK, *RULES)
    again = parse_study(study_text(chosen), "saved")
    assert (again.cohort, again.task) == (chosen.cohort, chosen.task)
    assert f"{again.task.index}" == "IN or ER"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('cohort.include=[{feature = "agee"}]', "no number or flag in"),
        ('cohort.include=[{feature = "cancer", min = 1}]', "is a flag"),
        ('cohort.include=[{feature = "age", min = 9, max = 1}]', "min should not be above max"),
        ('cohort.exclude=[{codes = ["A"], min = 1}]', "go with a feature"),
        ("cohort.exclude=[{}]", "either a feature or codes"),
        ("task.index=[]", "or a list of"),
    ],
)
def test_a_rule_that_cannot_be_meant_is_refused(setting, message):
    with pytest.raises(ClinmmError, match=message):
        study(FEATURES, TASK, setting)
