"""No patient moves any model's gradient by more than the plan's sensitivity, not even through rounding."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from known_truth import multiclass_metrics

from clinmm.evaluation.metrics import Scored, metrics_of
from clinmm.evaluation.scoring import scored
from clinmm.models.probes import DAMAGE, largest_shift, make_awkward
from clinmm.models.random_inputs import random_network
from clinmm.planning.plan import make_plan
from clinmm.privacy.clipping import Clipper
from clinmm.privacy.randomness import Randomness
from clinmm.privacy.sampling import packed
from clinmm.runtime.compute import device
from clinmm.study.encoders import ENCODERS
from clinmm.tasks.trajectory.errors import errors_of
from tests.support import EVERY_MODALITY, MODELS, TASKS, OpenSite, random_inputs, score, study

PATIENTS = 12
BY_SEX_AND_AGE = (
    'features.age={modality = "static", codes = ["AGE"], range = [0, 120], centre = 64, scale = 16}',
    'features.male={modality = "static", codes = ["GENDER//M"]}',
    "evaluation.subgroups=true",
)
ALONE_MODELS = [model for model in MODELS if model != "mstgca-patients"]
SWITCHES = {
    "kstamm": ("knowledge", "cross_modal,temporal_attention"),
    "mstgca-prototypes": ("graph,knowledge", "dynamic_graph,cross_modal,temporal_attention"),
    "mstgca-patients": ("graph,knowledge", "dynamic_graph,cross_modal,temporal_attention"),
    "timegraph": ("knowledge,nodes", "edges,learned_fusion"),
    "dhg4dp": ("graph,knowledge", "temporal_attention"),
    "mskt": ("knowledge,kernels", "temporal_attention"),
}


def setting(model, damage=None, *settings):
    chosen = study(*MODELS[model], *EVERY_MODALITY, "model.dropout=0", "privacy.clip=0.05", *settings)
    inputs, labels = random_inputs(chosen, PATIENTS)
    make_awkward(inputs, damage)
    return make_plan(chosen, "abc"), inputs, labels, random_network(chosen).weights()


class AllLinked(Randomness):
    """Fixes every coin, so that two runs differ only in the patient."""

    def bernoulli(self, shape, probability):
        return np.ones(shape, bool)


def test_every_model_is_covered_here():
    assert {study(*settings).model.name for settings in MODELS.values()} == set(ENCODERS) - {"glm", "none"}


@pytest.mark.parametrize(
    ("model", "damage", "variant"),
    [(model, damage, "size=compact") for model in MODELS for damage in DAMAGE]
    + [(model, "extreme", "size=paper") for model in MODELS if model not in ("logistic", "mskt")]
    + [pytest.param("mskt", "extreme", "size=paper", marks=pytest.mark.slow)]
    + [(model, "extreme", f"without={parts}") for model, each in SWITCHES.items() for parts in each],
)
def test_gradients(model, damage, variant):
    assert_gradients_are_bounded(*setting(model, DAMAGE[damage], f"model.{variant}"))


@pytest.mark.parametrize(
    ("model", "task", "damage", "size"),
    [("logistic", task, damage, "compact") for task in ("multiclass", "plan") for damage in DAMAGE]
    + [(model, "plan", "nan", "compact") for model in MODELS if model != "logistic"]
    + [("logistic", task, damage, "compact") for task in ("regression", "multilabel") for damage in DAMAGE]
    + [
        (model, task, "extreme", "compact")
        for model in ("kstamm", "timegraph")
        for task in ("regression", "multilabel")
    ]
    + [("mskt", "trajectory", damage, "compact") for damage in DAMAGE]
    + [("mstgca-prototypes", "plan", "extreme", "paper")],
)
def test_gradients_of_the_other_heads(model, task, damage, size):
    assert_gradients_are_bounded(*setting(model, DAMAGE[damage], f"model.size={size}", *TASKS[task]))


@pytest.mark.parametrize(
    ("model", "damage", "variant"),
    [
        ("dhg4dp", "ordinary", "size=paper"),
        ("dhg4dp", "extreme", "without=graph,hypergraph"),
        ("dhg4dp", "nan", "size=compact"),
        ("logistic", "overflowing", "size=compact"),
    ],
)
def test_gradients_of_the_next_visit(model, damage, variant):
    assert_gradients_are_bounded(*setting(model, DAMAGE[damage], f"model.{variant}", *TASKS["next-visit"]))


def assert_gradients_are_bounded(plan, inputs, labels, weights):
    site, query = OpenSite(plan, inputs, labels, weights), plan.queries["training"]
    parts = [np.arange(8), np.arange(8, PATIENTS)]

    def total_without(gone):
        left = [part[part != gone] for part in parts]
        batches = list(packed(left, 32, site.network.chunk_size)) if query.buckets else [part[:, None] for part in left]
        return site.summed_gradient(batches, 32, AllLinked())

    assert 0.1 * plan.study.privacy.clip < largest_shift(total_without, PATIENTS) <= query.mechanism.sensitivity


@pytest.mark.parametrize("model", MODELS)
def test_gradients_under_weights_that_overflow(model):
    plan, inputs, labels, weights = setting(model)
    site = OpenSite(plan, inputs, labels)
    for scale in (1e2, 1e10, 1e30):
        site.network.set_weights(weights * scale)
        for row in range(4):
            alone = np.array([[row]])
            assert site.summed_gradient([alone], 32, AllLinked()).norm() <= plan.study.privacy.clip


@pytest.mark.parametrize(
    ("model", "task", "size", "odd"),
    [(model, "binary", size, 0) for model in ALONE_MODELS for size in (32, 352)]
    + [(model, "plan", 32, 1) for model in ALONE_MODELS]
    + [("logistic", task, 32, odd) for task in TASKS for odd in (0, 1, 2)]
    + [("mskt", "trajectory", 96, 1), ("dhg4dp", "next-visit", 96, 1)],
)
def test_a_patients_gradient_and_score_are_the_same_bits_wherever_they_stand(model, task, size, odd):
    """Otherwise weights that cancel could turn the rounding of many rows into one patient's signal."""
    more = [f'features.odd{n}={{modality = "codes", codes = ["ODD{n}"]}}' for n in range(odd)]
    more += ['features.odd={modality = "labs", codes = ["ODD"], range = [0, 9], centre = 1, scale = 1}'] * (odd == 1)
    plan, _, _, weights = setting(model, None, *TASKS[task], *more, *["model.steps=25"] * odd)
    inputs, labels = random_inputs(plan.study, size)
    network = OpenSite(plan, inputs, labels).network
    network.set_weights(weights)
    inputs, labels = inputs.to(device()), labels.to(device())
    clipper = Clipper(network, 1.0)

    def norms(rows):
        return clipper.squared_norms(lambda: network.losses(inputs[rows], labels[rows]), size)

    rows = torch.arange(size)
    for shift in (1, 7):
        assert torch.equal(norms(rows.roll(shift)), norms(rows).roll(shift, 0))
        assert np.array_equal(score(network, inputs[shift:], alone=True), score(network, inputs, alone=True)[shift:])


