"""The next-visit study through the commands."""

import json
from statistics import fmean

import polars as pl
import pytest

from clinmm.check import check_sites
from clinmm.data.store import find_sites
from clinmm.drafting import draft_study
from clinmm.predict import evaluate, predict
from clinmm.report.rebuild import rebuild_reports
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from clinmm.study.file import load_study
from tests.support import succeed

SMALL = ["synthetic.sites=2", "synthetic.patients=200", "training.rounds=2", "privacy.epsilon=8"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return simulate(
        load_study("next-visit", SMALL), out=tmp_path_factory.mktemp("visits") / "run", seed=0, compare=True
    )


def test_the_graphs_are_in_each_sites_own_report_and_nowhere_else(run):
    for site, metrics in run.exact.items():
        assert 0 < metrics["graphs"]["families"]["efficiency"] < metrics["graphs"]["diseases"]["efficiency"] <= 1
        assert metrics["graphs"]["patients"]["nodes"] > metrics["patients"]  # Those with one visit too.
        assert "Mean centrality" in (run.folder / "sites" / site / "report.html").read_text()
    shared = [path for path in run.folder.rglob("*.*") if not {"sites", "synthetic-data"} & set(path.parts)]
    assert [path for path in shared if b"centrality" in path.read_bytes().lower()] == []
    page = (run.folder / "report.html").read_text()
    assert "Baseline recall at 20" in page
    assert "New and recurring codes" in page
    assert len(rebuild_reports(run.folder)) == 4
    assert run.comparison["models"]["logistic"]["mean"]["recall_at_10"]["estimate"] > 0.3


def test_predictions_list_the_codes_that_evaluate_counts(run, tmp_path):
    site = run.folder / "synthetic-data/synthetic-general"
    predict(run.folder, site, tmp_path / "next.csv")
    table = pl.read_csv(tmp_path / "next.csv", try_parse_dates=True)
    assert table.columns[:6] == ["subject_id", "prediction_time", "risk", "code_1", "probability_1", "new_1"]
    events = pl.concat(find_sites(site)[0].shards()).filter(pl.col("code").str.starts_with("ICD"))
    visits = {key: dict(own.group_by("time").agg("code").rows()) for (key,), own in events.group_by("subject_id")}
    recalls = []
    for row in table.rows(named=True):
        own, now = visits[row["subject_id"]], row["prediction_time"]
        earlier = {code for time, codes in own.items() if time <= now for code in codes}
        assert [row[f"new_{n}"] for n in range(1, 21)] == [row[f"code_{n}"] not in earlier for n in range(1, 21)]
        assert 1 > row["risk"] == row["probability_1"] >= row["probability_2"] >= row["probability_20"] > 0
        if later := [time for time in own if time > now]:
            recalls.append(fmean(code in {row[f"code_{n}"] for n in range(1, 11)} for code in own[min(later)]))
    (metrics,) = evaluate(run.folder, site, tmp_path / "metrics")["sites"].values()
    assert (metrics["stays"], metrics["recall_at_10"]["estimate"]) == (len(recalls), pytest.approx(fmean(recalls)))
    with pytest.raises(ClinmmError, match="Leave out --explain"):
        predict(run.folder, site, tmp_path / "again.csv", explain=tmp_path / "pages.html")


def test_a_check_names_diagnoses_that_the_task_misses(run):
    def findings(*settings):
        found = check_sites(load_study("next-visit", settings), find_sites(run.folder / "synthetic-data")[:1])
        return " ".join(each["text"] for each in found["findings"])

    with pytest.raises(ClinmmError, match="Leave out --from"):
        draft_study(run.folder / "synthetic-data", "draft", "next-visit")
    assert findings() == ""
    assert "ICD diagnoses are none of the task's codes: ICD10CM/" in findings('task.visits.codes=["ICD10CM/I00-I99"]')
    assert "No stay is left" in findings('task.visits.codes=["ICD9CM/001-999"]')


@pytest.mark.slow
def test_the_network_gives_the_same_model(run, tmp_path):
    settings = [part for setting in SMALL for part in ("--set", setting)]
    assert "Gain at 10" in succeed(
        "simulate", "next-visit", *settings, "--network", "--seed", 0, "--out", tmp_path / "r"
    )
    here, there = ((folder / "model/model.safetensors").read_bytes() for folder in (run.folder, tmp_path / "r"))
    assert here == there


@pytest.mark.slow
def test_the_diabetes_table_beats_the_baseline(real_data, tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath / "benchmarks")
    from next_visit import NO_DP, STUDY, diabetes_sites

    sites, settings = diabetes_sites(tmp_path, for_settings=True), ["--set", NO_DP, "--set", "training.rounds=30"]
    succeed("simulate", STUDY, "--data", sites, *settings, "--seed", 0, "--out", tmp_path / "run")
    gains = [json.loads(path.read_text())["gain_at_10"] for path in tmp_path.glob("run/sites/*/metrics.json")]
    assert len(gains) == 3
    assert all(gain["low"] > 0 for gain in gains)
