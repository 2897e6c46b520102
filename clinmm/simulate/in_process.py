"""A study whose sites are threads of this process."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from clinmm.data.site import Cohort
from clinmm.methods.dp_sgd.optimiser import Optimiser
from clinmm.models.saved import load_model
from clinmm.planning.plan import Plan
from clinmm.privacy.ledger import Ledger
from clinmm.simulate.stages import Report, report_round
from clinmm.site_results import write_site_results
from clinmm.study.roster import Member, freeze
from clinmm.transport.local_grid import LocalGrid
from clinmm_client.app import client_app
from clinmm_client.home import LEDGER
from clinmm_client.learner import Learner
from clinmm_client.offers import cost_of
from clinmm_client.participant import Participant, Weights
from clinmm_server.app import server_app
from clinmm_server.coordinator import Coordinator, Host
from clinmm_server.progress import Progress
from clinmm_server.results import write_results

_FIRST_NODE = 100


def run_in_process(
    plan: Plan, cohorts: Mapping[str, Cohort], folder: Path, seed: int | None, report: Report, start: Path | None = None
) -> dict[str, Weights]:
    """Returns the model that each site scored."""
    keys = {site: Ed25519PrivateKey.generate() for site in plan.sites}
    roster = [
        Member(name=site, origin=cohorts[site].folder.origin, signing_key=key.public_key().public_bytes_raw().hex())
        for site, key in keys.items()
    ]
    frozen = freeze(plan.study, roster)
    nodes = {site: node for node, site in enumerate(plan.sites, _FIRST_NODE)}
    scored: dict[str, Weights] = {}

    class Reporting(Host):
        def save(self, progress: Progress, optimiser: Optimiser | None) -> None:
            report_round(report, plan, progress.rounds_done(plan)[0])

    with ExitStack() as stack:
        apps, learners = {}, {}
        for site, key in keys.items():
            (folder / "sites" / site).mkdir(parents=True)
            ledger = stack.enter_context(closing(Ledger(folder / "sites" / site / LEDGER)))
            ledger.reserve(frozen.hash, plan.study.name, cost_of(frozen), lifetime=None)
            labelled = cohorts[site].labelled()
            learners[site] = Learner(plan, labelled.inputs, labelled.labels)
            keep = partial(scored.__setitem__, site)
            participant = Participant(site, frozen, plan, learners[site], ledger, key, keep, seed)
            apps[nodes[site]] = client_app({frozen.hash: participant}.__getitem__, ledger, _raise)
        coordinator = Coordinator(frozen, plan, Reporting(), seed=seed, start=load_model(start) if start else None)
        grid = stack.enter_context(LocalGrid(apps))
        server_app(coordinator, nodes)(grid, grid.context)
    report("Writing the reports", 0, 0)
    write_results(folder, coordinator, seeded=seed is not None)
    final = load_model(folder)
    for site, learner in learners.items():
        learner.network.set_weights(torch.tensor(scored[site]))
        write_site_results(folder / "sites" / site, site, frozen, cohorts[site], learner.network, final)
    return scored


def _raise(study: str, fault: Exception) -> NoReturn:
    """Every site is on this machine, so its error may be shown."""
    raise fault
