"""DP-SGD across sites: each stay contributes the gradient of its loss, and the coordinator optimises."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clinmm.methods import method
from clinmm.methods.dp_sgd.calibration import Correction, calibration_rows, corrected, correction_from
from clinmm.methods.dp_sgd.config import Config
from clinmm.methods.dp_sgd.optimiser import take_step
from clinmm.methods.dp_sgd.tuning import Tuning
from clinmm.methods.method import State, Summed, Weights
from clinmm.models.encoder import Mode
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.privacy.query import Query, Training
from clinmm.privacy.sums import Batch, Gradients, Rows
from clinmm.runtime.compute import device, padded


class Method(method.Method):
    """Its state has the optimiser's vectors, the lasso's centre, its `Tuning`, and each round of calibration."""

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
        tuning = np.array([stays, self.gradient_noise(training, stays)])
        return {"weights": weights, "centre": weights[self._network.sparse_weights.all], "tuning": tuning}

    def add_fold(self, folds: State, state: State, start: Weights, stays: float) -> State:
        """Folds begin alike, but for what their own counts set. So it is their changes that are averaged, by size."""
        total = folds.get("stays", np.zeros(1)) + stays
        mean = folds.get("change", np.zeros_like(start))
        return {"stays": total, "change": mean + np.float32(stays / total[0]) * (self.model(state) - start - mean)}

    def start_from_folds(self, folds: State, weights: Weights, training: Training, stays: float) -> State:
        state = self.start(weights, training, stays)
        change = folds["change"].copy()
        change[self._network.encoder_size :] *= self.tuning(state).stretch
        return state | {"weights": weights + change}

    def tuning(self, state: State) -> Tuning:
        return Tuning(self._network, *state["tuning"].tolist())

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
            tuning = self.tuning(state)
            lasso = tuning.lasso(self._config.sparsity, state["centre"])
            take_step(state, summed.values, summed.round, self._config, lasso, tuning.steps(self._config))
        elif not summed.saturated:
            noise = summed.query.noise * len(summed.sites) ** 0.5
            state["calibration"] = np.vstack([*state.get("calibration", ()), np.append(summed.values, noise)])

    def model(self, state: State) -> Weights:
        return corrected(self.study, state.get("average", state["weights"]), self._correction(state))

    def details(self, state: State) -> dict[str, Any]:
        correction = self._correction(state)
        return {"calibration": correction and vars(correction)}

    def _correction(self, state: State) -> Correction | None:
        return correction_from(self._network, list(state.get("calibration", ())), self.tuning(state).chance_share)

    @property
    def _config(self) -> Config:
        assert isinstance(self.study.training, Config)
        return self.study.training

    @cached_property
    def _network(self) -> Network:
        return Network(self.study)
