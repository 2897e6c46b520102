import sqlite3
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from clinmm.privacy.accounting import Mechanism, gaussian_epsilon, gaussian_precision
from clinmm.privacy.audit import verified
from clinmm.privacy.ledger import APPROVAL, Ledger
from clinmm.privacy.lifetime import Account, Budget
from clinmm.privacy.query import Query
from clinmm.runtime.codes import RefusalError
from clinmm.runtime.errors import ClinmmError

ROUND, LIFETIME = Query("round", "", 1, 1.0, 1.0, rounds=3, runs=3, sigma=2.0), Budget(10, 1e-4)


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(tmp_path / "ledger.sqlite")
    ledger.reserve("one", "first study", Budget(8, 1e-5), LIFETIME, [ROUND])
    ledger.approve("one")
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


def reserve(ledger, study, epsilon, patients=None, former=(), lifetime=LIFETIME):
    """Reserve and approve ten rounds that together cost this epsilon."""
    query = replace(ROUND, runs=10, sigma=(10 / gaussian_precision(epsilon - 0.025, 1e-5)) ** 0.5)
    cohort = None if patients is None else (np.array(patients), np.array(former, np.int64).reshape(-1, 2))
    ledger.reserve(study, study, Budget(epsilon, 1e-5), lifetime, [query], cohort)
    ledger.approve(study)
    return query


def run(ledger, study, epsilon, rounds=10, **options):
    query = reserve(ledger, study, epsilon, **options)
    for number in range(rounds):
        ledger.record(study, query, f"round {number}")
    ledger.end(study, "", "ended")
    patients = ledger.patients(study)
    return None if patients is None else patients.tolist()


@pytest.fixture
def empty(tmp_path):
    return Ledger(tmp_path / "empty.sqlite")


def test_eight_studies_at_epsilon_3_fit_and_a_ninth_is_refused(empty):
    for number in range(8):
        assert empty.account(LIFETIME).studies_left(Budget(3, 1e-5)) == 8 - number
        run(empty, str(number), 3)
    with pytest.raises(RefusalError, match=r"pays for an epsilon of about 1\.\d"):
        reserve(empty, "ninth", 3)
    assert empty.state("ninth") is None
    reserve(empty, "small", 1)
    assert list(verified(empty.database))


def test_an_open_study_counts_in_full_and_a_closed_one_by_what_it_released(empty):
    query = reserve(empty, "one", 8)
    whole = 1 - empty.account(LIFETIME).share_left
    with pytest.raises(RefusalError, match="cheaper"):
        reserve(empty, "two", 8)
    empty.record("one", query, "round")
    empty.end("one", "", "withdrawn")
    assert 1 - empty.account(LIFETIME).share_left == pytest.approx(whole / 10)
    reserve(empty, "two", 8)
    empty.end("two", "", "ended")
    assert 1 - empty.account(LIFETIME).share_left == pytest.approx(whole / 10)


def test_a_reserved_study_releases_only_its_approval_count_which_is_charged_if_it_is_declined(empty):
    approval = Query(APPROVAL, "", 1, 1.0, 0.01, sigma=10.0)
    empty.reserve("one", "", Budget(8, 1e-5), LIFETIME, [approval, ROUND])
    with pytest.raises(RefusalError, match="NOT_APPROVED"):
        empty.record("one", ROUND, "round")
    empty.record("one", approval, APPROVAL)
    assert empty.keep_value("one", APPROVAL, [4.0]) == empty.keep_value("one", APPROVAL, [5.0]) == [4.0]
    empty.end("one", "", "withdrawn")
    assert empty.account(LIFETIME).room == pytest.approx(Account(LIFETIME).room - 3 / 200)
    with pytest.raises(RefusalError, match="withdrawn"):
        empty.approve("one")


def test_one_study_may_take_the_whole_budget_but_only_before_the_filter_has_counted_any(empty, tmp_path):
    tight = Budget(8, 1e-5)
    run(empty, "all", 8, rounds=1, lifetime=tight)
    assert empty.account(tight).left.epsilon == 0
    other = Ledger(tmp_path / "other")
    run(other, "small", 0.5, rounds=1, patients=[1], lifetime=tight)
    with pytest.raises(RefusalError, match="cheaper"):
        reserve(other, "all", 8, patients=[2], lifetime=tight)


