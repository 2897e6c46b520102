"""The last layer and the loss for several phenotypes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from clinmm.models.head import TaskHead
from clinmm.study.schema import Study
from clinmm.tasks.multilabel.config import Config


class Head(TaskHead):
    """The log-odds [B, labels] of each of several labels, of which a stay may have any."""

    def __init__(self, width: int, study: Study) -> None:
        assert isinstance(study.task, Config)
        super().__init__(width, len(study.task.phenotypes.groups))

    def start_from(self, rates: Sequence[float]) -> None:
        with torch.no_grad():
            self.linear.bias.copy_(torch.tensor(rates).logit())

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the summed cross-entropy over the root of the number of labels, so that one clip norm suits any."""
        return F.binary_cross_entropy_with_logits(outputs, labels, reduction="none").sum(-1) / labels.shape[-1] ** 0.5

    def explained(self, outputs: Tensor, real: Tensor) -> Tensor:
        """Return the log-odds of the stay's likeliest label."""
        return outputs.gather(-1, real.argmax(-1, keepdim=True)).squeeze(-1)
