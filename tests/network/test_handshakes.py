import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

pytestmark = pytest.mark.slow


def test_the_coordinator_survives_many_handshakes_at_once_while_it_renews_its_certificate(deploy):
    """As when every site reconnects after a restart. Its own certificate is due every two seconds or so."""
    deployment = deploy(certificate_days=4 / 86400)
    server = deployment.start("server")
    context = ssl.create_default_context(cadata=deployment.home.authority.certificate)
    context.set_alpn_protocols(["h2"])

    seen, end = set(), time.monotonic() + 120

    def dial(_):
        while len(seen) < 3 and time.monotonic() < end and server.popen.poll() is None:
            with (
                suppress(OSError),
                socket.create_connection(("127.0.0.1", deployment.port), 30) as link,
                context.wrap_socket(link, server_hostname="localhost") as tls,
            ):
                seen.add(tls.getpeercert()["serialNumber"])

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(dial, range(32)))
    assert server.popen.poll() is None
    assert len(seen) >= 3
