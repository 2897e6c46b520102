"""The settings of one training that follow from its released count and its noise, and so cost no privacy."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from torch import nn

from clinmm.methods.dp_sgd.config import Config
from clinmm.methods.dp_sgd.optimiser import TAU, Lasso, Steps
from clinmm.methods.method import Weights
from clinmm.models.network import Network

_SLOWEST_ENCODER = 0.25
_ENCODER_TAU = 1e-4
"""The gradients of graph and attention layers are 1e-5 to 3e-4, so the head's tau would hold them still."""
_USUAL_WIDTH = 16
"""The step size suits a layer with this many inputs."""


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

    def steps(self, config: Config) -> Steps:
        """Return how FedAdam moves each weight. Its steps would be just as long when noise alone drives them.

        An encoder has many weights with little gradient each. Slowing it also keeps the folds near enough to average.
        Noise fills most of each step, so no gradient would pass a threshold, and a compact layer needs no other brake.
        """
        if self.network.study.model.is_linear and not self.noise:
            return Steps()
        pace, tau, threshold = _by_layer(self.network)
        if self.noise:
            pace = pace if self.network.study.model.size == "paper" else np.sign(pace)
            pace = pace * np.float32((1 + self.noise / 0.02) ** -0.5 if self.network.weighs_stays else 1)
            pace[: self.network.encoder_size] *= max(_SLOWEST_ENCODER, self.chance_share)
            return Steps(pace, tau)
        # In a smaller sample a real gradient stands out less. A saved model's weights are no guess to be pulled back.
        strength = min(1.5, config.sparsity * min(1, 4 * config.sampling_rate) ** 0.5) * (not config.start)
        return Steps(pace, tau, strength * threshold)

    @property
    def stretch(self) -> float:
        """The factor on the head's change in the mean of the folds.

        Each fold holds its weights back against its own noise, and their mean has less. Calibration alone would undo
        only part of that, since it is as noisy.
        """
        return 1 + 0.2 * (1 - self.chance_share) ** 2 * self.network.weighs_stays


@lru_cache(maxsize=2)
def _by_layer(network: Network) -> tuple[Weights, Weights, Weights]:
    """Return each weight's pace, tau and threshold without noise. A step should move every layer's output alike."""
    is_large = network.study.model.size == "paper"
    columns = []
    for name, weight in network.named_parameters():
        layer = network.get_submodule(name.rpartition(".")[0])
        pace, tau, threshold = np.empty((3, *weight.shape), np.float32)
        in_encoder = name.startswith("encoder.")
        pace[...] = vars(layer).get("pace", 1)
        tau[...] = _ENCODER_TAU if in_encoder else TAU
        threshold[...] = vars(layer).get("threshold", 0) * (weight.dim() > 1)
        if in_encoder and isinstance(layer, nn.Linear):
            is_inner = is_large and "threshold" not in vars(layer)
            pace[...] = min(1, _USUAL_WIDTH / layer.in_features) ** (1 if is_inner else 0.5)
        elif weight is network.head.linear.weight and is_large and network.encoder_size:
            pace[:, : network.encoder.width] = min(1, _USUAL_WIDTH / network.encoder.width)
        elif layer is network.balance:
            pace[...] = network.trains_apart
        columns.append([pace.ravel(), tau.ravel(), threshold.ravel()])
    pace, tau, threshold = map(np.concatenate, zip(*columns, strict=True))
    return pace, tau, threshold
