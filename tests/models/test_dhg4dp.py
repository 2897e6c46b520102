from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from clinmm.data.store import write_sites
from clinmm.models.dhg4dp import SIZES, EmergingContext, ModifiedGRU, split
from clinmm.models.probes import looped_clipped_sum
from clinmm.models.random_inputs import random_network
from clinmm.predict import Predictor
from clinmm.privacy.clipping import Clipper
from clinmm.simulate.pretraining import pretrain
from clinmm.study.file import parse_study
from tests.support import MODELS, TASKS, event_table, random_inputs, study

ORDER = """
name = "order"
task = { index = "START", observe = "6d", outcome = "MEDS_DEATH", horizon = "9d", data_until = "2030-01-01" }
model = { name = "dhg4dp", steps = 6 }
"""


def built(*settings, count=20):
    chosen = study(*MODELS["dhg4dp"], *TASKS["next-visit"], "model.direct=false", *settings)
    return random_network(chosen), *random_inputs(chosen, count)


def test_a_visits_codes_are_persistent_or_next_to_a_known_disease_or_unrelated():
    codes = torch.tensor([[[0, 0, 0], [11, 25, 0], [12, 25, 31]]])
    parts = split(codes, codes // 10, has_graph=True)
    assert codes[parts.persistent].tolist() == [11, 25, 25]
    assert (codes[parts.neighbouring].tolist(), codes[parts.unrelated].tolist()) == ([12], [31])
    assert codes[split(codes, codes // 10, has_graph=False).unrelated].tolist() == [12, 31]


def test_the_gru_over_slots_equals_one_with_a_state_for_each_code():
    codes, gru = built()[1].visits.long(), ModifiedGRU(3, 6)
    x, emerging = torch.randn(*codes.shape, 3), torch.randn(*codes.shape, 6)
    found = gru(x, emerging, split(codes, codes // 10, has_graph=True))
    for patient, visits in enumerate(codes.tolist()):
        before = {}
        for visit, slots in enumerate(visits):
            now = {}
            for slot, code in ((slot, code) for slot, code in enumerate(slots) if code):
                now[code] = emerging[patient, visit, slot].tanh()
                if code in before or not before:
                    state, read = before.get(code, torch.zeros(6)), gru.read(x[patient, visit, slot])
                    z, r = torch.sigmoid(read[:12] + gru.gates(state)).chunk(2)
                    now[code] = (1 - z) * state + z * torch.tanh(read[12:] + gru.candidate(r * state))
                assert torch.allclose(found[patient, visit, slot], now[code], atol=1e-5)
            before = now


def test_the_emerging_context_is_equation_8_over_the_visits_codes():
    codes, layer = built()[1].visits.long(), EmergingContext(SIZES["compact"])
    diagnosed, parts = torch.randn(*codes.shape, 12), split(codes, codes // 10, has_graph=True)
    found = layer(diagnosed, parts)
    for patient, visits in enumerate(codes.tolist()):
        emerged = {}
        for visit, slots in enumerate(visits):
            filled, own = [slot for slot, code in enumerate(slots) if code], diagnosed[patient, visit]
            if filled:
                query, key = layer.query_key(
                    torch.stack([emerged.get(slots[slot], torch.zeros(12)) for slot in filled])
                ).chunk(2, -1)
                expected = torch.softmax(query @ key.T / 8**0.5, -1) @ layer.value(own[filled])
                assert torch.allclose(found[patient, visit, filled], expected, atol=1e-5)
            emerged = {slots[slot]: own[slot] for slot in filled if not parts.persistent[patient, visit, slot]}


def test_it_learns_which_of_two_diagnoses_came_first(tmp_path):
    """Each is recorded once, neither in the first visit, and never in visits that follow each other."""
    text = ORDER + "".join(f'features.{code} = {{ modality = "codes", codes = ["{code}"] }}\n' for code in "abcde")
    random, rows = np.random.default_rng(0), []
    for patient in range(500):
        visits = random.choice(list("cde"), 6)
        first = random.integers(1, 4)
        visits[[first, random.integers(first + 2, 6)]] = ["a", "b"] if patient % 2 else ["b", "a"]
        rows += [(patient, 12 + 24 * day, str(code)) for day, code in enumerate(visits)]
        rows += [(patient, 0, "START"), (patient, 200 if patient % 2 else 999, "MEDS_DEATH")]
    for name, own in (("train", rows[:2400]), ("test", rows[2400:])):
        write_sites(tmp_path / name, [(name, event_table(*own))], "synthetic", "a test")
    pretrain(parse_study(text, "order.toml"), tmp_path / "train", tmp_path / "model", seed=0)
    predictor = Predictor(tmp_path / "model")
    table = predictor.predictions(predictor.read(tmp_path / "test"), passes=0)
    assert roc_auc_score(table["subject_id"] % 2, table["risk"]) > 0.9


def test_the_order_of_a_visits_codes_does_not_matter_and_that_of_visits_does():
    network, inputs, _ = built()
    whole = network.encoder(inputs)
    assert torch.allclose(network.encoder(replace(inputs, visits=inputs.visits.flip(2))), whole, atol=1e-5)
    swapped = replace(inputs, visits=inputs.visits[:, [0, 1, 2, 4, 3]])
    assert (network.encoder(swapped) - whole).abs().max() > 1e-2


@pytest.mark.parametrize("part", ["graph", "hypergraph", "transition", "symptoms", "temporal_attention"])
def test_a_switch_removes_weights_and_leaves_none_idle(part):
    (full, *_), (reduced, inputs, labels) = built(), built(f"model.without={part}")
    assert len(reduced.weights()) < len(full.weights())
    reduced.losses(inputs, labels).sum().backward()
    idle = [name for name, weight in reduced.named_parameters() if weight.grad is None or not weight.grad.any()]
    assert idle == ["head.released.weight"]


@pytest.mark.parametrize("size", ["compact", "paper"])
def test_the_clipped_sum_equals_a_loop_over_patients(size):
    network, inputs, labels = built(f"model.size={size}", count=7)
    fast = Clipper(network, 4.0).clipped_sum(lambda: network.losses(inputs, labels), 7)
    slow = looped_clipped_sum(network, lambda rows: network.losses(inputs[rows], labels[rows]), 7, 4.0)
    assert (fast - slow).norm() <= 1e-3 * slow.norm()


def test_a_patients_gradient_and_outputs_are_the_same_bits_wherever_they_stand():
    network, inputs, labels = built(count=96)
    clipper, rows = Clipper(network, 1.0), torch.arange(96)

    def found(rows):
        parts = clipper._per_patient(lambda: network.losses(inputs[rows], labels[rows]), 96)
        return torch.column_stack([*(part.squared_norms() for part in parts.values()), network(inputs[rows])])

    for shift in (1, 7):
        assert torch.equal(found(rows.roll(shift)), found(rows).roll(shift, 0))