def test_a_patient_who_cannot_afford_a_study_is_left_out_and_nothing_is_refused(empty):
    assert run(empty, "first", 8, patients=[1, 2]) == [1, 2]
    assert run(empty, "second", 8, patients=[2, 3, 4], former=[[4, 1]]) == [3]
    assert run(empty, "third", 8, patients=[1, 2, 3]) == []
    assert run(empty, "cheap", 3, patients=[1, 2, 3, 5]) == [1, 2, 3, 5]
    assert empty.account(LIFETIME, by_patient=True).share_left == 1
    with pytest.raises(RefusalError, match="cheaper"):
        reserve(empty, "for the whole site", 1)
    assert list(verified(empty.database))


def test_patients_can_be_added_only_until_the_study_is_approved(empty):
    def cohort_after(*patients):
        empty.reserve("one", "", Budget(8, 1e-5), LIFETIME, [ROUND], (np.array(patients), np.empty((0, 2), np.int64)))
        return empty.patients("one").tolist()

    run(empty, "first", 8, patients=[9])
    run(empty, "second", 3, patients=[9])
    run(empty, "third", 3, patients=[9])
    assert cohort_after(1) == [1]
    assert cohort_after(2, 9) == [1, 2]
    empty.approve("one")
    assert cohort_after(3) == [1, 2]
    assert list(verified(empty.database))


def test_what_was_charged_to_the_site_counts_against_every_patient(empty):
    run(empty, "first", 8)
    empty.carry_over("lost", "", Budget(0.5, 1e-5), None)
    with pytest.raises(RefusalError, match="cheaper"):
        reserve(empty, "second", 8, patients=[1])
    assert run(empty, "third", 3, patients=[1]) == run(empty, "fourth", 3, patients=[1]) == [1]
    assert run(empty, "fifth", 3, patients=[1, 2]) == [2]


@pytest.mark.parametrize("seed", range(3))
def test_no_patient_ever_spends_more_than_the_lifetime_budget(empty, seed):
    random, spent = np.random.default_rng(seed), defaultdict(list)
    for number in range(25):
        cohort = np.flatnonzero(random.random(12) < 0.7)
        charged = run(empty, str(number), float(random.choice([1, 3, 8])), random.integers(11), patients=cohort)
        for patient in charged:
            spent[patient] += empty.releases(str(number)).values()
    totals = [gaussian_epsilon(sum(each.sigma**-2 for each in own), LIFETIME.delta) for own in spent.values()]
    assert 7 < max(totals) <= LIFETIME.epsilon


def test_an_old_copy_does_not_know_the_patients_of_a_study_that_was_only_reserved(empty):
    empty.reserve("one", "", Budget(8, 1e-5), LIFETIME, [ROUND], (np.array([1]), np.empty((0, 2), np.int64)))
    empty.distrust()
    assert empty.account(LIFETIME, by_patient=True).room == empty.account(LIFETIME).room < Account(LIFETIME).room


def test_an_old_copy_counts_each_open_study_in_full_and_releases_nothing_more(empty):
    query = reserve(empty, "open", 3, patients=[1])
    before = empty.account(LIFETIME).room
    empty.distrust()
    empty.end("open", "", "ended")
    assert (empty.state("open"), empty.account(LIFETIME).room) == ("carried over", before)
    with pytest.raises(RefusalError, match="NOT_APPROVED"):
        empty.record("open", query, "round")
    assert list(verified(empty.database))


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
        "DELETE FROM audit WHERE number = 7",
        "DELETE FROM audit",
        "DELETE FROM releases WHERE name = 'round 1'",
        "UPDATE releases SET sigma = 99",
        "UPDATE studies SET epsilon = 1",
        "UPDATE studies SET charged = 0",
        "UPDATE studies SET state = 'ended'",
        "UPDATE reservations SET mechanisms = '[]'",
        "UPDATE reservations SET patients = x''",
    ],
)
def test_the_audit_finds_any_edit_of_the_log_or_the_ledger(ledger, statement):
    for number in range(3):
        ledger.record("one", ROUND, f"round {number}")
    ledger.note("request")
    assert [entry["event"] for entry in verified(ledger.database)] == [
        "reserved",
        "reservation",
        "approved",
        *["release"] * 3,
        "request",
    ]
    ledger.database.change(statement)
    with pytest.raises(ClinmmError, match="altered"):
        list(verified(ledger.database))
