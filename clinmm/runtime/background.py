"""Working out one result on another core while a command goes on."""

import multiprocessing
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")
_THREADED = {"polars", "torch"}
_STOPS = signal.SIGINT, signal.SIGTERM


def in_background(work: Callable[[], Result]) -> Callable[[], Result]:
    """Start the work in a fork, and return a function that waits for its result. A thread would not speed imports.

    If a fork is unsafe or fails, that function does the work itself, and so raises any error.
    """
    if sys.platform != "linux" or _THREADED & sys.modules.keys() or multiprocessing.current_process().daemon:
        return work
    reader, writer = multiprocessing.Pipe(duplex=False)

    def send() -> None:
        for stop in _STOPS:  # The command's handlers would print a traceback when it ends this fork.
            signal.signal(stop, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        reader.close()
        with suppress(BaseException):
            writer.send(work())

    def result() -> Result:
        with reader, suppress(EOFError):
            return reader.recv()
        return work()

    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # Held back until the fork has dropped those handlers.
    try:
        with writer, suppress(OSError):
            multiprocessing.get_context("fork").Process(target=send, daemon=True).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return result
