"""Running a trained network over a cohort."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clinmm.models.encoder import ALONE, Mode
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.runtime.compute import deterministic, device, map_chunks

MOST_CANDIDATES = 4096
"""The patients of a site among whom neighbours are sought. It keeps the time linear in the cohort."""


class Outputs(NamedTuple):
    outputs: NDArray[np.float64]  # [B, ...] the head's, without dropout
    plans: Tensor  # [B, length], with no columns where the study has no plan
    passes: NDArray[np.float64]  # [B, passes, ...] the head's, under each mask of dropout


def among(network: Network, inputs: Inputs) -> Mode:
    """Return the mode in which these stays are each other's neighbours, for an encoder that links patients."""
    if not (network.encoder.links_patients and len(inputs)):
        return ALONE
    with torch.no_grad(), deterministic():
        return Mode(neighbours=network.to(device()).encoder.neighbours(inputs[_candidates(inputs)].to(device())))


def run(network: Network, inputs: Inputs, mode: Mode | None, passes: int = 0) -> Outputs:
    """Return the network's outputs for every stay, and those of so many passes of Monte Carlo dropout.

    With no mode, as for a release, not even the rounding of a stay's result depends on who else is there. Every stay
    meets the same dropout masks, so that its result is its own, and repeats.
    """

    def keep(shape: torch.Size, chance: float) -> Tensor:
        return torch.rand(shape[1:], generator=torch.Generator().manual_seed(0)) < chance

    def work(chunk: Inputs) -> tuple[Tensor, ...]:
        trunk = network.encoder.trunk(chunk, mode or ALONE)
        encoded = network.encoder.top(trunk)
        joined = network.joined(encoded, chunk)
        outputs = network.head(joined, chunk)
        plans = network.planner.decode(joined, outputs) if network.planner else chunk.patient[:, None][:, :0]
        dropped = network.encoder.top(trunk[:, None].expand(-1, passes, -1), keep)
        outputs, varied = network.head.reported(outputs, chunk, network.scaled(dropped - encoded[:, None]))
        return outputs, plans, varied

    outputs, plans, varied = _by_chunk(network, inputs, work, pad=mode is None)
    return Outputs(outputs.double().numpy(), plans, varied.double().numpy())


def at_step(network: Network, so_far: Inputs, step: int, mode: Mode) -> NDArray[np.float64]:
    """The head's outputs at the end of a step, from inputs that hold nothing later."""

    def work(chunk: Inputs) -> tuple[Tensor, ...]:
        encoder = network.encoder
        encoded = encoder.each_step(chunk, mode)[:, step] if encoder.is_causal else encoder(chunk, mode)
        outputs = network.head(network.joined(encoded, chunk), chunk)
        return network.head.reported(outputs, chunk, encoded[:, None][:, :0])[:1]

    return _by_chunk(network, so_far, work, pad=False)[0].double().numpy()


def _by_chunk(
    network: Network, inputs: Inputs, work: Callable[[Inputs], tuple[Tensor, ...]], *, pad: bool
) -> list[Tensor]:
    if next(network.parameters()).device.type != device().type:  # Even a move to the same place visits every layer.
        network.to(device())
    size = network.chunk_size

    def one(rows: Tensor) -> list[Tensor]:
        with torch.no_grad():
            results = work((inputs.chunk(rows, size) if pad and len(rows) else inputs[rows]).to(device()))
        return [result[: len(rows)].cpu() for result in results]

    return [torch.cat(parts) for parts in zip(*map_chunks(one, torch.arange(len(inputs)).split(size)), strict=True)]


def _candidates(inputs: Inputs) -> torch.Tensor:
    """Each patient's first stay, so that no stay hears of its patient's future through a neighbour."""
    _, first = np.unique(inputs.patient.numpy(), return_index=True)
    evenly = np.linspace(0, len(first) - 1, min(len(first), MOST_CANDIDATES)).round().astype(int)
    return torch.from_numpy(first[evenly])
