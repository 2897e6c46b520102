"""A study with no model, from Python and across real processes."""

import json

import numpy as np
import polars as pl
import pytest

import clinmm
from clinmm.planning.plan import make_plan
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from clinmm.study.file import load_study
from clinmm_server.results import write_results
from tests.support import TASKS, federation, study, succeed

NONE = "model.name=none"
ADULTS = 'cohort.include=[{feature = "age", min = 50}]'


@pytest.mark.parametrize("task", TASKS)
def test_the_whole_budget_goes_to_the_description(task):
    plan = make_plan(study(*TASKS[task], NONE), "abcd")
    assert not plan.trainings
    assert (
        {"flow", "characteristics"}
        <= plan.queries.keys()
        <= {"count", "flow", "characteristics", "outcome", "approval"}
    )
    assert sum(query.share for query in plan.queries.values()) == pytest.approx(1)
    assert 7.9 < plan.spent("a", dict.fromkeys(plan.queries, 1)) <= 8


def test_only_a_study_with_no_model_may_lack_an_outcome():
    task = 'task={index = "ICU_ADMISSION", observe = "24h"}'
    assert study(task, NONE).task.kind == "none"
    with pytest.raises(ClinmmError, match="needs index and outcome"):
        study(task)
    with pytest.raises(ClinmmError, match="a model needs an outcome"):
        study(task, "task.kind=none", "model.name=logistic")


def test_a_table_with_no_label_is_described_as_polars_would():
    random = np.random.default_rng(0)
    columns = {"age": random.integers(20, 90, 600), "sex": random.choice(["male", "female"], 600)}
    table = pl.DataFrame(columns | {"hospital": random.choice(["north", "south"], 600)})
    sites = clinmm.Sites.from_frame(table, site="hospital", one_row_per_patient=True)
    drafted = clinmm.Study.draft(sites)
    assert drafted.model.name == "none"
    rules = {"include": [{"feature": "age", "min": 50}]}
    run = drafted.replace(privacy={"enabled": False}, cohort=rules).simulate(sites)
    kept = table.filter(pl.col("age") >= 50)
    mean = run.table_one.filter(feature="age", figure="mean", site="north")["estimate"].item()
    assert mean == pytest.approx(kept.filter(hospital="north")["age"].mean())
    flow = json.loads((run.folder / "results.json").read_text())["flow"]
    assert np.sum([*flow["counts"].values()], 0).tolist() == [0, 600 - len(kept), len(kept)]
    assert f"{len(kept)} patients at 2 sites" in repr(run)
    assert not (run.folder / "model").exists()
    with pytest.raises(Exception, match="only describes the patients"):
        run.model  # noqa: B018


def test_a_site_with_an_empty_cohort_answers_like_any_other(tmp_path):
    sites = federation(tmp_path, study(NONE, ADULTS), sizes=(500, 500))
    full, empty = sites.sites.values()
    full.load(full.inputs, full.labels, [3] * 500)
    empty.load(empty.inputs[:0], empty.labels[:0], [1] * 500)
    (tmp_path / "run").mkdir()
    results = write_results(tmp_path / "run", sites.run(), seeded=True)
    assert sites.ledgers["a"].releases(sites.frozen.hash) == sites.ledgers["b"].releases(sites.frozen.hash)
    assert results["flow"]["counts"]["b"] == pytest.approx([0, 500, 0, 0], abs=15)
    assert "mean" not in results["table_one"]["age"]["sites"]["b"]
    assert results["outcome"]["sites"]["b"]["rate"] is None
    assert not results["stopped"]


@pytest.mark.slow
def test_real_sites_release_the_same_flow_as_their_own_reports_hold(tmp_path):
    small = ["synthetic.sites=2", "synthetic.patients=200", "privacy.epsilon=20"]
    run = simulate(load_study("demo", [NONE, ADULTS, *small]), out=tmp_path / "run", seed=0, network=True)
    flow = run.results["flow"]
    for site, own in run.exact.items():
        assert own["flow"]["counts"][site][1] > 0
        assert flow["counts"][site] == pytest.approx(own["flow"]["counts"][site], abs=5 * flow["noise"][site])
    report = (run.folder / "report.html").read_bytes()
    succeed("report", run.folder)
    assert (run.folder / "report.html").read_bytes() == report
