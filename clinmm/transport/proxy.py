"""Which proxy a site dials through. One that is set is used or refused, and never passed over.

gRPC's own choice is turned off. It connects directly, with no error, when it cannot read a proxy's URL, when that is
not http://, and when `no_proxy` ends like the host, even if the proxy was given to it outright.
"""

import ipaddress
import urllib.request
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes, urlsplit

from clinmm.runtime.errors import ClinmmError
from clinmm.transport.tls import split_address

_KINDS = ("grpc", "https", "http", "all")
"""The variables KIND_proxy, in either case. The first three are in gRPC's order."""


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy that opens tunnels by CONNECT."""

    host: str
    port: int
    authorisation: str | None = field(repr=False)
    """The value of the header Proxy-Authorization."""

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def proxy_for(address: str, chosen: str | None) -> Proxy | None:
    """Return the proxy that was chosen, where "" is none; or else the one that the environment names."""
    if chosen is not None:
        return _parsed(chosen, "--proxy") if chosen else None
    named = urllib.request.getproxies()
    if "grpc_address_http" in named:
        raise ClinmmError(
            "GRPC_ADDRESS_HTTP_PROXY is set, which clinmm cannot follow. Unset it, or enrol with --proxy."
        )
    kind = next((kind for kind in _KINDS if kind in named), None)
    if kind is None or _is_exempt(address, named):
        return None
    return _parsed(named[kind], f"{kind.upper()}_PROXY")


def _is_exempt(address: str, named: dict[str, str]) -> bool:
    """Whether `no_grpc_proxy`, or else `no_proxy`, lists the host, its domain or its network."""
    listed = named.get("no_grpc", named.get("no"))
    if listed is None:
        return bool(urllib.request.proxy_bypass(address))  # The system's own settings, on macOS.
    host = split_address(address)[0]
    for entry in listed.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return bool(urllib.request.proxy_bypass_environment(address, {"no": listed}))  # type: ignore[attr-defined]


def _parsed(url: str, source: str) -> Proxy:
    """The error does not repeat the URL, which may hold a password."""
    with suppress(ValueError, ClinmmError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        authorisation = f"Basic {b64encode(login).decode()}" if parts.username else None
        proxy = Proxy(parts.hostname or "", 443 if parts.port is None else parts.port, authorisation)
        split_address(proxy.address)
        if parts.scheme == "http" and not (parts.path.strip("/") or parts.query or parts.fragment):
            return proxy
    raise ClinmmError(
        f"{source} should read http://[USER:PASSWORD@]HOST:PORT, since clinmm cannot use an https:// or SOCKS proxy. "
        "The tunnel is encrypted from end to end all the same. To connect directly, enrol with --proxy ''."
    )
