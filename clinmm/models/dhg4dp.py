"""DHG4DP: hypergraph convolution over each visit's codes, transition attention, a GRU, and attention across visits.

The paper holds a vector for every code of the vocabulary, and masks all but the visit's. Here a visit is K slots, so
a patient costs the same under any vocabulary.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models.encoder import ALONE, AttentionShares, Encoder, Mode
from clinmm.models.inputs import Inputs, Layout
from clinmm.models.layers import Lookup, Shared, dropout, masked, norm, shares, weighted_mean
from clinmm.models.logistic import Summaries
from clinmm.models.modalities import ModalityEncoder
from clinmm.privacy.layers import DropoutMask
from clinmm.study.model import Model


class Size(NamedTuple):
    embedding: int
    attention: int
    width: int


SIZES = {"compact": Size(12, 8, 16), "paper": Size(48, 32, 128)}
MOST_IN_A_STEP = 24
"""Where time steps stand in for visits, the coded features that one holds."""
_SPREAD = 0.5
_RECENCY = 0.5
"""At the start of training, a visit's score is this much below that of the visit after it."""


class Visits(NamedTuple):
    """T visits of K slots. Those that a patient has are the last ones."""

    codes: Tensor  # [B, T, K] numbered from 1, or 0
    weights: Tensor  # [B, T, K] 1 where there is a code
    steps: Tensor  # [B, T] the step of the inputs that each visit is


class Split(NamedTuple):
    """Each slot's relation to the visit before. The three masks [B, T, K] divide a visit's codes between them."""

    persistent: Tensor
    neighbouring: Tensor
    unrelated: Tensor
    same: Tensor  # [B, T, K, K] the slot of the visit before that has the same code
    related: Tensor  # [B, T, K, K] those that have a code of the same family


def split(codes: Tensor, families: Tensor, *, has_graph: bool) -> Split:
    """Return each slot's relation to the visit before. All codes of a first visit are persistent (equation 11)."""
    present, was_present = codes > 0, _before(codes) > 0
    both = present.unsqueeze(-1) & was_present.unsqueeze(-2)
    same = both & (codes.unsqueeze(-1) == _before(codes).unsqueeze(-2))
    related = both & (families.unsqueeze(-1) == _before(families).unsqueeze(-2)) & has_graph
    persistent = same.any(-1) | (present & ~was_present.any(-1, keepdim=True))
    neighbouring = related.any(-1) & ~persistent
    return Split(persistent, neighbouring, present & ~persistent & ~neighbouring, same, related)


def _before(x: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)


