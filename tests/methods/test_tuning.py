"""How training adapts to its noise: each stay's weight, the penalty and the step size."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from clinmm.methods.dp_sgd.optimiser import Lasso, take_step
from clinmm.methods.dp_sgd.tuning import Tuning
from clinmm.models.network import Network
from clinmm.models.random_inputs import random_network
from clinmm.privacy.clipping import Clipper
from tests.support import TASKS, random_inputs, study

LOGISTIC = "model.name=logistic"


def test_a_gradient_fills_the_clip_with_the_less_likely_label_and_is_unbiased():
    chosen = study(LOGISTIC)
    network = Network(chosen)
    inputs = random_inputs(chosen, 6)[0]
    clipper = Clipper(network, chosen.gradient_clip)
    for stay, risk in enumerate(network(inputs).sigmoid().tolist()):
        own = inputs[stay : stay + 1]
        without, with_ = (clipper.gradient(lambda y=y, x=own: network.losses(x, torch.tensor([y]))) for y in (0.0, 1.0))
        assert max(without.norm(), with_.norm()).item() == pytest.approx(chosen.gradient_clip, rel=1e-4)
        assert (risk * with_ + (1 - risk) * without).norm() < 1e-4


@pytest.mark.parametrize(
    "settings",
    [["privacy.enabled=false"], ["model.direct=false"], ["model.name=mstgca", "model.graph=patients"], TASKS["plan"]],
)
def test_stays_are_weighed_only_where_the_weight_bounds_a_private_gradient(settings):
    assert Network(study()).weighs_stays
    assert not Network(study(*settings)).weighs_stays


def test_the_lasso_spares_the_bias_and_follows_chance_and_noise():
    def lasso(stays, noise, *settings):
        return Tuning(Network(study(LOGISTIC, *settings)), stays, noise).lasso(1.0, np.zeros(0))

    summaries = 9 * 42 + 4
    assert lasso(1000, 0, "privacy.enabled=false").where.tolist() == list(range(summaries))
    assert lasso(1000, 0.01).where.tolist() == list(range(summaries + 10))
    assert lasso(1000, 0.01).strength[summaries:] == pytest.approx(0.007)
    weaker = [lasso(*each).strength[0] for each in ((1000, 0.01), (1000, 0.001), (1000, 0), (100_000, 0))]
    assert weaker == sorted(set(weaker), reverse=True)


@pytest.mark.parametrize("model", ["logistic", "kstamm"])
def test_the_weights_that_are_alike_are_those_on_abnormality(model):
    chosen = study(f"model.name={model}")
    network = Network(chosen)
    weights = torch.zeros_like(network.weights())
    weights[network.sparse_weights.overlapping[network.sparse_weights.alike]] = 1
    network.set_weights(weights)
    inputs = random_inputs(chosen, 1)[0]

    def at(value):
        summaries = torch.ones_like(inputs.summaries)
        summaries[..., :5] = value
        return network(replace(inputs, summaries=summaries)).item()

    assert at(2) == pytest.approx(at(-2))
    assert at(2) - at(1) == pytest.approx(42, rel=1e-4)


def test_weights_that_are_alike_are_pulled_to_their_mean():
    training = study("training.strategy=fedavg", "training.rounds=300", "training.local_steps=1").training
    best = np.array([0.05, 0.06, 0.07, 0.05])
    state = {"weights": np.zeros(4, np.float32)}
    lasso = Lasso(np.arange(4), 0.1, np.zeros(4, np.float32), np.arange(3))
    for number in range(training.rounds):
        take_step(state, training.learning_rate * (best - state["weights"]), number, training, lasso)
    assert state["average"] == pytest.approx([0.06, 0.06, 0.06, 0], abs=1e-4)


def test_noise_shortens_the_steps_and_the_encoders_most():
    network = Network(study())
    encoder = torch.nn.utils.parameters_to_vector(network.encoder.parameters())
    assert torch.equal(network.weights()[: network.encoder_size], encoder)
    slight, heavy = (Tuning(network, 4000, noise).steps(network.study.training).pace for noise in (1e-5, 0.02))
    assert np.allclose(slight[:-1], 1, atol=1e-3)
    assert np.allclose(heavy[: len(encoder)], 0.25 * 0.5**0.5)
    assert heavy[len(encoder) : -1] == pytest.approx(0.5**0.5)
    assert heavy[-1] == 0  # The balance of the paths has no private gradient, so noise alone would move it.


@pytest.mark.parametrize(
    ("size", "noise", "slowed"), [("compact", 0, True), ("compact", 1e-5, False), ("paper", 1e-5, True)]
)
def test_a_wide_layer_takes_shorter_steps_except_in_a_compact_model_under_noise(size, noise, slowed):
    network = Network(study(f"model.size={size}"))
    network.set_weights(torch.tensor(Tuning(network, 4000, noise).steps(network.study.training).pace))
    assert (network.encoder.fuse.weight.max().item() < 0.99) == slowed


@pytest.mark.parametrize(("start", "kept"), [([], False), ([f"training.start={'a' * 64}"], True)])
def test_an_input_weight_with_no_gradient_is_pulled_to_zero_unless_a_saved_model_gave_it(start, kept):
    network = Network(study("privacy.enabled=false", *start))
    before = {name: weight.clone() for name, weight in network.state_dict().items()}
    state, training = {"weights": network.weights().numpy()}, network.study.training
    steps = Tuning(network, 4000, 0).steps(training)
    for number in range(60):
        take_step(state, np.zeros(len(steps.pace)), number, training, Lasso(np.arange(0), 0.0, np.zeros(0)), steps)
    network.set_weights(torch.tensor(state["weights"]))
    assert bool(network.encoder.hidden.read.weight.any()) == kept
    assert torch.equal(network.encoder.fuse.weight, before["encoder.fuse.weight"])


def test_without_privacy_each_path_learns_from_its_own_loss_alone():
    network = random_network(chosen := study("privacy.enabled=false"))
    inputs, labels = random_inputs(chosen, 20)

    def slopes():
        return torch.autograd.grad(network.losses(inputs, labels).sum(), [*network.encoder.parameters()])

    before = slopes()
    network.head.linear.weight.data[:, network.encoder.width :] *= 5
    assert all(map(torch.equal, before, slopes()))
