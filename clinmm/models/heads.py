"""The heads of one linear layer, and the registry of all heads."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models.head import Head
from clinmm.models.next_visit import NextVisitHead
from clinmm.models.process_head import ProcessHead
from clinmm.study.quantity import GAIN
from clinmm.study.schema import Study


class BinaryHead(Head):
    """The log-odds [B] of the outcome."""

    encoder_gain, is_sparse = 0.25, True

    def __init__(self, width: int, study: Study) -> None:
        super().__init__(width, 1)

    def start_from(self, rates: float) -> None:
        nn.init.constant_(self.linear.bias, math.log(rates / (1 - rates)))

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, labels, reduction="none")

    def explained(self, outputs: Tensor, real: Tensor) -> Tensor:
        return outputs


class ClassHead(Head):
    """Logits [B, classes]."""

    encoder_gain, is_sparse, calibration_gain = 0.25, True, 0.5**0.5

    def __init__(self, width: int, study: Study) -> None:
        super().__init__(width, len(study.task.classes or ()))

    def intercepts(self) -> Tensor:
        return torch.eye(self.linear.out_features)

    def start_from(self, rates: Sequence[float]) -> None:
        with torch.no_grad():
            self.linear.bias.copy_(torch.tensor(rates).log())

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(outputs, labels.long(), reduction="none")

    def explained(self, outputs: Tensor, real: Tensor) -> Tensor:
        return outputs[..., -1] - outputs[..., :-1].logsumexp(-1)


class LabelsHead(Head):
    """The log-odds [B, labels] of each of several labels, of which a stay may have any."""

    def __init__(self, width: int, study: Study) -> None:
        assert study.task.phenotypes
        super().__init__(width, len(study.task.phenotypes.groups))

    def start_from(self, rates: Sequence[float]) -> None:
        with torch.no_grad():
            self.linear.bias.copy_(torch.tensor(rates).logit())

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Scaled so that its gradient is about as long as one label's, and the same clip norm suits it."""
        return F.binary_cross_entropy_with_logits(outputs, labels, reduction="none").sum(-1) / labels.shape[-1] ** 0.5

    def explained(self, outputs: Tensor, real: Tensor) -> Tensor:
        """The stay's likeliest label."""
        return outputs.gather(-1, real.argmax(-1, keepdim=True)).squeeze(-1)


class MedianHead(Head):
    """The median [B] of a number, as a `Quantity.position`."""

    def __init__(self, width: int, study: Study) -> None:
        super().__init__(width, 1)

    def start_from(self, rates: float) -> None:
        nn.init.constant_(self.linear.bias, rates)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """An outlier's gradient is no longer than any other, so clipping takes no side."""
        return F.smooth_l1_loss(outputs, labels, reduction="none", beta=0.2) / 2

    def explained(self, outputs: Tensor, real: Tensor) -> Tensor:
        """In scales from the centre."""
        return outputs / GAIN


HEADS: dict[str, Callable[[int, Study], Head]] = {
    "binary": BinaryHead,
    "multiclass": ClassHead,
    "next-visit": NextVisitHead,
    "multilabel": LabelsHead,
    "regression": MedianHead,
    "trajectory": ProcessHead,
}
