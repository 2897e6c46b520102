"""The site's record of the privacy that it has reserved and spent. It allows only the releases that were reserved."""

import json
from collections.abc import Sequence
from dataclasses import asdict, astuple, replace
from pathlib import Path
from sqlite3 import Row
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from clinmm.privacy import audit
from clinmm.privacy.accounting import Mechanism, epsilon_of
from clinmm.privacy.lifetime import Account, Budget, Cost
from clinmm.privacy.query import Query, Training
from clinmm.runtime.codes import Code, RefusalError
from clinmm.runtime.database import Database, Mode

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
CREATE TABLE IF NOT EXISTS reservations (study TEXT PRIMARY KEY, mechanisms TEXT, patients BLOB);
"""
_STUDIES = """
SELECT studies.*, mechanisms, study NOTNULL AS has_reservation, typeof(patients) = 'blob' AS by_patient
FROM studies LEFT JOIN reservations ON study = hash
"""
State = Literal["reserved", "approved", "withdrawn", "ended", "carried over"]
OPEN: tuple[State, ...] = ("reserved", "approved")
APPROVAL = "approval"
"""The one query that may be released while a study is only reserved."""
Ids = NDArray[np.int64]


class Ledger:
    """A SQLite file, which holds the audit log too. A study without DP has no epsilon, and is recorded with none."""

    def __init__(self, path: Path, mode: Mode = "create") -> None:
        self.database = Database(path, _SCHEMA + audit.SCHEMA, _FORMAT_2, mode=mode)
        self._final: dict[str, list[Mechanism]] = {}
        """What each closed study released."""

    def close(self) -> None:
        self.database.close()

    def studies(self) -> list[Row]:
        """Return every study. `mechanisms` is what it reserved, and `by_patient` whether only its patients pay."""
        return self.database.rows(f"{_STUDIES} ORDER BY studies.rowid")

    def study(self, study: str) -> Row | None:
        return self.database.row(f"{_STUDIES} WHERE hash = ?", study)

    def state(self, study: str) -> State | None:
        row = self.database.row("SELECT state FROM studies WHERE hash = ?", study)
        return row["state"] if row else None

    def account(self, lifetime: Budget, *, by_patient: bool = False, without: str = "") -> Account:
        """Return the site's account or, `by_patient`, that of a patient whom no study has touched."""
        rows = (row for row in self.studies() if row["hash"] != without and not (by_patient and row["by_patient"]))
        return Account(lifetime, map(self._cost, rows))

    def _cost(self, row: Row) -> Cost:
        """A study counts in full while it is open, and afterwards by what this very ledger saw it release."""
        if row["epsilon"] is None or not (row["charged"] or row["state"] in OPEN):
            return []
        reserved = mechanisms_in(row)
        if is_subtracted(row) or (reserved is None and row["state"] == "carried over"):
            return Budget(row["epsilon"], row["delta"])
        if reserved is not None and row["state"] in (*OPEN, "carried over"):
            return reserved
        if row["hash"] not in self._final:  # One that format 1 approved has no plan here, so it is as good as closed.
            merged = "SELECT sigma, 1, sampling_rate, sum(steps) FROM releases WHERE study = ? GROUP BY 1, 3"
            self._final[row["hash"]] = [Mechanism(*each) for each in self.database.rows(merged, row["hash"])]
        return self._final[row["hash"]]

    def room_of(self, patients: Ids, former: Ids, account: Account) -> NDArray[np.float64]:
        """Return the divergence left to each patient, given the account of one whom no study has touched.

        Each row of `former` is a patient and an id that was merged into theirs, whose spending they inherit.
        """
        room = np.full(len(patients), account.room)
        for row in self.studies():
            if (charged := self.patients(row["hash"])) is not None and not isinstance(cost := self._cost(row), Budget):
                heirs = former[np.isin(former[:, 1], charged), 0]
                room[np.isin(patients, np.append(charged, heirs))] -= account.divergence(cost)
        return room

    def patients(self, study: str) -> Ids | None:
        """Return the only patients whom a study may touch, or None if it is charged to the whole site."""
        row = self.database.row("SELECT patients FROM reservations WHERE study = ? AND patients NOTNULL", study)
        return np.frombuffer(row[0], "<i8") if row else None

    def reserve(
        self,
        study: str,
        name: str,
        stated: Budget | None,
        lifetime: Budget | None,
        plan: Sequence[Query | Training],
        cohort: tuple[Ids, Ids] | None = None,
    ) -> None:
        """Set a study's whole cost aside, and store the queries and trainings that it pays for.

        `cohort` gives `room_of` its ids, where each patient has an account. Those who cannot afford the study are left
        out of `patients`, and nothing is refused on their account. Until the study is approved, more can be added.
        """
        queries = [part for part in plan if isinstance(part, Query)]
        mechanisms = [query.repeated() for query in queries]
        if stated and not (
            all(q.sigma > 0 for q in queries) and epsilon_of(mechanisms, stated.delta) <= stated.epsilon
        ):
            raise RefusalError(Code.BUDGET, "The study's queries cost more than it states. Please report this fault.")
        with self.database.transaction():
            if (state := self.state(study)) not in (None, *OPEN):
                raise RefusalError(Code.NOT_APPROVED, f"The study is {state} here, which is final. Ask for a new one.")
            if state is None:
                is_filtered = self._is_filtered(stated, mechanisms, lifetime, by_patient=cohort is not None)
                nobody = np.empty(0, np.int64) if is_filtered and cohort else None
                self._add(study, name, stated, "reserved")
                self._set_reservation(study, mechanisms if is_filtered else None, nobody)
                for part in plan:
                    runs = part.runs if isinstance(part, Query) else 0
                    self.database.change("INSERT OR IGNORE INTO plans VALUES (?, ?, ?)", study, _terms(part), runs)
            if state != "approved" and lifetime and cohort and (charged := self.patients(study)) is not None:
                account = self.account(lifetime, by_patient=True)
                can_afford = self.room_of(*cohort, account) >= account.divergence(mechanisms)
                self._set_reservation(study, mechanisms, np.union1d(charged, cohort[0][can_afford]))

    def _is_filtered(
        self, stated: Budget | None, mechanisms: list[Mechanism], lifetime: Budget | None, *, by_patient: bool
    ) -> bool:
        """Return whether the filter counts a new study, or its epsilon is subtracted. Refuse one that is too dear."""
        if not (stated and lifetime):
            return bool(stated)
        account = self.account(lifetime, by_patient=by_patient)
        if account.cost_within(stated, mechanisms) is mechanisms:
            return True
        if self.account(lifetime).cost_within(stated, mechanisms) is None:  # What is subtracted, every patient pays.
            raise too_dear(stated, account)
        return False

    def approve(self, study: str, **details: Any) -> None:
        """Allow all that was reserved. `details` go into the audit log."""
        with self.database.transaction():
            if self.state(study) not in OPEN:
                raise RefusalError(Code.NOT_APPROVED, "The study was withdrawn or has ended. Ask for a new one.")
            self.database.change("UPDATE studies SET state = 'approved' WHERE hash = ?", study)
            audit.append(self.database, "approved", study=study, **details)

    def carry_over(self, study: str, name: str, stated: Budget | None, mechanisms: Sequence[Mechanism] | None) -> None:
        """Count in full, and close, a study that may have released more than this ledger shows."""
        with self.database.transaction():
            own = self.study(study)
            if own and own["state"] == "carried over":
                return
            if own and own["epsilon"] is not None:
                stated = Budget(own["epsilon"], own["delta"])
            self.database.change("DELETE FROM studies WHERE hash = ?", study)
            self._add(study, name, stated, "carried over")
            if not (own and own["has_reservation"]):
                self._set_reservation(study, mechanisms, None)
            elif own["state"] == "reserved":  # More patients may have been added since.
                self._set_reservation(study, mechanisms_in(own), None)
        self._upload_path(study).unlink(missing_ok=True)

    def distrust(self) -> None:
        """Carry every open study over, since this ledger is an old copy."""
        for row in self.studies():
            if row["state"] in OPEN:
                self.carry_over(row["hash"], row["name"], None, None)

    def end(self, study: str, name: str, state: Literal["withdrawn", "ended"]) -> None:
        """Allow no further release, for good, and free what was reserved and not released."""
        with self.database.transaction():
            if self.state(study) in OPEN:
                self.database.change("UPDATE studies SET state = ? WHERE hash = ?", state, study)
                audit.append(self.database, state, study=study)
            self._add(study, name, None, state)
        self._upload_path(study).unlink(missing_ok=True)

    def _add(self, study: str, name: str, stated: Budget | None, state: State) -> None:
        epsilon, delta = astuple(stated) if stated else (None, None)
        row = (study, name, epsilon, delta, state, state == "carried over")
        if self.database.change("INSERT OR IGNORE INTO studies VALUES (?, ?, ?, ?, ?, ?)", *row):
            audit.append(self.database, state, study=study, name=name, epsilon=epsilon, delta=delta)

    def _set_reservation(self, study: str, mechanisms: Sequence[Mechanism] | None, patients: Ids | None) -> None:
        text = None if mechanisms is None else json.dumps([astuple(each) for each in mechanisms])
        row = (study, text, None if patients is None else patients.astype("<i8").tobytes())
        self.database.change("REPLACE INTO reservations VALUES (?, ?, ?)", *row)
        audit.append(self.database, "reservation", study=study, sha256=audit.reservation_digest(*row))

    def note(self, event: str, **details: Any) -> None:
        with self.database.transaction():
            audit.append(self.database, event, **details)

    def require_approved(self, study: str, query: str = "") -> None:
        if self.state(study) not in (OPEN if query == APPROVAL else ("approved",)):
            raise RefusalError(Code.NOT_APPROVED)

    def record(self, study: str, query: Query, name: str, training: Training | None = None) -> None:
        """Charge one run of a reserved query under this name, before it is computed.

        A round's name is refused the second time. Any other is then passed over, since its `value` is kept.
        """
        with self.database.transaction():
            self.require_approved(study, query.name)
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
        self.require_approved(study, name)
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

    def count_of_releases(self, study: str) -> int:
        return int(self.database.rows("SELECT count(*) FROM releases WHERE study = ?", study)[0][0])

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


def mechanisms_in(row: Row) -> list[Mechanism] | None:
    """Return what a row of `studies` reserved, or None if only its epsilon and delta count."""
    return None if row["mechanisms"] is None else [Mechanism(*each) for each in json.loads(row["mechanisms"])]


def is_subtracted(row: Row) -> bool:
    """Return whether a row of `studies` was reserved by its epsilon and delta alone, so that none of it comes back."""
    return bool(row["has_reservation"]) and row["mechanisms"] is None


def too_dear(stated: Budget, account: Account) -> RefusalError:
    return RefusalError(
        Code.BUDGET,
        f"The study costs epsilon {stated.epsilon:g} and delta {stated.delta:g}, but what is left of this site's "
        f"lifetime budget pays for an epsilon of about {account.left.epsilon:g}. Ask for a cheaper study.",
    )


def _terms(part: Query | Training) -> str:
    """Return all of it that bears on privacy. A query's wording may change between versions."""
    return json.dumps(asdict(replace(part, text="", share=0.0) if isinstance(part, Query) else part))
