"""Trading an invitation for a certificate. The site's keys are made here and never leave."""

import hashlib
from contextlib import closing, suppress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from clinmm.data.store import SiteFolder, find_sites
from clinmm.privacy.ledger import Ledger
from clinmm.runtime.codes import PROTOCOL_VERSION
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import read_text
from clinmm.runtime.service import make_home, write_private
from clinmm.transport import control
from clinmm.transport.connection import Connection, UnreachableError
from clinmm.transport.tls import Credentials, load_key, new_key, private_pem, public_pem, split_address
from clinmm_client import home as names
from clinmm_client.charges import settle_claims, take_charges
from clinmm_client.connectivity import first_failure
from clinmm_client.home import Enrolment, Home, open_ledger, read_signing_key, read_whole_policy
from clinmm_client.policy import OPT_OUT_TEMPLATE, policy_template
from clinmm_client.policy_log import note_policy


def enrol(
    home: Path, invitation_file: Path, data: Path, proxy: str | None = None, carry_over: bool | None = None
) -> Home:
    """Enrolling again keeps the ledger, the policy, the opt-out list and the signing key.

    `carry_over` says whether to count the studies that the coordinator lists, and that this key did not sign.
    """
    invitation, folder = _read_invitation(invitation_file), one_site(data)
    if proxy and not proxy.startswith("http://"):
        raise ClinmmError("--proxy should read http://HOST:PORT. The tunnel through it is encrypted from end to end.")
    make_home(home)
    if (home / names.ENROLMENT).exists() and (home / names.LEDGER).exists():
        open_ledger(home / names.LEDGER, "read").close()  # One that was emptied must not pass for a new one.
    # The key is kept before it is sent, so that the same invitation can be tried again if the answer is lost.
    pending = home / f"pending-{hashlib.sha256(invitation.certificate.encode()).hexdigest()[:16]}.key"
    starting = {
        pending: private_pem(new_key()),
        home / names.SIGNING_KEY: private_pem(Ed25519PrivateKey.generate()),
        home / names.POLICY: policy_template(),
        home / names.OPT_OUT: OPT_OUT_TEMPLATE,
    }
    for path, content in starting.items():
        if not path.exists():
            write_private(path, content)
    try:
        key = private_pem(load_key(pending.read_text(encoding="ascii")))
    except ValueError:
        raise ClinmmError(f"{pending} is damaged. Delete it, and enrol again.") from None
    signing_key = read_signing_key(home / names.SIGNING_KEY)
    request = control.Enrol(
        protocol=PROTOCOL_VERSION,
        public_key=public_pem(load_key(key).public_key()),
        signing_key=signing_key.public_key().public_bytes_raw().hex(),
        origin=folder.origin,
    )
    credentials = Credentials(invitation.authority, invitation.certificate, invitation.key)
    with closing(Connection(invitation.address, credentials, proxy)) as connection:
        try:
            enrolled = connection.call("Enrol", request, control.Enrolled)
        except UnreachableError:
            cause = first_failure(invitation.address, credentials, proxy)
            raise ClinmmError(f"Cannot enrol. {cause} The invitation is still good.") from None
    with closing(Ledger(home / names.LEDGER)) as ledger:
        unproven = take_charges(ledger, signing_key, enrolled.charges)
        if unproven:
            settle_claims(ledger, unproven, read_whole_policy(home / names.POLICY).lifetime, carry_over)
        ledger.note("enrolled", site=invitation.site, coordinator=invitation.address)
    Enrolment(
        site=invitation.site,
        address=invitation.address,
        data=str(folder.path.absolute()),
        proxy=proxy,
        authority=invitation.authority,
        certificate=enrolled.certificate,
        key=key,
    ).save(home)
    pending.unlink()
    enrolled_home = Home(home)
    with suppress(ClinmmError):  # A policy with a mistake is not in force.
        note_policy(enrolled_home)
    return enrolled_home


def one_site(data: Path) -> SiteFolder:
    first, *others = find_sites(data)
    if others:
        raise ClinmmError(f"{data} holds {len(others) + 1} sites. Give this hospital's own, such as {first.path}.")
    return first


def _read_invitation(path: Path) -> control.Invitation:
    try:
        invitation = control.Invitation.model_validate_json(read_text(path, 100_000))
        load_key(invitation.key)
        for pem in (invitation.authority, invitation.certificate):
            x509.load_pem_x509_certificate(pem.encode())
    except (ValueError, TypeError):
        raise ClinmmError(f"{path}: not an invitation, or altered on the way. Ask for it again, as a file.") from None
    split_address(invitation.address)
    return invitation
