import pytest

from clinmm.errors import ClinmmError
from clinmm.study.plan import make_plan
from tests.support import TASKS, study


@pytest.mark.parametrize(
    ("epsilon", "sites", "settings"),
    [
        (8, 4, []),
        (0.1, 2, []),
        (1, 20, ["training.sampling_rate=0.01"]),
        (3, 3, ["training.sampling_rate=1", "training.strategy=fedprox"]),
        (50, 4, ["privacy.delta=1e-7", "evaluation.subgroups=true"]),
    ],
)
def test_every_release_together_uses_the_budget_and_no_more(epsilon, sites, settings):
    plan = make_plan(study(f"privacy.epsilon={epsilon}", *settings), [f"site {n}" for n in range(sites)])
    rounds = sum(plan.study.training.rounds for training in plan.trainings if "site 0" in training.sites)
    assert 0.99 * epsilon <= plan.spent(1, rounds, 1) <= epsilon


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
    count, training, *evaluations = (m.steps / m.sigma**2 for m in plan.mechanisms(1, plan.rounds_per_site, 1))
    assert sum(evaluations) / (count + training + sum(evaluations)) == pytest.approx(0.2, abs=0.001)


def test_the_patients_graph_doubles_the_sensitivity():
    plans = [make_plan(study("model.name=mstgca", f"model.graph={g}"), "abc") for g in ("prototypes", "patients")]
    assert [plan.update.sensitivity for plan in plans] == [5.8, 11.6]


@pytest.mark.parametrize("share", [0.77, 0.8])
def test_a_budget_with_nothing_left_for_training_is_refused(share):
    with pytest.raises(ClinmmError, match="leave none of the budget"):
        make_plan(study(*TASKS["multilabel"], "evaluation.subgroups=true", f"privacy.evaluation_share={share}"), "ab")


def test_the_default_clip_grows_with_the_features_and_a_given_one_stays():
    assert [study(*each).privacy.clip for each in ([], ["model.without=labs"], ["privacy.clip=4"])] == [5.8, 4, 4]


@pytest.mark.parametrize(
    ("sites", "settings", "threshold"),
    [(2, [], 2), (3, [], 2), (4, [], 3), (3, ["privacy.enabled=false"], 3), (6, ["aggregation.colluders=2"], 5)],
)
def test_the_least_number_of_sites_in_a_sum(sites, settings, threshold):
    assert make_plan(study(*settings), "abcdef"[:sites]).trainings[-1].threshold == threshold


@pytest.mark.parametrize(
    ("sites", "settings", "message"),
    [
        ("a", [], "one can be held out"),
        ("ab", ["privacy.epsilon=0.001"], "cannot be met.*raise privacy.epsilon"),
        ("ab", ["training.rounds=10000", "training.local_steps=1000"], "Lower training.rounds"),
        ("abcd", ["aggregation.colluders=2"], "lower it to 1"),
    ],
)
def test_an_impossible_plan_is_refused(sites, settings, message):
    with pytest.raises(ClinmmError, match=message):
        make_plan(study(*settings), sites)
