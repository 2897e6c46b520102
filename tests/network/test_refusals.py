"""What the coordinator refuses from a site, and what a running site refuses from a coordinator. Each is logged."""

import json
import shutil
import socket
import ssl
import time
from contextlib import closing, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import grpc
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from flwr.app import ConfigRecord, Error, Message, RecordDict

from clinmm.models.network import Network
from clinmm.planning.plan import plan_of
from clinmm.privacy.audit import verified
from clinmm.runtime.codes import PROTOCOL_VERSION, Code, RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.secagg.collector import Collector
from clinmm.secagg.contributor import Contributor
from clinmm.secagg.messages import Advert, Confirmation, Sealed
from clinmm.study.file import load_study
from clinmm.transport import control, protocol
from clinmm.transport.connection import Connection, UnreachableError
from clinmm.transport.fleet_grid import FleetGrid
from clinmm.transport.fleet_node import FleetNode
from clinmm.transport.listener import Listener
from clinmm.transport.records import MESSAGE_TYPE
from clinmm.transport.tls import Credentials
from clinmm_client import check
from clinmm_client.decisions import approve
from clinmm_client.enrol import enrol
from clinmm_client.offers import Offers
from clinmm_server.authority import Authority
from clinmm_server.control_service import ControlService
from clinmm_server.enrolment import revoke
from clinmm_server.exchange import Sites
from tests.network.deployment import SITES, Deployment, until

HELLO = control.CheckIn(protocol=PROTOCOL_VERSION, version="0", running=None, stances={})


