"""The coordinator's one port: mutual TLS, two of Flower's Fleet calls, and the control calls."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.metadata import version
from threading import Lock, Thread
from typing import Any

import grpc
from flwr.proto.fleet_pb2 import PullMessagesRequest, PushMessagesRequest
from google.protobuf.message import DecodeError
from pydantic import ValidationError

from clinmm.runtime.codes import PROTOCOL_VERSION, Code, RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.service import log
from clinmm.transport.connection import VERSION_HEADER
from clinmm.transport.control import MOST_CONTROL_BYTES, MOST_MESSAGE_BYTES, SERVICE
from clinmm.transport.fleet_grid import FleetGrid
from clinmm.transport.tls import Credentials
from clinmm.transport.wire import Wire

MOST_CALLS = 512
MOST_CALLS_PER_CERTIFICATE = 16
_VERSION = version("clinmm")

Authenticate = Callable[[bytes], str]
"""Turns a certificate, in PEM, into who holds it, or raises `RefusalError`."""
Call = tuple[Authenticate, type[Wire], Callable[[str, Any, bytes], Wire]]
"""Who may make a control call, its request, and its handler of (holder, request, certificate)."""


class Listener:
    def __init__(
        self,
        address: str,
        credentials: Credentials,
        grid: FleetGrid,
        site_of: Authenticate,
        control: Mapping[str, Call],
        on_fault: Callable[[Exception], None],
    ) -> None:
        """To renew the certificate, stop it and make another. gRPC can crash if one is replaced during a handshake."""
        self._calls: Counter[bytes] = Counter()
        self._lock, self._on_fault = Lock(), on_fault
        options = {
            "grpc.max_receive_message_length": MOST_MESSAGE_BYTES,
            "grpc.so_reuseport": 0,
            "grpc.keepalive_time_ms": 60_000,  # Frees the calls of a client whose link has gone silent.
        }
        self._server = grpc.server(ThreadPoolExecutor(MOST_CALLS), None, None, list(options.items()), MOST_CALLS)

        def pull(site: str, body: bytes, context: Any) -> bytes:
            response = grid.pull(site, PullMessagesRequest.FromString(body), context.is_active)
            site_of(_certificate(context))  # It may have been revoked while it waited.
            return response.SerializeToString()

        def push(site: str, body: bytes, context: Any) -> bytes:
            return grid.push(site, PushMessagesRequest.FromString(body)).SerializeToString()

        fleet = {"PullMessages": self._handler(site_of, pull), "PushMessages": self._handler(site_of, push)}
        ours = {name: self._handler(call[0], _control(call)) for name, call in control.items()}
        self._server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(*service)
                for service in (("flwr.proto.Fleet", fleet), (SERVICE, ours))
            ]
        )

        pair = (credentials.key.encode(), credentials.certificate.encode())
        tls = grpc.ssl_server_credentials([pair], credentials.authority.encode(), require_client_auth=True)
        try:
            self._server.add_secure_port(address, tls)
        except RuntimeError:
            raise ClinmmError(
                f"Cannot listen on {address}: the port is in use, or needs root, or the address is not this machine's. "
                "Free the port, or give --listen another HOST:PORT."
            ) from None
        self._server.start()

    def stop(self) -> None:
        self._server.stop(grace=0).wait()

    def _handler(self, authenticate: Authenticate, handle: Callable[[str, bytes, Any], bytes]) -> Any:
        """On the wire a plain call. Taking it as a stream lets the caller be checked before its body is read."""

        def serve(bodies: Iterator[bytes], context: Any) -> bytes:
            who, certificate = f"the caller at {context.peer()}", _certificate(context)
            try:
                with self._counted(certificate):
                    who = authenticate(certificate)
                    body = next(bodies)  # The caller chooses how long this takes, and may be revoked meanwhile.
                    return handle(authenticate(certificate), body, context)
            except (grpc.RpcError, StopIteration):  # Which of the two gRPC raises for one cause is a race.
                log.warning("Refused a message from %s: cut off, or over %d MB", who, MOST_MESSAGE_BYTES >> 20)
                return context.abort(grpc.StatusCode.PERMISSION_DENIED, Code.BAD_REQUEST.name)
            except (DecodeError, ValidationError):
                refusal = RefusalError(Code.BAD_REQUEST)
            except RefusalError as error:
                refusal = error
            except Exception as fault:
                self._on_fault(fault)
                return context.abort(grpc.StatusCode.UNAVAILABLE, "")
            log.warning(
                "Refused %s with %s%s", who, refusal.code.name, f": {refusal}" * (str(refusal) != refusal.code.name)
            )
            context.set_trailing_metadata([(VERSION_HEADER, _VERSION)])
            return context.abort(grpc.StatusCode.PERMISSION_DENIED, refusal.code.name)

        return grpc.stream_unary_rpc_method_handler(serve)

    @contextmanager
    def _counted(self, certificate: bytes) -> Iterator[None]:
        with self._lock:
            if self._calls[certificate] >= MOST_CALLS_PER_CERTIFICATE:
                raise RefusalError(Code.TOO_MANY_CALLS)
            self._calls[certificate] += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= Counter([certificate])


def _certificate(context: Any) -> bytes:
    return context.auth_context()["x509_pem_cert"][0]


def _control(call: Call) -> Callable[[str, bytes, Any], bytes]:
    _, kind, handle = call

    def serve(who: str, body: bytes, context: Any) -> bytes:
        if len(body) > MOST_CONTROL_BYTES:
            raise RefusalError(Code.BAD_REQUEST, f"over {MOST_CONTROL_BYTES >> 20} MB")
        try:
            request = kind.model_validate_json(body)
        except ValidationError:
            _require_protocol(body)
            raise
        return handle(who, request, _certificate(context)).model_dump_json().encode()

    return serve


def _require_protocol(body: bytes) -> None:
    """Another version's request may have other keys. It must still be told that its version is the cause."""
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        if json.loads(body)["protocol"] != PROTOCOL_VERSION:
            raise RefusalError(Code.VERSION)


@contextmanager
def failed_handshakes_logged() -> Iterator[None]:
    """Move refused connections into the log. gRPC tells of them only on standard error, at GRPC_VERBOSITY=INFO."""
    reading, writing = os.pipe()
    original = os.dup(2)
    os.dup2(writing, 2)
    os.close(writing)

    def relay() -> None:
        with open(reading, "rb") as lines:  # noqa: PTH123 - a descriptor
            for line in lines:
                if b"Handshake failed" in line:
                    log.warning("Refused a connection: %s", line.decode(errors="replace").split(":")[-1].strip())
                elif not re.match(rb"[IWE]\d{4} ", line):
                    os.write(original, line)

    thread = Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield
    finally:
        os.dup2(original, 2)
        thread.join(1)
