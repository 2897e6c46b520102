import numpy as np
import pytest
import statsmodels.api as sm
import torch

from clinmm.methods.dp_sgd.calibration import calibration_rows, corrected, correction_from
from clinmm.methods.dp_sgd.queries import CALIBRATION_BOUNDS, CALIBRATION_ROUNDS
from clinmm.models.network import Network
from clinmm.models.probes import DAMAGE
from clinmm.runtime.compute import device
from tests.privacy.test_sensitivity import PATIENTS, setting
from tests.support import TASKS, federation, random_inputs, score, study

ONE_FEATURE = (
    "model.name=logistic",
    "model.steps=1",
    'features={pulse = {modality = "vitals", codes = ["P"], range = [0, 9], centre = 1, scale = 1}}',
)


def miscalibrated(task, shift, slope):
    """A network, its stays, and labels drawn from its outputs after this shift and slope."""
    chosen, random = study(*TASKS[task], *ONE_FEATURE), torch.Generator().manual_seed(0)
    network, inputs = Network(chosen), random_inputs(chosen, 12_000)[0]
    network.chunk_size, linear = 4096, network.head.linear
    with torch.no_grad():
        linear.weight.copy_(0.4 * torch.randn(linear.weight.shape, generator=random))
        linear.bias.fill_(-1.5)
        true = slope * (network(inputs) + 1.5) - 1.5 + torch.tensor(shift)
    draw = (
        true.softmax(1).multinomial(1, generator=random)[:, 0]
        if task == "multiclass"
        else true.sigmoid().bernoulli(generator=random)
    )
    return chosen, network, inputs, draw.float()


def calibrate(chosen, network, inputs, labels, noise=1e-3):
    steps, weights = [], network.weights().cpu().numpy()
    for _ in range(CALIBRATION_ROUNDS):
        sums = calibration_rows(network.to(device()), inputs, labels, torch.arange(len(labels))).sum(0)
        steps.append(np.append(sums, noise))
        network.set_weights(torch.tensor(corrected(chosen, weights, correction_from(network, steps))))
    return correction_from(network, steps)


@pytest.mark.parametrize(("shift", "slope"), [(0.7, 1.3), (1.5, 1.0), (-0.5, 0.8)])
def test_three_steps_reach_statsmodels_fit(shift, slope):
    chosen, network, inputs, labels = miscalibrated("binary", shift, slope)
    fit = sm.Logit(labels.numpy(), sm.add_constant(score(network, inputs) + 1.5), offset=np.full(len(labels), -1.5))
    found = calibrate(chosen, network, inputs, labels)
    assert [*found.intercepts, found.slope] == pytest.approx(fit.fit(disp=False).params, abs=0.03)


@pytest.mark.parametrize(("task", "shift"), [("multiclass", [0.8, 0.0, -0.6]), ("multilabel", 0.6)])
def test_every_class_and_phenotype_ends_calibrated(task, shift):
    chosen, network, inputs, labels = miscalibrated(task, shift, 1.0)
    calibrate(chosen, network, inputs, labels)
    outputs = torch.tensor(score(network, inputs))
    observed = labels.long().bincount() if task == "multiclass" else labels.sum(0)
    expected = (outputs.softmax(1) if task == "multiclass" else outputs.sigmoid()).sum(0)
    assert (observed / expected).tolist() == pytest.approx([1, 1, 1], abs=0.04)


def test_the_noisier_the_training_the_further_the_same_evidence_moves_the_slope():
    _, network, inputs, labels = miscalibrated("binary", 0.0, 1.5)
    steps = [np.append(calibration_rows(network.to(device()), inputs, labels, torch.arange(4000)).sum(0), 60)]
    exact, noisy = (correction_from(network, steps, chance_share).slope for chance_share in (1, 0.1))
    assert 0 < 3 * np.log(exact) < np.log(noisy) < np.log(1.5)


def test_evidence_that_the_noise_swamps_moves_next_to_nothing():
    found = calibrate(*miscalibrated("binary", 0.7, 1.3), noise=1e5)
    assert [*found.intercepts, found.slope] == pytest.approx([0, 1], abs=0.01)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("task", ["binary", "plan", "multilabel"])
def test_no_stay_adds_more_than_its_bound_whatever_the_weights(task, damage):
    plan, inputs, labels, weights = setting("logistic", DAMAGE[damage], *TASKS[task])
    network = Network(plan.study).to(device())
    network.chunk_size = 32
    for scale in (1, 30, 1e30):
        network.set_weights(weights * scale)
        each = calibration_rows(network, inputs, labels, torch.arange(PATIENTS))
        assert np.linalg.norm(each, axis=1).max() <= np.hypot(*CALIBRATION_BOUNDS)


def test_a_study_whose_clip_is_far_too_small_still_gives_calibrated_risks(tmp_path):
    chosen = study(*ONE_FEATURE, "privacy.clip=0.2", "training.rounds=20", "training.server_learning_rate=0.1")
    sites = federation(tmp_path, chosen, (3000, 3000))
    outcome = sites.run()
    network, (inputs, labels) = Network(chosen), random_inputs(chosen, 20_000, 9)

    def oe_ratio(weights):
        network.set_weights(torch.tensor(weights))
        return labels.sum() / torch.tensor(score(network, inputs)).sigmoid().sum()

    assert outcome.progress.logs[0].details["calibration"]["intercepts"][0] > 0.15
    assert oe_ratio(sites.scored["a"]) == pytest.approx(1, abs=0.08)
    assert oe_ratio(outcome.model) == pytest.approx(1, abs=0.04)
