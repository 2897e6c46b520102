"""The site's record of the privacy that it has reserved and spent. It allows only the releases that were reserved."""

import json
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, replace
from pathlib import Path
from sqlite3 import Row
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from clinmm.privacy import audit
from clinmm.privacy.accounting import Mechanism, epsilon_of
from clinmm.privacy.query import Query, Training
from clinmm.runtime.codes import Code, RefusalError
from clinmm.runtime.database import Database

_SCHEMA = """
CREATE TABLE studies (
    hash TEXT PRIMARY KEY, name TEXT NOT NULL, epsilon REAL, delta REAL, state TEXT NOT NULL, charged INTEGER NOT NULL
);
CREATE TABLE releases (
    study TEXT NOT NULL, name TEXT NOT NULL, sigma REAL NOT NULL, sensitivity REAL NOT NULL,
    sampling_rate REAL NOT NULL, steps INTEGER NOT NULL, value TEXT, PRIMARY KEY (study, name)
);
"""
_FORMAT_2 = """
CREATE TABLE IF NOT EXISTS plans (
    study TEXT NOT NULL, terms TEXT NOT NULL, runs_left INTEGER NOT NULL, PRIMARY KEY (study, terms)
);
CREATE TABLE IF NOT EXISTS states (
    study TEXT NOT NULL, state BLOB NOT NULL, sites BLOB NOT NULL, PRIMARY KEY (study, state)
);
"""
State = Literal["approved", "withdrawn", "ended", "carried over"]


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float

    def covers(self, cost: "Budget") -> bool:
        return cost.epsilon <= self.epsilon + 1e-9 and cost.delta <= self.delta + 1e-15


