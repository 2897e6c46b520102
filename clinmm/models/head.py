"""The base class of each task's `Head`: the last layer, and the loss of each stay."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models.inputs import Inputs
from clinmm.study.schema import Study


class Equation(NamedTuple):
    """How one linear output becomes a prediction: by `formula`, of the `sum` that is `origin + unit * output`."""

    formula: str
    origin: float = 0.0
    unit: float = 1.0
    steps: tuple[tuple[str, str], ...] = ()
    """The name and the formula of each value that it needs on the way."""


class TaskHead(nn.Module):
    """One linear layer from the encoding [B, ..., width] to outputs [B, ...] or [B, ..., outputs].

    A task's `Head` takes `(width, study)`, passes its number of outputs on to this class, and defines `loss`.
    """

    encoder_gain = 0.4
    """Scales the encoder's output beside the direct path, so that its many weights do not take the whole clip norm."""
    is_sparse = False
    """Whether training holds its weights on overlapping inputs towards zero. That suits a loss in log-odds."""
    averages_paths = False
    """Whether, without DP, the encoder and the direct path each learn to predict alone. See `Network.trains_apart`."""
    steepest: Callable[[Tensor], Tensor] | None = None
    """From the outputs, the steepest slope [B] that any label could give the loss. See `Network.weighs_stays`."""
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
        """Return the change in the outputs for this change in the first columns of the encoding."""
        return F.linear(change, self.linear.weight[:, : change.shape[-1]]).squeeze(-1)

    def reported(self, outputs: Tensor, inputs: Inputs, change: Tensor) -> tuple[Tensor, Tensor]:
        """Return what the metrics are given: the outputs, and those after each `change` [B, passes, ...] by dropout."""
        return outputs, outputs[:, None] + self.shift(change)

    @property
    def equation(self) -> Equation | None:
        """Given where a reader can compute the prediction from the linear outputs."""
        return None

    def coefficients(self) -> Tensor:
        """Return, for a head with an `equation`, each output's intercepts and then its slopes, in float64."""
        return torch.column_stack([self.linear.bias, self.linear.weight]).detach().double()

    def set_coefficients(self, coefficients: Tensor) -> None:
        self.linear.load_state_dict({"bias": coefficients[:, 0], "weight": coefficients[:, 1:]})

    def start_from(self, rates: Any) -> None:
        """Set the weights so that everyone is predicted what the released counts say. By default nothing is set."""

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each stay's loss [B], from its own outputs and label alone."""
        raise NotImplementedError

    def explained(self, outputs: Tensor, real: Tensor) -> Tensor:
        """Return the number [B] that is explained, such as a risk's log-odds, for stays whose outputs are `real`."""
        return outputs
