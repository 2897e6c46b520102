from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch

from clinmm.models import graph, scoring
from clinmm.models.encoder import Mode
from clinmm.models.kstamm import TimeAwareLSTM
from clinmm.models.layers import Attention, dropout, norm
from clinmm.models.mstgca import SIZES, TemporalAttention
from clinmm.models.random_inputs import emptied, random_network
from clinmm.privacy.randomness import Randomness
from clinmm.study.features import Modality
from tests.support import EVERY_MODALITY, MODELS, random_inputs, score, study


@pytest.fixture(params=MODELS)
def chosen(request):
    return study(*MODELS[request.param], *EVERY_MODALITY, "model.direct=false")


def test_a_prediction_depends_on_neither_the_order_nor_the_size_of_the_batch(chosen):
    network, (inputs, _) = random_network(chosen), random_inputs(chosen, 40)
    whole, order = score(network, inputs), torch.randperm(40)
    network.chunk_size = 3
    assert score(network, inputs[order]) == pytest.approx(whole[order], abs=1e-4)


def test_a_released_score_uses_no_other_patient(chosen):
    network, (inputs, _) = random_network(chosen), random_inputs(chosen, 10)
    singly = np.concatenate([score(network, inputs[row : row + 1]) for row in range(10)])
    assert score(network, inputs, alone=True) == pytest.approx(singly, abs=1e-5)


def idle_weights(module, chosen_graph):
    """Those with no gradient. The prototypes have no features of their own, by which to be compared."""
    idle = {
        name for name, weight in module.named_parameters() if weight.grad is None or not weight.grad.abs().max() > 1e-7
    }
    return {name for name in idle if not ("prototypes" in str(chosen_graph) and "own_features" in name)}


def test_every_weight_learns(chosen):
    network, (inputs, labels) = random_network(chosen), random_inputs(chosen, 30)
    inputs.codes[:10, 3:] = 1  # Codes that emerge and then persist, which random ones seldom do.
    network.losses(inputs, labels, Mode(linked=True)).sum().backward()
    assert not idle_weights(network, chosen.model.graph)


@pytest.mark.parametrize("field", ["summaries", "codes", "static", "notes", "images"])
def test_every_modality_is_heard(chosen, field):
    network, (inputs, _), (others, _) = random_network(chosen), random_inputs(chosen, 9), random_inputs(chosen, 9, 1)
    measured = [field, "values", "measurement_counts", "measurements"]
    changed = {name: getattr(others, name) for name in (measured if field == "summaries" else [field])}
    assert np.abs(score(network, replace(inputs, **changed)) - score(network, inputs)).max() > 1e-3


def test_a_patient_with_no_record_gets_a_risk_and_a_finite_gradient(chosen):
    network, (inputs, labels) = random_network(chosen), random_inputs(chosen, 3)
    empty = emptied(inputs)
    network.losses(empty, labels, Mode(linked=True)).sum().backward()
    assert np.isfinite(score(network, empty)).all()
    assert all(weight.grad.isfinite().all() for weight in network.parameters() if weight.grad is not None)


@pytest.mark.parametrize("modality", get_args(Modality))
@pytest.mark.parametrize("model", MODELS)
def test_a_study_may_have_a_single_modality(model, modality):
    others = ",".join({*get_args(Modality), "knowledge"} - {modality})
    narrow = study(*MODELS[model], *EVERY_MODALITY, "model.direct=false", f"model.without=[{others}]")
    assert {feature.modality for feature in narrow.features.values()} == {modality}
    assert score(random_network(narrow), random_inputs(narrow, 20)[0]).std() > 0


VARIANTS = [
    (model, f"model.without={without}")
    for model, parts in {
        "kstamm": ["[]", "knowledge", "cross_modal", "temporal_attention"],
        "mstgca-prototypes": ["[]", "graph", "dynamic_graph", "cross_modal", "temporal_attention"],
        "mstgca-patients": ["[]", "dynamic_graph"],
        "mskt": ["[]", "kernels", "linear_kernel", "matern_kernel", "temporal_attention"],
    }.items()
    for without in parts
]


