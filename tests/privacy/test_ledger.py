import sqlite3
import subprocess
import sys

import pytest

from clinmm.privacy.accounting import Mechanism
from clinmm.privacy.audit import verified
from clinmm.privacy.ledger import Budget, Ledger
from clinmm.privacy.query import Query
from clinmm.runtime.codes import RefusalError
from clinmm.runtime.errors import ClinmmError

ROUND, LIFETIME = Query("round", "", 1, 1.0, 1.0, rounds=3, runs=3, sigma=2.0), Budget(10, 1e-4)


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(tmp_path / "ledger.sqlite")
    ledger.reserve("one", "first study", Budget(8, 1e-5), LIFETIME, [ROUND])
    return ledger


def test_a_release_is_on_disk_once_it_is_recorded(ledger, tmp_path):
    script = f"""
import os, pathlib, sys
from clinmm.privacy.ledger import Ledger
from clinmm.privacy.query import Query
Ledger(pathlib.Path(sys.argv[1])).record("one", {ROUND!r}, "round")
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "ledger.sqlite"], check=False).returncode == -9
    assert ledger.releases("one") == {"round": Mechanism(2.0, 1.0)}
    with pytest.raises(RefusalError, match="ALREADY_RELEASED"):
        ledger.record("one", ROUND, "round")


def test_approving_again_refills_no_query(ledger):
    for number in range(3):
        ledger.record("one", ROUND, f"round {number}")
    ledger.reserve("one", "first study", Budget(8, 1e-5), LIFETIME, [ROUND])
    with pytest.raises(RefusalError, match="NOT_IN_PLAN"):
        ledger.record("one", ROUND, "round 3")


def test_nothing_is_released_for_a_study_that_is_not_approved(ledger):
    ledger.end("one", "", "withdrawn")
    for study in ("one", "unknown"):
        with pytest.raises(RefusalError, match="NOT_APPROVED"):
            ledger.record(study, ROUND, "round")


@pytest.mark.parametrize("cost", [Budget(2.1, 1e-5), Budget(1, 1e-4)])
def test_studies_add_up_against_the_lifetime_budget(ledger, cost):
    with pytest.raises(ClinmmError, match=r"has 2 and 9e-05 left"):
        ledger.reserve("two", "second study", cost, LIFETIME, [])
    ledger.reserve("two", "second study", Budget(2, 1e-5), LIFETIME, [])


def test_a_reservation_comes_back_only_if_nothing_was_released(ledger):
    ledger.end("one", "", "withdrawn")
    ledger.reserve("two", "second study", Budget(8, 1e-5), LIFETIME, [ROUND])
    ledger.record("two", ROUND, "count")
    ledger.end("two", "", "withdrawn")
    with pytest.raises(ClinmmError, match="left"):
        ledger.reserve("three", "third study", Budget(8, 1e-5), LIFETIME, [ROUND])
    assert ledger.spent("two") == pytest.approx(2.0, abs=0.02)


def test_a_ledger_from_a_later_version_is_not_touched(tmp_path):
    sqlite3.connect(tmp_path / "later").execute("PRAGMA user_version = 99")
    with pytest.raises(ClinmmError, match="Upgrade"):
        Ledger(tmp_path / "later")


def test_withdrawal_is_final(ledger):
    ledger.end("one", "", "withdrawn")
    with pytest.raises(RefusalError, match="final"):
        ledger.reserve("one", "first study", Budget(8, 1e-5), LIFETIME, [ROUND])


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE audit SET entry = replace(entry, 'round 1', 'round 9')",
        "DELETE FROM audit WHERE number = 2",
        "DELETE FROM audit WHERE number = 5",
        "DELETE FROM audit",
        "DELETE FROM releases WHERE name = 'round 1'",
        "UPDATE releases SET sigma = 99",
        "UPDATE studies SET epsilon = 1",
        "UPDATE studies SET charged = 0",
    ],
)
def test_the_audit_finds_any_edit_of_the_log_or_the_ledger(ledger, statement):
    for number in range(3):
        ledger.record("one", ROUND, f"round {number}")
    ledger.note("request")
    assert [entry["event"] for entry in verified(ledger.database)] == ["approved", *["release"] * 3, "request"]
    ledger.database.change(statement)
    with pytest.raises(ClinmmError, match="altered"):
        list(verified(ledger.database))