class Ledger:
    """A SQLite file, which holds the audit log too. A study without DP has no epsilon, and is recorded with none."""

    def __init__(self, path: Path) -> None:
        self.database = Database(path, _SCHEMA + audit.SCHEMA, _FORMAT_2)

    def close(self) -> None:
        self.database.close()

    def studies(self) -> list[Row]:
        return self.database.rows("SELECT * FROM studies ORDER BY rowid")

    def state(self, study: str) -> State | None:
        row = self.database.row("SELECT state FROM studies WHERE hash = ?", study)
        return row["state"] if row else None

    def left(self, lifetime: Budget, without: str = "") -> Budget:
        """Epsilon and delta add up across studies. One counts in full unless it closed with nothing released."""
        query = "SELECT total(epsilon), total(delta) FROM studies WHERE (state = 'approved' OR charged) AND hash != ?"
        epsilon, delta = self.database.rows(query, without)[0]
        return Budget(max(0.0, lifetime.epsilon - epsilon), max(0.0, lifetime.delta - delta))

    def require_budget(self, study: str, cost: Budget | None, lifetime: Budget) -> None:
        if cost and not (left := self.left(lifetime, without=study)).covers(cost):
            raise RefusalError(
                Code.BUDGET,
                f"The study costs epsilon {cost.epsilon:g} and delta {cost.delta:g}, but this site has "
                f"{left.epsilon:g} and {left.delta:g} left. Ask the coordinator for a cheaper study.",
            )

    def reserve(
        self, study: str, name: str, cost: Budget | None, lifetime: Budget | None, plan: Sequence[Query | Training]
    ) -> None:
        """Approve a study: set its whole cost aside, and store the queries and trainings that this cost pays for."""
        queries = [part for part in plan if isinstance(part, Query)]
        if cost and not (all(query.sigma > 0 for query in queries) and _cost(queries, cost.delta) <= cost.epsilon):
            raise RefusalError(Code.BUDGET, "The study's queries cost more than it states. Please report this fault.")
        with self.database.transaction():
            if (state := self.state(study)) not in (None, "approved"):
                raise RefusalError(Code.NOT_APPROVED, f"The study is {state} here, which is final. Ask for a new one.")
            if lifetime:
                self.require_budget(study, cost, lifetime)
            if state is None:
                self._add(study, name, cost, "approved")
                for part in plan:
                    runs = part.runs if isinstance(part, Query) else 0
                    self.database.change("INSERT OR IGNORE INTO plans VALUES (?, ?, ?)", study, _terms(part), runs)

    def carry_over(self, study: str, name: str, epsilon: float | None, delta: float | None) -> None:
        """Count and close a study that this site released to under another ledger, or before this one was restored
        from a backup. It can only lower what is left."""
        if self.database.row("SELECT 1 FROM studies WHERE hash = ? AND charged", study):
            return
        with self.database.transaction():
            cost = None if epsilon is None else Budget(epsilon, delta or 0.0)
            if own := self.database.row("SELECT * FROM studies WHERE hash = ? AND NOT charged", study):
                cost = cost if own["epsilon"] is None else Budget(own["epsilon"], own["delta"])
                self.database.change("DELETE FROM studies WHERE hash = ?", study)
            self._add(study, name, cost, "carried over")

    def end(self, study: str, name: str, state: Literal["withdrawn", "ended"]) -> None:
        """Allow no further release, for good."""
        with self.database.transaction():
            if self.database.change("UPDATE studies SET state = ? WHERE hash = ? AND state = 'approved'", state, study):
                audit.append(self.database, state, study=study)
            self._add(study, name, None, state)
        self._upload_path(study).unlink(missing_ok=True)

    def _add(self, study: str, name: str, cost: Budget | None, state: State) -> None:
        epsilon, delta = astuple(cost) if cost else (None, None)
        row = (study, name, epsilon, delta, state, state == "carried over")
        if self.database.change("INSERT OR IGNORE INTO studies VALUES (?, ?, ?, ?, ?, ?)", *row):
            audit.append(self.database, state, study=study, name=name, epsilon=epsilon, delta=delta)

    def note(self, event: str, **details: Any) -> None:
        with self.database.transaction():
            audit.append(self.database, event, **details)

    def require_approved(self, study: str) -> None:
        if self.state(study) != "approved":
            raise RefusalError(Code.NOT_APPROVED)

    def record(self, study: str, query: Query, name: str, training: Training | None = None) -> None:
        """Charge one run of a reserved query under this name, before it is computed.

        A round's name is refused the second time. Any other is then passed over, since its `value` is kept.
        """
        with self.database.transaction():
            self.require_approved(study)
            parts: list[Query | Training] = [query, training] if training else [query]
            for part in parts:
                if not self.database.row("SELECT 1 FROM plans WHERE study = ? AND terms = ?", study, _terms(part)):
                    raise RefusalError(Code.NOT_IN_PLAN)
            row = (study, name, *astuple(query.mechanism))
            if not self.database.change("INSERT OR IGNORE INTO releases VALUES (?, ?, ?, ?, ?, ?, NULL)", *row):
                if query.rounds:
                    raise RefusalError(Code.ALREADY_RELEASED)
                return
            spend = "UPDATE plans SET runs_left = runs_left - 1 WHERE study = ? AND terms = ? AND runs_left > 0"
            if not self.database.change(spend, study, _terms(query)):
                raise RefusalError(Code.NOT_IN_PLAN)
            self.database.change("UPDATE studies SET charged = 1 WHERE hash = ?", study)
            audit.append(self.database, "release", study=study, name=name, **asdict(query.mechanism))

    def value(self, study: str, name: str) -> list[float] | None:
        """Return what was released under this name. None means that nothing has left yet."""
        self.require_approved(study)
        row = self.database.row(
            "SELECT value FROM releases WHERE study = ? AND name = ? AND value NOTNULL", study, name
        )
        return json.loads(row["value"]) if row else None

    def keep_value(self, study: str, name: str, value: list[float]) -> list[float]:
        """Store a recorded release's value unless it has one by now, and return the value that stands."""
        keep = "UPDATE releases SET value = ? WHERE study = ? AND name = ? AND value ISNULL"
        self.database.change(keep, json.dumps(value), study, name)
        kept = self.value(study, name)
        assert kept is not None
        return kept

    def bind_state(self, study: str, state: bytes, sites: bytes) -> None:
        """Refuse a state that was answered for other sites: without noise, the two sums could be subtracted."""
        self.database.change("INSERT OR IGNORE INTO states VALUES (?, ?, ?)", study, state, sites)
        if not self.database.row(
            "SELECT 1 FROM states WHERE study = ? AND state = ? AND sites = ?", study, state, sites
        ):
            raise RefusalError(Code.ALREADY_RELEASED)

    def store_upload(self, study: str, request: bytes, words: NDArray[np.uint32]) -> None:
        """Keep the latest masked upload. It is not synced, since losing it costs only a round."""
        path = self._upload_path(study)
        path.touch(0o600)
        with path.open("r+b") as file:  # Writing over the last one is far quicker than making a new file.
            file.write(request + _checksum(words))
            file.write(words.data)
            file.truncate()

    def stored_upload(self, study: str, request: bytes) -> NDArray[np.uint32] | None:
        """Return the upload that answered this very request, if it is still stored and whole."""
        self.require_approved(study)
        if not (path := self._upload_path(study)).exists():
            return None
        with path.open("rb") as file:
            if file.read(len(request)) != request:
                return None
            checksum = file.read(4)
            words = np.fromfile(file, np.uint32)
        return words if checksum == _checksum(words) else None

    def _upload_path(self, study: str) -> Path:
        return self.database.path.with_suffix(f".upload-{study[:16]}")

    def releases(self, study: str) -> dict[str, Mechanism]:
        query = "SELECT name, sigma, sensitivity, sampling_rate, steps FROM releases WHERE study = ? ORDER BY rowid"
        return {name: Mechanism(*rest) for name, *rest in self.database.rows(query, study)}

    def spent(self, study: str) -> float | None:
        """The epsilon of what has been released so far, or None for a study without DP."""
        row = self.database.rows("SELECT epsilon, delta, state, charged FROM studies WHERE hash = ?", study)[0]
        if not row["charged"]:
            return 0.0
        if row["delta"] is None or row["state"] == "carried over":
            return row["epsilon"]
        return epsilon_of(self.releases(study).values(), row["delta"])


def _checksum(words: NDArray[np.uint32]) -> bytes:
    """Masked words are uniform, so their sum finds a file that a crash left half written."""
    return words.sum(dtype=np.uint32).tobytes()


def _cost(queries: list[Query], delta: float) -> float:
    return epsilon_of([query.repeated() for query in queries], delta)


def _terms(part: Query | Training) -> str:
    """Return all of it that bears on privacy. A query's wording may change between versions."""
    return json.dumps(asdict(replace(part, text="", share=0.0) if isinstance(part, Query) else part))
