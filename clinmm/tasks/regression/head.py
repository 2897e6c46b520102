"""The last layer and the loss for a regression."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models.head import Equation, TaskHead
from clinmm.models.inputs import Inputs
from clinmm.study.features import distance_from
from clinmm.study.schema import Study
from clinmm.tasks.regression.config import GAIN, Config


class Head(TaskHead):
    """The median [B] of a number, or for a glm its mean, as a `Quantity.position`."""

    def __init__(self, width: int, study: Study) -> None:
        super().__init__(width, 1)
        assert isinstance(study.task, Config)
        self._quantity = study.task.quantity
        self._is_mean = study.model.name == "glm"
        self._is_log = study.model.family == "poisson" if self._is_mean else self._quantity.log

    @cached_property
    def equation(self) -> Equation:
        quantity = self._quantity
        formula = f"min(max({'exp(sum)' if self._is_log else 'sum'}, {quantity.range[0]!r}), {quantity.range[1]!r})"
        unit = (1.0 if self._is_log else quantity.spread) if self._is_mean else quantity.scale / GAIN
        return Equation(formula, math.log(quantity.centre) if self._is_log else quantity.centre, unit)

    def forward(self, encoded: Tensor, inputs: Inputs) -> Tensor:
        outputs = super().forward(encoded, inputs)
        if not self._is_mean:
            return outputs
        quantity = self._quantity
        total = self.equation.origin + self.equation.unit * outputs.double()
        mean = (total.clip(max=100).exp() if self._is_log else total).clip(*quantity.range)
        return (GAIN * distance_from(quantity.centre, mean, torch, log=quantity.log) / quantity.scale).float()

    def start_from(self, rates: float) -> None:
        nn.init.constant_(self.linear.bias, rates / 4 if self._is_mean else rates)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the Huber loss. An outlier's gradient is no longer than any other, so clipping adds no bias."""
        return F.smooth_l1_loss(outputs, labels, reduction="none", beta=0.2) / 2

    def explained(self, outputs: Tensor, real: Tensor) -> Tensor:
        """Return the prediction in scales from the centre."""
        return outputs / GAIN
