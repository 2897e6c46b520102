"""clinmm's networks under stock Opacus."""

from collections.abc import Callable

import torch
from opacus.grad_sample import GradSampleModule, GradSampleModuleExpandedWeights, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch import Tensor, nn

from clinmm.models.encoder import Mode
from clinmm.models.inputs import Inputs
from clinmm.models.layers import Shared
from clinmm.models.network import Network

MODES: dict[str, Callable[[nn.Module, float], nn.Module]] = {
    "hooks": lambda model, clip: GradSampleModule(model, loss_reduction="sum"),
    "functorch": lambda model, clip: GradSampleModule(model, loss_reduction="sum", force_functorch=True),
    "expanded weights": lambda model, clip: GradSampleModuleExpandedWeights(model, loss_reduction="sum"),
    "ghost": lambda model, clip: GradSampleModuleFastGradientClipping(model, loss_reduction="sum", max_grad_norm=clip),
    "fast clipping": lambda model, clip: GradSampleModuleFastGradientClipping(
        model, loss_reduction="sum", max_grad_norm=clip, use_ghost_clipping=False
    ),
}
_IDLE = ("balance", "own_features")
"""Weights that get no gradient under DP's defaults. Opacus refuses a step in which a trained weight has none."""


class _Table(nn.Module):
    """A `Shared` as a linear layer of a constant, which is the same function in a form that Opacus knows."""

    def __init__(self, shared: Shared) -> None:
        super().__init__()
        self.shape, self.linear = shared.weight.shape, nn.Linear(1, shared.weight.numel(), bias=False)
        self.linear.weight.data = shared.weight.data.view(-1, 1)

    def forward(self, patients: int) -> Tensor:
        return self.linear(torch.ones(patients, 1)).unflatten(1, self.shape)


class Losses(nn.Module):
    """Rows of a cohort to their losses. It takes the network over, and keeps the order of its weights."""

    def __init__(self, network: Network, inputs: Inputs | None = None, labels: Tensor | None = None) -> None:
        super().__init__()
        self.network, self.inputs, self.labels = network, inputs, labels
        self.mode = Mode(lambda shape, chance: torch.rand(shape) < chance)
        for parent in list(network.modules()):
            vars(parent).pop("forward", None)  # Opacus gets plain linear layers, without clinmm's padding.
            for name, child in parent.named_children():
                if name in _IDLE:
                    child.requires_grad_(False)
                elif isinstance(child, Shared):
                    setattr(parent, name, _Table(child))

    def forward(self, rows: Tensor) -> Tensor:
        return self.network.losses(self.inputs[rows], self.labels[rows], self.mode)


class Stepper:
    """DP-SGD in one mode, cut into micro-batches as Opacus's `BatchMemoryManager` cuts them."""

    def __init__(self, mode: str, losses: Losses, clip: float, sigma: float, learning_rate: float) -> None:
        self.losses, self._model = losses, MODES[mode](losses, clip)
        self._two_passes = isinstance(self._model, GradSampleModuleFastGradientClipping)
        self._optimizer = (DPOptimizerFastGradientClipping if self._two_passes else DPOptimizer)(
            torch.optim.SGD(losses.parameters(), learning_rate),
            noise_multiplier=sigma,
            max_grad_norm=clip,
            expected_batch_size=None,
            loss_reduction="sum",
        )

    def step(self, rows: Tensor, micro_batch: int) -> None:
        parts = rows.split(micro_batch)
        for number, part in enumerate(parts, 1):
            self.micro_batch(part, is_last=number == len(parts))

    def micro_batch(self, rows: Tensor, is_last: bool = False) -> None:
        self._optimizer.signal_skip_step(not is_last)
        self._optimizer.zero_grad(set_to_none=True)
        each = self._model(rows)
        if self._two_passes:
            DPTensorFastGradientClipping(self._model, self._optimizer, each, "sum").backward()
        else:
            each.sum().backward()
        self._optimizer.step()

    def clipped_sum(self) -> Tensor:
        """Of the last step, before noise."""
        sums = (each.summed_grad if each.requires_grad else 0 * each for each in self.losses.parameters())
        return torch.cat([each.flatten() for each in sums])
