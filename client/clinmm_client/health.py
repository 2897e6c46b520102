"""How a running client is doing, for `status`, its log and its metrics. None of it is derived from patients."""

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import json_text, read_json
from clinmm_client.home import Home

if TYPE_CHECKING:
    from clinmm_client.offers import Offers

_FILE = "health.json"


class Health:
    """The problems that only the running client knows of. It leaves them in a file, where `status` finds them."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._problems = list[str]()
        self._good_until = 0.0
        self.is_connected = False

    def report(self, trouble: str, faulty: Collection[str], seconds: float) -> None:
        """Note how the last check-in went. If no report follows in so many seconds, the client counts as stuck."""
        faults = [f"Study {study[:8]} has a fault here. The end of client.log says which." for study in sorted(faulty)]
        self._problems = [*([trouble] if trouble else []), *faults]
        self._good_until = time.time() + seconds
        self.is_connected = not trouble
        with suppress(OSError):  # Not synced, since it is soon written again. A full disk shows as a stale report.
            draft = self._home.path / f"{_FILE}.new"
            draft.write_text(json_text({"problems": self._problems, "good_until": self._good_until}), encoding="utf-8")
            draft.replace(self._home.path / _FILE)

    def is_good(self) -> bool:
        return not self._problems and time.time() < self._good_until


def reported_problems(home: Home) -> list[str]:
    """Return what the running client last said was wrong."""
    with suppress(ClinmmError, OSError, KeyError):
        report = read_json(home.path / _FILE)
        if time.time() < report["good_until"]:
            return report["problems"]
    return ["The client is running, but has not reported lately. Check the free disk space, and restart it."]


def study_problems(offers: "Offers") -> Iterator[str]:
    """Yield why a study that was approved here cannot go on. An offer that the site cannot accept is no problem."""
    for row in offers.home.ledger.studies():
        if row["state"] == "approved":
            try:
                offers.require_allowed(row["hash"])
            except ClinmmError as refusal:
                yield f"Study {row['hash'][:8]} is approved, but cannot go on. {refusal}"