class TestTheCoordinator:
    @pytest.fixture(scope="class")
    @staticmethod
    def deployment(tmp_path_factory, sites):
        with closing(Deployment(tmp_path_factory.mktemp("coordinator"), sites)) as made:
            made.start("server")
            yield made

    @staticmethod
    def logged(deployment, text):
        return until(lambda: text in (deployment.home.path / "server.log").read_text(), 10)

    def test_no_certificate(self, deployment):
        context = ssl.create_default_context(cadata=deployment.home.authority.certificate)
        context.set_alpn_protocols(["h2"])
        link = socket.create_connection(("127.0.0.1", deployment.port))
        with suppress(OSError), context.wrap_socket(link, server_hostname="localhost") as tls:
            assert tls.recv(1) == b""
        assert self.logged(deployment, "Refused a connection: PEER_DID_NOT_RETURN_A_CERTIFICATE")

    def test_a_certificate_from_another_authority(self, deployment):
        foreign = Authority.create().credentials("site", "a", timedelta(1))
        credentials = replace(foreign, authority=deployment.home.authority.certificate)
        with pytest.raises(UnreachableError):
            Connection(deployment.home.address, credentials, "").call("CheckIn", HELLO, control.CheckInReply)
        assert self.logged(deployment, "Refused a connection: unable to get local issuer")

    def test_a_revoked_certificate_on_a_connection_that_is_already_open(self, deployment):
        site = deployment.enrol("a-revoked")
        connection = site.home.enrolment.connect()
        node = FleetNode(connection, site.check_in(connection).node)
        revoke(deployment.home, "a-revoked")
        for call in (node.pull, lambda: site.check_in(connection)):
            with pytest.raises(RefusalError, match="REVOKED"):
                call()
        assert self.logged(deployment, "REVOKED: a-revoked")
        assert "revoked" in next(each.text for each in check.check(site.home) if each.check == "certificate")

    def test_an_invitation_that_is_reused_replaced_or_expired(self, deployment, tmp_path):
        data = deployment.data / SITES["a"]
        replaced = shutil.copy(deployment.invite("a-twice"), tmp_path / "old")
        deployment.enrol("a-twice")
        cases = [(deployment.folder / "a-twice.invitation", "USED"), (replaced, "USED")]
        for invitation, code in [*cases, (deployment.invite("a-late", days=0), "EXPIRED")]:
            with pytest.raises(RefusalError, match=f"INVITATION_{code}.*new invitation"):
                enrol(tmp_path / "home", invitation, data, "")
            assert self.logged(deployment, f"INVITATION_{code}")

    def test_an_invitation_is_good_for_nothing_else(self, deployment):
        deployment.enrol("a-again")
        invitation = json.loads(deployment.invite("a-again").read_text())
        credentials = Credentials(*(invitation[key] for key in ("authority", "certificate", "key")))
        with pytest.raises(RefusalError, match="NOT_ENROLLED"):
            Connection(deployment.home.address, credentials, "").call("CheckIn", HELLO, control.CheckInReply)

    def test_one_site_speaking_as_another(self, deployment):
        nodes = []
        for name in ("a-honest", "b-other"):
            connection = (site := deployment.enrol(name)).home.enrolment.connect()
            nodes.append(FleetNode(connection, site.check_in(connection).node))
        honest, other = nodes
        FleetGrid(1)  # Lets this process make messages.
        forged = Message(Error(1), reply_to=Message(RecordDict(), honest.node, MESSAGE_TYPE))
        for call in (FleetNode(other.connection, honest.node).pull, lambda: other.push(forged)):
            with pytest.raises(RefusalError, match="WRONG_SITE"):
                call()
        assert self.logged(deployment, "Refused b-other with WRONG_SITE")

    def test_malformed_oversized_and_unserved_calls(self, deployment):
        channel = (site := deployment.enrol("a-clumsy")).home.enrolment.connect().channel
        for method, body, code in [
            ("/flwr.proto.Fleet/PushMessages", b"\xff\xff", "PERMISSION_DENIED"),
            ("/clinmm.Control/CheckIn", b"[" * 10_000, "PERMISSION_DENIED"),
            ("/clinmm.Control/CheckIn", bytes(control.MOST_CONTROL_BYTES + 1), "PERMISSION_DENIED"),
            ("/flwr.proto.Fleet/PushMessages", bytes(control.MOST_MESSAGE_BYTES + 1), "RESOURCE_EXHAUSTED"),
            ("/flwr.proto.Fleet/GetFab", b"", "UNIMPLEMENTED"),
            ("/flwr.proto.Control/StartRun", b"", "UNIMPLEMENTED"),
        ]:
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary(method)(body)
            assert refusal.value.code().name == code
        assert self.logged(deployment, "Refused a-clumsy with BAD_REQUEST")
        assert self.logged(deployment, "Refused a message from a-clumsy: cut off, or over 128 MB")
        assert site.refresh() is None

    def test_check_names_a_wrong_clock_and_a_wrong_version(self, deployment, monkeypatch):
        home = deployment.enrol("a-adrift").home
        monkeypatch.setattr(check, "time", type("Slow", (), {"time": lambda: time.time() - 900}))
        assert [each.check for each in check.check(home) if each.passed is False] == ["clock"]
        monkeypatch.setattr("clinmm_client.offers.PROTOCOL_VERSION", 99)
        assert [each.check for each in check.check(home) if each.passed is False] == ["version"]


