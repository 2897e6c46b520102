"""What `clinmm-server status` shows, and cancelling a study."""

from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from clinmm.runtime.codes import Code
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.service import is_running
from clinmm.transport.control import ACTIVE, stance_text
from clinmm_server.home import PAUSED, Home

_REMEDIES = {
    stance_text(Code.APPROVE_AGAIN): "It no longer has the data that it approved, and must run `clinmm-client approve "
    "HASH --anyway` again. That costs no more budget."
}


def status(home: Home) -> dict[str, Any]:
    database, running = home.database, is_running(home.path)
    sites = {
        site: {"state": "invited" if expires > datetime.now(UTC).timestamp() else "invitation expired"}
        | dict.fromkeys(("last_seen", "version"))
        for site, expires in database.rows("SELECT site, expires FROM invitations")
    }
    for row in database.rows("SELECT * FROM sites"):
        state = "revoked" if row["revoked"] else "connected" if running and row["connected"] else "not connected"
        seen = row["last_seen"] and datetime.fromtimestamp(row["last_seen"], UTC).isoformat(timespec="seconds")
        sites[row["name"]] = {"state": state, "last_seen": seen, "version": row["version"]}
    query = "SELECT * FROM studies LEFT JOIN progress ON study = hash ORDER BY studies.rowid"
    studies = [
        {
            "id": row["hash"][:8],
            **{key: row[key] for key in ("hash", "name", "stage", "note")},
            "rounds_done": row["done"] or 0,
            "rounds": row["total"],
            "sites": database.pairs(_STANCES, row["hash"]),
        }
        for row in database.rows(query)
    ]
    found = {"address": home.address, "running": running, "sites": dict(sorted(sites.items())), "studies": studies}
    return found | {"problems": list(_problems(running, sites, studies))}


def _problems(running: bool, sites: dict[str, Any], studies: list[dict[str, Any]]) -> Iterator[str]:
    """Yield what needs someone's hand. Waiting for an approval does not, nor does a site that no study needs."""
    if not running:
        yield "The coordinator is not running. Start `clinmm-server run`."
    ours = version("clinmm")
    away = {name for name, site in sites.items() if running and site["state"] == "not connected"}
    for name in sorted(away):
        if sites[name]["version"] not in (None, ours):
            yield f"{name} runs clinmm {sites[name]['version']}, and is not connected. It should install clinmm {ours}."
    for study in studies:
        title = f"Study {study['id']}"
        if study["note"].startswith(PAUSED):
            yield f"{title} is {study['note']}"
        # An earlier stop has been seen to, since a study was submitted after it.
        if study["stage"] == "stopped" and study is studies[-1]:
            yield f"{title} has stopped. {study['note']}"
        for name, stance in study["sites"].items() if study["stage"] in ACTIVE else ():
            if stance.startswith("refused") and sites[name]["state"] != "revoked":
                remedy = _REMEDIES.get(stance, "Its `clinmm-client studies` and `check` say why.")
                yield f"{title}: {name} {stance}. {remedy}"
            elif name in away and stance in ("pending", "approved"):
                yield f"{title} needs {name}, which is not connected. Ask it to run `clinmm-client status`."


_STANCES = "SELECT site, stance FROM members WHERE study = ? ORDER BY site"


def cancel(home: Home, name: str) -> str:
    """End a study before its next release. What the sites have released stays spent."""
    study = home.study(name)
    statement = "UPDATE studies SET stage = 'cancelled', note = '' WHERE hash = ? AND stage IN ('waiting', 'running')"
    if not home.database.change(statement, study["hash"]):
        raise ClinmmError(f"Study {study['hash'][:8]} has already ended: it is {study['stage']}.")
    return study["hash"][:8]
