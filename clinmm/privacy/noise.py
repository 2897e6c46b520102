"""Gaussian noise for releases, and the Opacus optimiser that adds it to gradients."""

import numpy as np
import torch
from numpy.typing import NDArray
from opacus.optimizers import DPOptimizerFastGradientClipping

from clinmm.privacy.accounting import Mechanism
from clinmm.privacy.randomness import Randomness


def noised(exact: NDArray[np.floating], mechanism: Mechanism, randomness: Randomness) -> NDArray[np.float64]:
    """Add the mechanism's noise to every entry, in float64."""
    return exact.astype(np.float64) + mechanism.noise * randomness.normal(exact.size).reshape(exact.shape)


def noised_counts(exact: NDArray[np.float64], mechanism: Mechanism, randomness: Randomness) -> NDArray[np.float64]:
    """Noised counts, rounded to sixteenths. The low bits of a float would tell neighbouring counts apart."""
    if not mechanism.noise:
        return exact.astype(np.float64)  # With nothing to hide, rounding would only lose small sums.
    return np.rint(16 * noised(exact, mechanism, randomness)) / 16 + 0.0  # Adding zero takes the sign off -0.0.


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
            total = noised(parameter.summed_grad.cpu().numpy(), self._mechanism, self._randomness)
            parameter.grad = torch.from_numpy(total).to(parameter)
