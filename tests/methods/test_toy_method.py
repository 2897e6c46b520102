"""A new method is one module and one registration."""

import pytest

from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from clinmm.study.file import load_study
from clinmm.study.registry import METHODS

TOY = 'training={method = "centroids", gain = 3}'


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(METHODS, "centroids", "tests.methods.toy")


def test_it_runs_through_simulate_under_masks_and_the_studys_epsilon(sites, tmp_path):
    run = simulate(load_study("demo", ["model.name=logistic", TOY]), sites, tmp_path / "run", seed=0, compare=True)
    assert min(metrics["auroc"]["estimate"] for metrics in run.exact.values()) > 0.65
    assert list(run.results["privacy"]["releases"]) == ["count", "means", "evaluation", "characteristics", "approval"]
    assert all(2.9 < spent <= 3 for spent in run.results["privacy"]["spent"].values())
    assert all(training["masked"] and training["rounds_completed"] == 1 for training in run.results["trainings"])
    assert "used centroids" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("setting", "message"),
    [("training.strategy=fedavg", "unknown key training.strategy"), ("training.method=boost", "glm, none, centroids")],
)
def test_its_keys_are_its_own(setting, message):
    with pytest.raises(ClinmmError, match=message):
        load_study("demo", [TOY, setting])
