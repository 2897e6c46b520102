import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal, norm
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern

from clinmm.evaluation.scoring import disturbed
from clinmm.models.inputs import SUMMARIES
from clinmm.models.mskt import KERNELS, MultiScaleKernels, kernel_matrix
from clinmm.models.random_inputs import random_network
from clinmm.tasks.trajectory import process
from clinmm.tasks.trajectory.forecast import PROCESS
from tests.support import MODELS, TASKS, random_inputs, study

REFERENCES = {
    "linear": 1 / 0.7**2 * DotProduct(0),
    "polynomial": (0.5 / 0.7**2 * DotProduct(0.7)) ** 3,
    "rbf": RBF(0.7),
    "matern": Matern(0.7, nu=1.5),
}


def drawn(stays, times, spread=1.0):
    random = torch.Generator().manual_seed(times)
    parameters = spread * torch.randn(stays, process.PARAMETERS, generator=random)
    return parameters, torch.rand(stays, times, generator=random).sort().values


@pytest.mark.parametrize("name", REFERENCES)
def test_the_kernels_are_scikit_learns(name):
    x = torch.tensor(np.random.default_rng(0).normal(0, 0.3, (1, 5, 4)))
    assert kernel_matrix(name, x, torch.tensor(0.7))[0].numpy() == pytest.approx(REFERENCES[name](x[0]), abs=1e-4)


def test_the_kernels_start_unlike_each_other_and_with_no_fading_are_the_plain_ones():
    torch.manual_seed(0)
    x = torch.randn(50, 1, 16) + 0.2 * torch.randn(50, 12, 16).cumsum(1)  # A stay's steps are much alike.
    kernels = MultiScaleKernels(list(KERNELS), 12, 16).requires_grad_(False)

    def likeness():
        return kernels.matrices(x).movedim(2, 0).flatten(1).corrcoef()[*torch.triu_indices(4, 4, 1)]

    at_first = likeness()
    kernels.fading.weight.zero_(), kernels.scales.weight.zero_()
    assert at_first.mean() < 0.8 < 0.95 < likeness().mean()
    unit = torch.nn.functional.layer_norm(x, [16], eps=1e-2) / 4
    assert torch.equal(kernels.matrices(x)[:, :, 2], kernel_matrix("rbf", unit, torch.tensor(1.0)))


@given(st.lists(st.floats(-1e30, 1e30), min_size=8, max_size=8), st.lists(st.floats(0, 1), min_size=1, max_size=16))
def test_any_parameters_give_a_covariance_and_a_probability(parameters, times):
    mean, covariance = process.moments(torch.tensor([parameters]), torch.tensor([times]))
    assert torch.linalg.eigvalsh(covariance).min() > 0
    assert 0 <= process.crossing(mean, covariance, torch.ones(1)) <= 1


def test_the_loss_is_the_likelihood_of_the_filled_places():
    parameters, times = drawn(4, 6)
    times[1, 3:], times[2, 1:] = 0, 0
    changes = torch.tensor(np.random.default_rng(0).normal(size=(4, 6)))
    for stay, found in enumerate(process.negative_log_likelihood(parameters, times, changes)):
        real = times[stay] > 0
        mean, covariance = (x[0].numpy() for x in process.moments(parameters[[stay]], times[[stay]][:, real]))
        joint = multivariate_normal(mean, covariance).logpdf(changes[stay, real])
        marginal = norm(mean, covariance.diagonal() ** 0.5).logpdf(changes[stay, real]).sum()
        assert found == pytest.approx(-(joint + marginal) / 2 / int(real.sum()))


@pytest.mark.parametrize("count", [1, 3, 16])
def test_the_chance_of_crossing_is_that_of_sampled_courses(count):
    mean, covariance = process.moments(*drawn(12, count, 0.6))
    thresholds, random = torch.linspace(-0.2, 1.5, 12), np.random.default_rng(0)
    sampled = [
        (random.multivariate_normal(*each, 50_000).max(1) >= threshold).mean()
        for *each, threshold in zip(mean.numpy(), covariance.numpy(), thresholds.tolist(), strict=True)
    ]
    assert process.crossing(mean, covariance, thresholds).numpy() == pytest.approx(sampled, abs=0.012)


def test_either_rise_is_an_expansion():
    forecast = random_network(
        study(*TASKS["trajectory"], "features.labs1.range=[0.1, 9]", "task.trajectory.relative_rise=0.5")
    ).head.forecast
    latest = forecast.normalised(torch.tensor([1.0, 3.0, 6.0]))
    assert forecast.value(forecast.threshold(latest)).tolist() == pytest.approx([1.5, 4.5, 7.5])


