"""What an IT department watches: exit statuses, metrics, health checks, versions, and the files in deploy/."""

import configparser
import json
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from importlib.metadata import version

import pytest
from prometheus_client.parser import text_string_to_metric_families

from clinmm.runtime.codes import PROTOCOL_VERSION, RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.transport import connection, control
from clinmm.transport.monitoring import gauge, monitored
from clinmm.transport.wire import Wire
from clinmm_client.health import Health, reported_problems
from clinmm_client.serve import RevokedError
from clinmm_server.enrolment import revoke
from clinmm_server.status import cancel, status
from tests.network.deployment import ROOT, Deployment, free_port, run, until


def get(port, path):
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as link:
        link.request("GET", path)
        response = link.getresponse()
        return response.status, response.read().decode()


def health(port):
    with suppress(ConnectionError):
        return get(port, "/health")[0]


def scraped(port):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


@pytest.fixture(scope="module")
def rig(tmp_path_factory, sites):
    with closing(Deployment(tmp_path_factory.mktemp("operations"), sites)) as made:
        made.metrics = free_port()
        made.start("server", options=["--metrics", made.metrics])
        for name in "abc":
            made.enrol(name)
        yield made


def test_the_coordinator_has_a_problem_only_while_a_study_needs_someone(rig):
    def problems():
        return status(rig.home)["problems"]

    assert "Problem" not in run("clinmm-server", "status", "--home", rig.home.path)
    study = rig.submit(approvers="")
    assert f"Study {study[:8]} needs a, which is not connected" in problems()[0]
    printed = run("clinmm-server", "status", "--json", "--home", rig.home.path, status=1)
    assert json.loads(printed)["problems"] == problems()
    rig.home.database.change("UPDATE members SET stance = 'refused (APPROVE_AGAIN)' WHERE site = 'b'")
    assert "b refused (APPROVE_AGAIN). It no longer has the data" in problems()[1]
    found = scraped(rig.metrics)
    assert (found["clinmm_problems",], found["clinmm_studies", "waiting"]) == (3, 1)
    assert found["clinmm_site_connected", "a"] == 0
    assert until(lambda: health(rig.metrics) == 200)
    cancel(rig.home, study)
    assert problems() == []
    rig.home.database.change("UPDATE studies SET stage = 'stopped', note = 'Too few sites.'")
    assert problems() == [f"Study {study[:8]} has stopped. Too few sites."]
    rig.home.database.change("UPDATE studies SET stage = 'cancelled'")


def test_a_version_mismatch_names_the_version_to_install(rig, monkeypatch):
    class LaterCheckIn(Wire):
        protocol: int
        new_key: bool

    theirs = version("clinmm")
    monkeypatch.setattr(connection, "version", lambda name: "99.0")
    same_keys = control.CheckIn(protocol=PROTOCOL_VERSION + 1, version="99.0", running=True, stances={})
    with closing(rig.enrol("d").home.enrolment.connect()) as link:
        for request in (same_keys, LaterCheckIn(protocol=PROTOCOL_VERSION + 1, new_key=True)):
            with pytest.raises(RefusalError, match=rf"cannot work with 99\.0\. Install clinmm {theirs},"):
                link.call("CheckIn", request, control.CheckInReply)
    assert (
        f"d runs clinmm 99.0, and is not connected. It should install clinmm {theirs}." in status(rig.home)["problems"]
    )
    revoke(rig.home, "d")


def test_a_clients_report_is_believed_only_for_a_while(rig):
    home = rig.sites["a"].home
    assert "Problem: The client is not running" in run("clinmm-client", "status", "--home", home.path, status=1)
    own = Health(home)
    own.report("", (), 60)
    assert (own.is_good(), reported_problems(home)) == (True, [])
    own.report("No route.", {"ab" * 32}, 60)
    assert (own.is_good(), len(reported_problems(home))) == (False, 2)
    own.report("", (), -1)
    assert not own.is_good()
    assert "has not reported lately" in reported_problems(home)[0]


def test_monitoring_serves_only_what_it_is_given_and_only_on_loopback(monkeypatch):
    def damaged():
        raise ClinmmError("patient 17")

    port, logged = free_port(), []
    monkeypatch.setattr("clinmm.transport.monitoring.log.info", lambda text, address: logged.append(address))
    with monitored(str(port), lambda: [gauge("connected", "Whether.", True)], damaged):
        assert logged == [f"127.0.0.1:{port}"]
        assert scraped(port) == {("clinmm_connected",): 1}
        assert (get(port, "/health"), get(port, "/")[0]) == ((503, "unhealthy\n"), 404)
        for address, words in ((str(port), "another port"), ("nine", "not an address"), ("70000", "not an address")):
            with pytest.raises(ClinmmError, match=words), monitored(address, list, bool):
                pass
    assert health(port) is None


def test_no_file_in_deploy_restarts_a_revoked_client_or_denies_grpc_its_probe_for_ipv6():
    unit = configparser.ConfigParser()
    unit.read(ROOT / "deploy/clinmm-client.service")
    assert unit["Service"].getint("RestartPreventExitStatus") == RevokedError.exit_status
    assert unit["Service"]["SocketBindDeny"] == "1-65535"
    for name in ("compose.yaml", "Dockerfile"):
        (command,) = (line for line in (ROOT / "deploy" / name).read_text().splitlines() if "clinmm-client" in line)
        assert "--idle-if-revoked" in command


@pytest.mark.slow
def test_a_client_from_start_to_revocation_as_its_monitors_see_it(deploy):
    deployment, port = deploy(silence=10), free_port()
    deployment.launch("bc")
    home = deployment.enrol("a").home
    client = deployment.start("a", options=["--metrics", port, "--idle-if-revoked"])

    def client_status(**options):
        return run("clinmm-client", "status", "--home", home.path, **options)

    until(lambda: health(port) == 200)
    assert "the client is running" in client_status()
    study = deployment.submit("training.rounds=5", approvers="ab")
    policy = (home.path / "policy.toml").read_text()
    (home.path / "policy.toml").write_text(policy.replace("min_sites = 2", "min_sites = 50"))
    assert "is approved, but cannot go on" in client_status(status=1)
    assert health(port) == 503
    (home.path / "policy.toml").write_text(policy)
    deployment.approve("c", study)
    assert deployment.end_of(study)["stage"] == "finished"
    until(lambda: client.said("finished at the coordinator"))
    assert sum("releases made" in line for line in client.lines) >= 2
    found = scraped(port)
    assert found["clinmm_study_releases", study[:8]] == home.ledger.count_of_releases(study) > 15
    assert 0 < found["clinmm_budget_left_ratio",] < 1

    for name in "ab":
        revoke(deployment.home, name)
    assert deployment.processes["b"].ended() == RevokedError.exit_status
    until(lambda: health(port) == 503 and client.said("Idle until then"))
    log = deployment.home.path / "server.log"
    time.sleep(1)
    refusals = log.read_text().count("REVOKED")
    time.sleep(6)
    assert (client.popen.poll(), log.read_text().count("REVOKED")) == (None, refusals)
    deployment.enrol("a")
    until(lambda: health(port) == 200)
    deployment.processes["server"].kill()
    assert "Cannot reach the coordinator" in client_status(status=1)
    until(lambda: health(port) == 503)
    assert "not running" in run("clinmm-server", "status", "--home", deployment.home.path, status=1)
