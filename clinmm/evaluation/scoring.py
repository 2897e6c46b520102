"""From a network and a cohort's tensors to what every kind of task evaluates."""

from dataclasses import replace

import torch
from torch import Tensor

from clinmm.evaluation.metrics import Scored, metrics_of
from clinmm.models.fixed import FixedScore
from clinmm.models.inputs import SUMMARIES, Inputs
from clinmm.models.narrowing import narrowed
from clinmm.models.network import Network
from clinmm.models.scoring import among, run
from clinmm.statistics.estimates import Floats
from clinmm.study.features import BOUND

_PATTERNS = 251


def scored(network: Network, inputs: Inputs, labels: Tensor, *, alone: bool = False) -> Scored:
    """Run a network on some stays. With `alone`, as for every release, no result depends on another patient."""
    inputs = narrowed(inputs, network.study, network.own_study)
    metrics, mode = metrics_of(network.study), None if alone else among(network, inputs)
    (outputs, plans, _), truth = run(network, inputs, mode), metrics.truth(labels.numpy())
    if metrics.input_noise:
        return Scored(outputs, truth, disturbed=run(network, disturbed(inputs, metrics.input_noise), mode).outputs)
    if not (planner := network.planner):
        return Scored(outputs, truth)
    agreement = planner.agreement(plans, labels[:, 1:].long())
    return Scored(outputs, truth, planner.is_valid(plans).numpy(), agreement.double().numpy())


def scored_by_comparators(network: Network, inputs: Inputs, labels: Tensor) -> dict[str, Scored]:
    """Return the same stays under each of the study's comparators, in order of name. NaN stands for no score."""
    study = network.study
    truth = metrics_of(study).truth(labels.numpy())

    def outputs(name: str) -> Floats:
        if other := network.comparators.get(name):
            return run(other, narrowed(inputs, study, other.study), None).outputs
        return FixedScore(study, study.comparators[name])(inputs)

    return {name: Scored(outputs(name), truth) for name in sorted(study.comparators)}


def disturbed(inputs: Inputs, noise: float) -> Inputs:
    """Return the inputs with Gaussian noise on each step's measurements, of `noise` times each feature's scale.

    A stay's own values choose its noise among fixed patterns, so the result repeats and depends on no other stay.
    """
    patterns = noise * torch.randn(_PATTERNS, *inputs.seen.shape[1:], generator=torch.Generator().manual_seed(0))
    own = inputs.summaries.contiguous().view(torch.int32).sum((1, 2)) % _PATTERNS
    seen = inputs.seen
    drawn = patterns[own] * seen
    carried = drawn.gather(1, (seen * torch.arange(seen.shape[1])[:, None]).cummax(1).values)
    first, mean = (drawn * (seen.cumsum(1) == 1)).sum(1), drawn.sum(1) / seen.sum(1).clamp(min=1)
    moved = {"mean": mean, "first": first, "last": carried[:, -1], "lowest": mean, "highest": mean}
    summaries = inputs.summaries + torch.stack([moved.get(name, 0 * mean) for name in SUMMARIES], -1)
    time, column, value = inputs.measurements.T
    value = (value + drawn[inputs.measurement_cells()]).clamp(-BOUND, BOUND)
    return replace(
        inputs,
        values=(inputs.values + carried).clamp(-BOUND, BOUND),
        summaries=summaries.clamp(-BOUND, BOUND),
        measurements=torch.stack([time, column, value], 1),
    )