@pytest.mark.parametrize("stationary", [False, True])
def test_a_stationary_covariance_depends_on_the_gap_alone(stationary):
    chosen = study(*MODELS["mskt"], *TASKS["trajectory"], *["model.without=non_stationary"] * stationary)
    outputs = random_network(chosen)(random_inputs(chosen, 3)[0]).detach()
    early, late = (
        process.moments(outputs[:, PROCESS], torch.tensor([[0.1, 0.3]] * 3) + shift)[1] for shift in (0, 0.5)
    )
    assert torch.allclose(early, late, atol=1e-6) == stationary


def test_a_rise_runs_from_the_latest_measurement_and_dropout_moves_it_as_the_encoding_would():
    chosen = study(*TASKS["trajectory"], "task.observe=24h", "task.horizon=48h")
    head, inputs = (
        random_network(chosen).head.cpu().requires_grad_(False),
        random_inputs(chosen, 2)[0][torch.tensor([0, 0])],
    )
    inputs.summaries[:, head.column, SUMMARIES.index("latest")] = torch.tensor([1, 0.5])  # Now, and 12 hours before.
    head.lag.weight.fill_(1)
    encoded, change = torch.randn(2, 1, head.linear.in_features).expand(-1, 2, -1)
    outputs = head(encoded, inputs)
    fresh, stale = process.moments(outputs[:, PROCESS], torch.tensor([[0.0, 1.0]] * 2))[0]
    rise = float(fresh[1] - fresh[0])
    assert (stale - fresh[0]).tolist() == pytest.approx([rise * 0.25**0.5, rise * 1.25**0.5], abs=1e-5)
    varied = head.reported(outputs, inputs, change[:, None])[1][:, 0]
    assert torch.allclose(varied, head(encoded + change, inputs), atol=1e-5)


def test_the_risk_is_fitted_to_the_measured_expansions_and_leaves_the_forecasts_alone():
    head = random_network(chosen := study(*TASKS["trajectory"], "privacy.clip=0.5")).head
    labels = random_inputs(chosen, 6)[1]
    outputs = torch.column_stack([torch.zeros(6), drawn(6, 1, 0.3)[0], torch.tensor([[-1.0, 0.2]] * 6)])

    def gradient(expanded):
        labels[:, 0], varied = expanded, outputs.clone().requires_grad_()
        return torch.autograd.grad(head.loss(varied, labels).sum(), varied)[0]

    without, with_ = gradient(0), gradient(1)
    assert torch.equal(without[:, PROCESS], with_[:, PROCESS])
    # A stay whose gradient is clipped to half has twice the weight.
    weights, sizes = without[:, -2] - with_[:, -2], without[:, PROCESS].norm(dim=1)
    assert weights[sizes.argmax()] > 1.5 * weights[sizes.argmin()]
    # The intercept is at rest where the chance of an expansion is the risk that `predict` gives.
    resting = without[:, -2] / weights
    assert resting.tolist() == pytest.approx(head.forecast.risk(outputs).tolist(), abs=1e-6)


def test_noise_falls_on_what_was_measured_and_is_the_stays_own():
    inputs = random_inputs(study(*MODELS["timegraph"]), 200)[0]
    noisy = disturbed(inputs, 0.1)
    change, inside = noisy.values - inputs.values, inputs.values.abs() < 3.5
    assert change[inputs.seen & inside].std() == pytest.approx(0.1, rel=0.03)
    assert not change[inputs.seen.cumsum(1) == 0].any()
    latest = (noisy.summaries - inputs.summaries)[..., 2]
    kept = inside[:, -1] & (inputs.summaries[..., 2].abs() < 3.5)
    assert torch.allclose(latest[kept], change[:, -1][kept], atol=1e-5)
    assert torch.allclose(noisy.measurements[:, 2], noisy.values[inputs.seen])
    assert torch.equal(disturbed(inputs[5:9], 0.1).values, noisy.values[5:9])


def test_the_rival_in_the_benchmark_is_an_exact_process_when_every_input_induces():
    from sparse_gp import SparseGP

    random = np.random.default_rng(0)
    x, y, new = (torch.tensor(random.normal(size=shape)) for shape in ((20, 3), 20, (5, 3)))
    model = SparseGP(x, relevance=True).requires_grad_(False)
    prior = model.kernel(x, x) + model.sizes[-1].exp() * torch.eye(20)
    assert model.bound(x, y, torch.ones_like(y)) == pytest.approx(multivariate_normal(cov=prior).logpdf(y), rel=1e-4)
    (mean, variance), across = model.predict(new), model.kernel(new, x)
    assert torch.allclose(mean, across @ torch.linalg.solve(prior, y), atol=1e-4)
    exact = (model.kernel(new, new) - across @ torch.linalg.solve(prior, across.T)).diag() + math.exp(model.sizes[-1])
    assert torch.allclose(variance, exact, atol=1e-4)
