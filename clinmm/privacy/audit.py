"""The site's log of every request, release and decision. Each entry holds the hash of the one before."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from clinmm.runtime.database import Database, now
from clinmm.runtime.errors import ClinmmError

SCHEMA = """
CREATE TABLE audit (number INTEGER PRIMARY KEY AUTOINCREMENT, entry TEXT NOT NULL, hash TEXT NOT NULL);
"""
_PAGE = 10_000


def append(database: Database, event: str, **details: Any) -> None:
    """Call this inside the transaction of whatever it records."""
    last = database.row("SELECT hash FROM audit ORDER BY number DESC LIMIT 1")
    entry = json.dumps({"time": now(), "event": event, **details})
    database.change("INSERT INTO audit (entry, hash) VALUES (?, ?)", entry, _link(last["hash"] if last else "", entry))


def verified(database: Database) -> Iterator[dict[str, Any]]:
    """Yield every entry, and raise at the first sign that the log, or the ledger beside it, was altered."""

    def broken(cause: str) -> ClinmmError:
        return ClinmmError(f"{database.path}: {cause}. Treat it as altered, and compare it with a backup.")

    with database.transaction():  # A running client adds entries meanwhile. These belong together.
        written = database.row("SELECT seq FROM sqlite_sequence WHERE name = 'audit'")
        unlogged = {tuple(row) for row in database.rows("SELECT study, name, sigma, steps FROM releases")}
        charged = {tuple(row) for row in database.rows("SELECT hash, epsilon, delta FROM studies WHERE charged")}
        reservations = {row[0]: reservation_digest(*row) for row in database.rows("SELECT * FROM reservations")}
        states = database.pairs("SELECT hash, state FROM studies")
    logged_states, logged_reservations = {}, {}
    previous, number, total, costs = "", 0, written[0] if written else 0, {}
    while rows := database.rows("SELECT * FROM audit WHERE number > ? AND number <= ? LIMIT ?", number, total, _PAGE):
        for row in rows:
            number += 1
            if row["number"] != number or row["hash"] != _link(previous, str(row["entry"])):
                raise broken(f"the audit log's chain breaks at entry {number}")
            previous, entry = row["hash"], json.loads(row["entry"])
            if "epsilon" in entry:
                costs[entry["study"]] = (entry["study"], entry["epsilon"], entry["delta"])
            if entry["event"] in ("reserved", "approved", "withdrawn", "ended", "carried over"):
                logged_states[entry["study"]] = entry["event"]
            if entry["event"] == "reservation":
                logged_reservations[entry["study"]] = entry["sha256"]
            if entry["event"] == "release":
                release = (entry["study"], entry["name"], entry["sigma"], entry["steps"])
                if release not in unlogged or costs.get(entry["study"]) not in charged:
                    raise broken(f"the ledger does not hold the release of entry {number}, or its study's cost")
                unlogged.remove(release)
            yield {"number": number, **entry, "hash": previous}
    if number != total or unlogged:
        raise broken(f"the audit log stops early, after entry {number}")
    if (states, reservations) != (logged_states, logged_reservations):
        raise broken("the ledger's studies have other states or reservations than the audit log gives them")


def reservation_digest(study: str, mechanisms: str | None, patients: bytes | None) -> str:
    return hashlib.sha256(json.dumps([study, mechanisms, patients is None]).encode() + (patients or b"")).hexdigest()


def _link(previous: str, entry: str) -> str:
    return hashlib.sha256((previous + entry).encode()).hexdigest()
