"""Keeping the allocator and the garbage collector from taking a large part of a command's time."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8
_SETTINGS = [
    (_ARENA_MAX, 1),  # Or each thread would keep buffers of its own.
    (_MMAP_THRESHOLD, 32 << 20),  # The most that an older glibc accepts.
    (_MMAP_THRESHOLD, 256 << 20),
    (_TOP_PAD, 64 << 20),
    (_TRIM_THRESHOLD, 1 << 30),
]


def keep_freed_memory() -> None:
    """Have glibc keep freed buffers for reuse, since a fresh page costs several times as much as copying one."""
    if platform.libc_ver()[0] == "glibc":
        for setting in _SETTINGS:
            ctypes.CDLL(None).mallopt(*setting)


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector off the objects made in this block, such as torch's, which live until the end."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
