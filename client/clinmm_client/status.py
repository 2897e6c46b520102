"""The site's own state, as `status` shows it."""

from typing import Any

from clinmm.runtime.service import is_running
from clinmm.transport.control import ACTIVE, stance_text
from clinmm_client.health import reported_problems, study_problems
from clinmm_client.home import Home
from clinmm_client.offers import Offers


def status(home: Home) -> dict[str, Any]:
    offers = Offers(home)
    trouble, enrolment = offers.look(), home.enrolment
    running = is_running(home.path)
    of_client = reported_problems(home) if running else ["The client is not running. Start `clinmm-client run`."]
    problems = [*([trouble] if trouble else []), *of_client, *study_problems(offers)]
    return {
        "site": home.site,
        "coordinator": enrolment.address,
        "data": enrolment.data,
        "running": running,
        "trouble": trouble,
        "certificate_expires": enrolment.certificate_expires.isoformat(),
        "epsilon_left": home.account().left.epsilon,
        "studies": {
            study[:8]: stance_text(offers.stance(study)) for study, stage in offers.stages().items() if stage in ACTIVE
        },
        "problems": list(dict.fromkeys(problems)),
    }
