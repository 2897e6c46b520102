"""What surrounds a study on a real coordinator: sites that come and go, and checkpoints on disk."""

import time
from collections.abc import Collection

from clinmm.methods.method import State
from clinmm.planning.plan import Plan
from clinmm.runtime.service import log
from clinmm.study.roster import FrozenStudy
from clinmm.transport.control import FINAL_STANCES, Charge
from clinmm.transport.fleet_grid import FleetGrid
from clinmm_server.charges import keep_charge
from clinmm_server.checkpoints import Checkpoints, stored_progress
from clinmm_server.coordinator import Host, StudyStoppedError
from clinmm_server.home import Home
from clinmm_server.progress import Progress

_MEMBERS = """
SELECT site, stance, revoked, last_seen, members.signing_key != sites.signing_key AS rekeyed
FROM members JOIN sites ON site = name WHERE study = ?
"""


class CancelledError(Exception):
    pass


class NetworkHost(Host):
    def __init__(self, home: Home, grid: FleetGrid, frozen: FrozenStudy, plan: Plan, patience: float) -> None:
        """A missing site is waited for during `patience` seconds, and beyond that if no round can do without it."""
        study = frozen.hash
        self._frozen = frozen
        self._database, self._grid, self._study, self._plan, self._patience = home.database, grid, study, plan, patience
        self._checkpoints = Checkpoints(home.path, study)
        self._missing_since: dict[str, float] = {}
        self._gone: dict[str, str] = {}
        self.charges: dict[str, Charge] = {}
        """Those that sites have sent since the last save."""

    def load(self) -> tuple[Progress | None, State | None]:
        progress = stored_progress(self._database, self._study)
        self._gone = dict(progress.gone) if progress else {}
        return progress, self._checkpoints.read(progress) if progress else None

    def save(self, progress: Progress, state: State | None) -> None:
        if state:
            self._checkpoints.write(progress, state)
        with self._database.transaction():
            self._update("stage = 'running', note = ''")
            row = (self._study, *progress.rounds_done(self._plan), progress.model_dump_json())
            self._database.change("REPLACE INTO progress VALUES (?, ?, ?, ?)", *row)
            while self.charges:
                keep_charge(self._database, *self.charges.popitem())
        if state:
            self._checkpoints.tidy(progress)

    def gone(self) -> dict[str, str]:
        for row in self._database.rows(_MEMBERS, self._study):
            causes = {
                **{cause: row["stance"] == stance for stance, cause in FINAL_STANCES.items()},
                "was revoked": row["revoked"],
                "lost its keys": row["rekeyed"],
            }
            if cause := next((cause for cause, holds in causes.items() if holds), None):
                self._gone.setdefault(row["site"], cause)
        return dict(self._gone)

    def gather(self, sites: Collection[str], least: int | None, troubled: Collection[str]) -> set[str]:
        began, shown = time.time(), ""
        while True:
            left = set(sites) - self.gone().keys()
            present = self._present(troubled, began) & left
            self._missing_since = {site: since for site, since in self._missing_since.items() if site not in present}
            waited = [time.time() - self._missing_since.setdefault(site, time.time()) for site in left - present]
            if not waited:
                return present
            if least is not None and (len(left) < least or (len(present) >= least and min(waited) >= self._patience)):
                return present
            self._require_approvals_in_time(began)
            note = f"waiting for {', '.join(sorted(left - present))}"
            if note != shown and time.time() > began + 0.5:
                log.info("Study %s: %s", self._study[:8], shown := note)
                self._update("note = ?2", note)
            elif not self._database.row("SELECT 1 FROM studies WHERE hash = ? AND stage != 'cancelled'", self._study):
                raise CancelledError
            time.sleep(0.1)

    def _require_approvals_in_time(self, waiting_since: float) -> None:
        """A site may have approved in time while out of touch, so one that is silent is first given the patience."""
        frozen = self._frozen
        waiting = "SELECT 1 FROM studies WHERE hash = ? AND stage = 'waiting'"
        if not (frozen.approve_by and frozen.is_overdue and self._database.row(waiting, self._study)):
            return
        deadline = frozen.approve_by.timestamp()
        late = [row for row in self._database.rows(_MEMBERS, self._study) if row["stance"] != "approved"]
        is_known = all((row["last_seen"] or 0) > deadline for row in late)
        if late and (is_known or time.time() > max(deadline, waiting_since) + self._patience):
            names = sorted(row["site"] for row in late)
            raise StudyStoppedError(
                f"{', '.join(names)} had not approved by {frozen.deadline_text}. To offer it to the rest, "
                f"run `clinmm-server resubmit {self._study[:8]} --without {','.join(names)}`."
            )

    def _present(self, troubled: Collection[str], since: float) -> set[str]:
        """A site that has just failed counts only once it has checked in again."""
        online = self._grid.get_node_ids()
        return {
            row["site"]
            for row in self._database.rows(_MEMBERS, self._study)
            if row["stance"] == "approved"
            and self._grid.node_of(row["site"]) in online
            and (row["site"] not in troubled or (row["last_seen"] or 0) > since)
        }

    def _update(self, assignments: str, *values: str) -> None:
        statement = f"UPDATE studies SET {assignments} WHERE hash = ?1 AND stage != 'cancelled'"
        if not self._database.change(statement, self._study, *values):
            raise CancelledError
