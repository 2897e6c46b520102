"""Clipped sums of gradients, by book-keeping (Bu et al., 2023): one backward pass, and no weight gradient twice.

Guarantee: each patient adds a vector of norm at most `clip` to `Clipper.clipped_sum`, and a patient whose
gradient is not finite adds zero. The vector is their own alone if the model does not mix patients.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from clinmm.privacy.layers import ALIGNMENT, Lookup, Shared, aligned
from clinmm.runtime.compute import deterministic
from clinmm.runtime.errors import ClinmmError

MARGIN = 1e-3
"""Norms are clipped this much below the limit, which covers float32 rounding in the norms and in the sum."""
_MOST_WRITTEN = 5
"""A gradient is written out up to this multiple of its factors' size. Beyond it, their Gram matrices cost less."""
_BLOCK = 2048
"""The most squares that float32 adds up. Over a longer run, small terms are lost by more than the margin."""
_ROUNDING = 2.0**-24
_UNDERFLOW = 1e-30  # Added to squared norms, so that a factor too small to square still counts.

_Tape = dict[nn.Module, list[tuple[Any, Tensor]]]
_tape: ContextVar[_Tape | None] = ContextVar("tape", default=None)
_clippers: "WeakKeyDictionary[nn.Module, Clipper]" = WeakKeyDictionary()


class UncoveredLayerError(ClinmmError):
    pass


class _Gradients(Protocol):
    """Every patient's gradient of one parameter."""

    def squared_norms(self) -> Tensor:
        """An upper bound for each patient, [B]."""

    def weighted_sum(self, factors: Tensor, finite: Tensor | None) -> Tensor:
        """The flattened sum over the patients marked finite, or over all."""


def _only(finite: Tensor | None, x: Tensor) -> Tensor:
    return x if finite is None else torch.where(finite.view(-1, *[1] * (x.dim() - 1)), x, 0.0)


def _squares(x: Tensor) -> Tensor:
    x = x if x.is_cpu else aligned(x)  # A GPU adds up a long row in an order that follows its alignment.
    whole = x.shape[-1] - x.shape[-1] % _BLOCK
    squares = torch.linalg.vector_norm(x[..., whole:], dim=-1).square() + _UNDERFLOW
    if whole:
        blocks = torch.linalg.vector_norm(x[..., :whole].unflatten(-1, (-1, _BLOCK)), dim=-1)
        squares += blocks.double().square().sum(-1).float()
    return squares


def _gram(x: Tensor) -> Tensor:
    """x x^T for each patient."""
    x = aligned(x)
    return x @ x.mT


class _Written:
    """Gradients written out, as [B, ...]."""

    def __init__(self, gradients: Tensor) -> None:
        self.gradients = gradients.flatten(1)

    def squared_norms(self) -> Tensor:
        return _squares(self.gradients)

    def weighted_sum(self, factors: Tensor, finite: Tensor | None) -> Tensor:
        return self.in_order(factors @ _only(finite, self.gradients))

    def in_order(self, total: Tensor) -> Tensor:
        """Return a sum of these gradients in the order of the parameter's entries."""
        return total


class _Products(_Written):
    """Gradients sum_t g_t a_t^T, written out. BLAS is fastest with an aligned side last, and then the longer."""

    def __init__(self, inputs: Tensor, outputs: Tensor) -> None:
        first, last = sorted((outputs, inputs), key=lambda x: (x.shape[2] % ALIGNMENT == 0, x.shape[2]))
        self.flipped, self.rows, self.columns = first is inputs, first.shape[2], last.shape[2]
        super().__init__(first.mT @ aligned(last))

    def in_order(self, total: Tensor) -> Tensor:
        total = total.view(self.rows, -1)[:, : self.columns]
        return (total.T if self.flipped else total).flatten()


