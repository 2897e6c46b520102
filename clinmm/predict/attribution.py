"""Integrated gradients (Sundararajan et al., 2017) of the log-odds of the risk, by Captum."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from clinmm.models.encoder import Mode
from clinmm.models.inputs import CHARTING, SUMMARIES, Inputs
from clinmm.models.network import Network
from clinmm.runtime.compute import device, map_chunks

INTEGRATION_POINTS = 32
_VARIED = ("values", "summaries", "codes", "static", "notes", "images", "concepts", "measurements")


class Attributions(NamedTuple):
    """The parts of B stays' log-odds."""

    features: Tensor  # [B, features] in the order of the inputs' columns: measured, coded, static, notes, images
    by_step: Tensor  # [B, T, F] each measured feature's part by step, if the inputs have `measurements`
    concepts: Tensor  # [B, K]
    reference: Tensor  # [B] the log-odds of the reference
    rest: Tensor  # [B] what features and concepts leave of the difference from it
    notes: Tensor  # [B, T, N, note_width] the mean slope in each embedding, whose product with it is its part
    images: Tensor  # [B, T, I, image_width] the same


def attribute(network: Network, inputs: Inputs, mode: Mode) -> Attributions:
    """Return each input's part in the difference between a stay's log-odds and those of a reference.

    The reference was measured at the same times, had typical values, and had no code, note or image.
    """
    from captum.attr import IntegratedGradients

    def attribute_chunk(rows: Tensor) -> Attributions:
        chunk = inputs[rows].to(device())
        given = {name: getattr(chunk, name) for name in _VARIED if getattr(chunk, name).numel()}
        reference = {name: torch.zeros_like(tensor) for name, tensor in given.items()}
        if "summaries" in given:
            reference["summaries"][..., -len(CHARTING) :] = chunk.summaries[..., -len(CHARTING) :]
        if "measurements" in given:
            reference["measurements"][:, :2] = chunk.measurements[:, :2]
        with torch.no_grad():
            real = network(chunk, mode)

        def logit(*varied: Tensor) -> Tensor:
            copies = torch.arange(len(varied[0]), device=device()) % len(chunk)
            outputs = network(replace(chunk[copies], **dict(zip(given, varied, strict=True))), mode)
            out = network.head.explained(outputs, real[copies])
            return out + 0 * sum(each.sum() for each in varied)  # Captum wants a gradient for what a model ignores.

        method = IntegratedGradients(logit, multiply_by_inputs=False)
        found = method.attribute(tuple(given.values()), tuple(reference.values()), n_steps=INTEGRATION_POINTS)
        slopes = replace(chunk, **{name: slope.detach().float() for name, slope in zip(given, found, strict=True)})
        values, summaries, codes, static, notes, images, concepts, measurements = (
            getattr(slopes, name) * (getattr(chunk, name) - reference.get(name, 0)) for name in _VARIED
        )
        by_step = values + _by_step(chunk, measurements[:, 2])
        by_feature = [by_step.sum(1) + summaries.sum(2), codes.sum(1), static, notes.sum((1, 3)), images.sum((1, 3))]
        by_step += _by_step(chunk, _through_summaries(chunk, slopes.summaries))
        features, concepts = torch.cat(by_feature, 1), concepts.sum(2)
        with torch.no_grad():
            start, end = logit(*reference.values()), logit(*given.values())
        rest = end - start - features.sum(1) - concepts.sum(1)
        return Attributions(features, by_step, concepts, start, rest, slopes.notes, slopes.images)

    network.to(device())
    chunks = torch.arange(len(inputs)).split(max(1, network.chunk_size // INTEGRATION_POINTS))
    return Attributions(*(torch.cat(parts).cpu() for parts in zip(*map_chunks(attribute_chunk, chunks), strict=True)))


def _through_summaries(inputs: Inputs, slopes: Tensor) -> Tensor:
    """Return each measurement's part [N] in its feature's summaries, times their slopes [B, F, summaries]."""
    _, column, value = inputs.measurements.T
    cell = torch.repeat_interleave(inputs.measurement_counts) * slopes.shape[1] + column.long()
    place, counts = torch.arange(len(cell), device=cell.device), torch.bincount(cell)
    first, last = (counts.scatter_reduce(0, cell, place, end, include_self=False)[cell] for end in ("amin", "amax"))
    shares = {"mean": 1 / counts[cell], "first": place == first, "last": place == last}
    for name, end in (("lowest", "amin"), ("highest", "amax")):
        reaches = value == value.new_zeros(len(counts)).scatter_reduce(0, cell, value, end, include_self=False)[cell]
        shares[name] = reaches / torch.zeros_like(counts).index_add(0, cell, reaches.long())[cell]
    own = slopes.flatten(0, 1)[cell]
    return value * sum(share * own[:, SUMMARIES.index(name)] for name, share in shares.items())


def _by_step(inputs: Inputs, amounts: Tensor) -> Tensor:
    """Sum an amount for each measurement by stay, step and feature, to [B, T, F]."""
    return torch.zeros_like(inputs.values).index_put(inputs.measurement_cells(), amounts, accumulate=True)
