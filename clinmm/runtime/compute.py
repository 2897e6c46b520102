"""Where a site's arithmetic runs.

Work is cut into chunks of a fixed size, each computed on one core and combined in order. That keeps every
core busy whatever the sites' sizes, and makes a seeded result independent of the number of cores.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

from clinmm.runtime.memory import keep_freed_memory

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")
_ALIGNMENT = 32


@cache
def device() -> torch.device:
    """The GPU when there is one. Set CUDA_VISIBLE_DEVICES to nothing to keep off it."""
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")  # TF32's rounding would exceed the clipping margin.
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def most_rows(most_on_cpu: int) -> int:
    """The largest chunk for this device, given the largest for a CPU."""
    return most_on_cpu if device().type == "cpu" else 8 * most_on_cpu


def room_for(expected: float) -> int:
    """A number of rows that a Poisson sample of this mean seldom exceeds."""
    return math.ceil(expected + 2 * expected**0.5)


def chunk_size(expected: float, most_on_cpu: int) -> int:
    """A size for which a Poisson sample of about this many rows fills whole chunks."""
    rows = room_for(expected)
    return _ALIGNMENT * math.ceil(rows / math.ceil(rows / most_rows(most_on_cpu)) / _ALIGNMENT)


def padded(rows: torch.Tensor, size: int) -> torch.Tensor:
    """Fill a chunk up by repeating its first row.

    Float32 rounding depends on a chunk's shape and on whether a row falls in its ragged end, and weights that
    cancel can blow that rounding up. In a full chunk of a public size, no row depends on who else is there.
    """
    return torch.cat([rows, rows[:1].expand(size - len(rows))])


def map_chunks(work: Callable[[Chunk], Result], parts: Iterable[Chunk]) -> Iterator[Result]:
    """Yield the result of `work` on each part, in order, computed on one thread for each core."""
    return _pool().map(work, parts)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool() -> ThreadPoolExecutor:
    keep_freed_memory()
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A fork has none of its parent's threads.
    return ThreadPoolExecutor(cores() if device().type == "cpu" else 1, "clinmm-chunk", torch.set_num_threads, (1,))
