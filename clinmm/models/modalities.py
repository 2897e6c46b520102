"""Each modality of the inputs as plain numbers, and the encoder that embeds one."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models.inputs import Inputs, Layout
from clinmm.models.layers import selective
from clinmm.study.features import CODED, EMBEDDED, MEASURED

FLAG = 0.25
"""The size of "was measured" beside values of unit scale. Charting habits transfer less well than values."""
EMBEDDING_SIZE = 4.0
"""The length of a note's or an image's embedding beside values of unit scale."""


class Channel(NamedTuple):
    """One modality's inputs at each step, and the steps at which it was recorded."""

    x: Tensor  # [B, T, width], with T = 1 for a static modality
    recorded: Tensor  # [B, T] bool


def channel_widths(layout: Layout) -> dict[str, int]:
    """The width of each modality that the study has."""
    widths = {
        "vitals": 2 * layout.vitals,
        "labs": 2 * layout.labs,
        "scales": 2 * layout.scales,
        "codes": layout.codes,
        "medication": layout.medication,
        "static": 2 * layout.static,
        "notes": layout.notes * layout.note_width,
        "images": layout.images * layout.image_width,
    }
    return {name: width for name, width in widths.items() if width}


def channels(inputs: Inputs, layout: Layout) -> dict[str, Channel]:
    """Return each modality that the study has. Measured values are followed by a flag for each that was seen."""

    def flagged(values: Tensor, seen: Tensor) -> Channel:
        return Channel(torch.cat([values, FLAG * seen], -1), seen.any(-1))

    def plain(x: Tensor) -> Channel:
        return Channel(x, x.any(-1))

    sizes = [layout.vitals, layout.labs, layout.scales]
    measured = map(flagged, inputs.values.split(sizes, -1), inputs.seen.split(sizes, -1))
    every: dict[str, Channel] = {
        **dict(zip(MEASURED, measured, strict=True)),
        **dict(zip(CODED, map(plain, inputs.codes.split([layout.codes, layout.medication], -1)), strict=True)),
        "static": flagged(inputs.static[:, None], inputs.known[:, None]),
        "notes": plain(EMBEDDING_SIZE * inputs.notes.flatten(2)),
        "images": plain(EMBEDDING_SIZE * inputs.images.flatten(2)),
    }
    return {name: every[name] for name in channel_widths(layout)}


def over_window(embeddings: Tensor) -> Tensor:
    """Return the mean embedding [B, N width] of notes or images [B, T, N, width], over the steps that have one."""
    steps = embeddings.any(-1, keepdim=True).sum(1).clamp(min=1)
    return (embeddings.sum(1) * (EMBEDDING_SIZE / steps)).flatten(1)


def whole_window(inputs: Inputs, name: str, channel: Channel) -> Tensor:
    """Return a modality's mean over the window, [B, width]."""
    return over_window(getattr(inputs, name)) if name in EMBEDDED else channel.x.mean(1)


def carried_forward(x: Tensor, recorded: Tensor) -> Tensor:
    """Return x [B, T, width] with each step replaced by the latest recorded one, or else by the first."""
    latest = (recorded * torch.arange(x.shape[1], device=x.device)).cummax(1).values
    return F.one_hot(latest, x.shape[1]).to(x.dtype) @ x


class ModalityEncoder(nn.Module):
    """One modality's embedding, GELU(W x + b), from [B, ..., inputs] to [B, ..., width]."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.embed = selective(nn.Linear(inputs, width))

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(self.embed(x))