class HypergraphConvolution(nn.Module):
    """Each code takes the mean of the hyperedges around it: the visit's persistent codes, and its emerging ones.

    [B, T, K, width] to [B, T, 1, width] (equation 6).
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor, parts: Split) -> Tensor:
        edges = torch.stack([parts.persistent, parts.neighbouring | parts.unrelated], -2)
        return self.mix((shares(edges.to(x.dtype)) @ x).flatten(-2)).unsqueeze(-2)


class Transition(nn.Module):
    """Attention among a visit's emerging codes of one kind, asked by what each was before (equations 16 to 20).

    One next to a known disease was F_n = g(W (E_n + its family's hyperedge)), and an unrelated one was E_r.
    One empty slot stands for all the codes that the paper masks to zero, so that a lone code's past still counts.
    """

    def __init__(self, codes: int, size: Size, *, has_graph: bool) -> None:
        super().__init__()
        self.embed = Lookup(2 * codes, size.embedding, _SPREAD)  # E_n and E_r, in turns.
        self.neighbour = ModalityEncoder(size.embedding, size.embedding) if has_graph else None
        self.query_key = nn.Linear(size.embedding, 2 * size.attention, bias=False)
        self.value = nn.Linear(size.embedding, size.width, bias=False)

    def forward(self, codes: Tensor, diagnosed: Tensor, context: Tensor, parts: Split) -> Tensor:
        own, near = self.embed(2 * codes + parts.unrelated), parts.neighbouring.unsqueeze(-1)
        before = torch.where(near, self.neighbour(own + context), own) if self.neighbour else own
        query, key = self.query_key(before).chunk(2, -1)
        alike = torch.where(near, parts.neighbouring.unsqueeze(-2), parts.unrelated.unsqueeze(-2))
        scores = query @ key.mT / key.shape[-1] ** 0.5 + masked(alike)
        return torch.softmax(F.pad(scores, (1, 0)), -1)[..., 1:] @ self.value(diagnosed)


class EmergingContext(nn.Module):
    """What each code takes from its visit, asked by the codes that emerged in the visit before (equations 7 to 9).

        Z_en^t = softmax(Z_N^(t-1) W_q (Z_N^(t-1) W_k)^T / sqrt(a)) Z_D^t W_v

    Z_D is [B, T, K, embedding], and Z_N is its rows of emerging codes, with zeros for the rest. W_v gives the result as
    the GRU's gates read it, [B, T, K, 3 width].
    """

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.query_key = nn.Linear(size.embedding, 2 * size.attention, bias=False)
        self.value = nn.Linear(size.embedding, 3 * size.width, bias=False)

    def forward(self, diagnosed: Tensor, parts: Split) -> Tensor:
        emerging = parts.neighbouring | parts.unrelated
        before = parts.same.to(diagnosed.dtype) @ _before(diagnosed * emerging.unsqueeze(-1))
        query, key = self.query_key(before).chunk(2, -1)
        scores = query @ key.mT / key.shape[-1] ** 0.5 + masked(emerging | parts.persistent).unsqueeze(-2)
        out: Tensor = self.value(torch.softmax(scores, -1) @ diagnosed)
        return out


class ModifiedGRU(nn.Module):
    """A GRU with a state for each code of a visit. [B, T, K, inputs] to [B, T, K, width].

    A persistent code updates its own state from the visit before (equations 22 to 24), from its vector and its
    `context` (10). An emerging one starts from its transition (25 and 26).
    """

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.read = nn.Linear(inputs, 3 * width)
        self.gates = nn.Linear(width, 2 * width, bias=False)
        self.candidate = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, emerging: Tensor | None, parts: Split, context: Tensor | None = None) -> Tensor:
        width = self.candidate.in_features
        states = [x.new_zeros(len(x), x.shape[2], width)]
        starts = None if emerging is None else emerging.tanh().unbind(1)
        reads = self.read(x) if context is None else self.read(x) + context
        for visit, read in enumerate(reads.unbind(1)):
            own, (for_gates, for_candidate) = parts.same[:, visit].to(x.dtype) @ states[-1], read.split(2 * width, -1)
            update, reset = torch.sigmoid(for_gates + self.gates(own)).chunk(2, -1)
            state = torch.lerp(own, torch.tanh(for_candidate + self.candidate(reset * own)), update)
            states.append(torch.where(parts.persistent[:, visit, :, None], state, starts[visit]) if starts else state)
        return torch.stack(states[1:], 1)


class DHG4DP(Encoder):
    """DHG4DP, which follows each code from visit to visit. Without visits, a time step with coded features is one.

    p = GELU(W summaries + b)                                               [B, embedding]
    d_tk = GELU(W (E_code + E_family + Hypergraph_t + p) + b)               [B, T, K, embedding]
    v_t = max_k ModifiedGRU(d, Transition(d), EmergingContext(d))_tk        [B, T, width]
    z = norm(W dropout([sum_t softmax_t(w . v_t + position_t) v_t, p]) + b) [B, width]
    """

    families: Tensor

    def __init__(self, layout: Layout, options: Model) -> None:
        super().__init__()
        size, without, codes = SIZES[options.size], options.without, len(layout.families) + 1
        self.width, self.dropout = size.width, options.dropout
        self.has_graph = "graph" not in without and len(set(layout.families)) < len(layout.families)
        self.register_buffer("families", torch.tensor([-1, *layout.families]) + 1, persistent=False)
        self.summaries = Summaries(layout, options)
        self.patient = None if "symptoms" in without else ModalityEncoder(self.summaries.width, size.embedding)
        self.embed = Lookup(codes, size.embedding, _SPREAD)
        self.family = Lookup(int(self.families.max()) + 1, size.embedding, _SPREAD) if self.has_graph else None
        self.convolve = None if "hypergraph" in without else HypergraphConvolution(size.embedding)
        self.diagnosed = ModalityEncoder(size.embedding, size.embedding)
        self.transition = None if "transition" in without else Transition(codes, size, has_graph=self.has_graph)
        self.context = None if "transition" in without else EmergingContext(size)
        self.gru = ModifiedGRU(size.embedding, size.width)
        self.score = None if "temporal_attention" in without else nn.Linear(size.width, 1, bias=False)
        self.position = None
        if self.score:
            self.position = Shared(layout.steps)
            self.position.weight.data = _RECENCY * torch.arange(1.0 - layout.steps, 1)
        self.fuse = nn.Linear(size.width + size.embedding * bool(self.patient), size.width)

    def trunk(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        patient = self._patient(inputs)
        pooled, attention = self._by_visit(_visits(inputs), patient)
        return torch.cat([weighted_mean(pooled, attention), *([] if patient is None else [patient])], -1)

    def top(self, trunk: Tensor, keep: DropoutMask | None = None) -> Tensor:
        return norm(self.fuse(dropout(trunk, self.dropout, keep)))

    def attention(self, inputs: Inputs, mode: Mode = ALONE) -> AttentionShares:
        visits = _visits(inputs)
        attention = self._by_visit(visits, self._patient(inputs))[1]
        by_step = torch.zeros_like(attention).scatter(1, visits.steps, attention)
        return AttentionShares(("codes",), by_step.sum(1, keepdim=True), by_step, None)

    def _patient(self, inputs: Inputs) -> Tensor | None:
        return self.patient(self.summaries(inputs)) if self.patient else None

    def _by_visit(self, visits: Visits, patient: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each visit's vector [B, T, width], and its share of the attention [B, T]."""
        codes, families, present = visits.codes, self.families[visits.codes], visits.codes > 0
        parts = split(codes, families, has_graph=self.has_graph)
        own = self.embed(codes) * visits.weights.unsqueeze(-1)
        family = self.family(families) if self.family else torch.zeros_like(own)
        mixed = own + family + (self.convolve(own, parts) if self.convolve else 0)
        diagnosed = self.diagnosed(mixed if patient is None else mixed + patient[:, None, None])
        emerging = None
        if self.transition:
            context = family + shares(parts.related.to(own.dtype)) @ _before(own) if self.convolve else family
            emerging = self.transition(codes, diagnosed, context, parts)
        states = self.gru(diagnosed, emerging, parts, self.context(diagnosed, parts) if self.context else None)
        came = present.any(-1)
        pooled = (states + masked(present).unsqueeze(-1)).amax(2) * came.unsqueeze(-1)
        if not (self.score and self.position):
            return pooled, F.pad(came[:, -1:].to(own.dtype), (came.shape[1] - 1, 0))
        scores = self.score(pooled).squeeze(-1) + self.position(len(pooled))
        return pooled, torch.softmax(scores + masked(came), -1) * came


def _visits(inputs: Inputs) -> Visits:
    if inputs.visits.shape[-1]:
        steps = torch.arange(inputs.visits.shape[1], device=inputs.visits.device).expand(len(inputs), -1)
        return Visits(inputs.visits.long(), (inputs.visits > 0).to(inputs.static.dtype), steps)
    coded = F.pad(inputs.codes, (1, 0))
    steps = coded.any(-1).byte().argsort(dim=1, stable=True)
    coded = coded.take_along_dim(steps.unsqueeze(-1), 1)
    slots = (coded == 0).byte().argsort(dim=-1, stable=True)[..., : min(MOST_IN_A_STEP, max(1, coded.shape[-1] - 1))]
    weights = coded.take_along_dim(slots, -1)
    return Visits(slots * (weights != 0), weights, steps)
