"""Gaussian noise for releases, and the Opacus optimiser that adds it to gradients."""

import numpy as np
import torch
from numpy.typing import NDArray
from opacus.optimizers import DPOptimizerFastGradientClipping

from clinmm.privacy.accounting import Mechanism
from clinmm.privacy.randomness import Randomness

STEPS_IN_SIGMA = 1024
"""A noised gradient is rounded to this fraction of its noise. The noise's tails would leave gaps in a finer grid."""


def _noised(exact: NDArray[np.floating], noise: float, step: float, randomness: Randomness) -> NDArray[np.float64]:
    """Add noise of this standard deviation to every entry, in float64, and round once to multiples of `step`."""
    total = randomness.normal(exact.size).reshape(exact.shape)
    total *= noise
    total += exact
    total /= step
    np.rint(total, out=total)
    total *= step
    return total


def noised_counts(exact: NDArray[np.float64], mechanism: Mechanism, randomness: Randomness) -> NDArray[np.float64]:
    """Noised counts, rounded to sixteenths. The low bits of a float would tell neighbouring counts apart."""
    if not mechanism.noise:
        return exact.astype(np.float64)  # With nothing to hide, rounding would only lose small sums.
    return _noised(exact, mechanism.noise, 1 / 16, randomness) + 0.0  # Adding zero takes the sign off -0.0.


class PrivateOptimizer(DPOptimizerFastGradientClipping):  # type: ignore[misc]
    """Takes clipped sums in `.grad`, adds noise, divides by a public divisor, and steps.

    Opacus's own noise comes from a generator with a 32-bit seed, so `add_noise` is replaced.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, mechanism: Mechanism, divisor: float, randomness: Randomness
    ) -> None:
        super().__init__(
            optimizer,
            noise_multiplier=mechanism.sigma,
            max_grad_norm=mechanism.sensitivity,
            expected_batch_size=divisor,
        )
        self._mechanism, self._randomness = mechanism, randomness

    def add_noise(self) -> None:
        for parameter in self.params:
            exact = parameter.summed_grad.cpu().numpy()
            total = _noised(exact, self._mechanism.noise, self._mechanism.noise / STEPS_IN_SIGMA, self._randomness)
            parameter.grad = torch.from_numpy(total).to(parameter)
