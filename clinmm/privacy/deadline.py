"""Public deadlines, so that the time at which work on patients ends says nothing of those patients.

This is the predictive mitigation of Askarov, Zhang and Myers (2010). Work is held until its deadline. Late work is
held until the deadline has doubled often enough, and the deadline stays doubled. So all that time can show is which
pieces of work were late, and by how many doublings.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import json_text, read_json
from clinmm.runtime.service import write_private


@dataclass(frozen=True)
class Clock:
    """The time in seconds, and a way to let some pass."""

    now: Callable[[], float] = time.monotonic
    sleep: Callable[[float], object] = time.sleep


class Deadlines:
    """The deadlines of one study at one site. A file keeps how often each has doubled, so a restart forgets none."""

    def __init__(self, path: Path, on_late: Callable[[str, float], object], clock: Clock) -> None:
        """`on_late` is given the name of the work, and its new deadline."""
        self._path = path
        self._on_late = on_late
        self._clock = clock
        try:
            self._doublings = Counter[str](read_json(path)["doublings"] if path.exists() else {})
        except (ClinmmError, KeyError):
            raise ClinmmError(f"{path} is damaged. Delete it, and the study's deadlines start afresh.") from None

    @contextmanager
    def held(self, name: str, seconds: float) -> Iterator[None]:
        """End the block only at its deadline, even if it raises. `seconds` must come from public values alone."""
        allowed = seconds * 2 ** self._doublings[name]
        start = self._clock.now()
        try:
            yield
        finally:
            try:
                if self._clock.now() - start > allowed:
                    self._double(name, 2 * allowed)
            finally:
                taken = self._clock.now() - start
                while taken > allowed:
                    allowed *= 2
                self._clock.sleep(allowed - taken)

    def _double(self, name: str, seconds: float) -> None:
        """Once, however late the work was: a machine that was paused for an hour must not wait an hour ever after."""
        self._doublings[name] += 1
        write_private(self._path, json_text({"doublings": self._doublings}))
        self._on_late(name, seconds)
