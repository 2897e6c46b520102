"""MSTGCA: modality encoders, a patient graph at each step, temporal attention, and cross-modal attention."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from clinmm.models import graph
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
    quickened,
    weighted_mean,
)
from clinmm.models.modalities import Channel, ModalityEncoder, carried_forward, channel_widths, channels
from clinmm.privacy.layers import DropoutMask, aligned
from clinmm.study.features import EMBEDDED
from clinmm.study.model import Model

LINKED_SHARE = 0.5
"""The share of patients who get their neighbours in a training step. Released scores use none."""


class Size(NamedTuple):
    width: int
    heads: int
    graph_layers: int
    prototypes: int


SIZES = {"compact": Size(16, 2, 2, 6), "paper": Size(256, 8, 3, 32)}


class TemporalAttention(nn.Module):
    """Causal attention over steps, with a learned bias b for each head and distance. [B, T, d] to the same.

        p = Position(h)    out_t = p_t + W sum_(s <= t) softmax_s(q_t . k_s / sqrt(d) + b_(t - s)) v_s

    The heads' windows start from local, where b falls by 4 over all the steps, to global, where it is level.
    """

    def __init__(self, steps: int, size: Size) -> None:
        super().__init__()
        self.by_distance = Shared(size.heads, steps)
        self.attention = Attention(size.width, size.heads)
        self.position = Position(steps, size.width)
        with torch.no_grad():
            self.by_distance.weight.copy_(torch.linspace(-4, 0, size.heads).outer(torch.arange(steps) / steps))

    def forward(self, h: Tensor) -> Tensor:
        steps = h.shape[1]
        # BLAS rounds rows of other lengths by the patient's place.
        h = nn.functional.pad(self.position(h), (0, 0, 0, -steps % 4))
        return self.attention(h, self._bias(h))[:, :steps]

    def weights(self, h: Tensor) -> Tensor:
        """Return the attention weights [B, T, T]."""
        return self.attention.weights(self.position(h), self._bias(h))

    def _bias(self, h: Tensor) -> Tensor:
        step = torch.arange(h.shape[1], device=h.device)
        distance = step[:, None] - step
        table = self.by_distance(len(h))
        bias = table.index_select(-1, distance.clamp(0, table.shape[-1] - 1).flatten()).unflatten(-1, distance.shape)
        return bias + masked(distance >= 0)


class GraphConvolution(nn.Module):
    """Gated layers over edges from the prototypes and, where the mode allows, from other patients.

    Two patients are alike by each modality's own features and by its embedding, in a learned proportion. A graph that
    is not `dynamic` keeps the edges of the first step, the only ones that know nothing of later steps.
    """

    def __init__(self, modalities: int, size: Size, *, links_patients: bool, dynamic: bool) -> None:
        super().__init__()
        self.links_patients, self.dynamic = links_patients, dynamic
        self.domain_weights = quickened(Shared(modalities), 4)
        self.prototypes = Shared(size.prototypes, modalities, size.width, std=0.3)
        self.propagate = graph.Propagate()
        self.layers = nn.ModuleList(graph.GatedGraphLayer(size.width) for _ in range(size.graph_layers))
        self.own_features = Shared(1)
        nn.init.constant_(self.own_features.weight, 1.5)  # Its squared tanh is their share.

    def forward(
        self, h: Tensor, domains: Tensor, features: Sequence[Tensor], alpha: Tensor, patient: Tensor, mode: Mode
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the nodes [B, T, d] after the layers, and what they send to their neighbours."""
        patients, steps = h.shape[:2]
        basis = slice(None) if self.dynamic else slice(1)
        omega = torch.softmax(self.domain_weights(patients), -1)[:, None]
        keys = graph.directions(domains[:, basis])
        query = (keys * omega.unsqueeze(-1)).flatten(2)

        prototype_domains = self.prototypes(patients)
        prototypes = norm(weighted_mean(prototype_domains, alpha))
        edges = graph.prototype_edges(h[:, basis], query, prototypes, graph.directions(prototype_domains).flatten(2))
        from_prototypes, degree = self.propagate(prototypes, edges), edges.weight.sum(-1, keepdim=True)

        sent = {"patient": patient, "layer0": h}
        others = mode.neighbours or (sent if mode.linked and self.links_patients else None)
        if others:
            own = [graph.directions(x.expand(-1, steps, -1)[:, basis]) for x in features]
            share = self.own_features(patients).tanh().square().unsqueeze(-1)
            weighted = [x * weight for x, weight in zip(own, (share * omega).split(1, -1), strict=True)]
            query = aligned(torch.cat([(1 - share) * query, *weighted], -1))
            sent["keys"] = aligned(torch.cat([keys.flatten(2), *own], -1))
            senders = others["layer0"][:, basis]
            edges = graph.patient_edges(
                h[:, basis], query, patient, senders, others["keys"], others["patient"], mode.buckets
            )
            if not self.dynamic:
                edges = graph.repeated(edges, steps)
            if mode.keep:
                linked = mode.keep(torch.Size([patients, 1, 1]), LINKED_SHARE).to(h.device)
                edges = edges._replace(weight=edges.weight * linked)
            degree = degree + edges.weight.sum(-1, keepdim=True)
        for depth, layer in enumerate(self.layers):
            sent[f"layer{depth}"] = h
            incoming = from_prototypes + self.propagate(others[f"layer{depth}"], edges) if others else from_prototypes
            h = layer(h, incoming, degree)
        return h, sent


