"""The site's record of privacy reserved and spent, and the one way out for anything computed from patients."""

import json
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from sqlite3 import Row
from typing import Any, Literal, TypeVar

from clinmm.privacy import audit
from clinmm.privacy.accounting import Mechanism, epsilon_of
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
Value = TypeVar("Value")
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
        self.database = Database(path, _SCHEMA + audit.SCHEMA)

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

    def reserve(self, study: str, name: str, cost: Budget | None, lifetime: Budget | None) -> None:
        """Approve a study and set its whole cost aside."""
        with self.database.transaction():
            if (state := self.state(study)) not in (None, "approved"):
                raise RefusalError(Code.NOT_APPROVED, f"The study is {state} here, which is final. Ask for a new one.")
            if lifetime:
                self.require_budget(study, cost, lifetime)
            self._add(study, name, cost, "approved")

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

    def _add(self, study: str, name: str, cost: Budget | None, state: State) -> None:
        epsilon, delta = astuple(cost) if cost else (None, None)
        row = (study, name, epsilon, delta, state, state == "carried over")
        if self.database.change("INSERT OR IGNORE INTO studies VALUES (?, ?, ?, ?, ?, ?)", *row):
            audit.append(self.database, state, study=study, name=name, epsilon=epsilon, delta=delta)

    def note(self, event: str, **details: Any) -> None:
        with self.database.transaction():
            audit.append(self.database, event, **details)

    def release(
        self, study: str, name: str, mechanism: Mechanism, compute: Callable[[], Value], *, keep: bool = False
    ) -> Value:
        """Compute a value, and return it once it is on record. No name is released with two values.

        With `keep` the value is stored as JSON and a repeated request gets it again. Otherwise that is refused.
        """
        if kept := self._released(study, name):
            return json.loads(kept)
        value = compute()
        with self.database.transaction():
            if kept := self._released(study, name):  # The study may have been withdrawn meanwhile, too.
                return json.loads(kept)
            row = (study, name, *astuple(mechanism), json.dumps(value) if keep else None)
            self.database.change("INSERT INTO releases VALUES (?, ?, ?, ?, ?, ?, ?)", *row)
            self.database.change("UPDATE studies SET charged = 1 WHERE hash = ?", study)
            audit.append(self.database, "release", study=study, name=name, **asdict(mechanism))
        return value

    def _released(self, study: str, name: str) -> str | None:
        """The value kept under this name, or None if it is still to be released."""
        if self.state(study) != "approved":
            raise RefusalError(Code.NOT_APPROVED)
        row = self.database.row("SELECT value FROM releases WHERE study = ? AND name = ?", study, name)
        if row and row["value"] is None:
            raise RefusalError(Code.ALREADY_RELEASED)
        return row["value"] if row else None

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
