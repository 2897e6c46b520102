"""The layers with weights, besides `nn.Linear`, whose gradient the clipper can take for each patient."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ALIGNMENT = 16
DropoutMask = Callable[[torch.Size, float], Tensor]
"""Draws a boolean tensor of a shape, each entry true with a probability."""


class Shared(nn.Module):
    """A learned table that every patient reads, given to each as their own view so that gradients stay apart."""

    def __init__(self, *shape: int, std: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape) * std)

    def forward(self, patients: int) -> Tensor:
        return self.weight.expand(patients, *self.weight.shape)


class Lookup(nn.Module):
    """Rows [B, ...] of a learned table, as [B, ..., width]. A patient costs what their rows do, not the whole table."""

    def __init__(self, rows: int, width: int, std: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(rows, width) * std)

    def forward(self, rows: Tensor) -> Tensor:
        return F.embedding(rows, self.weight)


def aligned(x: Tensor) -> Tensor:
    """Filled up with zeros to a multiple of `ALIGNMENT` columns.

    BLAS rounds a row by its alignment in memory, which would otherwise depend on the patient's place in the batch.
    """
    return F.pad(x, (0, fill)) if (fill := -x.shape[-1] % ALIGNMENT) else x
