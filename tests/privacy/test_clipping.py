import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch_geometric.nn import GCNConv

from clinmm.models.layers import Lookup
from clinmm.models.probes import looped_clipped_sum
from clinmm.models.random_inputs import random_network
from clinmm.privacy.clipping import MARGIN, Clipper, UncoveredLayerError, clipped
from clinmm.runtime.compute import device
from tests.support import EVERY_MODALITY, MODELS, TASKS, random_inputs, study


@pytest.mark.parametrize("clip", [0.01, 4.0, 1000.0])
@pytest.mark.parametrize("size", ["compact", "paper"])
@pytest.mark.parametrize("model", ["logistic", "kstamm", "mstgca-prototypes", "timegraph"])
def test_the_clipped_sum_equals_a_loop_over_patients(model, size, clip):
    chosen = study(*MODELS[model], *EVERY_MODALITY, f"model.size={size}")
    network = random_network(chosen).to(device())
    inputs, labels = (part.to(device()) for part in random_inputs(chosen, 7))
    fast = Clipper(network, clip).clipped_sum(lambda: network.losses(inputs, labels), 7)
    slow = looped_clipped_sum(network, lambda rows: network.losses(inputs[rows], labels[rows]), 7, clip)
    assert slow.norm() > 0
    assert (fast - slow).norm() <= 1e-3 * slow.norm()


@pytest.mark.parametrize("clip", [0.01, 1000.0])
def test_so_does_that_of_a_gaussian_process(clip):
    chosen = study(*MODELS["mskt"], *TASKS["trajectory"])
    network = random_network(chosen).to(device())
    inputs, labels = (part.to(device()) for part in random_inputs(chosen, 7))
    fast = Clipper(network, clip).clipped_sum(lambda: network.losses(inputs, labels), 7)
    slow = looped_clipped_sum(network, lambda rows: network.losses(inputs[rows], labels[rows]), 7, clip)
    assert (fast - slow).norm() < 1e-3 * slow.norm()


def test_a_norm_that_cancels_in_float32_still_bounds_the_gradient():
    torch.manual_seed(0)
    layer = nn.Linear(64, 64, bias=False)
    large = 1e5 * torch.randn(20, 1, 64)
    x = torch.cat([large, large + 3 * torch.randn(20, 1, 64)], 1)
    slope = torch.randn(64) * torch.tensor([[1.0], [-1.0]])
    for row in x.split(1):
        total = Clipper(layer, 1.0).clipped_sum(lambda row=row: (layer(row) * slope).sum((1, 2)), 1)
        assert 0 < total.norm() <= 1


@pytest.mark.parametrize(("inputs", "together"), [(2048, 64), (4096, 64), (4099, 64), (600_000, 1)])
def test_many_small_entries_behind_a_few_large_ones_still_count_in_a_norm(inputs, together):
    layer = nn.Linear(inputs, 256 if together > 1 else 1, bias=False).to(device())
    x, slopes = torch.zeros(together, inputs, device=device()), torch.ones(layer.out_features, device=device())
    x[0] = 1
    if together > 1:
        slopes[0] = 1.001 * (2**27 / inputs) ** 0.5
    else:
        x[0, :16] = 2.0**12.01
    total = Clipper(layer, 1.0).clipped_sum(lambda: layer(x) @ slopes, together, together)
    assert total.double().norm().item() == pytest.approx(1 - MARGIN, abs=MARGIN / 5)


def test_a_slope_too_small_to_square_still_bounds_the_gradient():
    layer = nn.Linear(1, 1, bias=False)
    total = Clipper(layer, 1e-6).clipped_sum(lambda: 1e-23 * layer(torch.tensor([[1e19]]))[:, 0], 1)
    assert total.norm() <= 1e-6


