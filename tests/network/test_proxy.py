"""A proxy that is set is used or refused. Each test could reach the coordinator directly, and must not."""

import os
from base64 import b64encode
from contextlib import closing

import pytest

from clinmm.runtime.codes import PROTOCOL_VERSION
from clinmm.runtime.errors import ClinmmError
from clinmm.transport import control
from clinmm.transport.connection import Connection, UnreachableError
from clinmm.transport.proxy import proxy_for
from clinmm.transport.tls import Credentials
from clinmm_client.connectivity import trace
from tests.network.deployment import Deployment, Relay, free_port, run


@pytest.fixture(scope="module")
def rig(tmp_path_factory, sites):
    with closing(Deployment(tmp_path_factory.mktemp("proxy"), sites)) as made:
        made.start("server")
        own = made.enrol("a").home.enrolment
        made.credentials = Credentials(own.authority, own.certificate, own.key)
        yield made


@pytest.fixture(autouse=True)
def _no_proxy_of_this_machine(monkeypatch):
    for name in [name for name in os.environ if "proxy" in name.lower()]:
        monkeypatch.delenv(name)


@pytest.fixture
def proxy(rig):
    with closing(Relay(proxy=True)) as relay:
        relay.url = f"http://127.0.0.1:{relay.to(rig.port)}"
        yield relay


def check_in(rig, chosen, address=None):
    hello = control.CheckIn(protocol=PROTOCOL_VERSION, version="0", running=None, stances={})
    with closing(Connection(address or rig.home.address, rig.credentials, chosen)) as connection:
        connection.call("CheckIn", hello, control.CheckInReply)


@pytest.mark.parametrize("name", ["grpc_proxy", "https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_each_variable_is_used_unless_the_host_is_exempt_or_none_was_chosen(rig, proxy, monkeypatch, name):
    monkeypatch.setenv(name, proxy.url)
    monkeypatch.setenv("no_proxy", "host,example.org")  # gRPC would take "host" to cover "localhost".
    check_in(rig, None)
    assert proxy.requests[0].startswith(f"CONNECT {rig.home.address} ")
    check_in(rig, "")
    monkeypatch.setenv("no_grpc_proxy", "localhost")
    check_in(rig, None)
    assert len(proxy.requests) == 1


@pytest.mark.parametrize("name", ["no_proxy", "NO_PROXY", "no_grpc_proxy"])
def test_no_variable_overrules_the_proxy_that_was_chosen(rig, proxy, monkeypatch, name):
    monkeypatch.setenv(name, "localhost,127.0.0.1")
    monkeypatch.setenv("GRPC_ADDRESS_HTTP_PROXY", f"127.0.0.1:{free_port()}")
    monkeypatch.setenv("GRPC_ADDRESS_HTTP_PROXY_ENABLED_ADDRESSES", "127.0.0.0/8")
    check_in(rig, proxy.url)
    assert len(proxy.requests) == 1
    with pytest.raises(UnreachableError):
        check_in(rig, f"http://127.0.0.1:{free_port()}")
    with pytest.raises(ClinmmError, match="GRPC_ADDRESS_HTTP_PROXY is set"):
        check_in(rig, None)


@pytest.mark.parametrize("password", ["p@ss", "p%40ss"])
def test_a_password_may_hold_an_at_sign(rig, proxy, password):
    url = proxy.url.replace("//", f"//it:{password}@")
    check_in(rig, url)
    assert all(finding.passed for finding in trace(rig.home.address, rig.credentials, url))
    assert [f"Basic {b64encode(b'it:p@ss').decode()}" in request for request in proxy.requests] == [True, True]


def test_the_coordinators_name_is_checked_through_a_proxy_too(rig, proxy):
    with pytest.raises(UnreachableError):
        check_in(rig, proxy.url, f"127.0.0.1:{rig.port}")  # Its certificate names localhost.
    assert proxy.requests


@pytest.mark.parametrize(
    "url",
    [
        "https://it:secret@127.0.0.1:1",
        "socks5://127.0.0.1:1",
        "http://127.0.0.1:x",
        "http://",
        "http://localhost:1/secret@",
    ],
)
def test_a_proxy_that_cannot_be_used_is_refused(rig, monkeypatch, url):
    monkeypatch.setenv("HTTPS_PROXY", url)
    for chosen, source in ((None, "HTTPS_PROXY"), (url, "--proxy")):
        with pytest.raises(ClinmmError, match=f"{source} should read http://") as refusal:
            check_in(rig, chosen)
        assert "secret" not in str(refusal.value)
        assert [(each.check, each.passed) for each in trace(rig.home.address, rig.credentials, chosen)] == [
            ("proxy", False)
        ]


@pytest.mark.slow
def test_a_client_does_not_start_behind_a_proxy_that_it_cannot_use(rig, monkeypatch):
    home = rig.enrol("b", proxy=None).home.path
    monkeypatch.setenv("https_proxy", "https://127.0.0.1:1")
    for name in ("run", "status"):
        assert "HTTPS_PROXY should read" in run("clinmm-client", name, "--home", home, status=1, timeout=120)


@pytest.mark.parametrize(
    ("address", "exempt"),
    [("10.1.2.3:1", True), ("11.1.2.3:1", False), ("fl.example.org:1", True), ("badexample.org:1", False)],
)
def test_no_proxy_lists_networks_and_domains(monkeypatch, address, exempt):
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", "10.0.0.0/8, .example.org")
    assert (proxy_for(address, None) is None) == exempt
