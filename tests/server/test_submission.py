"""Deadlines for approval, and offering a study again."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from clinmm.models.network import Network
from clinmm.models.saved import load_model, model_files, write_model
from clinmm.runtime.errors import ClinmmError
from clinmm.transport.fleet_grid import FleetGrid
from clinmm_client.export import _is_model_of
from clinmm_server.enrolment import revoke
from clinmm_server.home import Home
from clinmm_server.runner import run_study
from clinmm_server.submission import deadline, resubmit, start_of, stored_files, submit, submit_file
from tests.support import study

STUDY = study("model.name=logistic", "privacy.enabled=false", "about.purpose=Training", "about.ethics=REC 1")
SECOND = timedelta(seconds=1)


@pytest.fixture
def home(tmp_path):
    home = Home.create(tmp_path / "server", "localhost:1")
    for name in "abcde":
        insert = "INSERT INTO sites (name, origin, public_key, signing_key) VALUES (?, 'hospital', '', ?)"
        home.database.change(insert, name, name * 64)
    yield home
    home.close()


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_model(folder, STUDY, Network(STUDY).weights().numpy(), {"synthetic": True, "trained_at": []}, [])
    return folder


def answer(home, frozen, **stances):
    for site, stance in stances.items():
        home.database.change("UPDATE members SET stance = ? WHERE study = ? AND site = ?", stance, frozen.hash, site)
        home.database.change("UPDATE sites SET last_seen = ? WHERE name = ?", time.time(), site)


def ended(home, frozen, patience=600):
    run_study(home, FleetGrid(1), frozen.hash, patience, None)
    return home.study(frozen.hash)


def test_a_declined_study_is_offered_to_the_rest_with_its_starting_model_and_deadline(home, tmp_path, model):
    first = submit(home, STUDY, tmp_path / "run", validators="e", start=model, approve_by=deadline("2199-01-01"))
    answer(home, first, a="approved", b="withdrawn")
    stopped = ended(home, first)
    assert stopped["stage"] == "stopped"
    assert f"b withdrew. To offer it to the rest, run `clinmm-server resubmit {first.hash[:8]}`" in stopped["note"]
    second = resubmit(home, first.hash[:8])
    assert (second.sites, second.validators) == (("a", "c", "d"), ("e",))
    assert (second.study, second.approve_by) == (first.study, first.approve_by)
    assert stored_files(home, start_of(second.hash)) == stored_files(home, start_of(first.hash)) != {}
    with pytest.raises(ClinmmError, match="where another study will be written"):
        resubmit(home, first.hash[:8])


def test_a_study_that_still_waits_is_replaced_only_for_a_reason(home, tmp_path):
    first = submit(home, STUDY, tmp_path / "run")
    with pytest.raises(ClinmmError, match="No site has declined"):
        resubmit(home, first.hash)
    with pytest.raises(ClinmmError, match="--without z: the study's sites are a, b"):
        resubmit(home, first.hash, ["z"])
    with pytest.raises(ClinmmError, match="No site is left"):
        resubmit(home, first.hash, "abcde")
    assert home.study(first.hash)["stage"] == "waiting"
    answer(home, first, a="refused (BUDGET)", b="refused (SITE_FAULT)")
    revoke(home, "c")
    second = resubmit(home, first.hash, ["d"])
    assert second.sites == ("b", "e")
    replaced = ended(home, first)
    assert (replaced["stage"], replaced["note"]) == ("cancelled", f"offered again as {second.hash[:8]}")


@pytest.mark.parametrize("is_silent", [False, True])
def test_an_offer_lapses_at_its_deadline_and_names_those_who_were_late(home, tmp_path, is_silent):
    first = submit(home, STUDY, tmp_path / "run", approve_by=datetime.now(UTC) - SECOND)
    answer(home, first, **dict.fromkeys("abc", "approved"), **dict.fromkeys("d" if is_silent else "de", "pending"))
    began = time.monotonic()
    note = ended(home, first, patience=0.3 if is_silent else 600)["note"]
    assert time.monotonic() - began > 0.3 or not is_silent
    assert note.startswith("d, e had not approved by")
    assert note.endswith(f"`clinmm-server resubmit {first.hash[:8]} --without d,e`.")
    second = resubmit(home, first.hash, "de")
    assert (second.sites, second.approve_by) == (("a", "b", "c"), None)


def test_a_deadline_is_the_end_of_its_day():
    assert deadline("2199-01-31") + SECOND == datetime(2199, 2, 1).astimezone()
    assert deadline("2199-01-31T17:00+01:00") == datetime(2199, 1, 31, 16, tzinfo=UTC)
    for text in ("2020-01-01", "31/01/2199", "9999-12-31", "0001-01-01", "soon"):
        with pytest.raises(ClinmmError, match="--approve-by"):
            deadline(text)


def test_a_validation_does_not_borrow_the_ethics_reference_of_the_training(home, tmp_path, model):
    first = submit_file(home, str(model), tmp_path / "run", (), ["a", "b"], ["about.purpose=Validation"])
    assert list(first.study.about.stated().values()) == ["Validation", "Not stated", "Not stated"]
    assert _is_model_of(first, model_files(model))
    answer(home, first, a="withdrawn")
    second = resubmit(home, first.hash)
    assert (second.sites, second.validators, second.model_hash) == ((), ("b",), load_model(model).hash)
