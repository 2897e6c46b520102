"""The site's own state, as `status` shows it."""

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
        "epsilon_left": home.account().left.epsilon,
        "studies": {
            study[:8]: stance_text(offers.stance(study)) for study, stage in offers.stages().items() if stage in ACTIVE
        },
    }
