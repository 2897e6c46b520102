"""Task heads. A head owns its output and its loss for each patient."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models.inputs import Inputs
from clinmm.study.schema import Study


class Head(nn.Module):
    """[B, ..., width] to outputs [B, ...] or [B, ..., outputs], by one linear layer."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, outputs)

    def forward(self, encoded: Tensor, inputs: Inputs) -> Tensor:
        return self.linear(encoded).squeeze(-1)

    def shift(self, change: Tensor) -> Tensor:
        """How the outputs move when the first columns of the input do."""
        return F.linear(change, self.linear.weight[:, : change.shape[-1]]).squeeze(-1)

    def start_from(self, rates: Any) -> None:
        """Predict for everyone what the released counts say."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def risk_logit(self, outputs: Tensor) -> Tensor:
        """The log-odds of the risk, which is what an explanation explains."""
        raise NotImplementedError


class BinaryHead(Head):
    """The log-odds [B] of the outcome."""

    def __init__(self, width: int, study: Study) -> None:
        super().__init__(width, 1)

    def start_from(self, rates: float) -> None:
        nn.init.constant_(self.linear.bias, math.log(rates / (1 - rates)))

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, labels, reduction="none")

    def risk_logit(self, outputs: Tensor) -> Tensor:
        return outputs


class ClassHead(Head):
    """Logits [B, classes]."""

    def __init__(self, width: int, study: Study) -> None:
        super().__init__(width, len(study.task.classes or ()))

    def start_from(self, rates: Sequence[float]) -> None:
        with torch.no_grad():
            self.linear.bias.copy_(torch.tensor(rates).log())

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(outputs, labels.long(), reduction="none")

    def risk_logit(self, outputs: Tensor) -> Tensor:
        return outputs[..., -1] - outputs[..., :-1].logsumexp(-1)


HEADS: dict[str, Callable[[int, Study], Head]] = {
    "binary": BinaryHead,
    "multiclass": ClassHead,
}
