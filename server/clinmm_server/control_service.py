"""The coordinator's answers to the control calls of sites."""

import time
from functools import partial
from importlib.metadata import version

from clinmm.runtime.codes import PROTOCOL_VERSION, Code, RefusalError
from clinmm.runtime.service import log
from clinmm.transport import control
from clinmm.transport.fleet_grid import FleetGrid
from clinmm.transport.listener import Call
from clinmm_server import enrolment
from clinmm_server.charges import charges_of, keep_charge
from clinmm_server.home import Home

_HEARTBEATS_IN_A_SILENCE = 6
_NEW_STANCE = f"""
UPDATE members SET stance = ?1
WHERE study = ?2 AND site = ?3 AND stance != ?1 AND stance NOT IN {tuple(control.FINAL_STANCES)}
    AND (?1 != 'ended' OR study IN (SELECT hash FROM studies WHERE stage IN {control.ACTIVE}))
"""
_STAGES = f"""
SELECT hash, stage FROM studies JOIN members ON hash = study WHERE site = ?
ORDER BY stage IN {control.ACTIVE} DESC, studies.rowid DESC LIMIT ?
"""
"""The open ones come first, since a site closes an open study that it does not find here."""


class ControlService:
    def __init__(self, home: Home, grid: FleetGrid, silence: float) -> None:
        self._home, self._grid, self._version = home, grid, version("clinmm")
        self._heartbeat = silence / _HEARTBEATS_IN_A_SILENCE
        self._next_checkpoint = 0.0
        self.site_of = partial(enrolment.enrolled_site, home)
        self.calls: dict[str, Call] = {
            "Enrol": (partial(enrolment.invited_site, home), control.Enrol, self._enrol),
            "CheckIn": (self.site_of, control.CheckIn, self._check_in),
            "Study": (self.site_of, control.Fetch, self._study),
            "Model": (self.site_of, control.Fetch, self._model),
        }

    def _enrol(self, site: str, request: control.Enrol, certificate: bytes) -> control.Enrolled:
        return enrolment.enrol(self._home, certificate, request)

    def _check_in(self, site: str, request: control.CheckIn, certificate: bytes) -> control.CheckInReply:
        database = self._home.database
        if request.protocol != PROTOCOL_VERSION:
            if request.running is not None:
                database.change("UPDATE sites SET version = ?, connected = 0 WHERE name = ?", request.version, site)
            raise RefusalError(Code.VERSION, f"it runs {request.version}")
        if request.running is not None:
            (self._grid.heard_from if request.running else self._grid.left)(site)
        with database.transaction():
            seen = "UPDATE sites SET version = ?1, last_seen = ?2, connected = ?3 WHERE name = ?4 AND ?3 NOTNULL"
            database.change(seen, request.version, time.time(), request.running, site)
            for charge in request.charges:
                keep_charge(database, site, charge)
            for study, stance in request.stances.items():
                text = control.stance_text(stance)
                if database.change(_NEW_STANCE, text, study, site):
                    log.info("Study %s at %s: %s", study[:8], site, text)
        if request.running and time.monotonic() > self._next_checkpoint:
            self._next_checkpoint = time.monotonic() + self._heartbeat
            database.checkpoint()
        return control.CheckInReply(
            version=self._version,
            time=time.time(),
            node=self._grid.node_of(site),
            heartbeat=self._heartbeat,
            studies=database.pairs(_STAGES, site, control.MOST_STUDIES),
            charges=charges_of(database, site),
            certificate=enrolment.renewal(self._home, certificate),
        )

    def _study(self, site: str, request: control.Fetch, certificate: bytes) -> control.StudyText:
        query = "SELECT frozen FROM studies JOIN members ON hash = study WHERE hash = ? AND site = ?"
        if not (row := self._home.database.row(query, request.hash, site)):
            raise RefusalError(Code.WRONG_SITE, "a study that it is not in")
        return control.StudyText(text=row["frozen"])

    def _model(self, site: str, request: control.Fetch, certificate: bytes) -> control.ModelFiles:
        query = """
            SELECT model_files.name, content FROM model_files JOIN members USING (study) JOIN studies ON hash = study
            WHERE hash = ? AND site = ? AND stage NOT IN ('waiting', 'running') AND stance != 'withdrawn'
        """
        return control.ModelFiles(files=self._home.database.pairs(query, request.hash, site))
