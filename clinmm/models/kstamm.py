"""K-STAMM: attention across features, a time-aware LSTM, images, text, concepts, and cross-modal fusion."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models import logistic
from clinmm.models.encoder import ALONE, AttentionShares, Encoder, Mode
from clinmm.models.hidden import HiddenLayer
from clinmm.models.inputs import Inputs, Layout
from clinmm.models.layers import (
    Attention,
    CrossModalAttention,
    Position,
    Shared,
    dropout,
    masked,
    norm,
    selective,
    weighted_mean,
)
from clinmm.models.modalities import EMBEDDING_SIZE, ModalityEncoder, channel_widths, channels, whole_window
from clinmm.privacy.layers import DropoutMask
from clinmm.study.features import CODED, MEASURED
from clinmm.study.model import Model
from clinmm.study.pretrained import CONCEPT_WIDTH


class Size(NamedTuple):
    width: int
    heads: int
    attention_layers: int
    memory: int
    lstm_layers: int


SIZES = {"compact": Size(16, 1, 1, 16, 1), "paper": Size(128, 4, 2, 256, 2)}


class FeatureAttention(nn.Module):
    """Self-attention across the features that were measured. [B, F, S] and [B, F] to [B, width].

    A feature's token is e_f + v_f * (W s_f): its own embedding, and its own reading of its summaries s_f.
    """

    def __init__(self, features: int, size: Size) -> None:
        super().__init__()
        self.read = nn.Linear(logistic.WIDTH, size.width, bias=False)
        self.identity = Shared(features, size.width, std=0.3)
        self.direction = Shared(features, size.width, std=1.0)
        self.layers = nn.ModuleList(Attention(size.width, size.heads) for _ in range(size.attention_layers))

    def forward(self, summaries: Tensor, measured: Tensor) -> Tensor:
        tokens = self.identity(len(measured)) + self.direction(len(measured)) * self.read(summaries)
        for layer in self.layers:
            tokens = layer(tokens, masked(measured)[:, None, None])
        return weighted_mean(F.gelu(tokens), measured)


class TimeAwareLSTM(nn.Module):
    """An LSTM that reads only the steps where something was recorded, and forgets as time passes.

        c~ = c exp(-softplus(r) dt)      i, f, o, g = W x + U h + b
        c' = s(f) c~ + s(i) tanh(g)      h' = s(o) tanh(c')

    dt is the time since the last recorded step, as a share of the window, and each unit learns its rate r.
    x is [B, T, inputs], recorded is [B, T], and the output is [B, T, width].
    """

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.read = nn.Linear(inputs, 4 * width)
        self.recur = nn.Linear(width, 4 * width, bias=False)
        self.rate = Shared(width)
        with torch.no_grad():  # Untrained, the units keep from 12% to 95% of their memory at each step.
            self.read.bias[width : 2 * width] = torch.linspace(-2, 3, width)

    def forward(self, x: Tensor, recorded: Tensor) -> Tensor:
        patients, steps = recorded.shape
        # Decaying at every step, recorded or not, multiplies up to exp(-rate dt) over a gap.
        decay = torch.exp(-nn.functional.softplus(self.rate(patients)) / steps)
        h = c = x.new_zeros(patients, self.width)
        states = []
        for drive, present in zip(self.read(x).unbind(1), recorded.unsqueeze(-1).unbind(1), strict=True):
            gates, candidate = (drive + self.recur(h)).split([3 * self.width, self.width], -1)
            write, keep, show = torch.sigmoid(gates).chunk(3, -1)
            c = c * decay
            c = torch.where(present, keep * c + write * torch.tanh(candidate), c)
            h = torch.where(present, show * torch.tanh(c), h)
            states.append(h)
        return torch.stack(states, 1)


class Timeline(nn.Module):
    """A time-aware LSTM, pooled by attention over its steps. Without attention, its last state stands alone.

        h = LSTM(x)    p = Position(h)    a_t = softmax_t(w . p_t)    out = W (sum_t a_t p_t + h_T) + b

    x is [B, T, inputs] and `recorded` [B, T]. It returns out [B, width] and a [B, T].
    """

    def __init__(self, inputs: int, steps: int, size: Size, *, attends: bool) -> None:
        super().__init__()
        widths = [inputs] + [size.memory] * (size.lstm_layers - 1)
        layers = [TimeAwareLSTM(width, size.memory) for width in widths]
        selective(layers[0].read)
        self.layers = nn.ModuleList(layers)
        self.position = Position(steps, size.memory) if attends else None
        self.score = nn.Linear(size.memory, 1, bias=False) if attends else None
        self.output = nn.Linear(size.memory, size.width)

    def forward(self, x: Tensor, recorded: Tensor) -> tuple[Tensor, Tensor]:
        for layer in self.layers:
            x = layer(x, recorded)
        if not (self.score and self.position):
            is_last = recorded & (recorded.cumsum(1) == recorded.sum(1, keepdim=True))
            return self.output(x[:, -1]), is_last.to(x.dtype)
        placed = self.position(x)
        attention = torch.softmax(self.score(placed).squeeze(-1) + masked(recorded), -1)
        return self.output(weighted_mean(placed, attention) + x[:, -1]), attention * recorded


class ConceptPool(nn.Module):
    """Attention over a stay's frozen concept embeddings c [B, K, CONCEPT_WIDTH], to [B, width].

    e_k = GELU(W c_k + b)    out = sum_k softmax_k(w . e_k) e_k
    """

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.encode = ModalityEncoder(CONCEPT_WIDTH, size.width)
        self.score = nn.Linear(size.width, 1, bias=False)

    def forward(self, concepts: Tensor, linked: Tensor) -> Tensor:
        tokens = self.encode(EMBEDDING_SIZE * concepts)
        return weighted_mean(tokens, torch.softmax(self.score(tokens).squeeze(-1) + masked(linked), -1))


class _Views(NamedTuple):
    names: tuple[str, ...]
    tokens: Tensor  # [B, M, width]
    present: Tensor  # [B, M] bool
    by_step: Tensor  # [B, T]


class KSTAMM(Encoder):
    """K-STAMM, in which each view of a stay is one token, and the tokens attend to each other.

        x_measurements = FeatureAttention(summaries)    x_timeline = Timeline(values and codes)
        x_m = GELU(W_m modality_m + b_m)                x_concepts = ConceptPool(concepts)
        z = HiddenLayer(summaries, norm(W dropout(concat(CrossModalAttention(x))) + b))

    The M tokens x are [B, M, width], and z is [B, width].
    """

    def __init__(self, layout: Layout, options: Model) -> None:
        super().__init__()
        size = SIZES[options.size]
        self.layout, self.width, self.dropout = layout, size.width, options.dropout
        widths = channel_widths(layout)
        timed = sum(widths.get(name, 0) for name in MEASURED + CODED)
        self.spatial = FeatureAttention(layout.measured, size) if layout.measured else None
        attends = "temporal_attention" not in options.without
        self.temporal = Timeline(timed, layout.steps, size, attends=attends) if timed else None
        self.others = nn.ModuleDict(
            {name: ModalityEncoder(width, size.width) for name, width in widths.items() if name not in MEASURED}
        )
        self.concepts = ConceptPool(size) if layout.concepts else None
        views = bool(self.spatial) + bool(self.temporal) + len(self.others) + bool(self.concepts)
        self.cross_modal = CrossModalAttention(size.width, size.heads, on="cross_modal" not in options.without)
        self.fuse = nn.Linear(views * size.width, size.width)
        self.hidden = HiddenLayer(layout, options, size.width)

    def trunk(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        views = self._views(inputs)
        crossed = self.cross_modal(views.tokens, views.present).flatten(1)
        return torch.cat([crossed, self.hidden(inputs, mode.keep)], -1)

    def top(self, trunk: Tensor, keep: DropoutMask | None = None) -> Tensor:
        crossed, units = trunk.split([self.fuse.in_features, self.hidden.units], -1)
        return self.hidden.top(norm(self.fuse(dropout(crossed, self.dropout, keep))), units, keep)

    def attention(self, inputs: Inputs, mode: Mode = ALONE) -> AttentionShares:
        views = self._views(inputs)
        return AttentionShares(views.names, self.cross_modal.received(views.tokens, views.present), views.by_step, None)

    def _views(self, inputs: Inputs) -> _Views:
        given, views = channels(inputs, self.layout), {}
        by_step = inputs.values.new_zeros(inputs.values.shape[:2])
        for name, encode in self.others.items():
            views[name] = encode(whole_window(inputs, name, given[name])), given[name].recorded.any(1)
        if self.spatial:
            measured = inputs.seen.any(1)
            views["measurements"] = self.spatial(logistic.summarise(inputs), measured), measured.any(1)
        if self.temporal:
            timed = [channel for name, channel in given.items() if name in MEASURED + CODED]
            recorded = torch.stack([channel.recorded for channel in timed]).any(0)
            course, by_step = self.temporal(torch.cat([channel.x for channel in timed], -1), recorded)
            views["timeline"] = course, recorded.any(1)
        if self.concepts:
            linked = inputs.concepts.any(-1)
            views["concepts"] = self.concepts(inputs.concepts, linked), linked.any(1)
        tokens, present = (torch.stack(part, 1) for part in zip(*views.values(), strict=True))
        return _Views(tuple(views), tokens, present, by_step)
