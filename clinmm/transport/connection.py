"""A site's outbound connection to its coordinator."""

import re
from importlib.metadata import version
from typing import Any, TypeVar

import grpc
from pydantic import ValidationError

from clinmm.runtime.codes import Code, RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.transport.control import MOST_MESSAGE_BYTES, SERVICE
from clinmm.transport.proxy import proxy_for
from clinmm.transport.tls import Credentials
from clinmm.transport.wire import Wire

Response = TypeVar("Response", bound=Wire)
_AGAIN = "Ask the coordinator for a new invitation, and run `clinmm-client enrol` with it."
_REMEDIES = {
    Code.NOT_ENROLLED: f"this certificate has expired, or a later enrolment replaced it. {_AGAIN}",
    Code.REVOKED: f"this site has been revoked. {_AGAIN}",
    Code.INVITATION_USED: f"the invitation has been used or replaced. If you did not use it, say so. {_AGAIN}",
    Code.INVITATION_EXPIRED: f"the invitation has expired. {_AGAIN}",
}
VERSION_HEADER = "clinmm-version"
"""Comes with each of the coordinator's refusals."""


class UnreachableError(ClinmmError):
    pass


class Connection:
    def __init__(self, address: str, credentials: Credentials, proxy: str | None) -> None:
        self.address = address
        options: dict[str, Any] = {
            "grpc.max_receive_message_length": MOST_MESSAGE_BYTES,
            "grpc.use_local_subchannel_pool": 1,
            "grpc.enable_http_proxy": 0,
            "grpc.address_http_proxy_enabled_addresses": "",
        }
        if via := proxy_for(address, proxy):
            # The proxy is the target, so no mistake here can lead past it. TLS still checks the coordinator's name.
            options |= {"grpc.http_connect_server": address, "grpc.default_authority": address}
            if via.authorisation:
                options["grpc.http_connect_headers"] = f"Proxy-Authorization:{via.authorisation}"
        parts = (credentials.authority, credentials.key, credentials.certificate)
        tls = grpc.ssl_channel_credentials(*(part.encode() for part in parts))
        self.channel = grpc.secure_channel(f"dns:///{via.address if via else address}", tls, list(options.items()))

    def close(self) -> None:
        self.channel.close()

    def call(self, name: str, request: Wire, kind: type[Response], timeout: float = 30) -> Response:
        try:
            body = self.channel.unary_unary(f"/{SERVICE}/{name}")(request.model_dump_json().encode(), timeout=timeout)
            return kind.model_validate_json(body)
        except grpc.RpcError as error:
            raise self.explain(error) from None
        except ValidationError:
            raise RefusalError(Code.VERSION, f"The coordinator's answer is malformed: {_version_remedy('')}") from None

    def explain(self, error: Any) -> ClinmmError:
        if error.code() == grpc.StatusCode.PERMISSION_DENIED and error.details() in Code.__members__:
            code = Code[error.details()]
            theirs = dict(error.trailing_metadata() or ()).get(VERSION_HEADER, "")
            remedy = _version_remedy(theirs) if code == Code.VERSION else _REMEDIES.get(code, "try again.")
            return RefusalError(code, f"The coordinator refused ({code.name}): {remedy}")
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in error.details():
            return RefusalError(Code.MALFORMED, f"A message was over the limit of {MOST_MESSAGE_BYTES >> 20} MB.")
        return UnreachableError(
            f"Cannot reach the coordinator at {self.address} ({(error.details() or error.code().name)[-160:]}). "
            "`clinmm-client check` tests each step of the way."
        )


def _version_remedy(theirs: str) -> str:
    ours = version("clinmm")
    if not re.fullmatch(r"[0-9][\w.+-]{0,39}", theirs, re.ASCII):
        return (
            f"it runs a version of clinmm that cannot work with {ours}, and does not say which. Ask the coordinator to "
            f"install clinmm {ours}, or install the version that `clinmm-server --version` shows there."
        )
    if theirs == ours:
        return f"it runs another build of clinmm {ours}. Install clinmm {theirs} from the same source as it did."
    return (
        f"it runs clinmm {theirs}, which cannot work with {ours}. Install clinmm {theirs}, and start the client again."
    )