@pytest.mark.parametrize("seed", range(4))
def test_a_table_whose_rows_repeat_is_clipped_as_in_a_loop_over_patients(seed):
    torch.manual_seed(seed)
    table, rows, slopes = Lookup(6, 3), torch.randint(6, (9, 2, 5)), torch.randn(9, 2, 5, 3)

    def losses():
        return (table(rows) * slopes).sum((1, 2, 3)) + table(rows[:, 0, 0]).sum(1)

    each = [torch.autograd.grad(losses()[row], table.weight)[0].flatten() for row in range(9) if row != 4]
    slow = sum(one * min(1, 5 * (1 - MARGIN) / one.norm()) for one in each)
    slopes[4] = torch.nan
    assert torch.allclose(Clipper(table, 5.0).clipped_sum(losses, 9), slow, atol=1e-5)


def test_lower_precision_that_other_code_turned_on_does_not_reach_the_clipper():
    """On a processor with bfloat16, "medium" rounds as coarsely as TF32 would on a GPU, and more."""
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 256), torch.randn(32, 12, 256)
    clipper = Clipper(layer, 1.0)
    exact = clipper.clipped_sum(lambda: layer(x).square().sum((1, 2)), 32)
    torch.set_float32_matmul_precision("medium")
    assert torch.equal(clipper.clipped_sum(lambda: layer(x).square().sum((1, 2)), 32), exact)
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"


@pytest.mark.parametrize("model", ["logistic", "kstamm"])
def test_clipping_reads_no_value_on_the_host(model):
    """A tensor on the meta device has no values, so whatever would wait for a GPU raises."""
    chosen, meta = study(*MODELS[model], *EVERY_MODALITY), torch.device("meta")
    network = random_network(chosen).to(meta)
    inputs, labels = (part.to(meta) for part in random_inputs(chosen, 7))
    clipper = Clipper(network, 1.0)
    total = clipper.clipped_sum(lambda: network.losses(inputs, labels), 7)
    assert total.shape == clipped(total, 1.0).shape == network.weights().shape


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from([1, 2, 7, 12, 42]), *[st.sampled_from([1, 3, 5, 7, 13, 16, 50, 64, 89, 131])] * 2)
def test_a_layer_of_any_shape_gives_a_patient_the_same_bits_wherever_they_stand(steps, inputs, outputs):
    torch.manual_seed(0)
    layer, x, slope = nn.Linear(inputs, outputs), torch.randn(32, steps, inputs), torch.randn(32, steps, outputs)
    clipper, rows = Clipper(layer, 1e9), torch.arange(32)

    def norms(rows):
        parts = clipper._per_patient(lambda: (layer(x[rows]) * slope[rows]).sum((1, 2)), 32)
        return torch.stack([part.squared_norms() for part in parts.values()], 1)

    def losses():
        return (layer(x) * slope).sum((1, 2))

    assert torch.equal(norms(rows.roll(1)), norms(rows).roll(1, 0))
    assert torch.allclose(clipper.clipped_sum(losses, 32), clipper.gradient(losses), atol=1e-3)


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.BatchNorm1d(2, affine=False),
        lambda: nn.EmbeddingBag(3, 2),
        lambda: nn.LSTM(2, 2),
        lambda: nn.MultiheadAttention(2, 1),
        lambda: nn.ParameterList([torch.zeros(2)]),
        lambda: nn.Linear(2, 2).bfloat16(),
        lambda: GCNConv(2, 2, bias=False),
        tied,
    ],
)
def test_a_layer_that_is_not_covered_is_refused(build):
    with pytest.raises(UncoveredLayerError):
        Clipper(nn.Sequential(nn.Linear(2, 2), build()), 1.0)


@pytest.mark.parametrize(
    "losses",
    [
        lambda layer, x: layer(x.flatten(0, 1)).view(4, -1).sum(1),
        lambda layer, x: layer(x).sum(1),
        lambda layer, x: layer(x).mean(),
    ],
    ids=["time folded into the batch", "a loss of shape [B, 1]", "a mean loss"],
)
def test_rows_that_are_not_patients_are_refused(losses):
    layer = nn.Linear(2, 1)
    with pytest.raises(UncoveredLayerError):
        Clipper(layer, 1.0).clipped_sum(lambda: losses(layer, torch.ones(4, 3, 2)), 4)
