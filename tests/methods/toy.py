"""A whole method in one module: a linear score along the difference between the two outcomes' mean inputs."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field

from clinmm.methods import method
from clinmm.privacy.query import Query
from clinmm.study.schema import MethodConfig


class Config(MethodConfig):
    method: Literal["centroids"] = "centroids"
    rounds: int = Field(1, ge=1, description="The means are averaged over so many rounds.")
    gain: float = Field(1.0, gt=0, description="Scales the score.")


def queries(study, share):
    return [Query("means", "sums of inputs by outcome", None, bound=4.0, share=share, rounds=study.training.rounds)]


class Method(method.Method):
    """It suits `model.name = "logistic"`, whose weights are one for each input and then a bias."""

    def contributions(self, query, weights, network, inputs, labels):
        rate = 1 / (1 + np.exp(-weights[-1]))

        def rows(stays):
            features = network.encoder(inputs[torch.from_numpy(stays)]).numpy()
            return np.pad(features, ((0, 0), (0, 1))) * (labels.numpy()[stays, None] - rate)

        return rows

    def start(self, weights, training, stays):
        return {"weights": weights, "stays": np.array([stays])}

    def advance(self, state, summed):
        scale = self.study.training.gain / state["stays"][0] / summed.query.rounds
        state["weights"] = state["weights"] + (scale * summed.values).astype(np.float32)
