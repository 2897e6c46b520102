"""The patient graph, rebuilt at each time step, and the gated convolution over it.

An edge from j into patient i has the weight

    w_ij = exp(-|h_i - h_j|^2 / (2 s^2 sqrt(d))) sigmoid((phi_ij - tau) / SOFTNESS)
    phi_ij = sum_m omega_m cos(x_i^m, x_j^m)

The sigmoid stands in for the paper's hard threshold, so that the domain weights omega get a gradient.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import SimpleConv

THRESHOLD = 0.3
KERNEL_WIDTH = 2.0
SOFTNESS = 0.1
MOST_NEIGHBOURS = 8
_ROWS_AT_A_TIME = 256


class Edges(NamedTuple):
    """Edges into B x T (patient, step) nodes. `source` numbers the rows of the senders, flattened."""

    source: Tensor  # [B, T, E]
    weight: Tensor  # [B, T, E]


def directions(domains: Tensor) -> Tensor:
    """Return [..., M, d] as unit vectors, whose dot products are cosines. An absent modality stays zero."""
    return domains * torch.rsqrt(domains.square().sum(-1, keepdim=True) + 1e-2)


def _weight(similarity: Tensor, dots: Tensor, own: Tensor, theirs: Tensor, width: int) -> Tensor:
    distance = (own + theirs - 2 * dots).clamp(min=0)
    return torch.exp(-distance / (2 * KERNEL_WIDTH**2 * width**0.5)) * torch.sigmoid(
        (similarity - THRESHOLD) / SOFTNESS
    )


def prototype_edges(h: Tensor, query: Tensor, prototypes: Tensor, keys: Tensor) -> Edges:
    """Edges from each patient's own view of the P prototypes.

    h is [B, T, d], and query [B, T, M d] holds directions times omega. prototypes is [B, P, d], keys [B, P, M d].
    """
    patients, count, width = prototypes.shape
    own, theirs = h.square().sum(-1, keepdim=True), prototypes.square().sum(-1).unsqueeze(1)
    weight = _weight(query @ keys.mT, h @ prototypes.mT, own, theirs, width)
    source = torch.arange(patients * count, device=h.device).view(patients, 1, count)
    return Edges(source.expand_as(weight), weight)


def patient_edges(
    h: Tensor,
    query: Tensor,
    patient: Tensor,
    others: Tensor,
    keys: Tensor,
    other_patient: Tensor,
    buckets: Tensor | None = None,
) -> Edges:
    """Edges from the most similar of N other patients at the same step, where they pass the threshold.

    others is [N, T, d] and keys [N, T, M d]. No edge joins two stays of one patient. Each of the `buckets` has
    products of its own: a mask over one large product would let a value that is not finite pass between them.
    """
    offered = torch.ones_like(other_patient[None], dtype=torch.bool) if buckets is None else buckets
    (count, length), (steps, width) = offered.shape, h.shape[1:]
    step = torch.arange(steps, device=h.device).view(steps, 1)
    first = length * torch.arange(count, device=h.device).view(count, 1, 1, 1)
    flat, keys, parts = others.flatten(0, 1), keys.unflatten(0, (count, length)).permute(0, 2, 3, 1), []
    by_bucket = (x.unflatten(0, (count, len(x) // count)).split(_ROWS_AT_A_TIME, 1) for x in (h, query, patient))
    for h_i, query_i, patient_i in zip(*by_bucket, strict=True):
        barred = (patient_i.unsqueeze(-1) == other_patient.view(count, 1, length)) | ~offered[:, None]
        every = (query_i.transpose(1, 2) @ keys).add_(-2.0 * barred[:, None])
        similarity, nearest = (x.transpose(1, 2) for x in every.topk(min(MOST_NEIGHBOURS, length)))
        source = (first + nearest) * steps + step
        h_j = flat.index_select(0, source.flatten()).view(*source.shape, width)
        own, dots = h_i.square().sum(-1, keepdim=True), (h_i.unsqueeze(-2) * h_j).sum(-1)
        weight = _weight(similarity, dots, own, h_j.square().sum(-1), width)
        parts.append(Edges(source, weight * (similarity > THRESHOLD)))
    return Edges(*(torch.cat(part, 1).flatten(0, 1) for part in zip(*parts, strict=True)))


def repeated(edges: Edges, steps: int) -> Edges:
    """Edges between patients at a single step, as the same edges at each of these steps."""
    step = torch.arange(steps, device=edges.source.device).view(1, steps, 1)
    return Edges(edges.source * steps + step, edges.weight.expand(-1, steps, -1))


class Propagate(nn.Module):
    """The weighted sum of neighbours, sum_j w_ij h_j [B, T, d]. It has no weights: PyG's own defeat fast clipping."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution = SimpleConv(aggr="sum")

    def forward(self, senders: Tensor, edges: Edges) -> Tensor:
        patients, steps, degree = edges.source.shape
        target = torch.arange(patients * steps, device=senders.device).repeat_interleave(degree)
        index, senders = torch.stack([edges.source.flatten(), target]), senders.flatten(0, 1)
        summed: Tensor = self.convolution(
            (senders, None), index, edges.weight.flatten(), (len(senders), patients * steps)
        )
        return summed.unflatten(0, (patients, steps))


class GatedGraphLayer(nn.Module):
    """A gated update of the nodes h [B, T, d].

        m = (h + incoming) / (1 + degree)    h' = h + sigmoid(W m + b) * tanh(U m + c)

    Normalising by the receiver's degree alone keeps one patient out of another's edges from a prototype.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_and_value = nn.Linear(width, 2 * width)

    def forward(self, h: Tensor, incoming: Tensor, degree: Tensor) -> Tensor:
        gate, value = self.gate_and_value((h + incoming) / (1 + degree)).chunk(2, -1)
        return h + F.sigmoid(gate) * torch.tanh(value)
