"""DP-SGD across sites: each stay contributes the gradient of its loss, and the coordinator optimises."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clinmm.methods import method
from clinmm.methods.dp_sgd.calibration import calibration_rows, corrected, correction_from
from clinmm.methods.dp_sgd.config import Config
from clinmm.methods.dp_sgd.optimiser import Lasso, take_step
from clinmm.methods.method import State, Summed, Weights
from clinmm.models.encoder import Mode
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.privacy.query import Query, Training
from clinmm.privacy.sums import Batch, Gradients, Rows
from clinmm.runtime.compute import device, padded


class Method(method.Method):
    """Its state has the optimiser's vectors, the lasso's centre and strength, and each round of calibration."""

    def contributions(
        self, query: Query, weights: Weights, network: Network, inputs: Inputs, labels: Tensor
    ) -> Rows | Gradients:
        def losses(batch: Batch) -> Tensor:
            own = inputs.chunk(batch.rows, batch.size).to(device())
            truth = labels[padded(batch.rows, batch.size)].to(device())
            return network.losses(own, truth, Mode(batch.keep, batch.linked, batch.buckets))

        if query.descent:
            return Gradients(network, losses, network.chunk_size)
        network.set_weights(torch.tensor(weights))
        return lambda stays: calibration_rows(network, inputs, labels, torch.from_numpy(stays))

    def start(self, weights: Weights, training: Training, stays: float) -> State:
        """The lasso's strength follows the gradient's error: from sampling, and from the noise."""
        strength = np.hypot(0.04 / stays**0.5, 0.7 * self.gradient_noise(training, stays))
        lasso = {"centre": weights[self._sparse], "strength": np.array([self._config.sparsity * strength])}
        return {"weights": weights, **lasso}

    def add_fold(self, folds: State, state: State, start: Weights, stays: float) -> State:
        """Folds begin alike, but for what their own counts set. So it is their changes that are averaged, by size."""
        total = folds.get("stays", np.zeros(1)) + stays
        mean = folds.get("change", np.zeros_like(start))
        return {"stays": total, "change": mean + np.float32(stays / total[0]) * (self.model(state) - start - mean)}

    def start_from_folds(self, folds: State, weights: Weights, training: Training, stays: float) -> State:
        return self.start(weights, training, stays) | {"weights": weights + folds["change"]}

    def gradient_noise(self, training: Training, stays: float) -> float:
        """Return the standard deviation of the noise in a gradient's entry, averaged over a whole training."""
        query = self.queries["training"]
        sites = len(training.sites)
        draws = sites * training.noise_sharers * query.rounds * query.mechanism.steps
        return float(query.noise / query.divisor(stays / sites) / draws**0.5)

    def weights_for(self, state: State, query: Query) -> Weights:
        return state["weights"] if query.descent else self.model(state)

    def advance(self, state: State, summed: Summed) -> None:
        if summed.query.descent:
            lasso = Lasso(self._sparse, float(state["strength"][0]), state["centre"])
            take_step(state, summed.values, summed.round, self._config, lasso)
        elif not summed.saturated:
            noise = summed.query.noise * len(summed.sites) ** 0.5
            state["calibration"] = np.vstack([*state.get("calibration", ()), np.append(summed.values, noise)])

    def model(self, state: State) -> Weights:
        return corrected(self.study, state.get("average", state["weights"]), list(state.get("calibration", ())))

    def details(self, state: State) -> dict[str, Any]:
        correction = correction_from(self.study, list(state.get("calibration", ())))
        return {"calibration": correction and vars(correction)}

    @property
    def _config(self) -> Config:
        assert isinstance(self.study.training, Config)
        return self.study.training

    @cached_property
    def _sparse(self) -> NDArray[np.int64]:
        return Network(self.study).sparse_weights().numpy()
