import base64
import json
import multiprocessing
import re
import shutil
import sys
from contextlib import closing
from statistics import fmean
from xml.etree import ElementTree

import polars as pl
import pytest

from clinmm.planning.plan import make_plan
from clinmm.predict import evaluate, predict
from clinmm.privacy.ledger import Ledger
from clinmm.runtime.compute import device
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from clinmm.simulate.in_process import _processes_for
from clinmm.simulate.stages import advice_on_time
from clinmm.study.file import load_study
from clinmm.study.roster import numbered_sites
from tests.support import MODELS, study

QUICK = ("model.name=logistic", "training.rounds=3")


@pytest.mark.parametrize(
    "settings",
    [
        *(
            pytest.param(
                [*settings, "privacy.enabled=false", "model.direct=false"],
                marks=[] if name in ("logistic", "kstamm", "mstgca-patients") else pytest.mark.slow,
            )
            for name, settings in MODELS.items()
        ),
        MODELS["kstamm"],
        ["model.name=logistic", "training.strategy=fedavg"],
        ["model.name=logistic", "training.strategy=fedprox"],
    ],
    ids=" ".join,
)
@pytest.mark.slow
def test_every_model_and_strategy_learns(sites, tmp_path, settings):
    run = simulate(study(*settings, "training.rounds=25", "model.steps=3"), sites, tmp_path / "run", seed=0)
    assert fmean(site["auroc"]["estimate"] for site in run.exact.values()) > 0.68
    assert all(training["updates_at_bound"] == training["rounds_skipped"] == 0 for training in run.results["trainings"])


@pytest.mark.slow
def test_a_seed_repeats_a_run_and_nothing_else_does(sites, tmp_path):
    def weights(name, seed):
        run = simulate(study("model.name=mstgca", "training.rounds=2"), sites, tmp_path / name, seed=seed)
        assert ("protects nobody" in (run.folder / "report.html").read_text()) == (seed is not None)
        return (run.folder / "model/model.safetensors").read_bytes()

    first, again, *others = (weights(str(n), seed) for n, seed in enumerate([1, 1, 2, None, None]))
    assert first == again
    assert len({first, *others}) == 4


