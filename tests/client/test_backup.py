"""A site's home, damaged and restored, with no coordinator."""

import shutil
import tomllib
from contextlib import closing, suppress
from datetime import timedelta

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from clinmm.privacy.audit import verified
from clinmm.privacy.ledger import Ledger
from clinmm.privacy.lifetime import Budget
from clinmm.privacy.query import Query
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.service import locked
from clinmm.transport.tls import private_pem
from clinmm_client.backup import backup, restore
from clinmm_client.home import Enrolment, Home
from clinmm_client.policy import OPT_OUT_TEMPLATE, policy_template, read_policy
from clinmm_server.authority import Authority

ROUND = Query("training", "", None, 1.0, 1.0, rounds=9, runs=9, sigma=30.0)
STRICT = policy_template().replace("min_sites = 2", "min_sites = 4").replace("10.0", "12.5")


def new_home(path):
    path.mkdir()
    credentials = vars(Authority.create().credentials("site", "a", timedelta(days=1)))
    Enrolment(site="a", address="localhost:1", data=str(path / "none"), proxy="", **credentials).save(path)
    (path / "signing.key").write_text(private_pem(Ed25519PrivateKey.generate()))
    (path / "policy.toml").write_text(STRICT)
    (path / "opt-out.txt").write_text(OPT_OUT_TEMPLATE + "11\n")
    with closing(Ledger(path / "ledger.sqlite")) as ledger:
        ledger.note("enrolled")
    return path


def release(path, study, *rounds, then=None):
    with closing(Home(path)) as home:
        home.ledger.reserve(study, study, Budget(1, 1e-5), None, [ROUND])
        home.ledger.approve(study)
        for number in rounds:
            home.ledger.record(study, ROUND, f"round {number}")
        if then:
            home.ledger.end(study, study, then)


def backed_up(path, name="backup"):
    with closing(Home(path, read_only=True)) as home:
        backup(home, path.with_name(name))
    return path.with_name(name)


def studies(path):
    with closing(Home(path, read_only=True)) as home:
        assert list(verified(home.ledger.database))
        return {
            row["hash"]: (row["state"], home.ledger.count_of_releases(row["hash"])) for row in home.ledger.studies()
        }


@pytest.fixture
def path(tmp_path):
    made = new_home(tmp_path / "home")
    release(made, "done", 0, then="ended")
    release(made, "open", 0)
    return made


@pytest.mark.parametrize(("is_latest", "state"), [(False, "carried over"), (True, "approved")])
def test_an_open_study_counts_in_full_unless_the_copy_is_declared_the_latest(path, is_latest, state):
    (path / "snapshots").mkdir()
    (path / "snapshots/patients").write_text("private")
    restore(backed_up(path), new := path.with_name("new"), is_latest=is_latest)
    assert studies(new) == {"done": ("ended", 1), "open": (state, 1)}
    assert not (new / "snapshots").exists()
    assert all(each.stat().st_mode & 0o077 == 0 for each in (new, new / "signing.key", new / "ledger.sqlite"))
    assert Home(new).policy.min_sites == 4


def test_restoring_over_a_home_forgets_neither_spending_nor_rules(path):
    file = backed_up(path)
    release(path, "open", 1, 2, then="withdrawn")
    release(path, "later", 0)
    (path / "opt-out.txt").write_text("22\n")
    (path / "policy.toml").write_text("min_sites = 5")
    restore(file, path)
    assert studies(path) == {"done": ("ended", 1), "open": ("withdrawn", 3), "later": ("carried over", 1)}
    assert (Home(path).opt_outs, Home(path).policy.min_sites) == ({11, 22}, 5)


def test_a_backup_that_is_ahead_of_the_home_or_has_parted_from_it_adds_what_it_knows(path):
    older, parted = (shutil.copytree(path, path.with_name(name)) for name in ("older", "parted"))
    release(path, "open", 1)
    release(path, "later", 0, then="ended")
    release(parted, "its own", 0, then="ended")
    file = backed_up(path)
    for each in (older, parted):
        restore(file, each, is_latest=True)
    assert studies(older) == studies(path)
    assert {study: state for study, (state, _) in studies(parted).items()} == {
        "done": "ended",
        "open": "carried over",
        "later": "carried over",
        "its own": "ended",
    }


def test_what_can_be_read_of_a_damaged_ledger_still_counts(path):
    file = backed_up(path)
    release(path, "later", 0, then="ended")
    with closing(Ledger(path / "ledger.sqlite")) as ledger:
        ledger.database.change("DELETE FROM audit WHERE number = 3")
    restore(file, path)
    assert studies(path) == {"done": ("ended", 1), "open": ("carried over", 1), "later": ("carried over", 0)}
    assert len(list(path.glob("replaced/*/ledger.sqlite"))) == 1


@pytest.mark.parametrize("name", ["ledger.sqlite", "enrolment.json", "signing.key", "policy.toml", "opt-out.txt"])
@pytest.mark.parametrize("left", [None, 0, 0.5])
def test_a_damaged_file_is_named_and_a_restore_mends_it(path, name, left):
    def use():
        with closing(Home(path, read_only=True)) as home:
            return home.site, home.signing_key.public_key(), home.policy, home.opt_outs, len(home.ledger.studies())

    with closing(Home(path)) as home:
        home.keep_accepted()
    file, before, whole = backed_up(path), use(), (path / name).read_bytes()
    (path / name).unlink() if left is None else (path / name).write_bytes(whole[: int(left * len(whole))])
    with pytest.raises(ClinmmError, match=name):
        use()
    restore(file, path)
    assert use() == before


def test_another_sites_home_a_running_one_and_a_later_versions_are_left_alone(path):
    file, other = backed_up(path), new_home(path.with_name("other"))
    with pytest.raises(ClinmmError, match="another's home"):
        restore(file, other)
    with locked(path), pytest.raises(ClinmmError, match="Stop it first"):
        restore(file, path)
    assert (studies(other), studies(path)["open"]) == ({}, ("approved", 1))
    with closing(Ledger(path / "ledger.sqlite")) as ledger:
        ledger.database.change("PRAGMA user_version = 99")
    with pytest.raises(ClinmmError, match="Upgrade"):
        restore(file, path)


def test_the_template_cut_at_any_length_is_refused_or_has_lost_no_setting(tmp_path):
    path = tmp_path / "policy.toml"
    text = STRICT.replace("allow_drafted = false", "allow_drafted = true")
    for length in range(len(text) + 1):
        path.write_text(text[:length])
        with suppress(ClinmmError):
            read_policy(path)
            assert tomllib.loads(text[:length]) == tomllib.loads(text)
    assert read_policy(path).min_sites == 4
    path.write_text("# Agreed by the board, and then cut")
    with pytest.raises(ClinmmError, match="only comments"):
        read_policy(path)


@pytest.mark.parametrize(
    ("name", "text"), [("policy.toml", "# Ours\nlifetime_epsilon = 25\nmin_sites = 3\n"), ("opt-out.txt", "123\n456\n")]
)
def test_a_file_written_by_hand_is_refused_once_it_is_cut_and_can_be_shortened_on_purpose(path, name, text):
    home = Home(path)
    (path / name).write_text(text)
    home.keep_accepted()
    for length in range(len(text) - 1):
        (path / name).write_text(text[:length])
        home.keep_accepted()
        with pytest.raises(ClinmmError, match=f"{name} has lost its end"):
            _ = home.policy, home.opt_outs
    (path / name).write_text("".join(text.splitlines(True)[:-1]) + "# Removed in May.\n")
    assert home.policy.min_sites == 2 or home.opt_outs == {123}
