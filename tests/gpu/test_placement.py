"""Every model, task and command keeps its tensors on the right device. Where there is no GPU, one is pretended."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from clinmm.evaluation.metrics import metrics_of
from clinmm.models.probes import looped_clipped_sum
from clinmm.models.random_inputs import random_network
from clinmm.models.scoring import among, at_step, run
from clinmm.models.self_test import first_problem
from clinmm.planning.plan import make_plan
from clinmm.predict import evaluate, predict
from clinmm.predict.attribution import attribute
from clinmm.pretrained import images, notes
from clinmm.privacy.accounting import Mechanism
from clinmm.privacy.clipping import Clipper
from clinmm.privacy.noise import PrivateOptimizer
from clinmm.privacy.randomness import Randomness
from clinmm.runtime.compute import deterministic, device, map_chunks
from clinmm.simulate import simulate
from clinmm.simulate.in_process import _processes_for
from clinmm.simulate.pretraining import pretrain
from clinmm.study.file import load_study
from clinmm.study.roster import numbered_sites
from tests.gpu.pretend import pretended_gpu
from tests.pretrained.tiny import picture, saved, write_bert, write_densenet
from tests.privacy.test_sensitivity import BY_SEX_AND_AGE
from tests.support import EVERY_MODALITY, MODELS, TASKS, OpenSite, random_inputs, study

CASES = [(model, "binary") for model in MODELS] + [("logistic", task) for task in TASKS if task != "binary"]
CASES += [("dhg4dp", "next-visit"), ("mskt", "trajectory"), ("timegraph", "trajectory"), ("mstgca-patients", "plan")]


@pytest.fixture(autouse=True)
def _gpu():
    with nullcontext() if torch.cuda.is_available() else pretended_gpu():
        yield


def small(model, task, *settings):
    return study(*MODELS[model], *EVERY_MODALITY, "model.steps=3", *TASKS[task], *BY_SEX_AND_AGE, *settings)


def test_tensors_on_two_devices_are_refused():
    here, there = torch.ones(2), torch.ones(2).to(device())
    for mistake in (lambda: here * (2 * there), lambda: here[there.long()], there.numpy):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()
    assert (here + there[here.long()].cpu()).tolist() == [2, 2]


@pytest.mark.parametrize(("model", "task"), CASES)
def test_every_query_and_a_step_without_privacy(model, task):
    for private in ("true", "false"):
        plan = make_plan(small(model, task, f"privacy.enabled={private}", "training.sampling_rate=1"), "abc")
        site, weights = OpenSite(plan, *random_inputs(plan.study, 6)), random_network(plan.study).weights().numpy()
        site.network.chunk_size = 8
        first, second = (site.update(weights, 6.0, Randomness.seeded(0, "")) for _ in range(2))
        assert first.any()
        assert np.array_equal(first, second)
        for name in plan.queries.keys() - {"training", "approval"} if plan.private else ():
            assert site.exact(name, weights, Randomness()).any(), name


@pytest.mark.parametrize(("model", "task"), CASES)
def test_predictions_and_explanations(model, task):
    chosen = small(model, task)
    network, (inputs, _) = random_network(chosen), random_inputs(chosen, 4)
    mode = among(network, inputs)
    found = run(network, inputs, mode, passes=2)
    assert np.isfinite(found.passes).all()
    assert not len(run(network, inputs[:0], None).outputs)
    if metrics_of(chosen).explains:
        assert np.allclose(at_step(network, inputs, 2, mode), found.outputs, atol=1e-4)
        assert attribute(network, inputs[:1], mode).features.numpy().any()
        with deterministic():
            attended = network.encoder.attention(inputs.to(device()), mode)
        assert attended is None or attended.by_step.cpu().isfinite().all()


def test_the_commands(tmp_path):
    settings = ["model.steps=2", "training.rounds=2", "synthetic.sites=2", "synthetic.patients=60"]
    chosen = load_study("hematoma", settings)
    folder = simulate(chosen, out=tmp_path / "run", seed=0, compare=True).folder
    first, second = sorted((folder / "synthetic-data").glob("synthetic-*"))
    table, _ = predict(folder, first, tmp_path / "risk.csv", explain=tmp_path / "why.html", pages=1)
    assert table["risk"].is_between(0, 1).all()
    assert list(evaluate(folder, first, tmp_path / "metrics")["sites"]) == [first.name]
    assert pretrain(chosen, second, tmp_path / "start", seed=0).trained_at == [second.name]


def test_the_self_test():
    assert first_problem(small("logistic", "binary")) is None


def test_pretrained_encoders(tmp_path):
    note = notes.bert(write_bert(tmp_path / "bert"))
    image = images.densenet(write_densenet(tmp_path / "densenet"), 32)
    for read, content in ((note, b"no fever"), (image, saved(picture()))):
        assert np.array_equal(*map_chunks(read, [content] * 2))
        with deterministic():
            assert len(read.shares(content, read(content)))


@pytest.mark.parametrize("model", ["mstgca-prototypes", "dhg4dp"])
def test_the_clipped_sum_equals_a_loop_over_the_finite_patients(model):
    chosen = small(model, "binary")
    network = random_network(chosen).to(device())
    inputs, labels = (part.to(device()) for part in random_inputs(chosen, 4))
    inputs.summaries[3] = torch.nan
    fast = Clipper(network, 0.1).clipped_sum(lambda: network.losses(inputs, labels), 4)
    with deterministic():
        slow = looped_clipped_sum(network, lambda rows: network.losses(inputs[rows], labels[rows]), 3, 0.1)
    assert (fast - slow).norm() < 1e-4 * slow.norm()


def test_the_noise_is_that_of_a_cpu():
    def noised(place):
        parameter = torch.nn.Parameter(torch.zeros(300, 1000, dtype=torch.float64, device=place))
        parameter.grad = torch.ones_like(parameter)
        PrivateOptimizer(torch.optim.SGD([parameter], 1.0), Mechanism(1.5, 4.0), 1.0, Randomness.seeded(0, "")).step()
        return parameter.detach().cpu()

    assert torch.equal(noised(device()), noised(torch.device("cpu")))


def test_a_simulation_does_not_fork_since_cuda_cannot():
    assert _processes_for(make_plan(load_study("demo"), numbered_sites(50))) == 0


def test_the_callers_own_settings_hold_again_when_the_last_thread_is_done(monkeypatch):
    def settings(_=None):
        cudnn = torch.backends.cudnn
        return torch.are_deterministic_algorithms_enabled(), cudnn.benchmark, cudnn.conv.fp32_precision

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with deterministic():
        assert [*map_chunks(settings, [0]), settings()] == [(True, False, "ieee")] * 2
    assert settings() == (False, True, "tf32")
    assert torch.backends.cudnn.allow_tf32
