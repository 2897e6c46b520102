import json

import numpy as np
import pytest
from typer.testing import CliRunner

import clinmm
from clinmm.cli import app
from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.evaluation.metrics import metrics_of
from clinmm.planning.forecast import SiteSize, forecast, hopeless, too_small
from clinmm.planning.plan import Plan, make_plan
from clinmm.planning.sizes import given_sizes, size_at, size_of
from clinmm.runtime.errors import ClinmmError
from clinmm_server.coordinator import StudyStoppedError
from tests.support import TASKS, federation, study


def widths(found, measure, site):
    return {
        each["epsilon"]: each["width"] for each in found["widths"] if (each["measure"], each["site"]) == (measure, site)
    }


@pytest.mark.parametrize("task", TASKS)
def test_every_task_has_a_forecast_that_narrows_with_epsilon_and_names_the_first_that_meets_its_rule(task):
    chosen = study(*TASKS[task])
    found = forecast(chosen, given_sizes(chosen, "abc", [3000], 0.2))
    json.dumps(found, allow_nan=False)
    own, pooled = (widths(found, metrics_of(chosen).headline.key, site) for site in ("a", None))
    for each in (own, pooled):
        given = [width for width in each.values() if width]
        assert len(given) >= 6
        assert given == sorted(given, reverse=True)
    assert found["enough"] == min(epsilon for epsilon in own if epsilon and (own[epsilon] or np.inf) <= 2 * own[None])


def test_with_no_folds_the_forecast_is_for_validators_which_spend_all_on_their_results():
    usual, validating = (
        widths(forecast(chosen, given_sizes(chosen, "abc", [1000], 0.1)), "auroc", "a")
        for chosen in (study(), study("evaluation.folds=0"))
    )
    assert validating[1] < 0.7 * usual[1]
    assert validating[None] == usual[None]


def test_sites_with_no_figure_of_their_own_have_a_pooled_one_if_they_are_many():
    def at(sites):
        found = forecast(study(), given_sizes(study(), list(map(str, range(sites))), [200], 0.09))
        return widths(found, "auroc", "0")[1], widths(found, "auroc", None)[1]

    assert at(3) == (None, None)
    assert at(40)[0] is None
    assert 0.1 < at(40)[1] < 0.4


def test_a_sites_size_is_that_of_its_cohort_with_no_more_stays_than_count(sites):
    folder = find_sites(sites)[0]
    every = load_cohort(folder, study()).labelled().stays
    stays = every.unique("subject_id", keep="first")
    expected = [(~stays["label"]).sum(), stays["label"].sum()]
    assert size_at(study(), folder).counts.sum() == len(stays) < len(every)
    assert size_at(study("task.max_stays=8"), folder).counts.tolist() == [(~every["label"]).sum(), every["label"].sum()]
    capped = size_of(study("task.max_stays=2"), stays[np.arange(len(stays)).repeat(3)])
    assert capped.counts.tolist() == [2 * each for each in expected]
    assert capped.clusters[0] == len(stays)


def test_a_site_is_told_that_it_is_too_small_and_which_epsilon_would_do():
    size = SiteSize(np.array([300.0, 30.0]))
    text, remedy = too_small(study("privacy.epsilon=1"), size)
    assert "too small for epsilon 1" in text
    assert "a privacy.epsilon of 2" in remedy
    assert not too_small(study("privacy.epsilon=2"), size)
    assert not too_small(study("privacy.epsilon=1"), size, validates=True)
    assert not too_small(study("privacy.enabled=false"), size)
    assert "leave it out" in too_small(study(), SiteSize(np.array([40.0, 2.0])))[1]


def test_the_counts_seldom_stop_a_study_that_would_say_something_and_mostly_stop_one_that_would_not():
    plan, random = make_plan(study("privacy.epsilon=1"), "abcd"), np.random.default_rng(0)

    def stopped(*counts):
        draws = np.array(counts) + random.normal(0, plan.queries["count"].noise, (40, 4, 2))
        return np.mean([bool(hopeless(plan, dict(zip("abcd", each, strict=True)))) for each in draws])

    assert stopped(*[[720, 80]] * 4) == 0
    assert stopped([4000, 400], *[[10, 1]] * 3) == 0
    assert stopped(*[[10, 1]] * 4) > 0.7


def test_a_study_whose_results_do_not_come_from_the_counted_sites_or_that_spends_nothing_goes_on():
    empty = {"a": [0, 0], "b": [0, 0]}
    plan = make_plan(study("privacy.epsilon=1"), "ab")
    assert "keeps the rest of its budget" in hopeless(plan, empty)
    assert not hopeless(Plan(plan.study, plan.sites, plan.trainings, plan.queries, ("c",)), empty)
    for setting in ("evaluation.folds=0", "privacy.enabled=false"):
        assert not hopeless(make_plan(study("privacy.epsilon=1", setting), "ab"), empty)


def test_a_hopeless_study_releases_its_counts_and_nothing_more(tmp_path):
    sites = federation(tmp_path, study("model.name=logistic", "privacy.epsilon=0.2"), sizes=(20, 20, 20))
    with pytest.raises(StudyStoppedError, match=r"stopped after its counts.*higher privacy\.epsilon"):
        sites.run()
    assert all(set(ledger.releases(sites.frozen.hash)) - {"approval"} == {"count"} for ledger in sites.ledgers.values())


def test_the_command_and_python_give_one_forecast(sites):
    shown = CliRunner().invoke(app, ["plan", "demo", "--patients", "1200,800,450", "--rate", "0.12"]).output
    plan = clinmm.Study.load("demo").plan(patients=[1200, 800, 450], rate=0.12)
    assert f"Epsilon {plan.enough:g} is the smallest" in shown
    assert f"{plan.forecast.filter(epsilon=3, site='site-2', measure='auroc')['width'].item():.3f}" in shown
    read = clinmm.Study.load("demo").plan(sites).forecast
    assert set(read["site"]) == {None, *(folder.name for folder in find_sites(sites))}
    assert clinmm.Study.load("demo").plan().forecast.is_empty()


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"patients": 500}, "Add rate="),
        ({"patients": 500, "rate": 12}, "between 0 and 1"),
        ({"patients": 500, "rate": float("nan")}, "between 0 and 1"),
        ({"patients": 0, "rate": 0.1}, "from 1 to"),
        ({"patients": "many", "rate": 0.1}, "should be numbers"),
        ({"sites": 3, "patients": [500, 600], "rate": 0.1}, "2 numbers for 3 sites"),
        ({"rate": 0.1}, "Add patients="),
        ({"patients": 500, "rate": 0.1, "auroc": 1}, "from 0.55 to 0.99"),
    ],
)
def test_sizes_that_make_no_sense_are_refused(given, problem):
    with pytest.raises(ClinmmError, match=problem):
        clinmm.Study.load("demo").plan(**given)
