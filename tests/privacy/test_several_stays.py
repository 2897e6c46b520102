"""A patient with several counted stays moves no release by more than the plan's sensitivity."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from clinmm.models.encoder import Mode
from clinmm.models.probes import DAMAGE
from clinmm.privacy.clipping import Clipper
from clinmm.privacy.sampling import Patients, by_width, stays_in
from clinmm_client.learner import Learner
from tests.privacy.test_sensitivity import BY_SEX_AND_AGE, AllLinked, quiet, setting
from tests.support import MODELS, TASKS

CAP = 3
STAYS = torch.tensor([0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11])
OWNERS = torch.tensor([0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 4, 5])
"""The first patient's stays are all alike, which moves a sum the most."""


class Fixed(AllLinked):
    """Each patient's run of stays starts at their first."""

    def below(self, bounds):
        return np.zeros(len(bounds), np.int64)


def returning(model, task, damage, *settings):
    plan, inputs, labels, weights = setting(model, DAMAGE[damage], *TASKS[task], f"task.max_stays={CAP}", *settings)
    return plan, replace(inputs[STAYS], patient=OWNERS), labels[STAYS], weights


@pytest.mark.parametrize(
    ("model", "task", "damage"),
    [(model, "binary", "nan") for model in MODELS]
    + [("logistic", task, damage) for task in TASKS for damage in ("ordinary", "overflowing")],
)
def test_every_release(model, task, damage):
    plan, inputs, labels, weights = returning(model, task, damage, *BY_SEX_AND_AGE, "training.sampling_rate=1")
    silent = replace(plan, **{name: quiet(getattr(plan, name)) for name in ("count", "update", "calibration")})
    weights, step = 5 * weights.numpy(), plan.study.training.learning_rate / plan.divisor(16.0)

    def releases(rows):
        learner = Learner(silent, inputs[rows], labels[rows])
        learner.network.chunk_size = 32
        found = {"count": learner.count(Fixed()), "training": learner.update(weights, 16.0, Fixed()) / step}
        found |= {"calibration": learner.calibrate(weights, Fixed())} if plan.calibration_rounds else {}
        return found | {
            name: learner.evaluate(name, weights, quiet(mechanism), Fixed())
            for name, mechanism in plan.evaluations.items()
        }

    everyone = torch.arange(len(OWNERS))
    whole, fewer = releases(everyone), [releases(everyone[gone != OWNERS]) for gone in range(4)]
    assert whole.keys() == plan.mechanisms().keys()
    for name, mechanism in plan.mechanisms().items():
        largest = max(np.linalg.norm(whole[name] - each[name]) for each in fewer)
        assert largest <= mechanism.sensitivity * (1 + 1e-12), name
        assert largest > 0.1 * mechanism.sensitivity or damage != "ordinary", name
    assert not any(each.any() for each in releases(everyone[:0]).values())


@pytest.mark.parametrize(("model", "task"), [("kstamm", "plan"), ("timegraph", "binary"), ("dhg4dp", "next-visit")])
def test_the_sum_is_that_of_plain_autograd_on_one_patient_at_a_time(model, task):
    plan, inputs, labels, weights = returning(model, task, "ordinary")
    learner, sample = Learner(plan, inputs, labels), Patients(OWNERS.numpy()).sample(1.0, CAP, Fixed())
    learner.network.set_weights(weights)
    clipper, place = Clipper(learner.network, CAP**0.5 * plan.study.privacy.clip), next(learner.network.parameters())

    def alone(rows):
        own = inputs[rows].to(place.device), labels[rows].to(place.device)
        return clipper.clipped(clipper.gradient(lambda: learner.network.losses(*own, Mode())))

    slow = sum(alone(torch.from_numpy(stays_in(row))) for row in sample)
    assert (learner.summed_gradient(list(by_width(sample)), 32, Fixed()) - slow).norm() <= 2e-3 * slow.norm()