def variant(model, without, count=9):
    chosen = study(*MODELS[model], *EVERY_MODALITY, "model.direct=false", without)
    return random_network(chosen).encoder, random_inputs(chosen, count)[0]


@pytest.mark.parametrize(("model", "without"), [pair for pair in VARIANTS if "[]" not in pair[1]])
def test_a_switch_changes_the_output_and_leaves_no_idle_weight(model, without):
    (full, inputs), (reduced, _) = variant(model, "model.without=[]"), variant(model, without)
    reshaped = ("fuse", "kernels", "hidden.read")
    kept = {name: value for name, value in full.state_dict().items() if not name.startswith(reshaped)}
    reduced.load_state_dict(kept, strict=False)
    if hasattr(full, "hidden"):
        for encoder in (full, reduced):  # Else these random weights alone would make the difference.
            encoder.hidden.read.weight.data.zero_()
            encoder.hidden.read.bias.data.fill_(0.1)
    inputs = replace(inputs[torch.arange(18) % 9], patient=torch.arange(18))  # Twins are neighbours at the first step.
    output = reduced(inputs, Mode(linked=True))
    assert (output - full(inputs, Mode(linked=True))).abs().max() > 1e-3
    (output * torch.randn_like(output)).sum().backward()
    assert not idle_weights(reduced, model)


@pytest.mark.parametrize(("model", "without"), [pair for pair in VARIANTS if pair[0].startswith("mstgca")])
def test_each_step_knows_nothing_of_later_steps_and_the_last_is_the_output(model, without):
    (encoder, inputs), mode = variant(model, without), Mode(linked=True)
    steps, others = encoder.each_step(inputs, mode), inputs[torch.arange(9).roll(1)]
    assert torch.allclose(steps[:, -1], encoder(inputs, mode), atol=1e-5)
    encoder.hidden.output.weight.data.zero_()  # It reads summaries of the whole window, as the direct path does.
    steps = encoder.each_step(inputs, mode)
    timed = ("values", "seen", "codes", "notes", "images")
    later = {name: torch.cat([getattr(inputs, name)[:, :3], getattr(others, name)[:, 3:]], 1) for name in timed}
    changed = encoder.each_step(replace(inputs, summaries=others.summaries, concepts=others.concepts, **later), mode)
    assert torch.allclose(changed[:, :3], steps[:, :3], atol=1e-5)
    assert (changed[:, 3] - steps[:, 3]).abs().max() > 1e-3


@pytest.mark.parametrize(("model", "without"), VARIANTS)
def test_attention_is_shared_out_among_what_the_patient_has(model, without):
    encoder, inputs = variant(model, without)
    attended = encoder.attention(replace(inputs, images=torch.zeros_like(inputs.images)))
    assert attended.by_modality.shape == (9, len(attended.modalities))
    assert attended.by_step.shape == inputs.values.shape[:2]
    assert torch.allclose(attended.by_modality.sum(1), torch.ones(9))
    assert torch.allclose(attended.by_step.sum(1), torch.ones(9))
    assert not attended.by_modality[:, attended.modalities.index("images")].any()


def test_the_reported_attention_is_the_attention_that_is_used():
    torch.manual_seed(0)
    attention, x, bias = Attention(4, 1), torch.randn(2, 3, 5, 4), torch.randn(2, 3, 1, 5, 5)
    values = attention.project(norm(x))[..., 8:]
    assert torch.allclose(attention(x, bias), x + attention.output(attention.weights(x, bias) @ values), atol=1e-6)


def test_passes_of_dropout_share_one_run_of_the_trunk(chosen):
    encoder, (inputs, _) = random_network(chosen).encoder, random_inputs(chosen, 4)
    masks = torch.rand(4, 3, 1000) < 0.8
    passes = encoder.top(encoder.trunk(inputs)[:, None].expand(-1, 3, -1), lambda shape, _: masks[..., : shape[-1]])
    alone = encoder.top(encoder.trunk(inputs), lambda shape, _: masks[:, 1, : shape[-1]])
    assert torch.allclose(passes[:, 1], alone, atol=1e-5)


