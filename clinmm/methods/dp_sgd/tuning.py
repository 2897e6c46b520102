"""The settings of one training that follow from its released count and its noise, and so cost no privacy."""

from dataclasses import dataclass

import numpy as np

from clinmm.methods.dp_sgd.optimiser import Lasso, Pace
from clinmm.methods.method import Weights
from clinmm.models.network import Network

_SLOWEST_ENCODER = 0.25


@dataclass(frozen=True)
class Tuning:
    network: Network
    stays: float
    noise: float
    """The standard deviation of the noise in a gradient's entry, averaged over a whole training."""

    @property
    def chance_share(self) -> float:
        """The part of a gradient's error that comes from the sample of patients. It is 1 without noise."""
        chance = 0.1 / self.stays**0.5
        return float(chance / np.hypot(chance, self.noise))

    def lasso(self, sparsity: float, centre: Weights) -> Lasso:
        """Return a penalty that keeps a weight only if its gradient stands out from chance and noise."""
        sparse = self.network.sparse_weights
        chance = (0.15 if self.network.weighs_stays else 0.04) / self.stays**0.5
        strengths = [np.hypot(chance, 0.7 * self.noise), 0.7 * self.noise]
        each = np.repeat(strengths, [len(sparse.overlapping), len(sparse.plain)])
        return Lasso(sparse.all, sparsity * each, centre, sparse.alike)

    def pace(self, size: int) -> Pace:
        """Return the factor on FedAdam's step size, whose steps are just as long when noise alone drives them.

        An encoder has many weights with little gradient each. Slowing it also keeps the folds near enough to average.
        """
        if not self.noise:
            return 1.0
        pace = np.full(size, (1 + self.noise / 0.02) ** -0.5 if self.network.weighs_stays else 1, np.float32)
        pace[: self.network.encoder_size] *= max(_SLOWEST_ENCODER, self.chance_share)
        return pace

    @property
    def stretch(self) -> float:
        """The factor on the head's change in the mean of the folds.

        Each fold holds its weights back against its own noise, and their mean has less. Calibration alone would undo
        only part of that, since it is as noisy.
        """
        return 1 + 0.2 * (1 - self.chance_share) ** 2 * self.network.weighs_stays
