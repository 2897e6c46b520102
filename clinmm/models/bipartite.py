"""Each stay's graph of time nodes and feature nodes, with one edge for each measurement. It has no weights.

The edges of a batch lie end to end, unpadded, so time and memory grow with their number alone. An edge's place in that
row depends on who else is in the batch, and a vectorised `exp` or `tanh` rounds by place. So all that is computed for
an edge or a time node uses only +, -, * and /, which round alike everywhere, and sums run in the stay's own order.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clinmm.models.inputs import Inputs
from clinmm.study.features import BOUND

BINS = 17
"""Of a feature's distribution, from -BOUND to BOUND."""
_BANDWIDTH = 0.5
_FLOOR = 1e-3  # Added to every bin, so that a divergence is finite and an unmeasured feature is uniform.


class _Bags(NamedTuple):
    """The edges, grouped by the node that receives along them."""

    sender: Tensor  # [N]
    weight: Tensor  # [N]
    first: Tensor  # [receivers]

    def sums(self, x: Tensor) -> Tensor:
        return F.embedding_bag(self.sender, x.contiguous(), self.first, mode="sum", per_sample_weights=self.weight)


class _Product(torch.autograd.Function):
    """A x, given A's rows and its columns. embedding_bag's own backward pass would sort the edges again each time."""

    @staticmethod
    def forward(context: Any, x: Tensor, rows: _Bags, columns: _Bags) -> Tensor:
        context.columns = columns
        return rows.sums(x)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        return context.columns.sums(slope), None, None


class Bipartite:
    """B stays with F feature nodes each, and M time nodes in all: one for each moment with a measurement."""

    def __init__(self, inputs: Inputs, features: int) -> None:
        self.shape = len(inputs), features
        self.time, column, self.value = inputs.measurements.T.contiguous()
        stay = torch.repeat_interleave(inputs.measurement_counts)
        self._feature_node = stay * features + column.long()
        self.degree = torch.bincount(self._feature_node, minlength=len(inputs) * features).view(self.shape)
        """[B, F] how often each feature was measured."""

        begins = torch.ones_like(stay, dtype=torch.bool)
        begins[1:] = (stay[1:] != stay[:-1]) | (self.time[1:] != self.time[:-1])
        first = begins.nonzero()[:, 0]
        self._moments, self._stay_of_moment = self.time[first].detach(), stay[first]
        self._measured_at_once = first.diff(append=first.new_tensor([len(stay)]))[:, None]

        weight, order = 1 + self.value / 2, self._feature_node.int().argsort(stable=True)
        degree = self.degree.flatten()
        self._by_time = _Bags(self._feature_node, weight, first)
        self._by_feature = _Bags((begins.cumsum(0) - 1)[order], weight[order], degree.cumsum(0) - degree)

    def to_times(self, features: Tensor) -> Tensor:
        """Return, for features [B, F, d], the mean [M, d] over each time node's edges of weight times sender."""
        return _product(features.flatten(0, 1), self._by_time, self._by_feature) / self._measured_at_once

    def to_features(self, times: Tensor) -> Tensor:
        """Return, for times [M, d], the same mean [B, F, d] at each feature. It is zero for one with no edge."""
        sums = _product(times, self._by_feature, self._by_time).unflatten(0, self.shape)
        return sums / self.degree.clamp(min=1).unsqueeze(-1)

    def time_differences(self, width: int) -> Tensor:
        """Return the gaps [M, width] from each time node to evenly chosen ones of its stay, first to last."""
        counts = torch.bincount(self._stay_of_moment, minlength=self.shape[0])[:, None]
        ranks = (counts - 1).clamp(min=0) * torch.arange(width, device=counts.device) // (width - 1)
        chosen = F.pad(self._moments, (0, 1))[counts.cumsum(0) - counts + ranks]
        return self._moments[:, None] - chosen.index_select(0, self._stay_of_moment)

    def distributions(self) -> Tensor:
        """Return a kernel density estimate [B, F, BINS] of each feature's values."""
        (counts,) = self._binned((self.value + BOUND) * ((BINS - 1) / (2 * BOUND)), BINS, 1.0)
        centres = torch.linspace(-BOUND, BOUND, BINS, device=counts.device)
        kernel = torch.softmax(-0.5 * ((centres[:, None] - centres) / _BANDWIDTH).square(), -1)
        density = (counts / self.degree.clamp(min=1).unsqueeze(-1)) @ kernel + _FLOOR
        return density / density.sum(-1, keepdim=True)

    def on_edges(self, features: Tensor) -> Tensor:
        """Return, for each of the N edges, its own feature's entry of [B, F]."""
        return features.flatten()[self._feature_node]

    def over_time(self, steps: int, *amounts: Tensor | float) -> list[Tensor]:
        """Return each amount [N] summed to [B, steps, F]. An edge is shared between the two nearest steps' middles."""
        return [sums.mT for sums in self._binned(self.time * steps - 0.5, steps, *amounts)]

    def _binned(self, position: Tensor, bins: int, *amounts: Tensor | float) -> list[Tensor]:
        """Sums [B, F, bins], in which a position of 2.25 gives three quarters to bin 2 and a quarter to bin 3."""
        position = position.clamp(0, bins - 1)
        below = position.detach().nan_to_num().floor()
        upper, cell = position - below, self._feature_node * (bins + 1) + below.long()
        lower, empty = 1 - upper, position.new_zeros(self.degree.numel() * (bins + 1))

        def summed(amount: Tensor) -> Tensor:
            return empty.index_put((cell,), amount, accumulate=True).view(*self.shape, bins + 1)

        return [summed(lower * each)[..., :-1] + F.pad(summed(upper * each)[..., :-2], (1, 0)) for each in amounts]


def _product(x: Tensor, rows: _Bags, columns: _Bags) -> Tensor:
    """Return A x. Only an explanation needs the gradient of the edges' weights."""
    if rows.weight.requires_grad:
        return rows.sums(x)
    return _Product.apply(x, rows, columns)  # type: ignore[no-untyped-call]
