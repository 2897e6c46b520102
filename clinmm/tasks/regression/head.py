"""The last layer and the loss for a regression."""

import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models.head import TaskHead
from clinmm.study.schema import Study
from clinmm.tasks.regression.config import GAIN


class Head(TaskHead):
    """The median [B] of a number, as a `Quantity.position`."""

    def __init__(self, width: int, study: Study) -> None:
        super().__init__(width, 1)

    def start_from(self, rates: float) -> None:
        nn.init.constant_(self.linear.bias, rates)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the Huber loss. An outlier's gradient is no longer than any other, so clipping adds no bias."""
        return F.smooth_l1_loss(outputs, labels, reduction="none", beta=0.2) / 2

    def explained(self, outputs: Tensor, real: Tensor) -> Tensor:
        """Return the prediction in scales from the centre."""
        return outputs / GAIN
