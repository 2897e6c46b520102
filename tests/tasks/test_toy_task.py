"""A new kind of task is one module and one registration, and every command then serves it."""

import polars as pl
import pytest

from clinmm.check import check_sites
from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.predict import evaluate, predict
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from clinmm.study.file import commented_tables, load_study
from clinmm.study.registry import TASKS

TOY = [
    "privacy.epsilon=8",
    "task.kind=toy",
    "task.per=7d",
    "model.name=logistic",
    "training.rounds=20",
    "evaluation.folds=2",
]


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(TASKS, "toy", "tests.tasks.toy")


def test_its_keys_are_checked_and_drafted_like_any_others():
    assert '\nper = "7d"' in commented_tables(load_study("demo", TOY), {"task": {"per": "7d"}})
    with pytest.raises(ClinmmError, match=r"task\.per is 'long', but should be a length of time"):
        load_study("demo", [*TOY, "task.per=long"])
    with pytest.raises(ClinmmError, match=r'task\.per\. It needs kind = "toy"'):
        load_study("demo", ["task.per=7d"])


def test_it_is_checked_simulated_and_reported_and_its_model_predicts(sites, tmp_path):
    chosen, folders = load_study("demo", TOY), find_sites(sites)
    assert check_sites(chosen, folders[:1])["passed"]

    run = simulate(chosen, sites, tmp_path / "run", seed=0, compare=True)
    report = (run.folder / "report.html").read_text(encoding="utf-8")
    assert "the hazard of death" in report
    assert "The error at each site." in report
    for site, released in run.results["held_out"].items():
        assert released["brier"]["estimate"] == pytest.approx(run.exact[site]["brier"]["estimate"], abs=0.05)

    site = folders[0]
    table, _ = predict(run.folder, site.path, tmp_path / "risk.csv", explain=tmp_path / "pages.html", pages=1)
    stays = load_cohort(site, chosen).stays.with_columns(hazard=table["hazard"])
    hazards = dict(stays.group_by("event").agg(pl.col("hazard").median()).iter_rows())
    assert hazards[True] > 1.5 * hazards[False]
    assert "What moved the risk" in (tmp_path / "pages.html").read_text(encoding="utf-8")

    validated = evaluate(run.folder, site.path, tmp_path / "validated")
    assert validated["sites"][site.name]["stays"] == stays["label"].count()