class _Nodes(NamedTuple):
    local: Tensor  # [B, T, d] after the graph layers
    domains: Tensor  # [B, T, M, d] each modality's embedding
    present: Tensor  # [B, T, M] bool: the modality has been recorded by this step
    sent: Mapping[str, Tensor] | None


class MSTGCA(Encoder):
    """MSTGCA, a causal encoder over a graph of patients or prototypes at each step.

        x_tm = GELU(W_m modality_tm + b_m)          [B, T, M, width]
        h_t = Graph(norm(sum_m alpha_m x_tm))       [B, T, width], alpha being learned shares of the modalities present
        a = TemporalAttention(h)_T                  [B, width]
        c = mean_m CrossModalAttention(mean_t x_tm + l_m * a)
        z = HiddenLayer(summaries, norm(mean_t h_t + W dropout([a, c]) + b))

    z is [B, width]. `each_step` gives it at every step, from the summaries and the steps up to that one.
    """

    is_causal = True

    def __init__(self, layout: Layout, options: Model) -> None:
        super().__init__()
        size, without = SIZES[options.size], options.without
        self.layout, self.width, self.dropout = layout, size.width, options.dropout
        self.links_patients = options.graph == "patients"
        widths = channel_widths(layout)
        self.encoders = nn.ModuleDict({name: ModalityEncoder(width, size.width) for name, width in widths.items()})
        self.fusion_weights = Shared(len(widths))
        dynamic = "dynamic_graph" not in without
        self.graph = (
            GraphConvolution(len(widths), size, links_patients=self.links_patients, dynamic=dynamic)
            if "graph" not in without
            else None
        )
        self.temporal = TemporalAttention(layout.steps, size) if "temporal_attention" not in without else None
        self.cross_modal = CrossModalAttention(size.width, size.heads, on="cross_modal" not in without)
        self.transform = nn.Linear(2 * size.width, size.width)
        self.lift = Shared(len(widths), size.width, std=0.5)
        self.hidden = HiddenLayer(layout, options, size.width)

    def trunk(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        local, domains, present, _ = self._nodes(inputs, mode)
        latest = (self.temporal(local) if self.temporal else local)[:, -1]
        crossed = self._cross(weighted_mean(domains.transpose(1, 2), present.mT) + self._lifted(latest), present[:, -1])
        return torch.cat([local.mean(1), latest, crossed, self.hidden(inputs, mode.keep)], -1)

    def top(self, trunk: Tensor, keep: DropoutMask | None = None) -> Tensor:
        pooled, attended, units = trunk.split([self.width, 2 * self.width, self.hidden.units], -1)
        return self.hidden.top(norm(pooled + self.transform(dropout(attended, self.dropout, keep))), units, keep)

    def each_step(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        local, domains, present, _ = self._nodes(inputs, mode)
        pooled = _mean_so_far(local, torch.ones_like(present[..., 0]))
        course = self.temporal(local) if self.temporal else local
        crossed = self._cross(_mean_so_far(domains, present) + self._lifted(course), present)
        units = self.hidden(inputs, mode.keep)[:, None].expand(-1, self.layout.steps, -1)
        return self.top(torch.cat([pooled, course, crossed, units], -1), mode.keep)

    def attention(self, inputs: Inputs, mode: Mode = ALONE) -> AttentionShares:
        local, domains, present, _ = self._nodes(inputs, mode)
        course = self.temporal(local) if self.temporal else local
        received = self.cross_modal.received(_mean_so_far(domains, present) + self._lifted(course), present)
        own_step = torch.eye(self.layout.steps, device=local.device).expand(len(local), -1, -1)
        by_step = (self.temporal.weights(local) if self.temporal else own_step)[:, -1]
        return AttentionShares(tuple(self.encoders), received[:, -1], by_step, received)

    def neighbours(self, inputs: Inputs) -> Mapping[str, Tensor] | None:
        return self._nodes(inputs, Mode(linked=True)).sent if self.links_patients else None

    def _nodes(self, inputs: Inputs, mode: Mode) -> _Nodes:
        given, steps = channels(inputs, self.layout), self.layout.steps
        present = torch.stack([(one.recorded.cumsum(1) > 0).expand(-1, steps) for one in given.values()], 2)
        features = {name: _standing(name, one) for name, one in given.items()}
        domains = torch.stack(
            [self._embed(name, x, given[name]).expand(-1, steps, -1) for name, x in features.items()], 2
        )
        domains = domains * present.unsqueeze(-1)
        alpha = torch.softmax(self.fusion_weights(len(inputs)), -1)[:, None]
        h = norm(weighted_mean(domains, alpha * present))
        if not self.graph:
            return _Nodes(h, domains, present, None)
        own = [domains[:, :, place] if name in EMBEDDED else x for place, (name, x) in enumerate(features.items())]
        local, sent = self.graph(h, domains, own, alpha, inputs.patient, mode)
        return _Nodes(local, domains, present, sent)

    def _lifted(self, course: Tensor) -> Tensor:
        """Return each modality's reading [B, ..., M, d] of what the graph and temporal levels gave, [B, ..., d]."""
        lift = self.lift(len(course))
        return course.unsqueeze(-2) * (lift[:, None] if course.dim() == 3 else lift)

    def _embed(self, name: str, x: Tensor, channel: Channel) -> Tensor:
        """A note or an image holds until the next."""
        embedded = self.encoders[name](x)
        return carried_forward(embedded, channel.recorded) if name in EMBEDDED else embedded

    def _cross(self, pathways: Tensor, present: Tensor) -> Tensor:
        return weighted_mean(self.cross_modal(pathways, present), present)


def _standing(name: str, channel: Channel) -> Tensor:
    """A diagnosis stays once made. Medication is of its own step."""
    return channel.x.cummax(1).values if name == "codes" else channel.x


def _mean_so_far(x: Tensor, counted: Tensor) -> Tensor:
    """Return the running mean of x [B, T, ..., d], which is zero at the steps that are not counted [B, T, ...]."""
    return x.cumsum(1) / counted.cumsum(1).clamp(min=1).unsqueeze(-1)
