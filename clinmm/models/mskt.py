"""MSKT: an embedding of each time step, kernel matrices across the steps, and a Transformer encoder."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models.encoder import ALONE, AttentionShares, Encoder, Mode
from clinmm.models.hidden import HiddenLayer
from clinmm.models.inputs import Inputs, Layout
from clinmm.models.layers import Attention, Shared, dropout, masked, norm, shares, weighted_mean
from clinmm.models.modalities import ModalityEncoder, channel_widths, channels
from clinmm.privacy.layers import DropoutMask
from clinmm.study.model import Model

KERNELS = {"linear": (1.0, 4.0), "polynomial": (0.9, 0.7), "rbf": (0.45, 0.25), "matern": (0.65, 0.1)}
"""Where each starts: its length scale between embeddings, and its reach in time as a share of the window."""


class Size(NamedTuple):
    width: int
    heads: int
    layers: int
    hidden: int


SIZES = {"compact": Size(16, 2, 1, 16), "paper": Size(512, 8, 6, 2048)}


def kernel_matrix(name: str, x: Tensor, scale: Tensor) -> Tensor:
    """Return k(x_s, x_t) [B, T, T] for x [B, T, d], whose rows are no longer than 1, at a length scale [B, 1, 1]."""
    inner = x @ x.mT / scale.square()
    if name == "linear":
        return inner
    if name == "polynomial":
        return ((1 + inner) / 2) ** 3
    own = inner.diagonal(dim1=1, dim2=2)
    squared = (own[:, :, None] + own[:, None] - 2 * inner).clamp(min=0)
    if name == "rbf":
        return torch.exp(-squared / 2)
    distance = (3 * squared + 1e-4).sqrt()  # Matern 3/2. The root has no slope at zero.
    return (1 + distance) * torch.exp(-distance)


class MultiScaleKernels(nn.Module):
    """Each step's likeness to every other step, under N kernels. [B, T, d] and [B, T] to [B, T, d].

    K_n(s, t) = k_n(x_s, x_t) exp(-(fading_n (s - t) / T)^2)
    z_t = W [K_1(t, .), ..., K_N(t, .)]

    A stay's steps are much alike, so kernels of one scale all say the same. Each starts at its own, in value and time.
    """

    def __init__(self, names: list[str], steps: int, width: int) -> None:
        super().__init__()
        self.names = names
        self.scales = Shared(len(names))
        self.fading = Shared(len(names))
        scales, reaches = torch.tensor([KERNELS[name] for name in names]).T
        self.scales.weight.data = scales.log().atanh()
        self.fading.weight.data = 1 / reaches
        self.transform = nn.Linear(len(names) * steps, width, bias=False)

    def forward(self, x: Tensor, present: Tensor) -> Tensor:
        out: Tensor = self.transform((self.matrices(x) * present[:, None, None]).flatten(2))
        return out

    def matrices(self, x: Tensor) -> Tensor:
        """Return K_n(s, t) as [B, s, N, t]."""
        unit = norm(x) / x.shape[-1] ** 0.5
        scales = self.scales(len(x))[..., None, None].tanh().exp()
        alike = torch.stack([kernel_matrix(name, unit, scales[:, n]) for n, name in enumerate(self.names)], 2)
        times = torch.arange(x.shape[1], device=x.device) / x.shape[1]
        return alike * torch.exp(-(self.fading(len(x))[:, None, :, None] * (times[:, None, None] - times)).square())


class TransformerLayer(nn.Module):
    """Self-attention across steps and then a feed-forward network, each with a residual. [B, T, d] to the same."""

    def __init__(self, size: Size, *, attends: bool) -> None:
        super().__init__()
        self.attention = Attention(size.width, size.heads) if attends else None
        self.widen, self.narrow = nn.Linear(size.width, size.hidden), nn.Linear(size.hidden, size.width)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        if self.attention:
            x = self.attention(x, bias)
        out: Tensor = x + self.narrow(F.gelu(self.widen(norm(x))))
        return out


class _Steps(NamedTuple):
    tokens: Tensor  # [B, T, d]
    present: Tensor  # [B, T] bool: something was recorded in the step, or it is the last
    modalities: Tensor  # [B, M] how long each modality's embedding is, summed over the steps


class MSKT(Encoder):
    """MSKT, a Transformer over time steps that are first compared with each other by several kernels.

    x_t = sum_m GELU(W_m modality_tm + b_m)                                   [B, T, width]
    e = Transformer(x + MultiScaleKernels(x) + position)                      [B, T, width]
    z = HiddenLayer(summaries, norm(W dropout([e_T, mean_t e_t]) + b))        [B, width]
    """

    def __init__(self, layout: Layout, options: Model) -> None:
        super().__init__()
        size, without = SIZES[options.size], options.without
        self.layout, self.width, self.dropout = layout, size.width, options.dropout
        widths = channel_widths(layout)
        self.embed = nn.ModuleDict({name: ModalityEncoder(width, size.width) for name, width in widths.items()})
        names = [name for name in KERNELS if f"{name}_kernel" not in without and "kernels" not in without]
        self.kernels = MultiScaleKernels(names, layout.steps, size.width) if names else None
        self.position = Shared(layout.steps, size.width, std=0.1)
        attends = "temporal_attention" not in without
        self.layers = nn.ModuleList(TransformerLayer(size, attends=attends) for _ in range(size.layers))
        self.output = nn.Linear(2 * size.width, size.width)
        self.hidden = HiddenLayer(layout, options, size.width)

    def trunk(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        x, present, _ = self._steps(inputs)
        for layer in self.layers:
            x = layer(x, masked(present)[:, None, None])
        return torch.cat([x[:, -1], weighted_mean(x, present), self.hidden(inputs, mode.keep)], -1)

    def top(self, trunk: Tensor, keep: DropoutMask | None = None) -> Tensor:
        steps, units = trunk.split([2 * self.width, self.hidden.units], -1)
        return self.hidden.top(norm(self.output(dropout(steps, self.dropout, keep))), units, keep)

    def attention(self, inputs: Inputs, mode: Mode = ALONE) -> AttentionShares:
        """Return the last step's attention in the first layer. Modalities have none, and go by their size."""
        (x, present, modalities), first = self._steps(inputs), self.layers[0].attention
        by_step = shares(present.to(x.dtype))
        if isinstance(first, Attention):
            by_step = first.weights(x, masked(present)[:, None, None])[:, -1]
        return AttentionShares(tuple(self.embed), shares(modalities), by_step, None)

    def _steps(self, inputs: Inputs) -> _Steps:
        given = channels(inputs, self.layout)
        present = F.one_hot(torch.full_like(inputs.patient, self.layout.steps - 1), self.layout.steps).bool()
        parts = []
        for name, (x, recorded) in given.items():
            parts.append((self.embed[name](x) * recorded.any(1)[:, None, None]).expand(-1, self.layout.steps, -1))
            present = present if name == "static" else present | recorded
        x = sum(parts[1:], parts[0])
        if self.kernels:
            x = x + self.kernels(x, present)
        sizes = torch.stack([part.detach().flatten(1).norm(dim=1) for part in parts], 1)
        return _Steps(x + self.position(len(inputs)), present, sizes)
