import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import entropy

from clinmm.data import tensors
from clinmm.data.cohort import find_stays
from clinmm.models.bipartite import BINS, Bipartite
from clinmm.models.encoder import ALONE
from clinmm.models.random_inputs import random_network
from clinmm.models.timegraph import divergences_times
from clinmm.predict import Predictor, predict
from clinmm.predict.attribution import attribute
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from tests.support import event_table, random_inputs, score, study

TWO = (
    'features={a = {modality = "vitals", codes = ["A"], range = [-9, 9], centre = 0, scale = 1}, '
    'b = {modality = "labs", codes = ["B"], range = [-9, 9], centre = 0, scale = 1}}',
    'task={index = "IN", observe = "12h", outcome = "OUT", horizon = "1d"}',
    "model.steps=3",
)


def timegraph(*settings):
    return study("model.name=timegraph", *settings)


def inputs_of(chosen, *stays):
    """Each stay is a list of (hour, code, value)."""
    events = event_table(*((who, *row) for who, rows in enumerate(stays) for row in [(0, "IN"), *rows]))
    return tensors.build_inputs(events, find_stays(events, chosen.task), chosen, Path())[0]


def test_the_sparse_graph_equals_a_dense_one_for_each_stay():
    inputs, _ = random_inputs(timegraph(), 4)
    features = inputs.values.shape[2]
    graph, x = Bipartite(inputs, features), torch.randn(4, features, 5, requires_grad=True)
    times, differences, back = [], [], []
    for stay in range(4):
        time, column, value = inputs[stay : stay + 1].measurements.T
        moments, node = time.unique(return_inverse=True)
        edges = torch.zeros(len(moments), features).index_put((node, column.long()), torch.tensor(1.0))
        weights = torch.zeros_like(edges).index_put((node, column.long()), 1 + value / 2)
        times.append(weights @ x[stay] / edges.sum(1, keepdim=True))
        back.append(weights.T @ times[-1].tanh() / edges.sum(0).clamp(min=1)[:, None])
        differences.append(moments[:, None] - moments[[0, (len(moments) - 1) // 2, -1]])
    fast, slow = graph.to_features(graph.to_times(x).tanh()), torch.stack(back)
    assert torch.allclose(graph.to_times(x), torch.cat(times), atol=1e-5)
    assert torch.allclose(fast, slow, atol=1e-5)
    assert torch.equal(graph.time_differences(3), torch.cat(differences))
    assert torch.allclose(*(torch.autograd.grad(each.square().sum(), x)[0] for each in (fast, slow)), atol=1e-4)


def test_the_product_with_the_divergences_equals_the_written_out_matrix():
    p, weights = torch.randn(2, 6, BINS).softmax(-1), torch.randn(2, 6, 4)
    matrix = torch.tensor(entropy(p[:, :, None], p[:, None], axis=-1))
    expected = matrix @ weights / (1 + matrix.mean((1, 2), keepdim=True))
    assert torch.allclose(divergences_times(p, weights), expected, atol=1e-5)


def test_one_value_gives_a_gaussian_and_none_a_uniform_distribution():
    one, none = Bipartite(inputs_of(timegraph(*TWO), [(5, "A", 1.0)]), 2).distributions()[0]
    gaussian = F.softmax(-2 * (torch.linspace(-4, 4, BINS) - 1).square(), 0)
    assert one == pytest.approx(gaussian, abs=0.01)
    assert none == pytest.approx(torch.full([BINS], 1 / BINS))


def test_an_edge_is_shared_between_the_nearest_steps_by_its_own_time():
    graph = Bipartite(inputs_of(timegraph(*TWO), [(0, "A", 1.0), (7, "B", 2.0), (12, "A", 3.0)]), 2)
    assert graph.over_time(3, graph.value)[0][0].T.numpy() == pytest.approx(np.array([[1, 0, 3], [0, 1.5, 0.5]]))


@pytest.mark.parametrize("without", ["nodes", "edges"])
def test_each_branch_hears_what_binning_into_steps_hides(without):
    chosen = timegraph(*TWO, "model.direct=false", f"model.without={without}")
    readings = [(5, 6, 1.0, 1.0), (5, 7, 1.0, 1.0), (5, 6, -1.0, 3.0)]
    inputs = inputs_of(chosen, *([(1, "A", 0.0), (t, "A", x), (u, "A", y), (9, "A", 0.0)] for t, u, x, y in readings))
    assert all(torch.equal(each, each[:1].expand_as(each)) for each in (inputs.values, inputs.summaries[..., :3]))
    first, *others = score(random_network(chosen), inputs)
    assert min(abs(first - other) for other in others) > 1e-5


@pytest.mark.parametrize("part", ["nodes", "edges", "learned_fusion", "multi_head", "deep_graph"])
def test_a_switch_changes_the_output_and_leaves_no_idle_weight(part):
    full, reduced = (random_network(timegraph(f"model.without={each}")).encoder for each in ("[]", part))
    own, (inputs, _) = reduced.state_dict(), random_inputs(timegraph(), 5)
    alike = {name: value for name, value in full.state_dict().items() if name in own and own[name].shape == value.shape}
    reduced.load_state_dict(alike, strict=False)
    output = reduced(inputs)
    assert (output - full(inputs)).abs().max() > 1e-3
    (output * torch.randn_like(output)).sum().backward()
    assert [name for name, weight in reduced.named_parameters() if not weight.grad.abs().max() > 1e-7] == []


def test_both_branches_cannot_be_switched_off():
    with pytest.raises(ClinmmError, match="not both"):
        timegraph("model.without=[nodes,edges]")


def test_a_long_stay_takes_only_its_own_room_and_is_thinned_past_the_limit(monkeypatch):
    monkeypatch.setattr("clinmm.data.tensors.MOST_MEASUREMENTS", 100)
    chosen, short, rare = timegraph(*TWO), [(1, "A", 1.0)], [(0.001, "B", 2.0), (3, "B", 3.0)]
    often = [(minute / 60, "A", minute / 720) for minute in range(1, 721)]
    inputs = inputs_of(chosen, short, often + rare, often[:98] + rare, [])
    assert inputs.measurement_counts.tolist() == [1, 48 + 2, 100, 0]
    assert len(inputs.measurements) == 151
    kept = inputs[1:2].measurements
    assert kept[kept[:, 1] == 0, 0] * 720 == pytest.approx(torch.arange(15, 721, 15), abs=1e-3)
    network = random_network(chosen)
    singly = np.concatenate([score(network, inputs[row : row + 1], alone=True) for row in range(4)])
    assert np.array_equal(score(network, inputs, alone=True), singly)
    assert not len(inputs_of(study(*TWO), short).measurements)


def test_attributions_by_step_are_the_integral_along_the_measurements_themselves(monkeypatch):
    """The slow way builds every input anew from the measurements, so that the direct path follows them too."""
    chosen = timegraph(*TWO)
    rows = [(1, "A", 1.5), (4, "B", -2.0), (4.5, "A", 0.5), (8, "A", -1.0), (11, "A", 2.0)]
    network, inputs = random_network(chosen), inputs_of(chosen, [], rows)
    slopes = torch.zeros(len(rows))
    for share in (torch.arange(100) + 0.5) / 100:
        value = (share * inputs.measurements[:, 2]).requires_grad_()
        own = [value[inputs.measurements[:, 1] == column] for column in (0, 1)]
        summaries = torch.stack([torch.stack([v.mean(), v[0], v[-1], v.min(), v.max()]) for v in own])
        summaries = torch.cat([summaries, inputs.summaries[1, :, 5:]], 1)
        measurements = torch.column_stack([inputs.measurements[:, :2], value])
        varied = replace(inputs[1:], summaries=summaries[None], measurements=measurements)
        slopes += torch.autograd.grad(network(varied).sum(), value)[0] / 100
    a1, b, a2, a3, a4 = (slopes * inputs.measurements[:, 2]).tolist()
    expected = np.array([[a1, a2 + a3, a4], [b, 0, 0]])
    assert attribute(network, inputs, ALONE).by_step[1].T.numpy() == pytest.approx(expected, abs=0.01)
    monkeypatch.setattr("clinmm.predict.attribution.INTEGRATION_POINTS", 1000)  # What is left is not the quadrature's.
    found = attribute(network, inputs, ALONE)
    assert found.by_step[1].T.numpy() == pytest.approx(expected, abs=5e-4)
    assert found.by_step.sum(1) == pytest.approx(found.features, abs=1e-5)
    assert found.rest.abs().max() < 2e-3
    assert not attribute(network, inputs[:1], ALONE).by_step.any()


@pytest.mark.slow
def test_the_pages_show_each_feature_by_step(sites, tmp_path):
    chosen = timegraph("training.rounds=3", "evaluation.folds=2", "model.steps=4")
    model, site = simulate(chosen, sites, tmp_path / "run", seed=0).folder / "model", sites / "synthetic-general"
    predict(model, site, tmp_path / "risk.csv", explain=tmp_path / "pages.html", pages=1)
    predictor, row = Predictor(model), pl.read_csv(tmp_path / "risk.csv")["risk"].arg_max()
    (found,) = predictor.explanations(predictor.read(site), [row])
    measured = [each for each in found.features if each.modality in ("vitals", "labs")]
    totals = {name: sum(shares) for name, shares in found.features_by_step.items()}
    assert totals == pytest.approx({each.name: each.log_odds for each in measured}, abs=1e-5)
    table = (tmp_path / "pages.html").read_text().split("by when each was measured")[1]
    name, cells = re.search(r"<tbody>\s*<tr><th>(\w+)</th>(.*?)</tr>", table).groups()
    shown = [float(cell or 0) for cell in re.findall(r">([^<]*)</td>", cells)]
    assert (name, shown) == (measured[0].name, pytest.approx(found.features_by_step[name], abs=0.006))