@pytest.mark.parametrize("model", ["logistic", "kstamm", "mstgca-prototypes"])
def test_every_float_input_has_a_gradient(model):
    chosen = study(*MODELS[model], *EVERY_MODALITY)
    inputs, names = random_inputs(chosen, 4)[0], ["summaries", "codes", "static", "notes", "images", "concepts"]
    tensors = [getattr(inputs, name).requires_grad_() for name in names + ["values"] * (model != "logistic")]
    assert all(slope.any() for slope in torch.autograd.grad(random_network(chosen)(inputs).sum(), tensors))


def test_neighbours_are_other_patients_and_never_ones_own_later_stay():
    chosen = study(*MODELS["mstgca-patients"])
    network, (inputs, _) = random_network(chosen), random_inputs(chosen, 20)
    assert np.abs(score(network, inputs) - score(network, inputs, alone=True)).max() > 1e-3
    returned = replace(inputs, patient=torch.tensor([*range(19), 0]))
    assert score(network, returned)[:19] == pytest.approx(score(network, inputs[:19]), abs=1e-5)


def test_the_candidates_for_neighbours_are_capped(monkeypatch):
    monkeypatch.setattr(scoring, "MOST_CANDIDATES", 5)
    assert scoring._candidates(random_inputs(study(), 9)[0]).tolist() == [0, 2, 4, 6, 8]


def test_the_patient_graph_equals_the_equations():
    torch.manual_seed(0)
    h, keys, patient = torch.randn(12, 2, 4), graph.directions(torch.randn(12, 2, 4) + 0.8), torch.arange(12)
    summed = graph.Propagate()(h, graph.patient_edges(h, keys, patient, h, keys, patient))
    for i in range(12):
        for t in range(2):
            similar = sorted(((keys[i, t] @ keys[j, t], j) for j in range(12) if j != i), reverse=True)[:8]
            expected = sum(
                torch.exp(-(h[i, t] - h[j, t]).square().sum() / 16) * torch.sigmoid((phi - 0.3) / 0.1) * h[j, t]
                for phi, j in similar
                if phi > 0.3
            )
            assert torch.allclose(summed[i, t], expected + torch.zeros(4), atol=1e-5)


def test_temporal_attention_is_causal():
    attention, h = TemporalAttention(6, SIZES["compact"]), torch.randn(2, 6, 16)
    later = torch.cat([h[:, :4], torch.randn(2, 2, 16)], 1)
    assert torch.allclose(attention(h)[:, :4], attention(later)[:, :4], atol=1e-6)


def test_the_lstm_is_an_ordinary_one_whose_memory_decays_over_gaps():
    torch.manual_seed(0)
    ours, cell, x = TimeAwareLSTM(3, 4), torch.nn.LSTMCell(3, 4), torch.randn(1, 6, 3)
    order = torch.arange(16).view(4, 4)[[0, 1, 3, 2]].flatten()  # torch keeps the candidate third.
    cell.weight_ih.data, cell.weight_hh.data = ours.read.weight[order], ours.recur.weight[order]
    cell.bias_ih.data, cell.bias_hh.data = ours.read.bias[order], torch.zeros(16)
    h, c = cell(x[:, 0])
    h, _ = cell(x[:, 4], (h, c * np.exp(-np.log(2) * 4 / 6)))
    assert torch.allclose(ours(x, torch.tensor([[True, False, False, False, True, False]]))[:, -1], h, atol=1e-6)


def test_dropout_keeps_the_mean_and_is_off_without_randomness():
    randomness, x = Randomness.seeded(0, ""), torch.ones(100_000)
    dropped = dropout(x, 0.2, lambda shape, chance: torch.from_numpy(randomness.bernoulli(shape, chance)))
    assert (dropped.mean().item(), (dropped == 0).float().mean().item()) == pytest.approx((1, 0.2), abs=0.01)
    assert dropout(x, 0.2, None) is x
