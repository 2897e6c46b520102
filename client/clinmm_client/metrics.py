"""The client's Prometheus metrics. None is derived from patients, so there is no time of work, and no lateness."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import Metric

from clinmm.transport.monitoring import gauge, gauges
from clinmm_client.health import Health, study_problems
from clinmm_client.offers import Offers


def metrics(offers: Offers, health: Health) -> Iterator[Metric]:
    home = offers.home
    studies = home.ledger.studies()
    expires = home.enrolment.certificate_expires
    decided = {row["hash"] for row in studies}
    offered = [study for study, stage in offers.stages().items() if stage == "waiting" and study not in decided]
    states = Counter(row["state"] for row in studies)
    releases = {row["hash"][:8]: home.ledger.count_of_releases(row["hash"]) for row in studies}
    yield gauge("healthy", "1 if /health passes.", is_healthy(offers, health))
    yield gauge("connected", "1 if the last check-in succeeded.", health.is_connected)
    yield gauge("certificate_expiry_timestamp_seconds", "When the site's certificate expires.", expires.timestamp())
    yield gauge("budget_left_ratio", "The share of the lifetime budget that is left.", home.account().share_left)
    yield gauges("studies", "The studies in each state.", "state", {"offered": len(offered), "approved": 0, **states})
    yield gauges("study_releases", "The releases that each study has made.", "study", releases)


def is_healthy(offers: Offers, health: Health) -> bool:
    return health.is_good() and not any(study_problems(offers))
