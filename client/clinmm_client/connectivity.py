"""The way to the coordinator, one step at a time, so that a failure names the step that failed."""

import http.client
import socket
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from clinmm.runtime.errors import ClinmmError
from clinmm.transport.proxy import proxy_for
from clinmm.transport.tls import Credentials, split_address

_SECONDS = 10


@dataclass(frozen=True)
class Finding:
    check: str
    passed: bool | None
    """None where it could not be tested."""
    text: str


def first_failure(address: str, credentials: Credentials, proxy: str | None) -> str:
    failures = (finding.text for finding in trace(address, credentials, proxy) if finding.passed is False)
    return next(failures, f"{address} does not answer as a coordinator. Ask whether `clinmm-server run` is running.")


def trace(address: str, credentials: Credentials, proxy: str | None) -> Iterator[Finding]:
    """Name lookup, port, proxy and certificate. It stops at the first that fails."""
    host, port = split_address(address)
    try:
        via = proxy_for(address, proxy)
    except ClinmmError as error:
        yield Finding("proxy", False, str(error))
        return
    first = (via.host, via.port) if via else (host, port)
    whom = f"the proxy {via.host}" if via else host
    with ExitStack() as stack:
        check = "name lookup"
        remedy = f"Cannot look up {whom}. Check the name and this machine's DNS. Behind a proxy, enrol with --proxy."
        try:
            socket.getaddrinfo(*first)
            yield Finding(check, True, f"Found {whom}.")
            check = "port"
            remedy = f"Cannot connect to {whom} on port {first[1]}. Allow that outbound, and ask whether it is running."
            link = stack.enter_context(socket.create_connection(first, _SECONDS))
            yield Finding(check, True, f"Port {first[1]} is open.")
            check = "proxy"
            remedy = f"The proxy does not open a tunnel to {address}. Allow CONNECT to it, and check the password."
            if via:
                _tunnel(link, address, via.authorisation)
            yield Finding(check, True, f"A tunnel through {via.host} works." if via else "None is used.")
            check = "certificate"
            remedy = (
                f"The TLS handshake with {address} failed. Exempt it from TLS inspection, check this machine's clock, "
                "and check that the address is the coordinator's."
            )
            stack.enter_context(_context(credentials).wrap_socket(link, server_hostname=host))
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            yield Finding(check, False, f"{remedy} ({error})")


def _tunnel(link: socket.socket, address: str, authorisation: str | None) -> None:
    header = f"Proxy-Authorization: {authorisation}\r\n" if authorisation else ""
    link.sendall(f"CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n{header}\r\n".encode())
    response = http.client.HTTPResponse(link, method="CONNECT")
    response.begin()
    if response.status != 200:
        raise OSError(f"HTTP {response.status}")


def _context(credentials: Credentials) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=credentials.authority)
    context.set_alpn_protocols(["h2"])
    with tempfile.TemporaryDirectory() as folder:  # The ssl module reads keys only from files.
        (path := Path(folder, "own.pem")).write_text(credentials.key + credentials.certificate, encoding="ascii")
        context.load_cert_chain(path)
    return context
