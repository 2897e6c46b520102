"""Work that may take minutes, done in the background while a page says so."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from threading import Lock, Thread
from traceback import print_exc
from typing import Any

from clinmm.console.pages import problem_text
from clinmm.runtime.database import now
from clinmm.runtime.errors import ClinmmError
from clinmm_client.home import Home
from clinmm_client.offers import Offers


@dataclass(frozen=True)
class Outcome:
    headline: str
    tone: str = "good"
    """A class of the page: good, waiting, bad, or busy while there is no outcome yet."""
    notes: list[str] = field(default_factory=list)
    check: dict[str, Any] | None = None
    """The report on the data, as `clinmm check --json` gives it."""
    time: str = field(default_factory=now)


Work = Callable[[Offers], Outcome]


class Jobs:
    """Does one job at a time, and remembers the latest outcome under each key until the process ends."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._lock = Lock()
        self._latest: dict[str, Outcome] = {}
        self._queue: SimpleQueue[tuple[str, Outcome, Work]] = SimpleQueue()
        Thread(target=self._work, daemon=True).start()

    def latest(self, key: str) -> Outcome | None:
        return self._latest.get(key)

    def start(self, key: str, title: str, work: Work, *, after_others: bool = False) -> None:
        """A second click on a job under way does nothing, and another job is refused unless it comes `after_others`."""
        with self._lock:
            if (last := self.latest(key)) and last.tone == "busy" and not after_others:
                if last.headline == title:
                    return
                raise ClinmmError(f"Nothing was done, since this is still under way: {last.headline}. Try again later.")
            self._latest[key] = Outcome(title, "busy")
            self._queue.put((key, self._latest[key], work))

    def _work(self) -> None:
        while True:
            key, busy, work = self._queue.get()
            outcome = self._outcome_of(work)
            with self._lock:
                if self._latest[key] is busy:
                    self._latest[key] = outcome

    def _outcome_of(self, work: Work) -> Outcome:
        try:
            with closing(Home(self._home)) as home:
                return work(Offers(home))
        except (ClinmmError, OSError) as error:
            return Outcome("That did not work", "bad", problem_text(error).split("\n"))
        except BaseException:  # A panic in Polars is no Exception.
            print_exc()
            return Outcome("That did not work", "bad", ["Please report this fault, with what the console printed."])
