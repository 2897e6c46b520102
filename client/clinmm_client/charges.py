"""What a site signs about its spending, and what it believes when the coordinator shows that back.

A coordinator can withhold a charge but cannot make one up. So its word only ever raises what a site has spent, and only
up to what the site itself reserved.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import astuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from clinmm.privacy.accounting import Mechanism
from clinmm.privacy.audit import verified
from clinmm.privacy.ledger import Ledger, mechanisms_in
from clinmm.privacy.lifetime import Account, Budget
from clinmm.privacy.masking import digest, is_signed
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.service import log
from clinmm.runtime.terminal import plain
from clinmm.transport.control import MOST_NEW_CHARGES, Charge, CheckInReply

OLD_COPY = "This home is an old copy, so its client counts each open study in full and sends nothing more to it."


def own_charge(ledger: Ledger, key: Ed25519PrivateKey, study: str) -> Charge | None:
    """Return the signed charge of a study, if this ledger has released to it. All of it follows from the requests."""
    if not (row := ledger.study(study)) or not (releases := ledger.count_of_releases(study)):
        return None
    reserved = mechanisms_in(row)
    charge = Charge(
        **{field: row[field] for field in ("hash", "name", "epsilon", "delta")},
        mechanisms=None if reserved is None else [astuple(each) for each in reserved],
        releases=releases,
    )
    return charge.model_copy(update={"signature": key.sign(digest(*_statement(charge)))})


def newer_charges(ledger: Ledger, key: Ed25519PrivateKey, news: CheckInReply) -> list[Charge]:
    """Return the charges that the coordinator lacks, as it does after it has been restored."""
    held = {charge.hash: charge.releases for charge in news.charges}
    behind = [study for study in news.studies if ledger.count_of_releases(study) > held.get(study, 0)]
    return [charge for study in behind[:MOST_NEW_CHARGES] if (charge := own_charge(ledger, key, study))]


def take_charges(ledger: Ledger, key: Ed25519PrivateKey, charges: Iterable[Charge]) -> list[Charge]:
    """Count each charge that this key signed and this ledger does not hold. Return those that have no such proof.

    Such a charge also shows that the ledger is an old copy, so that no open study may go on.
    """
    unproven = []
    for charge in unknown_charges(ledger, charges):
        if is_own(charge, key):
            log.warning("Study %s released more than this ledger shows. %s", charge.hash[:8], OLD_COPY)
            ledger.distrust()
            count_in_full(ledger, charge)
        else:
            unproven.append(charge)
    return unproven


def unknown_charges(ledger: Ledger, charges: Iterable[Charge]) -> Iterator[Charge]:
    """Yield those that show more than the ledger counts."""
    for charge in charges:
        held = ledger.count_of_releases(charge.hash)
        if held < max(1, charge.releases) and ledger.state(charge.hash) != "carried over":
            yield charge


def is_own(charge: Charge, key: Ed25519PrivateKey) -> bool:
    return is_signed(key.public_key().public_bytes_raw(), charge.signature, *_statement(charge))


def count_in_full(ledger: Ledger, charge: Charge) -> None:
    ledger.carry_over(charge.hash, charge.name, *_costs(charge))


def settle_claims(ledger: Ledger, claims: list[Charge], lifetime: Budget, carry_over: bool | None) -> None:
    """Count charges that have no proof, or pass them over, as the operator says. Ask if they have not said.

    An answer holds only for the claims that the last question showed.
    """
    shown = digest(*(claim.model_dump_json() for claim in claims)).hex()
    asked = [entry["sha256"] for entry in verified(ledger.database) if entry["event"] == "claimed"]
    if carry_over is None or asked[-1:] not in ([], [shown]):
        ledger.note("claimed", sha256=shown)
        costs = [stated if mechanisms is None else mechanisms for stated, mechanisms in map(_costs, claims) if stated]
        raise ClinmmError(
            f"The coordinator says that this site has released to these studies, and this home's key did not sign "
            f"that: {'; '.join(map(_describe, claims))}. On their own they would leave "
            f"{Account(lifetime, costs).share_left:.0%} of its lifetime budget. If that was this hospital, under a key "
            "that is lost, enrol again with --carry-over, which counts them for good. If it was not, enrol again with "
            "--no-carry-over. The invitation is still good."
        )
    for claim in claims:
        if carry_over:
            count_in_full(ledger, claim)
        else:
            ledger.note("not carried over", study=claim.hash)


def _costs(charge: Charge) -> tuple[Budget | None, list[Mechanism] | None]:
    stated = None if charge.epsilon is None else Budget(charge.epsilon, charge.delta or 0.0)
    return stated, None if charge.mechanisms is None else [Mechanism(*each) for each in charge.mechanisms]


def _describe(charge: Charge) -> str:
    cost = "no DP" if charge.epsilon is None else f"epsilon {charge.epsilon:g}, delta {charge.delta or 0:g}"
    return plain(f"{charge.name!r} ({charge.hash[:8]}, {cost})")


def _statement(charge: Charge) -> tuple[str, str]:
    """Changing this would void every charge that a coordinator holds."""
    terms = (charge.hash, charge.name, charge.epsilon, charge.delta, charge.mechanisms, charge.releases)
    return "charge", json.dumps(terms)
