import json
import shutil
from statistics import fmean

import numpy as np
import pytest
import torch

from clinmm.models.network import Network
from clinmm.models.saved import load_model
from clinmm.models.start import starting_weights, with_start
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from clinmm.simulate.pretraining import pretrain
from tests.support import TASKS, study, succeed

BRIEF = ("model.name=logistic", "training.rounds=2", "privacy.epsilon=1")


@pytest.fixture(scope="module")
def apart(sites, tmp_path_factory):
    """A model of one hospital, and a folder with the other three."""
    folder = tmp_path_factory.mktemp("pretraining")
    shutil.copytree(sites, folder / "others")
    (folder / "others/synthetic-teaching").rename(folder / "open")
    said = succeed("pretrain", "demo", folder / "open", "--out", folder / "model", "--set", BRIEF[0], "--seed", 0)
    assert "no privacy" in said
    return folder / "model", folder / "others"


@pytest.mark.slow
def test_a_private_study_gains_from_a_start_and_says_so(apart, tmp_path):
    model, others = apart
    cold = simulate(study(*BRIEF), others, tmp_path / "cold", seed=0)
    warm = simulate(study(*BRIEF), others, tmp_path / "warm", seed=0, start_from=model)
    before, after = (fmean(site["auroc"]["estimate"] for site in run.exact.values()) for run in (cold, warm))
    assert after > before + 0.05
    assert load_model(warm.folder).study.training.start == load_model(model).hash
    assert "open" in load_model(warm.folder).trained_at
    assert "Epsilon excludes its data" in (warm.folder / "report.html").read_text()
    assert warm.results["privacy"] == cold.results["privacy"]
    assert json.loads((model / "model.json").read_text())["privacy"] is None


@pytest.mark.slow
def test_a_start_gives_the_same_model_over_the_network(apart, tmp_path):
    model, others = apart
    settings = [part for setting in BRIEF for part in ("--set", setting)]
    for name, how in (("here", []), ("there", ["--network"])):
        succeed(
            "simulate", "--data", others, "--out", tmp_path / name, "--seed", 0, "--start-from", model, *settings, *how
        )
    assert load_model(tmp_path / "here").hash == load_model(tmp_path / "there").hash
    assert load_model(tmp_path / "there").study.training.start


@pytest.mark.parametrize(
    ("settings", "names", "message"),
    [
        ([], ["open", "b"], "holds data from open, so no fold could hold that site out"),
        (["model.name=kstamm"], "ab", "differ in model.name"),
        (["model.steps=3", "model.without=labs"], "ab", "differ in model.steps, model.without, features"),
        ([f"training.start={'a' * 64}"], "ab", "starts from the model with the hash aaaaaaaa"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(apart, settings, names, message):
    with pytest.raises(ClinmmError, match=message):
        with_start(study(*BRIEF, *settings), load_model(apart[0]), names)


def test_a_study_that_names_its_start_does_not_run_without_it():
    with pytest.raises(ClinmmError, match="--start-from"):
        with_start(study(f"training.start={'a' * 64}"), None, "ab")


def test_another_kind_of_task_takes_the_encoder_and_a_new_head(sites, tmp_path):
    start = pretrain(study("training.rounds=1"), sites / "synthetic-general", tmp_path / "model")
    assert np.array_equal(starting_weights(study("task.outcome=OTHER"), 0.5, 0, start), start.network.weights())
    network = Network(other := study(*TASKS["multiclass"]))
    network.set_weights(torch.tensor(starting_weights(other, [0.5, 0.3, 0.2], 0, start)))
    assert all(map(torch.equal, network.encoder.parameters(), start.network.encoder.parameters()))
    assert not network.head.linear.weight.any()
