"""Inviting, enrolling, recognising and revoking sites."""

import re
import time
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from clinmm.runtime.codes import PROTOCOL_VERSION, Code, RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.service import log, write_private
from clinmm.transport.control import SITE_NAME, Enrol, Enrolled, Invitation
from clinmm.transport.tls import public_pem
from clinmm_server.authority import is_due, role_and_name
from clinmm_server.charges import charges_of
from clinmm_server.home import Home

_INVITATION_CERTIFICATE_LIFE = timedelta(days=3650)  # Expiry is checked here, where it can be explained and logged.


def invite(home: Home, site: str, out: Path, days: float = 7, *, overwrite: bool = False) -> Invitation:
    """Write an invitation. It replaces any earlier one for this site."""
    if not re.fullmatch(SITE_NAME, site):
        raise ClinmmError(f"{site!r} cannot name a site. Use up to 64 of the letters A to Z, digits, '.', '-' and '_'.")
    query = "SELECT site FROM invitations WHERE site = ?1 COLLATE NOCASE AND site != ?1"
    if similar := home.database.row(query, site):
        raise ClinmmError(f"There is already a site called {similar[0]}. Use that spelling, or another name.")
    credentials = home.authority.credentials("invitation", site, _INVITATION_CERTIFICATE_LIFE)
    expires = datetime.now(UTC) + timedelta(days=days)
    when = expires.isoformat(timespec="seconds")
    invitation = Invitation(format=1, site=site, address=home.address, expires=when, **vars(credentials))
    serial = str(_parsed(credentials.certificate.encode())[0].serial_number)
    with home.database.transaction():
        home.database.change("REPLACE INTO invitations VALUES (?, ?, ?, NULL)", site, serial, expires.timestamp())
        write_private(out, invitation.model_dump_json(indent=2) + "\n", overwrite=overwrite)
    return invitation


def revoke(home: Home, site: str) -> None:
    """Shut a site out from its next call on, and void its invitation."""
    with home.database.transaction():
        invited = home.database.change("DELETE FROM invitations WHERE site = ?", site)
        if not home.database.change("UPDATE sites SET revoked = 1, connected = 0 WHERE name = ?", site) + invited:
            raise ClinmmError(f"There is no site called {site!r}. `clinmm-server status` lists them.")


def invited_site(home: Home, pem: bytes) -> str:
    certificate, role, site, _ = _parsed(pem)
    if role != "invitation":
        raise RefusalError(Code.NOT_ENROLLED, f"{site} tried to enrol without an invitation")
    query = "SELECT expires FROM invitations WHERE site = ? AND serial = ?"
    if not (invitation := home.database.row(query, site, str(certificate.serial_number))):
        raise RefusalError(Code.INVITATION_USED, f"an invitation for {site} that was replaced or revoked")
    if invitation["expires"] < time.time():
        raise RefusalError(Code.INVITATION_EXPIRED, f"the invitation for {site}")
    return site


def enrolled_site(home: Home, pem: bytes) -> str:
    certificate, role, site, key = _parsed(pem)
    row = home.database.row("SELECT revoked FROM sites WHERE name = ? AND public_key = ?", site, key)
    if role != "site" or not row or certificate.not_valid_after_utc < datetime.now(UTC):
        raise RefusalError(Code.NOT_ENROLLED, f"a certificate for {site} that is not its current one")
    if row["revoked"]:
        raise RefusalError(Code.REVOKED, site)
    return site


def enrol(home: Home, invitation: bytes, request: Enrol) -> Enrolled:
    """Trade an invitation for a certificate. The same keys may ask again, in case the answer was lost."""
    if request.protocol != PROTOCOL_VERSION:
        raise RefusalError(Code.VERSION)
    try:
        key = load_pem_public_key(request.public_key.encode())
    except (ValueError, UnsupportedAlgorithm):
        raise RefusalError(Code.BAD_REQUEST) from None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise RefusalError(Code.BAD_REQUEST)
    database, keys = home.database, public_pem(key) + request.signing_key
    with database.transaction():
        site = invited_site(home, invitation)
        claim = "UPDATE invitations SET used_by = ?2 WHERE site = ?1 AND coalesce(used_by, ?2) = ?2"
        if not database.change(claim, site, keys):
            raise RefusalError(Code.INVITATION_USED)
        if database.row("SELECT 1 FROM sites WHERE signing_key = ? AND name != ?", request.signing_key, site):
            raise RefusalError(Code.WRONG_SITE, "another site's signing key")
        columns = (site, request.origin, public_pem(key), request.signing_key)
        database.change("REPLACE INTO sites (name, origin, public_key, signing_key) VALUES (?, ?, ?, ?)", *columns)
    log.info("Enrolled %s", site)
    return Enrolled(
        certificate=home.authority.issue("site", site, key, home.certificate_life),
        charges=charges_of(home.database, site),
    )


def renewal(home: Home, pem: bytes) -> str | None:
    certificate, _, site, _ = _parsed(pem)
    key = certificate.public_key()
    assert isinstance(key, ec.EllipticCurvePublicKey)
    return home.authority.issue("site", site, key, home.certificate_life) if is_due(certificate) else None


@lru_cache(maxsize=1024)
def _parsed(pem: bytes) -> tuple[x509.Certificate, str, str, str]:
    certificate = x509.load_pem_x509_certificate(pem)
    return certificate, *role_and_name(certificate), public_pem(certificate.public_key())
