from collections import Counter
from datetime import timedelta
from itertools import combinations

import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path

from clinmm.data.codes import diagnoses
from clinmm.data.tensors import build_inputs
from clinmm.runtime.errors import ClinmmError
from clinmm.study.vocabulary import MOST_EARLIER, MOST_NEXT, families_of, vocabulary_of
from clinmm.tasks.next_visit.record_graphs import graph_measures
from clinmm.tasks.next_visit.visits import find_visits
from tests.support import START, TASKS, event_table, study

CHOSEN = study(*TASKS["next-visit"])


def codes_in(row):
    return None if row is None else [code for code in row if code]


@pytest.mark.parametrize("seed", range(5))
def test_histories_equal_a_loop_over_each_patients_visits(seed):
    random, rows, expected = np.random.default_rng(seed), [], []
    for patient in random.permutation(12).tolist():
        visits = [sorted(set(random.integers(1, 12, random.integers(7)).tolist())) for _ in range(random.integers(9))]
        for number, codes in enumerate(visits):
            rows += [(patient, 24 * number - random.choice([0.0, 5.0]), f"ICD10CM/I{c - 1:02}9") for c in codes * 2]
            rows += [(patient, 24 * number, "VISIT"), (patient, 24 * number, "ICD10CM/Z99")]
        coded = [(number, codes) for number, codes in enumerate(visits) if codes]
        for place, (number, _) in enumerate(coded):
            so_far = [codes for _, codes in coded[: place + 1]]
            times = Counter(code for codes in so_far for code in codes)
            last = {code: at for at, codes in enumerate(so_far) for code in codes}
            earlier = [code for *_, code in sorted((-times[code], -last[code], code) for code in times)]
            label = next(([c if c in times else -c for c in codes] for _, codes in coded[place + 1 :]), None)
            latest = ([[]] * 5 + [codes[:4] for codes in so_far])[-5:]
            expected.append((patient, START + timedelta(days=number), label, earlier, latest))
    events = event_table(*rows).sample(fraction=1, shuffle=True, seed=seed)
    stays = find_visits(events, CHOSEN)
    assert set(stays["excluded"]) <= {None, "have none of the task's codes"}
    stays = stays.filter(stays["excluded"].is_null())
    inputs, _ = build_inputs(events, stays, CHOSEN, None)
    columns = [stays[name].to_list() for name in ("subject_id", "prediction_time", "label")]
    found = [
        (patient, time, codes_in(label), codes_in(earlier), list(map(codes_in, visits)))
        for patient, time, label, earlier, visits in zip(
            *columns, inputs.earlier.tolist(), inputs.visits.tolist(), strict=True
        )
    ]
    assert found == sorted(expected, key=lambda each: each[:2])


def test_a_code_recorded_late_joins_its_visit_only_within_the_wait_and_the_dead_get_no_prediction():
    rows = [(0, "VISIT"), (0, "ICD10CM/I00"), (30, "ICD10CM/I01"), (500, "VISIT"), (500, "ICD10CM/I02")]
    events = event_table(*((1, *row) for row in [*rows, (500, "MEDS_DEATH"), (900, "ICD10CM/I03")]))
    first, second = find_visits(events, CHOSEN).rows(named=True)
    assert (codes_in(first["earlier"]), codes_in(first["label"])) == ([1], [-2, -3])
    assert second["excluded"] == "had died by the prediction time"
    first = find_visits(events, study(*TASKS["next-visit"], "task.visits.coded_within=2d")).row(0, named=True)
    assert (codes_in(first["earlier"]), codes_in(first["label"])) == ([1, 2], [-3])
    assert first["prediction_time"] == START + timedelta(days=2)


@pytest.mark.parametrize("rows", [[], [(1, 0, "VISIT")], [(1, 0, "ICD10CM/I10")], [(1, None, "VISIT"), (2, 0, None)]])
def test_records_with_no_coded_visit_give_no_stay_and_no_error(rows):
    events = event_table(*rows)
    stays = find_visits(events, CHOSEN)
    stays = stays.filter(stays["excluded"].is_null())
    assert build_inputs(events, stays, CHOSEN, None)[0].visits.shape == (0, 5, 4)


def test_a_visit_with_hundreds_of_codes_is_cut_at_the_limits():
    chosen = study(*TASKS["next-visit"], 'task.visits.codes=["ICD9CM/001-999"]')
    rows = [(1, hour, code) for hour in (0, 24) for code in ("VISIT", *(f"ICD9CM/{n}" for n in range(100, 400)))]
    first = find_visits(event_table(*rows), chosen).row(0, named=True)
    assert (len(codes_in(first["label"])), len(codes_in(first["earlier"]))) == (MOST_NEXT, MOST_EARLIER)


def test_a_vocabulary_is_read_as_people_write_it():
    found = vocabulary_of(("icd-10/i48 \u2013 i50", "ICD10CM/I50*", "ICD10CM/I50.9", "ICD9CM/V90-E000", "DX//asthma"))
    icd = ["10CM/I48", "10CM/I49", "10CM/I50", "10CM/I509", "9CM/V90", "9CM/V91", "9CM/E000"]
    assert found.patterns == (*(f"ICD{code}*" for code in icd), "DX//asthma")
    assert found.families == (0, 0, 1, 1, 2, 2, 3, 4)
    assert families_of(["ATC/C07AB", "ATC/C07AA", "ATC/C08", "DX//lung//a", "DX//lung//b"]) == (0, 0, 1, 2, 2)
    assert diagnoses("38", "9") + diagnoses("8", "9") == ["ICD9CM/038", "ICD9CM/008"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('task.visits.codes=["ICD10CM/I99-I00"]', "neither an ICD code nor a range"),
        ('task.visits.codes=["ICD10CM/I*"]', "neither an ICD code nor a range"),
        ('task.visits.codes=["ICD10CM/I00-I19"]', "gives 20 codes"),
        ("task.outcome=MEDS_DEATH", "and no labels, outcome"),
        ("task.kind=binary", 'It needs kind = "next-visit"'),
    ],
)
def test_a_mistake_in_the_task_is_named(setting, message):
    with pytest.raises(ClinmmError, match=message):
        study(*TASKS["next-visit"], setting)


@pytest.mark.parametrize(("nodes", "groups", "pairs"), [(1, 1, 1), (30, 25, 50), (150, 200, 450), (90, 4, 120)])
def test_graph_measures_equal_those_of_the_adjacency_matrix(nodes, groups, pairs):
    random = np.random.default_rng(nodes)
    node, group = (
        np.append(np.arange(nodes), random.integers(nodes, size=pairs - nodes)),
        random.integers(groups, size=pairs),
    )
    links = np.zeros((nodes, nodes))
    for each in range(groups):
        for one, other in combinations(set(node[group == each]), 2):
            links[one, other] = links[other, one] = 1
    degrees, distances = links.sum(1).astype(int), shortest_path(links)[~np.eye(nodes, dtype=bool)]
    found = graph_measures(7 * node, -group, nodes, [f"n{number}" for number in range(nodes)])
    assert found["efficiency"] == pytest.approx((1 / distances).sum() / max(len(distances), 1))
    assert found["mean_degree"] == pytest.approx(degrees.mean())
    assert found["distribution"]["shares"] == pytest.approx(
        np.bincount(degrees // found["distribution"]["width"]) / nodes
    )
    assert list(found["central"].values()) == sorted(degrees, reverse=True)[:10]
    assert all(degrees[int(name[1:])] == degree for name, degree in found["central"].items())
    assert graph_measures(node, group, 80)["efficiency"] == pytest.approx(found["efficiency"], abs=0.03)