class TestASite:
    """The sites are real processes. The test plays the coordinator, with the real port and Grid."""

    @pytest.fixture(scope="class")
    @staticmethod
    def rig(tmp_path_factory, sites):
        with closing(Deployment(tmp_path_factory.mktemp("sites"), sites)) as made:
            made.grid = FleetGrid(6)
            desk, own = (
                ControlService(made.home, made.grid, 6),
                made.home.authority.credentials("coordinator", "localhost", timedelta(1)),
            )
            listener = Listener(made.home.listen, lambda: own, made.grid, desk.site_of, desk.calls, print)
            for name in "abc":
                made.enrol(name)
                made.start(name)
            until(lambda: len(made.grid.get_node_ids()) == 3)
            made.study = made.submit("privacy.epsilon=6")
            made.size = len(Network(load_study("demo", ["model.name=logistic"])).weights())
            yield made
            listener.stop()

    @staticmethod
    def ask(rig, steps, weights=None, study=None):
        nodes = {name: rig.grid.node_of(name) for name in "abc"}
        return Sites(rig.grid, study or rig.study, nodes).ask(steps, weights=weights)[0]

    @staticmethod
    def assert_refused(rig, answers, code, site="a"):
        assert answers.by_site[site] == protocol.Refused(code=code)
        assert site not in answers.vectors
        requests = [entry for entry in verified(rig.sites[site].home.ledger.database) if entry["event"] == "request"]
        assert requests[-1]["answers"] == [code.name]

    def prepared(self, rig, number):
        """A round of the final training, up to its uploads."""
        frozen, round = rig.sites["a"].study(rig.study), protocol.RoundId(training=3, round=number, attempt=0)
        counts = self.ask(rig, dict.fromkeys("abc", protocol.Count())).of(protocol.SignedCount)
        collector = Collector(round.setting(frozen, plan_of(frozen)))
        adverts = collector.adverts(self.ask(rig, dict.fromkeys("abc", protocol.Advertise(round=round))).of(Advert))
        routed = collector.route(
            self.ask(rig, dict.fromkeys("abc", protocol.Share(round=round, adverts=adverts))).of(Sealed)
        )
        return round, {
            site: protocol.Upload(round=round, counts=counts, sealed=sealed) for site, sealed in routed.items()
        }

    def test_an_unapproved_study(self, rig):
        for study in (rig.submit("privacy.epsilon=1", out="pending", approvers=""), "0" * 64):
            self.assert_refused(rig, self.ask(rig, {"a": protocol.Count()}, study=study), Code.NOT_APPROVED)

    def test_an_altered_study(self, rig):
        with rig.home.database.transaction():  # No site sees the study before it is altered.
            frozen = rig.sites["a"].study(rig.study).model_copy(update={"submission": "other"})
            del frozen.__dict__["hash"]
            text = frozen.model_dump_json().replace('"epsilon":6.0', '"epsilon":0.5')
            rig.home.database.change(
                "INSERT INTO studies (hash, name, frozen, out) VALUES (?, '', ?, '')", frozen.hash, text
            )
            rig.home.database.change("INSERT INTO members VALUES (?, 'a', '', 'pending', 0)", frozen.hash)
        until(lambda: rig.state(frozen.hash)["sites"]["a"] == "refused (ALTERED)")
        with pytest.raises(RefusalError, match="does not match its hash"):
            approve(rig.sites["a"], frozen.hash)
        entries = verified(rig.sites["a"].home.ledger.database)
        assert any(entry["study"] == frozen.hash for entry in entries if entry.get("stance") == "refused (ALTERED)")

    def test_a_replayed_request(self, rig):
        weights = np.zeros(rig.size, np.float32)
        _, uploads = self.prepared(rig, 0)
        assert len(self.ask(rig, uploads, weights).vectors) == 3
        self.assert_refused(rig, self.ask(rig, uploads, weights), Code.PROTOCOL)
        self.assert_refused(rig, self.ask(rig, self.prepared(rig, 0)[1], weights), Code.ALREADY_RELEASED)

    def test_swapped_keys(self, rig):
        frozen, round = rig.sites["a"].study(rig.study), protocol.RoundId(training=3, round=1, attempt=0)
        adverts = self.ask(rig, dict.fromkeys("abc", protocol.Advertise(round=round))).of(Advert)
        adverts["b"] = Contributor(round.setting(frozen, plan_of(frozen)), "b", Ed25519PrivateKey.generate()).advert
        self.assert_refused(rig, self.ask(rig, {"a": protocol.Share(round=round, adverts=adverts)}), Code.PROTOCOL)

    def test_different_models_for_different_sites(self, rig):
        round, uploads = self.prepared(rig, 2)
        for number, site in enumerate("abc"):
            assert self.ask(rig, {site: uploads[site]}, np.full(rig.size, number, np.float32)).vectors
        signed = self.ask(rig, dict.fromkeys("abc", protocol.Confirm(round=round, survivors=list("abc")))).of(
            Confirmation
        )
        answers = self.ask(rig, dict.fromkeys("abc", protocol.Open(round=round, confirmations=signed)))
        for site in "abc":
            self.assert_refused(rig, answers, Code.PROTOCOL, site)

    def test_a_request_past_the_plan_or_the_budget(self, rig):
        beyond = protocol.Advertise(round=protocol.RoundId(training=3, round=43, attempt=0))
        self.assert_refused(rig, self.ask(rig, {"a": beyond}), Code.NOT_IN_PLAN)
        costly = rig.submit("privacy.epsilon=5", out="costly", approvers="")
        until(lambda: rig.state(costly)["sites"]["a"] == "refused (BUDGET)")
        with pytest.raises(RefusalError, match="has 4 and 9e-05 left"):
            approve(rig.sites["a"], costly)

    @pytest.mark.parametrize(
        ("file", "text", "code"),
        [
            ("policy.toml", "lifetime_epsilon = 5", Code.BUDGET),
            ("policy.toml", 'allowed_models = ["kstamm"]', Code.POLICY),
            ("policy.toml", "min_sites = 3", Code.POLICY),
            ("policy.toml", "not toml", Code.POLICY),
            ("opt-out.txt", "Mrs Example", Code.POLICY),
        ],
    )
    def test_the_policy_holds_at_every_request_even_after_approval(self, rig, file, text, code):
        path = rig.folder / "a" / file
        original = path.read_text()
        path.write_text(text)
        answers = self.ask(rig, {"a": protocol.Count()})
        path.write_text(original)
        self.assert_refused(rig, answers, code)

    def test_an_opt_out_takes_effect_in_a_running_study(self, rig):
        self.ask(rig, {"c": protocol.Count()})
        (rig.folder / "c/opt-out.txt").write_text("\n".join(str(1_000_000 + number) for number in range(300)))
        histogram = self.ask(rig, {"c": protocol.Evaluate()}, np.zeros(rig.size, np.float32)).by_site["c"]
        assert sum(histogram.releases["evaluation"]) == pytest.approx(420 - 300, abs=60)

    def test_a_message_that_is_malformed_or_over_the_limit(self, rig):
        def send(text, timeout):
            message = Message(RecordDict({"body": ConfigRecord({"json": text})}), rig.grid.node_of("b"), MESSAGE_TYPE)
            return rig.grid.send_and_receive([message], timeout=timeout)

        assert send("{", 60)[0].error.code == Code.MALFORMED
        assert not any(reply.has_content() for reply in send(" " * (control.MOST_MESSAGE_BYTES + 1), 3))
        until(lambda: rig.processes["b"].said("over the limit of 128 MB"))
        events = [entry["event"] for entry in verified(rig.sites["b"].home.ledger.database)]
        assert "message refused" in events
        assert self.ask(rig, {"b": protocol.Count()}).of(protocol.SignedCount)

    def test_neither_enrolling_again_nor_a_new_home_refills_the_budget(self, rig, tmp_path):
        """Last, since it replaces a site's certificate."""
        self.ask(rig, {"b": protocol.Count()})
        rig.home.database.change("UPDATE members SET released = 1 WHERE site = 'b' AND study = ?", rig.study)
        data = shutil.copytree(rig.data / SITES["b"], tmp_path / "imported again")
        for home in (rig.folder / "b", tmp_path / "new home"):
            site = enrol(home, rig.invite("b"), data, "")
            assert site.ledger.left(site.policy.lifetime).epsilon == 4
        offers = Offers(site)
        offers.refresh()
        with pytest.raises(ClinmmError, match="does not hold this site's key"):
            approve(offers, rig.study)


def test_every_code_is_documented():
    manual = (Path(__file__).parents[2] / "docs/codes.md").read_text()
    assert [code.name for code in Code if f"| {code.value} | `{code.name}` |" not in manual] == []