class _Factored:
    """Gradients sum_t g_t a_t^T, kept as inputs a [B, T, in] and output gradients g [B, T, out]."""

    def __init__(self, inputs: Tensor, outputs: Tensor) -> None:
        self.a, self.g = inputs, outputs

    def squared_norms(self) -> Tensor:
        uses = self.a.shape[1]
        if uses == 1:
            return (_squares(self.a) * _squares(self.g))[:, 0]
        aa, gg = _gram(self.a), _gram(self.g)
        gram = (aa * gg).sum(-1).sum(-1)
        terms = (aa.diagonal(0, 1, 2) + _UNDERFLOW) * (gg.diagonal(0, 1, 2) + _UNDERFLOW)
        # Terms of opposite sign can cancel to less than the true norm. This bounds that rounding error.
        operations = self.a.shape[2] + self.g.shape[2] + 2 * uses + 8
        return gram.clamp(min=0) + operations * _ROUNDING * terms.sqrt().sum(-1).square()

    def weighted_sum(self, factors: Tensor, finite: Tensor | None) -> Tensor:
        a, g, scale = _only(finite, self.a), _only(finite, self.g), factors[:, None, None]
        a, g = (a * scale, g) if a.shape[2] < g.shape[2] else (a, g * scale)
        return (g.flatten(0, 1).T @ a.flatten(0, 1)).flatten()


class _Rows(_Written):
    """Gradients g [B, N, width] of the rows [B, N] of a table. A patient's uses of one row are added up first."""

    def __init__(self, rows: Tensor, slopes: Tensor, table: torch.Size) -> None:
        self.rows, self.table = rows, table
        places = torch.arange(rows.shape[1], dtype=torch.int32, device=rows.device).expand_as(rows)
        first_use = places.new_empty(len(rows), table[0]).scatter_reduce_(1, rows, places, "amin", include_self=False)
        first = first_use.gather(1, rows).long().unsqueeze(-1).expand_as(slopes)
        super().__init__(slopes.new_zeros(slopes.shape).scatter_add_(1, first, slopes.contiguous()))

    def weighted_sum(self, factors: Tensor, finite: Tensor | None) -> Tensor:
        scaled = (_only(finite, self.gradients) * factors[:, None]).view(-1, self.table[1])
        # Added one by one, float32 would round by more than the margin allows.
        total = scaled.new_zeros(self.table, dtype=torch.float64).index_add_(0, self.rows.flatten(), scaled.double())
        return total.flatten().float()


class _Joined:
    """The gradients of all parameters. On a GPU, where starting an operation is its main cost, written ones are one."""

    def __init__(self, gradients: dict[Tensor, _Gradients]) -> None:
        self.written = {
            parameter: part
            for parameter, part in gradients.items()
            if not parameter.is_cpu and isinstance(part, _Written) and not isinstance(part, _Rows)
        }
        self.apart = {parameter: part for parameter, part in gradients.items() if parameter not in self.written}
        columns = [part.gradients for part in self.written.values()]
        self.joined = [_Written(torch.cat(columns, 1))] if columns else []

    def squared_norms(self) -> list[Tensor]:
        return [part.squared_norms() for part in (*self.apart.values(), *self.joined)]

    def weighted_sums(self, factors: Tensor, finite: Tensor | None) -> dict[Tensor, Tensor]:
        sums = {parameter: part.weighted_sum(factors, finite) for parameter, part in self.apart.items()}
        for joined in self.joined:
            totals = joined.weighted_sum(factors, finite).split(
                [each.gradients.shape[1] for each in self.written.values()]
            )
            sums |= {p: part.in_order(total) for (p, part), total in zip(self.written.items(), totals, strict=True)}
        return sums


