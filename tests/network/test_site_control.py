"""A site keeps sight and control of its studies, whatever the coordinator lists and whenever a link fails."""

import shutil
import time
from contextlib import closing
from threading import Lock
from types import SimpleNamespace

import pytest
from flwr.app import Message

from clinmm.planning.plan import plan_of
from clinmm.privacy.audit import verified
from clinmm.runtime.codes import PROTOCOL_VERSION
from clinmm.runtime.errors import ClinmmError
from clinmm.transport import protocol
from clinmm.transport.connection import UnreachableError
from clinmm.transport.control import Charge
from clinmm.transport.fleet_grid import FleetGrid
from clinmm.transport.records import MESSAGE_TYPE, pack
from clinmm_client.approval import approve
from clinmm_client.charges import own_charge, take_charges
from clinmm_client.decisions import withdraw
from clinmm_client.home import Home
from clinmm_client.offers import MOST_UNDECIDED, Offers
from clinmm_client.serve import _Client
from clinmm_server.enrolment import revoke
from clinmm_server.runner import run_study
from tests.network.deployment import Deployment


@pytest.fixture(scope="module")
def rig(tmp_path_factory, sites):
    with closing(Deployment(tmp_path_factory.mktemp("control"), sites)) as made:
        made.start("server")
        for name in ("a", "b", "c", "d", "a-late"):
            made.enrol(name)
        yield made


def test_a_flood_of_offers_neither_hides_an_approved_study_nor_fills_the_disk(rig):
    site, database = rig.sites["a"], rig.home.database
    study = rig.submit("privacy.epsilon=1", out="hidden", approvers="a")
    for flood in range(2):
        with database.transaction():
            database.change("DELETE FROM members WHERE site = 'a'")
            for number in range(MOST_UNDECIDED + 20):
                made_up = f"{flood * 1000 + number:064x}"
                insert = "INSERT INTO studies (hash, name, frozen, out, stage) VALUES (?, '', '', '', 'stopped')"
                database.change(insert, made_up)
                database.change("INSERT INTO members VALUES (?, 'a', '', 'pending', 0)", made_up)
        assert site.refresh() is None
        assert study in site.stages()
        assert len(list((site.home.path / "studies").iterdir())) == len(site.stages()) == MOST_UNDECIDED + 1
    (site.home.path / "stages.json").unlink()
    assert site.find(study[:8]) == study


@pytest.mark.parametrize("backed_up", ["before approval", "after approval"])
def test_a_restored_ledger_does_not_refill_the_budget(rig, tmp_path, backed_up):
    site = rig.sites[name := "b" if backed_up == "before approval" else "c"]
    study = rig.submit("privacy.epsilon=3", out=backed_up, approvers=name * (backed_up == "after approval"))
    restored = Offers(Home(shutil.copytree(site.home.path, tmp_path / "backup")))
    site.refresh()
    approve(site, study, anyway=True)
    site.home.ledger.record(study, plan_of(site.study(study)).queries["count"], "count")
    assert site.refresh() is site.refresh() is None  # The second tells the coordinator what it lacked.
    reserved = site.home.account().room
    rig.home.database.change("UPDATE studies SET stage = 'cancelled' WHERE hash = ?", study)
    assert restored.refresh() is None
    ledger = restored.home.ledger
    assert (restored.home.account().room, ledger.spent(study)) == (reserved, 3)
    assert list(verified(ledger.database))
    with pytest.raises(ClinmmError):
        approve(restored, study)
    assert site.refresh() is None
    assert site.home.account().room > reserved


def test_a_new_offer_is_not_fetched_during_work_on_patients(rig):
    site, study = rig.sites["d"], rig.submit("privacy.epsilon=1", out="fetched later", approvers="")
    busy = Lock()
    with closing(site.home.enrolment.connect()) as connection:
        with busy:
            site.check_in(connection, busy=busy)
        assert study not in site.stages()
        site.check_in(connection, busy=busy)
    assert site.study(study).hash == study


def test_a_charge_that_the_site_did_not_sign_costs_it_nothing(rig):
    site, other = rig.sites["d"], rig.sites["a"]
    study = rig.submit("privacy.epsilon=1", out="charged", approvers="ad")
    for each in (site, other):
        each.home.ledger.record(study, plan_of(each.study(study)).queries["count"], "count")
    own, others = (own_charge(each.home.ledger, each.home.signing_key, study) for each in (site, other))
    unknown = "f" * 64
    forged = [
        Charge(hash=unknown, name="never offered", epsilon=100.0, delta=1.0),
        own.model_copy(update={"hash": unknown}),
        own.model_copy(update={"releases": 500, "epsilon": 100.0}),
        others.model_copy(update={"releases": 500}),
    ]
    before = [tuple(row) for row in site.home.ledger.studies()]
    assert take_charges(site.home.ledger, site.home.signing_key, [own, *forged]) == forged
    assert [tuple(row) for row in site.home.ledger.studies()] == before


def test_a_reply_that_a_dead_link_held_back_is_not_sent_after_a_withdrawal(rig):
    site, study = rig.sites["d"], rig.submit("privacy.epsilon=1", out="held", approvers="d")
    grid, sent = FleetGrid(1), []
    request = Message(pack(protocol.Request(study=study, step=protocol.Count()), None), 7, MESSAGE_TYPE)

    def cut(reply):
        raise UnreachableError("cut")

    client = _Client(site.home, None, None)
    client._node = SimpleNamespace(node=7, context=grid.context, pull=lambda: grid.identified(request, "1"), push=cut)
    reply = client._step(client._step(None))
    assert reply
    assert list(site.home.ledger.releases(study)) == ["approval", "count"]
    withdraw(site, study)
    client._node.push = sent.append
    assert client._step(reply) is None
    assert sent == []


def test_a_call_that_began_before_a_revocation_is_refused(rig):
    def slowly():
        time.sleep(0.5)
        revoke(rig.home, "a-late")
        yield f'{{"protocol": {PROTOCOL_VERSION}, "version": "0", "running": true, "stances": {{}}}}'.encode()

    with closing(rig.sites["a-late"].home.enrolment.connect()) as connection:
        call = connection.channel.stream_unary("/clinmm.Control/CheckIn").future(slowly())
        assert call.details() == "REVOKED"


def test_a_fault_in_one_study_stops_that_study_alone(deploy):
    home = deploy().home
    home.database.change("INSERT INTO studies (hash, name, frozen, out) VALUES ('abcd', '', 'not a study', '')")
    run_study(home, FleetGrid(1), "abcd", 0, None)
    assert home.study("abcd")["stage"] == "stopped"