@pytest.mark.slow
def test_many_sites_run_in_forks_with_the_same_model_and_whole_ledgers(sites, tmp_path, monkeypatch):
    def weights(name):
        run = simulate(study(*QUICK, "evaluation.folds=2"), sites, tmp_path / name, seed=0)
        for site, spent in run.results["privacy"]["spent"].items():
            assert [path.name for path in (run.folder / "sites" / site).glob("ledger*")] == ["ledger.sqlite"]
            with closing(Ledger(run.folder / "sites" / site / "ledger.sqlite")) as ledger:
                assert ledger.spent(run.results["study"]["hash"]) == spent
        return run.exact["synthetic-general"]["auroc"], (run.folder / "model/model.safetensors").read_bytes()

    in_threads = weights("threads")
    monkeypatch.setattr("clinmm.simulate.in_process._MANY_SITES", 2)
    assert weights("forks") == in_threads
    monkeypatch.setattr("clinmm.privacy.sums.stays_in", lambda sample: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        weights("failed")
    assert not multiprocessing.active_children()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["forks", "threads"]


@pytest.mark.parametrize(
    ("settings", "count", "forks"),
    [((), 4, True), ((), 2, False), (QUICK, 4, False), (("model.size=paper",), 4, False), (QUICK, 8, True)],
)
def test_only_many_small_steps_are_worth_forks(settings, count, forks):
    plan = make_plan(load_study("demo", settings), numbered_sites(count))
    assert bool(_processes_for(plan)) == (forks and sys.platform == "linux" and device().type == "cpu")


def test_two_sites_run_and_the_report_says_what_that_means(sites, tmp_path):
    for name in ("synthetic-general", "synthetic-teaching"):
        shutil.copytree(sites / name, tmp_path / "two" / name)
    run = simulate(study(*QUICK), tmp_path / "two", tmp_path / "run")
    assert [training["masked"] for training in run.results["trainings"]] == [False, False, True]
    assert "rest on differential privacy alone" in (run.folder / "report.html").read_text()


def test_with_no_folds_a_sites_own_report_says_that_the_model_has_seen_it(sites, tmp_path):
    chosen = study(*QUICK, "evaluation.folds=0")
    with pytest.raises(ClinmmError, match="A comparison needs held-out sites"):
        simulate(chosen, sites, tmp_path / "run", compare=True)
    run = simulate(chosen, sites, tmp_path / "run")
    assert all(own["seen"] for own in run.exact.values())
    assert "may be flattered" in (run.folder / "sites/synthetic-general/report.html").read_text()
    assert run.results["pooled"]["auroc"] is None


def test_names_stay_text_in_the_report_and_the_spreadsheet(sites, tmp_path):
    names = ["<img src=x onerror=alert(1)>", "=1+1", "$\\frac{$ [b]*", "Łódź 医院"]
    for name, site in zip(names, sorted(sites.iterdir()), strict=True):
        shutil.copytree(site, tmp_path / "sites" / name)
    run = simulate(study(*QUICK, "name=<script>"), tmp_path / "sites", tmp_path / "run", seed=0)
    page = (run.folder / "report.html").read_text()
    assert "<script" not in page
    assert "<img src=x" not in page
    assert not re.search(r"https?:", page)
    forest = ElementTree.fromstring(base64.b64decode(re.search(r"base64,([^\"]+)", page)[1]))
    assert set(names) <= set(forest.itertext())
    predict(run.folder / "model", tmp_path / "sites", tmp_path / "risk.csv")
    assert set(pl.read_csv(tmp_path / "risk.csv")["site"]) == {*names, "'=1+1"} - {"=1+1"}


def test_the_data_cannot_be_replaced_by_the_run(tmp_path):
    run = simulate(study(*QUICK, "synthetic.patients=100"), out=tmp_path / "run")
    with pytest.raises(ClinmmError, match="lies inside"):
        simulate(study(*QUICK), run.folder / "synthetic-data", run.folder, overwrite=True)


@pytest.fixture(scope="module")
def model(sites, tmp_path_factory):
    return simulate(study(*QUICK), sites, tmp_path_factory.mktemp("saved") / "run").folder / "model"


def test_stays_whose_outcome_is_unknown_are_predicted_but_not_evaluated(model, sites, tmp_path):
    shard = shutil.copytree(sites / "synthetic-rural", tmp_path / "site") / "data/0.parquet"
    before, _ = predict(model, tmp_path / "site", tmp_path / "before.csv")
    pl.read_parquet(shard).filter(~pl.col("code").is_in(["MEDS_DEATH", "HOSPITAL_DISCHARGE"])).write_parquet(shard)
    assert predict(model, tmp_path / "site", tmp_path / "after.csv")[0].equals(before)
    with pytest.raises(ClinmmError, match="have no HOSPITAL_DISCHARGE"):
        evaluate(model, tmp_path / "site", tmp_path / "metrics")


@pytest.mark.parametrize("name", ["model.safetensors", "study.toml", "model.json"])
def test_a_damaged_model_is_named(model, sites, tmp_path, name):
    path = shutil.copytree(model, tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ClinmmError, match=f"{name}: .*cut short"):
        predict(tmp_path / "model", sites, tmp_path / "risk.csv")


def test_what_is_shared_holds_no_exact_figure(model):
    shared = "".join(
        (model.parent / name).read_text() for name in ("results.json", "model/model.json", "model/card.txt")
    )
    for path in model.parent.glob("sites/*/metrics.json"):
        assert str(json.loads(path.read_text())["auroc"]["estimate"]) not in shared
    assert not {"stays", "excluded", "impossible_values", "joining", "recalibration"} & set(
        re.findall(r'"(\w+)":(?! "all")', shared)  # The setting cohort.stays is no count.
    )


@pytest.mark.parametrize(("patients", "rate"), [(20_000, None), (30_000, 0.08), (210_000, 0.01), (10**9, 1e-4)])
def test_a_large_study_is_advised_of_a_rate_that_it_can_take(patients, rate):
    advice = advice_on_time(study("training.sampling_rate=0.25"), patients)
    assert (advice and study(re.search(r"--set (\S+),", advice)[1]).training.sampling_rate) == rate


def test_the_advice_comes_before_training(sites, tmp_path, monkeypatch):
    monkeypatch.setattr("clinmm.simulate.stages.AMPLE_STEP", 10)
    said = []
    simulate(study(*QUICK), sites, tmp_path / "run", progress=lambda stage, *_: said.append(stage), advise=said.append)
    assert said[0] == "Reading the sites"
    assert "--set training.sampling_rate=" in said[1]
