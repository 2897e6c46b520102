"""The layers that encoders share.

Every weight lives in an `nn.Linear`, a `Shared` or a `Lookup`, applied to a tensor whose first axis is the patient.
That is what `clinmm.privacy.clipping` needs. Activations are smooth, so that rounding cannot flip a gradient.
"""

from types import MethodType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.privacy.layers import ALIGNMENT, DropoutMask, aligned
from clinmm.privacy.layers import Lookup as Lookup
from clinmm.privacy.layers import Shared as Shared

_GATE_GAIN = 4.0
"""Scales a product of two small terms up to the size of the tokens."""


def align(model: nn.Module) -> None:
    """Pad the inputs of every linear layer, so that a stay's rounding does not depend on its place in the batch."""
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.in_features % ALIGNMENT:
            vars(layer)["forward"] = MethodType(_aligned_forward, layer)


def _aligned_forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return F.linear(aligned(x), aligned(layer.weight), layer.bias)


def selective(layer: nn.Linear, threshold: float = 0.5) -> nn.Linear:
    """Mark a layer that reads many inputs of which few will matter.

    Training pulls each of its weights to zero, unless the gradient's mean passes this share of its root mean square.
    """
    vars(layer)["threshold"] = threshold
    return layer


def quickened(table: Shared, pace: float) -> Shared:
    """Mark a table whose few weights must travel far. Training multiplies their step size by the pace."""
    vars(table)["pace"] = pace
    return table


def norm(x: Tensor) -> Tensor:
    """Layer normalisation. The linear layer that follows supplies the gain and the bias."""
    return F.layer_norm(x, x.shape[-1:], eps=1e-2)


def dropout(x: Tensor, rate: float, keep: DropoutMask | None) -> Tensor:
    """Apply dropout if there is a source of masks, which under DP must be as secret as the noise."""
    if keep is None or rate == 0:
        return x
    return x * keep(x.shape, 1 - rate).to(x.device) / (1 - rate)


def masked(present: Tensor) -> Tensor:
    """Return the additive mask that takes what is absent out of a softmax. With nothing present it stays finite."""
    return torch.where(present, 0.0, -1e4)


def weighted_mean(x: Tensor, weights: Tensor) -> Tensor:
    """Average x [..., N, d] over N by weights [..., N]. Zero where the weights are all zero."""
    return (x * shares(weights.to(x.dtype)).unsqueeze(-1)).sum(-2)


def shares(weights: Tensor) -> Tensor:
    """Scale [..., N] to sum to 1. Zeros stay zero."""
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-6)


class Position(nn.Module):
    """Tells the steps of x [B, T, width] apart, by a learned scale and shift for each: x_t (1 + a_t) + b_t.

    Both start as cosines of rising frequency, so that even an untrained mean over the steps holds their contrasts.
    """

    def __init__(self, steps: int, width: int) -> None:
        super().__init__()
        self.table = Shared(2, steps, width)
        frequency = (1 + torch.arange(width) % 4) * torch.pi
        waves = torch.cos(frequency * ((torch.arange(steps) + 0.5) / steps)[:, None])
        with torch.no_grad():
            self.table.weight.copy_(torch.stack([4 * waves, 0.5 * waves.roll(1, 1)]))

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = self.table(len(x)).unbind(1)
        return torch.addcmul(x + shift, x, scale)


class Attention(nn.Module):
    """Multi-head self-attention with a residual: x + W_o softmax(Q K^T / sqrt(d) + bias) V.

    x is [B, ..., N, width], and bias broadcasts to [B, ..., heads, N, N]. With a `source`, the keys and values are its.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, bias: Tensor, source: Tensor | None = None) -> Tensor:
        query, key, value = self._query_key_value(x)
        if source is not None:
            _, key, value = self._query_key_value(source)
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=bias.to(x.dtype))
        out: Tensor = x + self.output(attended.transpose(-3, -2).flatten(-2))
        return out

    def weights(self, x: Tensor, bias: Tensor) -> Tensor:
        """Return the attention weights [B, ..., N, N], averaged over heads."""
        query, key, _ = self._query_key_value(x)
        return torch.softmax(query @ key.mT / key.shape[-1] ** 0.5 + bias, -1).mean(-3)

    def _query_key_value(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        parts = self.project(norm(x)).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(-3, -2) for part in parts)
        return query, key, value


class CrossModalAttention(nn.Module):
    """Self-attention among the modalities that a stay has, in which each gates what it hears from them.

        z_m = present_m (x_m + (1 + G norm(x_m)) * (Attention(x)_m - x_m))

    The gate gives products of two modalities, which a softmax alone is slow to learn.

    Tokens are [B, ..., M, width], `present` is [B, ..., M], and the output is like the tokens. Switched off, it passes
    each modality on as it is.
    """

    def __init__(self, width: int, heads: int, *, on: bool) -> None:
        super().__init__()
        self.attention = Attention(width, heads) if on else None
        self.gate = nn.Linear(width, width, bias=False) if on else None

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        if self.attention and self.gate:
            heard = self.attention(tokens, masked(present)[..., None, None, :]) - tokens
            tokens = tokens + heard * (1 + _GATE_GAIN * self.gate(norm(tokens)))
        return tokens * present.unsqueeze(-1)

    def received(self, tokens: Tensor, present: Tensor) -> Tensor:
        """Each modality's share of the attention of those present, [B, ..., M]."""
        if not self.attention:
            return shares(present.to(tokens.dtype))
        return weighted_mean(self.attention.weights(tokens, masked(present)[..., None, None, :]), present)