@pytest.mark.parametrize("times", ['["6h"]', '["1h", "2h", "3h", "6h", "12h", "18h", "24h"]'])
def test_a_stays_risk_and_errors_in_a_trajectory_are_the_same_bits_wherever_it_stands(times):
    plan = setting("logistic", None, *TASKS["trajectory"], f"task.trajectory.at={times}")[0]
    found = scored(random_network(plan.study), *random_inputs(plan.study, 600), alone=True)
    forecast = metrics_of(plan.study).forecast

    def by_stay(first):
        part = found[np.arange(first, 600)]
        by_measure, by_time = errors_of(forecast, part)
        course = [values for _, each in by_time for values in each.values()]
        return np.column_stack([forecast.risk(torch.tensor(part.outputs)), *by_measure.values(), *course])

    for first in (1, 7, 597):
        assert np.array_equal(by_stay(first), by_stay(0)[first:])


def test_a_chunks_filling_repeats_nobodys_measurements():
    inputs = setting("timegraph")[1]
    chunk, real = inputs.chunk(torch.tensor([3, 1]), 32), inputs[torch.tensor([3, 1])]
    assert chunk.measurement_counts.tolist() == [*real.measurement_counts.tolist(), *[0] * 30]
    assert torch.equal(chunk.measurements, real.measurements)
    assert len(chunk) == 32


def test_weights_that_cancel_do_not_raise_the_sensitivity():
    plan = setting("logistic", None, "training.sampling_rate=1")[0]
    inputs, labels = random_inputs(plan.study, 1203)
    inputs.summaries[..., -1] = 1
    weights = random_network(plan.study).weights().numpy()
    weights[4:30:10], weights[9:30:10] = 1e8, -1e8  # On "was measured", which is the same for everyone.

    def releases(first):
        site = OpenSite(plan, inputs[first:], labels[first:])
        return [site.exact(name, weights, Randomness(), 1200.0) for name in ("training", "evaluation")]

    for (gradient, counts), (fewer_gradient, fewer_counts) in pairwise(map(releases, range(6))):
        assert np.linalg.norm(gradient - fewer_gradient) <= plan.queries["training"].bound
        assert np.linalg.norm(counts - fewer_counts) == pytest.approx(1, abs=1e-12)  # Its sums are not whole.


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("plans", [False, True])
def test_the_summary_of_several_classes_and_plans(plans, damage):
    kind, random = multiclass_metrics(plans, "abc"), np.random.default_rng(0)
    outputs, agreement = random.normal(size=(PATIENTS, 3)), np.linspace(0, 1, PATIENTS)
    if damage != "ordinary":
        outputs[5], outputs[6, 0], agreement[5:7] = DAMAGE[damage], -DAMAGE[damage], (DAMAGE[damage], -DAMAGE[damage])
    found = Scored(outputs, random.integers(3, size=PATIENTS), random.random(PATIENTS) < 0.7, agreement)
    others = [found[np.arange(PATIENTS) != gone] for gone in range(PATIENTS)]
    shifts = [np.linalg.norm(kind.contributions(found).sum(0) - kind.contributions(each).sum(0)) for each in others]
    assert max(shifts) == pytest.approx(kind.sensitivity, rel=1e-12)
    assert all(np.linalg.norm(kind.count(found.labels) - kind.count(each.labels)) == 1 for each in others)
    assert kind.contributions(found[np.zeros(PATIENTS, bool)]).sum(0).tolist() == [0] * kind.cells


@pytest.mark.parametrize("model", MODELS)
def test_a_site_with_no_patients_releases_the_planned_noise_on_every_weight(model):
    plan, inputs, labels, weights = setting(model)
    site, query = OpenSite(plan, inputs[:0], labels[:0]), plan.queries["training"]
    updates = np.concatenate([site.update(weights.numpy(), 40.0, Randomness.seeded(n, "")) for n in range(20)])
    assert np.mean(updates == 0) < 0.002
    expected = plan.study.training.learning_rate * query.sigma * query.mechanism.sensitivity / query.divisor(40.0)
    assert updates.std() == pytest.approx(expected, rel=0.04)
