"""A site's outbound connection to its coordinator."""

import urllib.request
from typing import Any, TypeVar

import grpc
from pydantic import ValidationError

from clinmm.runtime.codes import Code, RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.transport.control import MOST_MESSAGE_BYTES, SERVICE
from clinmm.transport.tls import Credentials
from clinmm.transport.wire import Wire

Response = TypeVar("Response", bound=Wire)
_AGAIN = "Ask the coordinator for a new invitation, and run `clinmm-client enrol` with it."
_REMEDIES = {
    Code.NOT_ENROLLED: f"this certificate has expired, or a later enrolment replaced it. {_AGAIN}",
    Code.REVOKED: f"this site has been revoked. {_AGAIN}",
    Code.INVITATION_USED: f"the invitation has been used or replaced. If you did not use it, say so. {_AGAIN}",
    Code.INVITATION_EXPIRED: f"the invitation has expired. {_AGAIN}",
    Code.VERSION: "it runs a version of clinmm that cannot work with this one. Install the same version.",
}


class UnreachableError(ClinmmError):
    pass


def proxy_for(address: str, chosen: str | None) -> str | None:
    """The proxy that was chosen, where "" is none; or else the one that the environment names for HTTPS."""
    if chosen is None and not urllib.request.proxy_bypass(address):
        chosen = urllib.request.getproxies().get("https")
    return (chosen if "://" in chosen else f"http://{chosen}") if chosen else None


class Connection:
    def __init__(self, address: str, credentials: Credentials, proxy: str | None) -> None:
        self.address = address
        options: dict[str, Any] = {
            "grpc.max_receive_message_length": MOST_MESSAGE_BYTES,
            "grpc.use_local_subchannel_pool": 1,
        }
        options |= {"grpc.http_proxy": via} if (via := proxy_for(address, proxy)) else {"grpc.enable_http_proxy": 0}
        parts = (credentials.authority, credentials.key, credentials.certificate)
        tls = grpc.ssl_channel_credentials(*(part.encode() for part in parts))
        self.channel = grpc.secure_channel(f"dns:///{address}", tls, list(options.items()))

    def close(self) -> None:
        self.channel.close()

    def call(self, name: str, request: Wire, kind: type[Response], timeout: float = 30) -> Response:
        try:
            body = self.channel.unary_unary(f"/{SERVICE}/{name}")(request.model_dump_json().encode(), timeout=timeout)
            return kind.model_validate_json(body)
        except grpc.RpcError as error:
            raise self.explain(error) from None
        except ValidationError:
            raise RefusalError(
                Code.VERSION, f"The coordinator's answer is malformed: {_REMEDIES[Code.VERSION]}"
            ) from None

    def explain(self, error: Any) -> ClinmmError:
        if error.code() == grpc.StatusCode.PERMISSION_DENIED and error.details() in Code.__members__:
            code = Code[error.details()]
            return RefusalError(code, f"The coordinator refused ({code.name}): {_REMEDIES.get(code, 'try again.')}")
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in error.details():
            return RefusalError(Code.MALFORMED, f"A message was over the limit of {MOST_MESSAGE_BYTES >> 20} MB.")
        return UnreachableError(
            f"Cannot reach the coordinator at {self.address} ({(error.details() or error.code().name)[-160:]}). "
            "`clinmm-client check` tests each step of the way."
        )
