"""Gaussian noise for releases, and the Opacus optimiser that adds it to gradients."""

import numpy as np
import torch
from numpy.typing import NDArray
from opacus.optimizers import DPOptimizerFastGradientClipping
from torch import Tensor

from clinmm.privacy.accounting import Mechanism
from clinmm.privacy.randomness import Randomness

STEPS_IN_SIGMA = 1024
"""A noised gradient is rounded to this fraction of its noise. The noise's tails would leave gaps in a finer grid."""


def _normal(like: Tensor, randomness: Randomness) -> Tensor:
    """Return the draws of `Randomness.normal` on a tensor's device. On a core they would outlast a GPU's whole step."""
    if like.is_cpu:
        return torch.from_numpy(randomness.normal(like.numel())).view_as(like)
    words = torch.tensor(np.frombuffer(randomness.bytes(8 * like.numel()), "<i8"), device=like.device)
    uniform = ((words >> 12 & 2**52 - 1).double() + 0.5) * 2.0**-52
    return torch.special.ndtri(uniform).view_as(like)


def _noised(exact: Tensor, noise: float, step: float | None, randomness: Randomness) -> Tensor:
    """Add noise of this standard deviation to every entry, in float64, and round to multiples of any `step`."""
    noised = _normal(exact, randomness).mul_(noise).add_(exact)
    return noised.div_(step).round_().mul_(step) if step else noised


def noised_counts(
    exact: NDArray[np.float64], mechanism: Mechanism, randomness: Randomness, sharers: int = 1
) -> NDArray[np.float64]:
    """Noised counts, rounded to sixteenths. The low bits of a float would tell neighbouring counts apart.

    With a part of a shared noise, they are rounded only once, into fixed point. A colluder's count sets that grid, and
    could line it up with a grid of the site's own so that the sum gave the site's part away.
    """
    if not mechanism.noise:
        return exact.astype(np.float64)  # With nothing to hide, rounding would only lose small sums.
    noise = mechanism.noise / sharers**0.5
    noised = _noised(torch.tensor(exact), noise, 1 / 16 if sharers == 1 else None, randomness)
    return noised.numpy() + 0.0  # Adding zero takes the sign off -0.0.


class GradientDescent:
    """The steps of `torch.optim.SGD`, whose first use imports torch's compiler in each site's process."""

    def __init__(self, parameter: Tensor, learning_rate: float, weight_decay: float = 0.0) -> None:
        self.param_groups = [{"params": [parameter]}]
        self._parameter = parameter
        self._learning_rate = learning_rate
        self._weight_decay = weight_decay

    def step(self) -> None:
        assert self._parameter.grad is not None
        value = self._parameter.data
        value.sub_(self._parameter.grad.add(value, alpha=self._weight_decay), alpha=self._learning_rate)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._parameter.grad = None


class PrivateOptimizer(DPOptimizerFastGradientClipping):  # type: ignore[misc]
    """Takes clipped sums in `.grad`, adds noise, divides by a public divisor, and steps.

    Opacus's own noise comes from a generator with a 32-bit seed, so `add_noise` is replaced.
    """

    def __init__(
        self,
        optimizer: GradientDescent,
        mechanism: Mechanism,
        divisor: float,
        randomness: Randomness,
        sharers: int = 1,
    ) -> None:
        """A part of a shared noise is not rounded here, for the reason that `noised_counts` gives."""
        super().__init__(
            optimizer,
            noise_multiplier=mechanism.sigma,
            max_grad_norm=mechanism.sensitivity,
            expected_batch_size=divisor,
        )
        self._noise = mechanism.noise / sharers**0.5
        self._step = self._noise / STEPS_IN_SIGMA if sharers == 1 else None
        self._randomness = randomness

    def add_noise(self) -> None:
        for parameter in self.params:
            parameter.grad = _noised(parameter.summed_grad, self._noise, self._step, self._randomness).to(parameter)
