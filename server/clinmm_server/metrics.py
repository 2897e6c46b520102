"""The coordinator's Prometheus metrics: what `status` shows, as numbers."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import Metric

from clinmm.transport.control import ACTIVE, Stage
from clinmm.transport.monitoring import gauge, gauges
from clinmm_server.home import Home
from clinmm_server.status import status


def metrics(home: Home) -> Iterator[Metric]:
    found = status(home)
    connected = {name: site["state"] == "connected" for name, site in found["sites"].items()}
    stages = dict.fromkeys(get_args(Stage), 0) | Counter(study["stage"] for study in found["studies"])
    active = [study for study in found["studies"] if study["stage"] in ACTIVE]
    done = {study["id"]: study["rounds_done"] for study in active}
    planned = {study["id"]: study["rounds"] for study in active if study["rounds"]}
    yield gauge("problems", "The problems that `clinmm-server status` lists.", len(found["problems"]))
    yield gauges("site_connected", "1 if the site is connected.", "site", connected)
    yield gauges("studies", "The studies at each stage.", "stage", stages)
    yield gauges("study_rounds_done", "The rounds that each open study has done.", "study", done)
    yield gauges("study_rounds", "The rounds that each running study has in all.", "study", planned)
