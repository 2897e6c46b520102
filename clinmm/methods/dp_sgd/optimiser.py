"""How the coordinator turns summed updates into a model. It sees only released values, so it costs no privacy."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from clinmm.methods.dp_sgd.config import Config
from clinmm.models.network import Network
from clinmm.study.schema import Study

MOMENTUM = 0.8
VARIANCE_DECAY = 0.99
TAU = 3e-3
"""Gradients smaller than this are not scaled up, so that a rare feature does not move as fast as a common one."""
AVERAGED_SHARE = 0.4
"""The model is the mean of the weights over this last share of the rounds, which averages noise away."""
_SOMETIMES_ZERO = ("mean", "variance", "average")


class Lasso(NamedTuple):
    """An L1 penalty on some weights. Its strength follows the gradient's error: from sampling, and from the noise."""

    where: NDArray[np.int64]
    strength: float
    centre: NDArray[np.float32]
    """What they are pulled to: their starting values."""

    @classmethod
    def of(cls, study: Study, gradient_noise: float, patients: float, start: NDArray[np.float32]) -> Self:
        """`patients` is the training's released count."""
        strength = np.hypot(0.04 / patients**0.5, 0.7 * gradient_noise)
        where = Network(study).sparse_weights().numpy()
        return cls(where, study.training.sparsity * float(strength), start[where])


NO_LASSO = Lasso(np.arange(0), 0.0, np.zeros(0, np.float32))


@dataclass
class Optimiser:
    """FedAvg and FedProx add the mean update. FedAdam (Reddi et al., 2021) takes it as a gradient."""

    weights: NDArray[np.float32]
    mean: NDArray[np.float32]
    variance: NDArray[np.float32]
    average: NDArray[np.float32]
    steps: int = 0
    averaged: int = 0

    @classmethod
    def start(cls, weights: NDArray[np.float32]) -> Self:
        return cls(weights, np.zeros_like(weights), np.zeros_like(weights), np.zeros_like(weights))

    def arrays(self) -> dict[str, NDArray[Any]]:
        """For a checkpoint, without the vectors that are still all zero. Writing is much of a round's time."""
        every = {name: np.atleast_1d(value) for name, value in vars(self).items()}
        return {name: array for name, array in every.items() if name not in _SOMETIMES_ZERO or array.any()}

    @classmethod
    def restore(cls, arrays: dict[str, NDArray[Any]]) -> Self:
        weights = arrays["weights"].copy()
        mean, variance, average = (arrays.get(name, np.zeros_like(weights)).copy() for name in _SOMETIMES_ZERO)
        return cls(weights, mean, variance, average, int(arrays["steps"][0]), int(arrays["averaged"][0]))

    def step(self, change: NDArray[np.float64], round: int, training: Config, lasso: Lasso = NO_LASSO) -> None:
        move = change.astype(np.float32)
        rate = training.learning_rate * (training.local_steps or 1)
        pull: NDArray[np.float32] | float = rate * lasso.strength
        self.steps += 1
        if training.strategy == "fedadam":
            move /= rate
            self.mean += (1 - MOMENTUM) * (move - self.mean)
            self.variance += (1 - VARIANCE_DECAY) * (move * move - self.variance)
            spread = np.sqrt(self.variance / (1 - VARIANCE_DECAY**self.steps)) + TAU
            move = self.mean * (training.server_learning_rate / (1 - MOMENTUM**self.steps)) / spread
            pull = training.server_learning_rate * lasso.strength / spread[lasso.where]
        self.weights = self.weights + move
        self.weights[lasso.where] -= (self.weights[lasso.where] - lasso.centre).clip(-pull, pull)
        if round >= (1 - AVERAGED_SHARE) * training.rounds:
            self.averaged += 1
            self.average += (self.weights - self.average) / self.averaged

    @property
    def model(self) -> NDArray[np.float32]:
        return self.average if self.averaged else self.weights
