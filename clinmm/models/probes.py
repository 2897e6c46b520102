"""Ways to measure whether a model keeps patients apart, for an own encoder's self-test and for clinmm's tests."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from clinmm.models.inputs import Inputs
from clinmm.privacy.clipping import MARGIN

DAMAGE = {"ordinary": None, "extreme": 1e6, "overflowing": 3e38, "infinite": float("inf"), "nan": float("nan")}


def make_awkward(inputs: Inputs, damage: float | None) -> None:
    """Change the inputs in place: stays 0 to 3 become identical, and stay 5 and a part of 6 take the `damage`.

    Identical stays are a hub of any patient graph.
    """
    numbers = inputs.values, inputs.summaries, inputs.static, inputs.readings
    for tensor in (*numbers, inputs.notes, inputs.images, inputs.concepts):
        tensor[1:4] = tensor[0]
        if damage is not None:
            tensor[5], tensor[6, :1] = damage, -damage
    if damage is not None:
        stay = torch.repeat_interleave(inputs.measurement_counts)
        inputs.measurements[stay == 5, 2], inputs.measurements[(stay == 6).nonzero()[:1], 2] = damage, -damage


def largest_shift(total_without: Callable[[int | None], Tensor], patients: int) -> float:
    """The furthest that a sum moves when each patient in turn is left out. NaN if any sum is not finite."""
    whole = total_without(None).double()
    shifts = torch.stack([(whole - total_without(gone)).norm() for gone in range(patients)])
    return shifts.max().item() if shifts.isfinite().all() else float("nan")


def looped_clipped_sum(model: nn.Module, losses: Callable[[slice], Tensor], patients: int, clip: float) -> Tensor:
    """What `Clipper.clipped_sum` should give, by plain autograd on one patient at a time."""
    parameters = list(model.parameters())
    total = torch.zeros(sum(map(torch.numel, parameters)), dtype=torch.float64, device=parameters[0].device)
    for row in range(patients):
        parts = torch.autograd.grad(losses(slice(row, row + 1)).sum(), parameters, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts]).double()
        total += gradient * (clip * (1 - MARGIN) / gradient.norm()).clamp(max=1.0)
    return total
