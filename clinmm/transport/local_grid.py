"""A Flower Grid whose nodes are ClientApps on this machine."""

import itertools
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from threading import Thread
from types import TracebackType
from typing import Self

from flwr.app import Context, Message

from clinmm.transport.base_grid import BaseGrid, context_of

App = Callable[[Message, Context], Message]
_forked_apps: dict[int, App] = {}


class LocalGrid(BaseGrid):
    """Each node handles its messages in order, while the nodes run side by side."""

    def __init__(self, apps: Mapping[int, App], processes: int = 0) -> None:
        """Each node gets a thread, or else the nodes are dealt to so many forks of this process."""
        super().__init__(run=1)
        workers: list[Executor] = [
            ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _adopt, (apps,)) for _ in range(processes)
        ]
        self._nodes = {
            node: (_answer if processes else app, context_of(node, 1), worker)
            for (node, app), worker in zip(
                apps.items(), itertools.cycle(workers or [ThreadPoolExecutor(1) for _ in apps])
            )
        }
        self._pending: dict[str, Future[Message]] = {}
        self._ids = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        for _, _, worker in self._nodes.values():
            worker.shutdown(cancel_futures=True)

    def get_node_ids(self) -> list[int]:
        return list(self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            app, context, worker = self._nodes[message.metadata.dst_node_id]
            ids.append(str(next(self._ids)))
            self._pending[ids[-1]] = worker.submit(app, self.identified(message, ids[-1]), context)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        ready = [name for name in message_ids if name in self._pending and self._pending[name].done()]
        return [self._pending.pop(name).result() for name in ready]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        ids = self.push_messages(messages)
        wait([self._pending[name] for name in ids], timeout)
        replies = self.pull_messages(ids)
        for name in ids:
            self._pending.pop(name, None)
        return replies


def _adopt(apps: Mapping[int, App]) -> None:
    """Set up a fork, which leaves Ctrl-C to its parent and does not outlive it."""

    def end_with_the_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    Thread(target=end_with_the_parent, daemon=True).start()
    _forked_apps.update(apps)


def _answer(message: Message, context: Context) -> Message:
    return _forked_apps[context.node_id](message, context)
