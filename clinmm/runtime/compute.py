"""Where a site's arithmetic runs.

Work is cut into chunks of a fixed size, each computed on one core and combined in order. That keeps every
core busy whatever the sites' sizes, and makes a seeded result independent of the number of cores.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock
from typing import TypeVar

import torch
import torch.utils.deterministic

from clinmm.runtime.memory import keep_freed_memory

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")
_ALIGNMENT = 32


@cache
def device() -> torch.device:
    """The GPU when there is one. Set CUDA_VISIBLE_DEVICES to nothing to keep off it."""
    torch.set_num_threads(1)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


_lock = Lock()
_open_blocks = 0
_callers_settings = ExitStack()


@contextmanager
def deterministic() -> Iterator[None]:
    """Compute in full float32 precision, and with algorithms that give the same bits each time, as a CPU's always do.

    TF32 or bfloat16 would round by more than the clipping margin, and any other code of the process can turn them on.
    Torch keeps a GPU's settings for the whole process, so they are put back when the last thread leaves its block.
    """
    global _open_blocks
    torch.set_float32_matmul_precision("highest")
    with _lock:
        if not _open_blocks and device().type != "cpu":
            _set_deterministic_gpu(_callers_settings)
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _callers_settings.close()


def _set_deterministic_gpu(undo: ExitStack) -> None:
    undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
    torch.set_deterministic_debug_mode("error")
    for owner, name, value in (
        (torch.utils.deterministic, "fill_uninitialized_memory", False),  # It would write every tensor twice.
        (torch.backends.cudnn, "benchmark", False),
        (torch.backends.cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
    ):
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def most_rows(most_on_cpu: int) -> int:
    """The largest chunk for this device, given the largest for a CPU."""
    return most_on_cpu if device().type == "cpu" else 8 * most_on_cpu


def room_for(expected: float) -> int:
    """A number of rows that a Poisson sample of this mean seldom exceeds."""
    return math.ceil(expected + 2 * expected**0.5)


def chunk_size(expected: float, most_on_cpu: int, parts: int = 1) -> int:
    """A size for which a Poisson sample of about this many rows fills whole chunks.

    If it falls into several parts of unknown sizes, each ends in a chunk that is half padding. The size then balances
    that against the cost of starting a chunk, which is about that of a tenth of the largest.
    """
    rows = room_for(expected)
    most = most_rows(most_on_cpu)
    size = rows / math.ceil(rows / most) if parts == 1 else min(most, (2 * rows * most / 10 / parts) ** 0.5)
    return _ALIGNMENT * math.ceil(size / _ALIGNMENT)


def padded(rows: torch.Tensor, size: int) -> torch.Tensor:
    """Fill a chunk up by repeating its first row.

    Float32 rounding depends on a chunk's shape and on whether a row falls in its ragged end, and weights that
    cancel can blow that rounding up. In a full chunk of a public size, no row depends on who else is there.
    """
    return torch.cat([rows, rows[:1].expand(size - len(rows))])


def map_chunks(work: Callable[[Chunk], Result], parts: Iterable[Chunk]) -> Iterator[Result]:
    """Yield the result of `work` on each part, in order, computed on one thread for each core."""
    return _pool().map(deterministic()(work), parts)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool() -> ThreadPoolExecutor:
    keep_freed_memory()
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A fork has none of its parent's threads.
    return ThreadPoolExecutor(cores() if device().type == "cpu" else 1, "clinmm-chunk", torch.set_num_threads, (1,))
