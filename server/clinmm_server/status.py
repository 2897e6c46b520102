"""What `clinmm-server status` shows, and cancelling a study."""

from datetime import UTC, datetime
from typing import Any

from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.service import is_running
from clinmm_server.home import Home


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
    return {"address": home.address, "running": running, "sites": dict(sorted(sites.items())), "studies": studies}


_STANCES = "SELECT site, stance FROM members WHERE study = ? ORDER BY site"


def cancel(home: Home, name: str) -> str:
    """End a study before its next release. What the sites have released stays spent."""
    study = home.study(name)
    statement = "UPDATE studies SET stage = 'cancelled', note = '' WHERE hash = ? AND stage IN ('waiting', 'running')"
    if not home.database.change(statement, study["hash"]):
        raise ClinmmError(f"Study {study['hash'][:8]} has already ended: it is {study['stage']}.")
    return study["hash"][:8]
