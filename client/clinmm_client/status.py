"""The site's own state, as `status` and `ledger` show it."""

from typing import Any

from cryptography import x509

from clinmm.runtime.service import is_running
from clinmm.transport.control import ACTIVE, stance_text
from clinmm_client.home import Home
from clinmm_client.offers import Offers


def status(home: Home) -> dict[str, Any]:
    offers = Offers(home)
    trouble, enrolment = offers.refresh(), home.enrolment
    expires = x509.load_pem_x509_certificate(enrolment.certificate.encode()).not_valid_after_utc
    return {
        "site": home.site,
        "coordinator": enrolment.address,
        "data": enrolment.data,
        "running": is_running(home.path),
        "trouble": trouble,
        "certificate_expires": expires.isoformat(),
        "epsilon_left": home.ledger.left(home.policy.lifetime).epsilon,
        "studies": {
            study[:8]: stance_text(offers.stance(study)) for study, stage in offers.stages().items() if stage in ACTIVE
        },
    }


def ledger(home: Home) -> dict[str, Any]:
    studies = [
        {
            "id": row["hash"][:8],
            **{key: row[key] for key in ("hash", "name", "state", "delta")},
            "releases": len(home.ledger.releases(row["hash"])),
            "counted": row["epsilon"] if row["charged"] or row["state"] == "approved" else 0.0,
            "spent": home.ledger.spent(row["hash"]),
        }
        for row in home.ledger.studies()
    ]
    lifetime = home.policy.lifetime
    return {"lifetime": vars(lifetime), "left": vars(home.ledger.left(lifetime)), "studies": studies}
