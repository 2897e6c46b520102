"""The arithmetic of a federation, without its messages, masks and ledgers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from clinmm.data.site import Cohort
from clinmm.evaluation.metrics import metrics_of
from clinmm.methods.dp_sgd.calibration import Step, corrected
from clinmm.methods.dp_sgd.optimiser import Lasso, Optimiser
from clinmm.models.inputs import Inputs
from clinmm.models.saved import SavedModel
from clinmm.models.start import starting_weights
from clinmm.planning.plan import Plan, Training
from clinmm.privacy.randomness import Randomness
from clinmm_client.learner import Learner
from clinmm_client.participant import Weights, randomness_of, round_name


def trained(
    plan: Plan,
    index: int,
    training: Training,
    learners: Mapping[str, Learner],
    seed: int | None,
    on_round: Callable[[], None],
    start: SavedModel | None = None,
) -> Weights:
    def stream(site: str, release: str) -> Randomness:
        return randomness_of(seed, site, release)

    counts = {site: learner.count(stream(site, "count")) for site, learner in learners.items()}
    kind = metrics_of(plan.study)
    sizes = {site: max(1.0, float(count[: len(kind.classes)].sum())) for site, count in counts.items()}
    rates = kind.rates(np.sum(list(counts.values()), 0))
    optimiser = Optimiser.start(starting_weights(plan.study, rates, seed, start))
    patients = sum(sizes.values())
    lasso = Lasso.of(plan.study, plan.gradient_noise(training, patients), patients, optimiser.weights)
    for number in range(plan.study.training.rounds):
        updates = [
            each.update(optimiser.weights, sizes[site], stream(site, round_name(index, number)), training.noise_sharers)
            for site, each in learners.items()
        ]
        optimiser.step(np.average(updates, 0, list(sizes.values())), number, plan.study.training, lasso)
        on_round()
    steps: list[Step] = []
    for number in range(plan.study.training.rounds, plan.study.training.rounds + plan.calibration_rounds):
        weights = corrected(plan.study, optimiser.model, steps)
        sums = [each.calibrate(weights, stream(site, round_name(index, number))) for site, each in learners.items()]
        steps.append((np.sum(sums, 0).tolist(), plan.calibration.noise * len(sums) ** 0.5))
    return corrected(plan.study, optimiser.model, steps)


def pooled_learner(plan: Plan, cohorts: Sequence[Cohort]) -> Learner:
    """Two sites may use one number for different patients, so each gets a new one."""
    if len(cohorts) == 1:
        return Learner(plan, cohorts[0].inputs, cohorts[0].labels)
    parts = [
        replace(each.inputs, patient=each.inputs.patient.unique(return_inverse=True)[1] * len(cohorts) + number)
        for number, each in enumerate(cohorts)
    ]
    return Learner(plan, Inputs.join(parts), torch.cat([each.labels for each in cohorts]))
