import json
from hashlib import sha256

import pytest

from clinmm.planning.plan import make_plan, plan_of
from clinmm.planning.trainings import trainings_of
from clinmm.runtime.errors import ClinmmError
from clinmm.study.roster import FrozenStudy
from tests.support import TASKS, study


@pytest.mark.parametrize(
    ("epsilon", "sites", "settings"),
    [
        (8, 4, []),
        (0.1, 2, []),
        (3, 7, ["training.final_rounds=5"]),
        (3, 4, ["evaluation.folds=0"]),
        (1, 20, ["training.sampling_rate=0.01"]),
        (3, 3, ["training.sampling_rate=1", "training.strategy=fedprox"]),
        (50, 4, ["privacy.delta=1e-7", "evaluation.subgroups=true", "task.max_stays=8"]),
    ],
)
def test_every_release_together_uses_the_budget_and_no_more(epsilon, sites, settings):
    plan = make_plan(study(f"privacy.epsilon={epsilon}", *settings), [f"site {n}" for n in range(sites)])
    joined = sum("site 0" in training.sites for training in plan.trainings)
    updates = joined * plan.study.training.rounds - plan.trainings[-1].first_round
    runs = dict.fromkeys(plan.queries, 1) | {"training": updates, "calibration": joined * 3}
    assert runs == {name: query.runs for name, query in plan.queries.items()}
    assert 0.99 * epsilon <= plan.spent("site 0", runs) <= epsilon


def test_each_site_is_held_out_once_and_then_all_train():
    trainings = make_plan(study(), "cab").trainings
    assert [("".join(t.held_out), "".join(t.sites)) for t in trainings] == [
        ("a", "bc"),
        ("b", "ac"),
        ("c", "ab"),
        ("", "abc"),
    ]


def test_the_evaluation_gets_a_fifth_of_the_precision():
    plan = make_plan(study("training.sampling_rate=1"), "abcd")
    precisions = {name: each.runs / each.sigma**2 for name, each in plan.queries.items()}
    expected = {"count": 0.03, "training": 0.72, "calibration": 0.04, "evaluation": 0.18, "characteristics": 0.02}
    expected["approval"] = 0.01
    assert {name: own / sum(precisions.values()) for name, own in precisions.items()} == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.parametrize(
    ("settings", "rounds"),
    [([], 0), (["training.final_rounds=7"], 7), (["training.final_rounds=99"], 40), (["privacy.enabled=false"], 40)],
)
def test_only_a_private_final_training_goes_on_from_the_folds(settings, rounds):
    plan = make_plan(study(*settings), "abc")
    assert [training.rounds_of(plan.query_of(0)) for training in plan.trainings] == [40, 40, 40, rounds]


@pytest.mark.parametrize(
    ("sites", "settings", "folds"),
    [
        (16, ["privacy.epsilon=3"], 6),
        (16, ["privacy.epsilon=1"], 3),
        (6, ["privacy.epsilon=1"], 6),
        (16, ["privacy.epsilon=1", "evaluation.folds=6"], 6),
        (16, ["privacy.epsilon=1", "privacy.enabled=false"], 6),
    ],
)
def test_a_small_budget_is_shared_by_fewer_groups(sites, settings, folds):
    assert len(trainings_of(study(*settings), tuple(map(str, range(sites))))) == folds + 1


def test_with_no_folds_one_training_gets_all_but_the_counts_share():
    plan = make_plan(study("evaluation.folds=0", "evaluation.subgroups=true", "task.max_stays=2"), "abc")
    assert [(training.sites, training.first_round) for training in plan.trainings] == [(tuple("abc"), 0)]
    assert plan.queries.keys() == {"count", "training", "calibration", "characteristics", "approval"}
    assert plan.queries["training"].share + plan.queries["calibration"].share == pytest.approx(0.94)
    with pytest.raises(ClinmmError, match="2 or more, or 0"):
        study("evaluation.folds=1")


def test_every_sensitivity_includes_the_cap_on_stays():
    one, nine = (make_plan(study(f"task.max_stays={cap}"), "abc").queries for cap in (1, 9))
    growth = {name: nine[name].bound / each.bound for name, each in one.items() if name != "approval"}
    assert growth == pytest.approx({"count": 9, "training": 3, "calibration": 9, "evaluation": 9, "characteristics": 1})


def test_a_study_that_an_earlier_version_froze_keeps_its_hash_and_is_not_run():
    roster = [{"name": name, "origin": "hospital", "signing_key": name * 64} for name in "ab"]
    stored = {"study": {"name": "old", "task": {"labels": "died", "observe": "0m"}}, "roster": roster}
    stored |= {"submission": "", "model_hash": None}
    frozen = FrozenStudy.parse(json.dumps(stored))
    assert frozen.hash == sha256(json.dumps(stored, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    with pytest.raises(ClinmmError, match=r"earlier version .* Submit it again"):
        plan_of(frozen)


def test_the_patients_graph_doubles_the_sensitivity():
    plans = [make_plan(study("model.name=mstgca", f"model.graph={g}"), "abc") for g in ("prototypes", "patients")]
    assert [plan.queries["training"].mechanism.sensitivity for plan in plans] == [5.8, 11.6]


@pytest.mark.parametrize("share", [0.77, 0.8])
def test_a_budget_with_nothing_left_for_training_is_refused(share):
    with pytest.raises(ClinmmError, match="leave none of the budget"):
        make_plan(study(*TASKS["multilabel"], "evaluation.subgroups=true", f"privacy.evaluation_share={share}"), "ab")


def test_the_default_clip_grows_with_the_features_and_a_given_one_stays():
    assert [study(*each).privacy.clip for each in ([], ["model.without=labs"], ["privacy.clip=4"])] == [5.8, 4, 4]


@pytest.mark.parametrize(
    ("sites", "settings", "threshold"),
    [
        (2, [], 2),
        (3, [], 2),
        (4, [], 3),
        (3, ["privacy.enabled=false"], 3),
        (6, ["aggregation.colluders=3"], 5),
        (5, ["privacy.noise=shared"], 4),
    ],
)
def test_the_least_number_of_sites_in_a_sum(sites, settings, threshold):
    assert make_plan(study(*settings), "abcdef"[:sites]).trainings[-1].threshold == threshold


@pytest.mark.parametrize(
    ("sites", "settings", "message"),
    [
        ("a", [], "needs from 2 to 100 training sites"),
        ("ab", ["privacy.epsilon=0.001"], "cannot be met.*raise privacy.epsilon"),
        ("ab", ["training.rounds=10000", "training.local_steps=1000"], "Lower training.rounds"),
    ],
)
def test_an_impossible_plan_is_refused(sites, settings, message):
    with pytest.raises(ClinmmError, match=message):
        make_plan(study(*settings), sites)


@pytest.mark.parametrize(
    ("sites", "colluders", "in_a_fold", "in_the_final"), [(3, 0, 1, 2), (4, 0, 2, 3), (4, 3, 1, 1), (50, 0, 24, 33)]
)
def test_shared_noise_allows_for_one_number_of_colluders_in_every_training(sites, colluders, in_a_fold, in_the_final):
    chosen = study("privacy.noise=shared", f"aggregation.colluders={colluders}")
    first, *_, final = trainings_of(chosen, tuple(map(str, range(sites))))
    assert (first.noise_sharers, final.noise_sharers) == (in_a_fold, in_the_final)