def _record(layer: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> None:
    if (tape := _tape.get()) is not None:
        tape.setdefault(layer, []).append((arguments[0], output))


class Clipper:
    """Clips the gradients of one model. Threads may share it, since taking a gradient never writes to the model."""

    def __init__(self, model: nn.Module, clip: float) -> None:
        self.clip = clip
        self._parameters = list(model.parameters())
        for layer in _covered_layers(model):
            if _record not in layer._forward_hooks.values():
                layer.register_forward_hook(_record)

    @property
    def size(self) -> int:
        return sum(map(torch.numel, self._parameters))

    def set_weights(self, weights: Tensor) -> None:
        nn.utils.vector_to_parameters(weights, self._parameters)

    @deterministic()
    def clipped_sum(self, losses: Callable[[], Tensor], patients: int, together: int = 1) -> Tensor:
        """The sum of each patient's clipped gradient, as one vector. `losses` runs the model and gives [B].

        So many patients in a row are clipped `together`, as if they were one.
        """
        gradients = _Joined(self._per_patient(losses, patients, together))
        squares = torch.stack(gradients.squared_norms()).sum(0)
        finite = squares.isfinite()
        factors = torch.where(finite, _factor(squares.sqrt(), self.clip), 0.0)
        among = None if finite.is_cpu and finite.all() else finite  # On a GPU, asking would wait for the device.
        sums = gradients.weighted_sums(factors, among)
        return torch.cat([sums[p] if p in sums else p.new_zeros(p.numel()) for p in self._parameters])

    @deterministic()
    def squared_norms(self, losses: Callable[[], Tensor], patients: int) -> Tensor:
        """[B, parts of the gradient]: the bounds by which `clipped_sum` clips."""
        return torch.stack(_Joined(self._per_patient(losses, patients)).squared_norms(), 1)

    @deterministic()
    def gradient(self, losses: Callable[[], Tensor]) -> Tensor:
        """The plain gradient of the summed losses, as one vector."""
        parts = torch.autograd.grad(losses().sum(), self._parameters, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    def _per_patient(self, losses: Callable[[], Tensor], patients: int, together: int = 1) -> dict[Tensor, _Gradients]:
        tape: _Tape = {}
        token = _tape.set(tape)
        try:
            each = losses()
        finally:
            _tape.reset(token)
        outputs = [output for uses in tape.values() for _, output in uses]
        if each.shape != (patients,) or any(output.dim() < 2 or len(output) != patients for output in outputs):
            raise UncoveredLayerError("The loss, and every layer's first axis, must have one row for each patient.")
        backward = iter(torch.autograd.grad(each.sum(), outputs, materialize_grads=True))
        gradients: dict[Tensor, _Gradients] = {}
        units = patients // together
        for layer, uses in tape.items():
            slopes = [next(backward) for _ in uses]
            if isinstance(layer, Shared):
                own = sum(slopes[1:], slopes[0])
                gradients[layer.weight] = _Written(own.reshape(units, together, -1).sum(1) if together > 1 else own)
                continue
            if isinstance(layer, Lookup):
                rows = torch.cat([given.reshape(units, -1) for given, _ in uses], 1)
                gradients[layer.weight] = _Rows(rows, _along_time(slopes, units), layer.weight.shape)
                continue
            assert isinstance(layer, nn.Linear)
            a, g = _along_time([given.detach() for given, _ in uses], units), _along_time(slopes, units)
            gram_is_cheaper = (
                _MOST_WRITTEN * a.shape[1] * (layer.in_features + layer.out_features) < layer.weight.numel()
            )
            gradients[layer.weight] = _Factored(a, g) if gram_is_cheaper or a.shape[1] == 1 else _Products(a, g)
            if layer.bias is not None:
                gradients[layer.bias] = _Written(g.sum(1))
        return gradients


def clipper_of(model: nn.Module, clip: float) -> Clipper:
    """Return the model's clipper. Checking its layers anew would take a tenth of a small site's step."""
    if model not in _clippers or _clippers[model].clip != clip:
        _clippers[model] = Clipper(model, clip)
    return _clippers[model]


def clipped(gradient: Tensor, clip: float) -> Tensor:
    """Return one gradient, clipped as a whole."""
    length = torch.linalg.vector_norm(gradient, dtype=torch.float64)
    return torch.where(length.isfinite(), gradient * _factor(length, clip), 0.0).to(gradient.dtype)


def _factor(norms: Tensor, clip: float) -> Tensor:
    return (clip * (1 - MARGIN) / norms).clamp(max=1.0)


def _along_time(uses: Sequence[Tensor], units: int) -> Tensor:
    """Join every use of a layer, each [B, ..., width], as [units, T, width]."""
    parts = [use.reshape(units, -1, use.shape[-1]) for use in uses]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _covered_layers(model: nn.Module) -> list[nn.Module]:
    """The layers with weights. Anything whose per-patient gradient the clipper cannot take is refused."""
    layers = []
    seen: set[nn.Parameter] = set()
    for name, layer in model.named_modules():
        own = set(layer.parameters(recurse=False))
        is_known = type(layer) in (nn.Linear, Shared, Lookup)
        taped = {getattr(layer, part, None) for part in ("weight", "bias")} if is_known else set()
        unusual = any(parameter.dtype != torch.float32 or not parameter.requires_grad for parameter in own)
        if isinstance(layer, _NormBase) or own - taped or own & seen or unusual:
            raise UncoveredLayerError(
                f"The layer {name or 'at the root'} ({type(layer).__name__}) cannot be clipped for each patient. "
                "Keep weights trainable, untied and in float32, in nn.Linear, Shared or Lookup layers."
            )
        seen |= own
        if own:
            layers.append(layer)
    return layers
