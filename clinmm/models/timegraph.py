"""The time-feature graph: a GCN reads each stay's nodes, gated convolutions and attention read its edges."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models.bipartite import BINS, Bipartite
from clinmm.models.encoder import ALONE, Encoder, Mode
from clinmm.models.inputs import Inputs, Layout
from clinmm.models.layers import Attention, Position, Shared, dropout, norm
from clinmm.models.modalities import FLAG, ModalityEncoder, channel_widths, channels, whole_window
from clinmm.privacy.layers import DropoutMask
from clinmm.study.features import MEASURED
from clinmm.study.model import Model

TAPS = 3
"""The steps that a convolution spans."""
_GATE_AT_THE_END, _GATE_FALL = 2.0, 8.0  # The untrained forget gate keeps 83% of the newest edge and 7% of the oldest.
_LEAST_MEMORY = 0.02


class Size(NamedTuple):
    width: int
    heads: int
    graph_layers: int
    edge_layers: int


SIZES = {"compact": Size(16, 2, 2, 2), "paper": Size(64, 4, 3, 3)}


def divergences_times(p: Tensor, weights: Tensor) -> Tensor:
    """Return K W / (1 + mean K) as [B, F, d], where K[f, g] = KL(p_f || p_g), p is [B, F, bins] and W [B, F, d].

    K[f, g] = sum p_f log p_f - p_f . log p_g, so the product needs no [F, F] matrix.
    """
    log = p.log()
    own = (p * log).sum(-1, keepdim=True)
    mean = own.mean(1, keepdim=True) - (p.mean(1, keepdim=True) * log.mean(1, keepdim=True)).sum(-1, keepdim=True)
    return (own * weights.sum(1, keepdim=True) - p @ (log.mT @ weights)) / (1 + mean)


class GraphLayer(nn.Module):
    """One exchange between time nodes t [M, d] and feature nodes f [B, F, d], along the edges A.

        t' = softsign(t + A f W_1)    f' = f + GELU(A^T t' W_2)

    Both weights are applied on the features' side, where patients lie along the first axis.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.send, self.receive = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, graph: Bipartite, times: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        times = F.softsign(times + graph.to_times(self.send(features)))
        return times, features + F.gelu(self.receive(graph.to_features(times)))


class Nodes(nn.Module):
    """A GCN from time differences and KL divergences, pooled over the measured features to [B, width].

    A feature node also reads its own distribution, since a very low reading has an edge of little weight.
    """

    def __init__(self, features: int, size: Size) -> None:
        super().__init__()
        self.width = size.width
        self.read = Shared(features, size.width, std=features**-0.5)
        self.identity = Shared(features, size.width, std=0.3)  # Its square is in the pool, and must stay small.
        self.shape = nn.Linear(BINS, size.width, bias=False)
        self.layers = nn.ModuleList(GraphLayer(size.width) for _ in range(size.graph_layers))

    def forward(self, graph: Bipartite) -> Tensor:
        stays, measured = graph.shape[0], (graph.degree > 0).unsqueeze(-1)
        identity, times = self.identity(stays), graph.time_differences(self.width)
        distributions = graph.distributions()
        divergences = divergences_times(distributions, self.read(stays)) / graph.shape[1] ** 0.5
        features = identity + divergences + self.shape(BINS**0.5 * distributions)
        for layer in self.layers:
            times, features = layer(graph, times, features)
        return (features * identity * measured).sum(1) / graph.shape[1] ** 0.5


class Convolution(nn.Module):
    """A causal convolution with a residual, x_t + GELU(W [x_t-2, x_t-1, x_t] + b). [B, T, d] to the same."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.kernel = nn.Linear(TAPS * width, width)

    def forward(self, x: Tensor) -> Tensor:
        padded, steps = F.pad(x, (0, 0, TAPS - 1, 0)), x.shape[1]
        return x + F.gelu(self.kernel(torch.cat([padded[:, tap : tap + steps] for tap in range(TAPS)], -1)))


class EdgeLayer(nn.Module):
    """Halves the steps, then gates and convolves them, and attends to the edges as they were. [B, T, d] to T / 2."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.gate = nn.Linear(size.width, size.width)
        self.convolve, self.attend = Convolution(size.width), Attention(size.width, size.heads)

    def forward(self, x: Tensor, plain: Tensor, bias: Tensor) -> Tensor:
        x = F.avg_pool1d(x.mT, 2, ceil_mode=True).mT
        return self.attend(self.convolve(2 * torch.sigmoid(self.gate(x)) * x), bias, plain)


class Edges(nn.Module):
    """The edge branch: what a forget gate leaves of the measurements attends to all of them. It gives [B, width].

    The gate keeps (1 + softsign(a_f + b_f t + c_f v)) / 2 of feature f's value v at time t.
    """

    def __init__(self, layout: Layout, size: Size) -> None:
        super().__init__()
        self.steps = layout.steps
        self.gate = Shared(3, layout.measured)
        self.across_features = ModalityEncoder(2 * layout.measured, size.width)
        self.convolve, self.attend = Convolution(size.width), Attention(size.width, size.heads)
        self.position = Position(layout.steps, size.width)
        self.layers = nn.ModuleList(EdgeLayer(size) for _ in range(size.edge_layers - 1))

    def forward(self, graph: Bipartite) -> Tensor:
        a, b, c = map(graph.on_edges, self.gate(graph.shape[0]).unbind(1))
        opening = (a + _GATE_AT_THE_END) + (b + 1) * _GATE_FALL * (graph.time - 1) + c * graph.value
        kept = (1 + F.softsign(opening)) / 2
        sums = graph.over_time(self.steps, graph.value, 1.0, kept * graph.value, kept)
        plain = self.position(self._convolved(sums[0], sums[1], 0.5))
        remembered = self._convolved(sums[2].cumsum(1), sums[3].cumsum(1), _LEAST_MEMORY)
        bias = plain.new_zeros(1, 1, 1, self.steps)
        x = self.attend(remembered, bias, plain)
        for layer in self.layers:
            x = layer(x, plain, bias)
        return x[:, -1]

    def _convolved(self, values: Tensor, weights: Tensor, least: float) -> Tensor:
        """Sums [B, T, F] to [B, T, d]. A feature with no edge adds nothing, and one with many counts once."""
        total = weights + least
        columns = torch.cat([values / total, FLAG * weights / total], -1)
        return self.convolve(self.across_features(columns))


class TimeGraph(Encoder):
    """The time-feature graph, which fuses its nodes, its edges and each other modality by learned weights.

    x = [Nodes(graph), Edges(graph), GELU(W_m modality_m + b_m), ...]    [B, K, width]
    g = 1 + h + tanh(G concat(x))                                        [B, K, width], and so the stay's own
    z = norm(W dropout(concat(g * x)) + b)                               [B, width]
    """

    def __init__(self, layout: Layout, options: Model) -> None:
        super().__init__()
        size, without = SIZES[options.size], options.without
        size = size._replace(
            heads=1 if "multi_head" in without else size.heads,
            graph_layers=1 if "deep_graph" in without else size.graph_layers,
        )
        self.layout, self.width, self.dropout = layout, size.width, options.dropout
        self.nodes = Nodes(layout.measured, size) if layout.measured and "nodes" not in without else None
        self.edges = Edges(layout, size) if layout.measured and "edges" not in without else None
        widths = {name: width for name, width in channel_widths(layout).items() if name not in MEASURED}
        self.others = nn.ModuleDict({name: ModalityEncoder(width, size.width) for name, width in widths.items()})
        parts = bool(self.nodes) + bool(self.edges) + len(self.others)
        self.fusion = Shared(parts, size.width) if "learned_fusion" not in without else None
        self.gate = nn.Linear(parts * size.width, parts * size.width, bias=False) if self.fusion else None
        self.output = nn.Linear(parts * size.width, size.width)

    def trunk(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        parts, given = [], channels(inputs, self.layout)
        if self.layout.measured:
            graph = Bipartite(inputs, self.layout.measured)
            parts += [
                branch(graph) * graph.degree.any(1, keepdim=True) for branch in (self.nodes, self.edges) if branch
            ]
        for name, encode in self.others.items():
            parts.append(encode(whole_window(inputs, name, given[name])) * given[name].recorded.any(1, keepdim=True))
        joined = torch.cat(parts, 1)
        if not (self.fusion and self.gate):
            return joined
        return joined * (1 + self.fusion(len(inputs)).flatten(1) + torch.tanh(self.gate(joined)))

    def top(self, trunk: Tensor, keep: DropoutMask | None = None) -> Tensor:
        return norm(self.output(dropout(trunk, self.dropout, keep)))
