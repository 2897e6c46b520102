from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clinmm.models.encoder import ALONE
from clinmm.models.random_inputs import random_network
from clinmm.models.scoring import run
from clinmm.privacy.clipping import Clipper, clipped
from clinmm.tasks.multiclass.config import Interventions
from clinmm.tasks.multiclass.planner import Planner
from tests.support import MODELS, TASKS, random_inputs, study

ACTIONS = list("abcdef")
RULES = Interventions(actions=ACTIONS, incompatible=[["a", "b"], ["b", "c", "d"]], length=4)


def random_planner(rules, hidden=0, scale=1.0, seed=0):
    torch.manual_seed(seed)
    planner = Planner(5, 3, rules, hidden)
    for weight in planner.parameters():
        weight.data = scale * torch.randn_like(weight)
    return planner


@given(
    groups=st.lists(st.lists(st.sampled_from(ACTIONS), min_size=2, max_size=4, unique=True), max_size=8),
    scale=st.sampled_from([0.0, 1.0, 1e6, 1e38, float("inf"), float("nan")]),
    hidden=st.sampled_from([0, 4]),
    seed=st.integers(0, 100),
)
def test_no_weights_make_a_plan_with_an_incompatible_pair(groups, scale, hidden, seed):
    planner = random_planner(Interventions(actions=ACTIONS, incompatible=groups, length=6), hidden, scale, seed)
    plans = planner.decode(torch.randn(50, 5), torch.randn(50, 3))
    assert planner.is_valid(plans).all()
    for plan in plans.tolist():
        names = [ACTIONS[number - 1] for number in plan if number]
        assert not any(plan[len(names) :])
        assert all(a != b and not any({a, b} <= set(group) for group in groups) for a, b in combinations(names, 2))


def test_validity_and_agreement():
    planner, plans = Planner(5, 3, RULES), torch.tensor([[1, 3, 0, 0], [3, 5, 4, 0], [5, 5, 0, 0], [0, 0, 0, 0]])
    assert planner.is_valid(plans).tolist() == [True, False, False, True]
    real = torch.tensor([[3, 1, 0, 0], [5, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    assert planner.agreement(plans, real).tolist() == [1, 0.5, 0, 1]


@pytest.mark.parametrize("hidden", [0, 4])
def test_the_probabilities_of_all_valid_plans_sum_to_one(hidden):
    planner = random_planner(RULES.model_copy(update={"weight": 1.0}), hidden, 0.3)
    plans = torch.cartesian_prod(*[torch.arange(7)] * 4)
    plans = plans[planner.is_valid(plans) & ((plans == 0).int().diff() >= 0).all(1)]
    turns = ((plans > 0).sum(1) + 1).clamp(max=4)
    losses = planner.loss(torch.randn(1, 5).expand(len(plans), -1), torch.zeros(len(plans), 3), plans)
    assert (-losses * turns).exp().sum().item() == pytest.approx(1, abs=1e-5)


def test_it_learns_plans_and_a_real_plan_may_break_the_rules():
    torch.manual_seed(0)
    planner, encoded, logits = Planner(5, 3, RULES), torch.randn(200, 5).sign(), torch.zeros(200, 3)
    plans = torch.where(encoded[:, :1] > 0, torch.tensor([6, 1, 3, 0]), torch.tensor([2, 6, 0, 0]))
    optimiser = torch.optim.Adam(planner.parameters(), 0.1)
    for _ in range(60):
        optimiser.zero_grad()
        planner.loss(encoded, logits, plans).mean().backward()
        optimiser.step()
    assert torch.equal(planner.decode(encoded, logits), plans)
    assert planner.loss(encoded[:1], logits[:1], torch.tensor([[1, 2, 0, 0]])).item() < 100


@pytest.mark.parametrize("size", ["compact", "paper"])
def test_the_clipped_sum_is_that_of_a_plain_loop(size):
    chosen = study("model.name=mstgca", f"model.size={size}", *TASKS["plan"])
    network, (inputs, labels) = random_network(chosen), random_inputs(chosen, 5)
    clipper = Clipper(network, 0.1)
    each = [
        clipped(
            clipper.gradient(lambda row=row: network.losses(inputs[row : row + 1], labels[row : row + 1])), clipper.clip
        )
        for row in range(5)
    ]
    fast = clipper.clipped_sum(lambda: network.losses(inputs, labels), 5)
    assert (fast - sum(each)).norm() < 0.01 * fast.norm()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("model", MODELS)
def test_dropout_passes_are_runs_of_the_whole_head(model, task):
    chosen = study(*MODELS[model], *TASKS[task])
    network, (inputs, _) = random_network(chosen), random_inputs(chosen, 6)
    found = run(network, inputs, ALONE, 3)
    for number in range(3):

        def keep(shape, chance, number=number):
            return (torch.rand(3, shape[-1], generator=torch.Generator().manual_seed(0)) < chance)[number]

        with torch.no_grad():
            encoder = network.cpu().encoder
            whole = network.head(network.joined(encoder.top(encoder.trunk(inputs), keep), inputs), inputs)
            if chosen.task.visit_history:  # Only the likeliest code's are kept.
                whole = whole[torch.arange(6), network(inputs).argmax(1)]
        whole = network.head.explained(whole, whole) if chosen.task.kind == "survival" else whole
        assert found.passes[:, number] == pytest.approx(whole.numpy(), abs=1e-5)
    assert (np.ptp(found.passes, axis=1).max() > 1e-4) == (model != "logistic")
    assert run(network, inputs[4:], ALONE, 3).passes == pytest.approx(found.passes[4:], abs=1e-5)
