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

from clinmm.evaluation.metrics import metrics_of
from clinmm.models.network import Network
from clinmm.privacy.audit import verified
from clinmm.privacy.masking import Masks
from clinmm.runtime.codes import PROTOCOL_VERSION, Code, RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import load_study
from clinmm.study.roster import FrozenStudy
from clinmm.transport import control, protocol
from clinmm.transport.connection import Connection, UnreachableError
from clinmm.transport.fleet_grid import FleetGrid
from clinmm.transport.fleet_node import FleetNode
from clinmm.transport.listener import Listener
from clinmm.transport.records import MESSAGE_TYPE
from clinmm.transport.tls import Credentials
from clinmm_client import check
from clinmm_client.approval import approve
from clinmm_client.enrol import enrol
from clinmm_client.offers import Offers
from clinmm_server.authority import Authority
from clinmm_server.control_service import ControlService
from clinmm_server.enrolment import revoke
from clinmm_server.exchange import Sites
from tests.network.deployment import SITES, Deployment, until
from tests.support import study

pytestmark = pytest.mark.slow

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
            listener = Listener(made.home.listen, own, made.grid, desk.site_of, desk.calls, print)
            for name in "abc":
                made.enrol(name)
                made.start(name)
            until(lambda: len(made.grid.get_node_ids()) == 3)
            made.study = made.submit("privacy.epsilon=6")
            made.size = len(Network(load_study("demo", ["model.name=logistic"])).weights())
            yield made
            listener.stop()

    @staticmethod
    def ask(rig, sites, step, weights=None, study=None):
        """Each site's answer and vector."""
        nodes = {name: rig.grid.node_of(name) for name in "abc"}
        return Sites(rig.grid, study or rig.study, nodes).exchange(sites, step, weights)

    @staticmethod
    def assert_refused(rig, answers, code, site="a"):
        assert answers[site] == (protocol.Refused(code=code), None)
        requests = [entry for entry in verified(rig.sites[site].home.ledger.database) if entry["event"] == "request"]
        assert requests[-1]["answer"] == code.name

    def upload(self, rig, number, sites="abc"):
        """The request for a round of the final training."""
        counts = {site: count for site, (count, _) in self.ask(rig, "abc", protocol.Count()).items()}
        keys = {site: advert.key for site, (advert, _) in self.ask(rig, sites, protocol.Advertise()).items()}
        return protocol.Upload(training=3, round=number, counts=counts, keys=keys)

    def test_an_unapproved_study(self, rig):
        for unapproved in (rig.submit("privacy.epsilon=1", out="pending", approvers=""), "0" * 64):
            self.assert_refused(rig, self.ask(rig, "a", protocol.Count(), study=unapproved), Code.NOT_APPROVED)

    def test_an_altered_study(self, rig):
        with rig.home.database.transaction():  # No site sees the study before it is altered.
            frozen = FrozenStudy.parse(
                rig.sites["a"].study(rig.study).text.replace('"submission":"', '"submission":"2')
            )
            text = frozen.text.replace('"epsilon":6.0', '"epsilon":0.5')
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
        first, again = (self.ask(rig, "a", self.upload(rig, 0), weights)["a"][1] for _ in range(2))
        assert first.tolist() == again.tolist()
        self.assert_refused(rig, self.ask(rig, "a", self.upload(rig, 0, "ab"), weights), Code.ALREADY_RELEASED)

    def test_swapped_keys(self, rig):
        step = self.upload(rig, 1)
        step.keys["b"] = Masks(rig.study, "b", Ed25519PrivateKey.generate(), {}).key
        self.assert_refused(rig, self.ask(rig, "a", step, np.zeros(rig.size, np.float32)), Code.PROTOCOL)

    def test_different_models_for_different_sites(self, rig):
        step = self.upload(rig, 2)
        uploads = [self.ask(rig, site, step, np.full(rig.size, n, np.float32))[site][1] for n, site in enumerate("abc")]
        total = sum(uploads[1:], uploads[0])
        assert total[-1] > 3  # The coordinator takes no such sum.
        assert total.std() > 2**29

    def test_a_request_past_the_plan_or_the_budget(self, rig):
        beyond = self.ask(rig, "a", self.upload(rig, 43), np.zeros(rig.size, np.float32))
        self.assert_refused(rig, beyond, Code.NOT_IN_PLAN)
        costly = rig.submit("privacy.epsilon=9", out="costly", approvers="")
        until(lambda: rig.state(costly)["sites"]["a"] == "refused (BUDGET)")
        with pytest.raises(RefusalError, match="pays for an epsilon of about"):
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
        answers = self.ask(rig, "a", protocol.Count())
        path.write_text(original)
        self.assert_refused(rig, answers, code)

    def test_an_opt_out_takes_effect_in_a_running_study(self, rig):
        self.ask(rig, "c", protocol.Count())
        (rig.folder / "c/opt-out.txt").write_text("\n".join(str(1_000_000 + number) for number in range(300)))
        histogram = self.ask(rig, "c", protocol.Evaluate(), np.zeros(rig.size, np.float32))["c"][0]
        counts = metrics_of(study()).histogram(np.array(histogram.releases["evaluation"]))
        assert counts.sum() == pytest.approx(420 - 300, abs=60)

    def test_a_message_that_is_malformed_or_over_the_limit(self, rig):
        def message(text):
            return Message(RecordDict({"body": ConfigRecord({"json": text})}), rig.grid.node_of("b"), MESSAGE_TYPE)

        assert rig.grid.send_and_receive([message("{")], timeout=60)[0].error.code == Code.MALFORMED
        waiting = rig.grid.push_messages([message(" " * (control.MOST_MESSAGE_BYTES + 1))])
        until(lambda: rig.processes["b"].said("over the limit of 128 MB"))
        assert not any(reply.has_content() for reply in rig.grid.pull_messages(waiting))
        rig.grid._state.delete_messages(set(waiting))
        events = [entry["event"] for entry in verified(rig.sites["b"].home.ledger.database)]
        assert "message refused" in events
        assert isinstance(self.ask(rig, "b", protocol.Count())["b"][0], protocol.SignedCount)

    def test_neither_enrolling_again_nor_a_new_home_refills_the_budget(self, rig, tmp_path):
        """Last, since it replaces a site's certificate."""
        self.ask(rig, "b", protocol.Count())
        assert rig.sites["b"].refresh() is rig.sites["b"].refresh() is None
        left = rig.sites["b"].home.account().left
        assert left.epsilon < 9
        data = shutil.copytree(rig.data / SITES["b"], tmp_path / "imported again")
        assert enrol(rig.folder / "b", rig.invite("b"), data, "").account().left == left
        assert enrol(tmp_path / "newcomer", rig.invite("b"), data, "", carry_over=False).account().left.epsilon == 10
        invitation = rig.invite("b")
        with pytest.raises(ClinmmError, match=r"did not sign.*epsilon 6.*--carry-over"):
            enrol(tmp_path / "new home", invitation, data, "")
        site = enrol(tmp_path / "new home", invitation, data, "", carry_over=True)
        assert site.account().left == left
        offers = Offers(site)
        offers.refresh()
        with pytest.raises(ClinmmError, match="does not hold this site's key"):
            approve(offers, rig.study)


def test_every_code_is_documented():
    manual = (Path(__file__).parents[2] / "docs/codes.md").read_text()
    assert [code.name for code in Code if f"| {code.value} | `{code.name}` |" not in manual] == []
