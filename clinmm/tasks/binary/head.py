"""The last layer and the loss for a binary outcome."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models.head import Equation, TaskHead
from clinmm.study.schema import Study


class Head(TaskHead):
    """The log-odds [B] of the outcome."""

    encoder_gain = 0.25
    is_sparse = True
    averages_paths = True

    def __init__(self, width: int, study: Study) -> None:
        super().__init__(width, 1)

    @property
    def equation(self) -> Equation:
        return Equation("1 / (1 + exp(-sum))")

    def start_from(self, rates: float) -> None:
        nn.init.constant_(self.linear.bias, math.log(rates / (1 - rates)))

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, labels, reduction="none")

    def steepest(self, outputs: Tensor) -> Tensor:
        return outputs.abs().sigmoid()
