"""Gaussian noise on the inputs, to measure how robust a forecast is."""

from dataclasses import replace

import torch

from clinmm.models.inputs import SUMMARIES, Inputs
from clinmm.study.features import BOUND

_PATTERNS = 251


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
