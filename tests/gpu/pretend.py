"""A GPU for machines that have none. It computes on the CPU, and refuses what CUDA would."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from clinmm.runtime import compute

GPU, CPU = torch.device("cuda"), torch.device("cpu")
_TAKE_CPU_INDICES = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_CROSS_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
_ADD_IN_ANY_ORDER = {"scatter_add", "index_add", "index_put", "cumsum", "conv2d"}


def _is_on_gpu(tensor):
    return not tensor.is_sparse and getattr(tensor.untyped_storage(), "on_gpu", False)


def _placed(result, on_gpu):
    for each in tree_leaves(result) if on_gpu else ():
        if isinstance(each, Tensor):
            each.untyped_storage().on_gpu = True
    return result


class _Placement(TorchFunctionMode):
    """Marks the storages that would lie on the GPU."""

    def __torch_function__(self, function, types, given=(), named=None):
        named, name = dict(named or {}), function.__name__
        if name == "__get__" and (wanted := function.__self__.__name__) in ("device", "is_cpu"):
            return {"device": GPU, "is_cpu": False}[wanted] if _is_on_gpu(given[0]) else function(*given)
        if name in ("to", "cpu"):
            return self._moved(*given, **named) if name == "to" else self._moved(given[0], CPU)
        if (place := named.get("device")) is not None:
            return _placed(function(*given, **named | {"device": CPU if place == GPU else place}), place == GPU)
        tensors = [each for each in tree_leaves((given, named)) if isinstance(each, Tensor)]
        on_gpu = any(map(_is_on_gpu, tensors))
        if on_gpu and name not in _CROSS_DEVICES:
            self._check(name, given, tensors)
        result = function(*given, **named)
        return result if name in _CROSS_DEVICES else _placed(result, on_gpu)

    def _moved(self, tensor, *given, copy=False, **named):
        place, kind, *_ = torch._C._nn._parse_to(*given, **named)
        like = given[0] if given and isinstance(given[0], Tensor) else None if place else tensor
        to_gpu = place == GPU if like is None else _is_on_gpu(like)
        return _placed(tensor.to(kind or tensor.dtype, copy=copy or to_gpu != _is_on_gpu(tensor)), to_gpu)

    def _check(self, name, given, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU is no NumPy array.")
        if name in _TAKE_CPU_INDICES:
            tensors = [given[0], *(each for each in given[2:] if isinstance(each, Tensor) and "put" in name)]
        if any(each.dim() and not _is_on_gpu(each) for each in tensors):
            raise RuntimeError(f"{name} was given tensors on both devices.")
        if name.rstrip("_") in _ADD_IN_ANY_ORDER and not torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(f"{name} ran outside clinmm.runtime.compute.deterministic.")
        if name == "bincount" and len(tensors) > 1:
            raise RuntimeError("bincount with weights has no deterministic algorithm on a GPU.")


def _forget_device():
    compute.device.cache_clear()
    compute._pool.cache_clear()


@contextmanager
def pretended_gpu():
    """Make `device()` a GPU, for this thread and for those that start in the block."""
    run = threading.Thread.run

    def placed_run(thread):
        with _Placement():
            run(thread)

    _forget_device()
    with patch.object(torch.cuda, "is_available", lambda: True):
        compute.device()
    try:
        with patch.object(threading.Thread, "run", placed_run), _Placement():
            yield
    finally:
        _forget_device()
