"""What every task head has in common. A head owns its output and its loss for each patient."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models.inputs import Inputs
from clinmm.study.schema import Study


class TaskHead(nn.Module):
    """[B, ..., width] to outputs [B, ...] or [B, ..., outputs], by one linear layer."""

    encoder_gain = 0.4
    """Beside the direct path the encoder speaks softly, so that its many weights do not take the whole clip norm."""
    is_sparse = False
    """Whether training holds its weights on overlapping inputs towards zero. That suits a loss in log-odds."""
    calibration_gain = 1.0
    """Scales a stay's gradient in the calibration's intercepts, so that it is seldom or never longer than 1."""
    from_counts: tuple[str, ...] = ()
    """The weights that `start_from` decides even where training starts from a saved model."""

    def __init__(self, width: int, outputs: int, *, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(width, outputs, bias)

    def forward(self, encoded: Tensor, inputs: Inputs) -> Tensor:
        return self.linear(encoded).squeeze(-1)

    def make_planner(self, study: Study, encoder_width: int) -> Any:
        """Return a second module that decodes a plan of actions from the head's input and outputs, or None."""
        return None

    def shift(self, change: Tensor) -> Tensor:
        """How the outputs move when the first columns of the input do."""
        return F.linear(change, self.linear.weight[:, : change.shape[-1]]).squeeze(-1)

    def reported(self, outputs: Tensor, inputs: Inputs, change: Tensor) -> tuple[Tensor, Tensor]:
        """What the task's metrics are given: the outputs, and those after each `change` [B, passes, ...] by dropout."""
        return outputs, outputs[:, None] + self.shift(change)

    def start_from(self, rates: Any) -> None:
        """Predict for everyone what the released counts say."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def explained(self, outputs: Tensor, real: Tensor) -> Tensor:
        """What an explanation follows, such as a risk's log-odds, on the way to a stay whose outputs are `real`."""
        raise NotImplementedError
