"""The weights that a model of format 1 or 2 lacks. Each is part of a term that vanishes when it is zero."""

import re
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clinmm.models.network import Network

_ADDED = {
    "kstamm": "hidden|temporal.position|cross_modal.gate",
    "mstgca": "hidden|temporal.position|lift|graph.own_features|cross_modal.gate",
    "timegraph": "nodes.shape|edges.position|gate",
    "dhg4dp": "context|position",
    "mskt": "hidden|kernels.fading",
}
"""For each encoder, the modules that hold them."""
_ADDED_ELSEWHERE = ("balance.weight", "head.trends.weight", "head.lag.weight")


def _is_added(network: Network, name: str) -> bool:
    in_encoder = _ADDED.get(network.study.model.name)
    return name in _ADDED_ELSEWHERE or bool(in_encoder and re.match(rf"encoder\.({in_encoder})\.", name))


def added_weights(network: Network) -> NDArray[np.bool_]:
    """Return which of `Network.weights` they are."""
    parts = [np.full(weight.numel(), _is_added(network, name)) for name, weight in network.named_parameters()]
    return np.concatenate(parts)


def migrated_tensors(network: Network, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a model's named weights of an earlier format with the added ones."""
    zeros = {name: torch.zeros_like(weight) for name, weight in network.named_parameters() if _is_added(network, name)}
    return zeros | dict(stored)


def migrated_vector(network: Network, stored: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return a vector of weights of any format, which its length tells, as `Network.set_weights` takes it."""
    kept = ~added_weights(network)
    if len(stored) != kept.sum():
        return stored
    weights = np.zeros(len(kept), np.float32)
    weights[kept] = stored
    return weights
