"""A study whose sites are threads or forks of this process."""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from numpy.typing import NDArray

from clinmm.data.site import Cohort
from clinmm.methods.method import State, Weights
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.models.saved import SavedModel, load_model
from clinmm.planning.plan import Plan
from clinmm.privacy.ledger import APPROVAL, Ledger
from clinmm.privacy.query import Training
from clinmm.runtime.compute import cores, device
from clinmm.simulate.stages import Report, report_round
from clinmm.site_results import write_site_results
from clinmm.study.roster import Member, freeze
from clinmm.transport.local_grid import LocalGrid
from clinmm_client.app import client_app
from clinmm_client.home import LEDGER
from clinmm_client.offers import cost_of
from clinmm_client.participant import Participant
from clinmm_server.app import server_app
from clinmm_server.coordinator import Coordinator, Host
from clinmm_server.progress import Progress
from clinmm_server.results import write_results

_FIRST_NODE = 100
_MANY_SITES = 8
_MANY_ROUNDS = 100


def run_in_process(
    plan: Plan,
    cohorts: Mapping[str, Cohort],
    folder: Path,
    seed: int | None,
    report: Report,
    start: SavedModel | None = None,
) -> dict[str, Weights]:
    """Run a whole study and write its results. Returns the model that each site scored."""
    sites = {site: [cohorts[site]] for site in plan.sites}
    coordinator, scored = _federate(plan, sites, folder / "sites", seed, start, partial(report_round, report, plan))
    report("Writing the reports", 0, 0)
    write_results(folder, coordinator, seeded=seed is not None)
    final = load_model(folder) if plan.trainings else None
    unseen = Network(plan.study)
    for site in plan.sites:
        unseen.set_weights(torch.tensor(scored[site]))
        write_site_results(folder / "sites" / site, site, coordinator.frozen, cohorts[site], unseen, final)
    return scored


def train_one(
    plan: Plan,
    index: int,
    sites: Mapping[str, Sequence[Cohort]],
    seed: int | None,
    start: SavedModel | None,
    on_round: Callable[[int], None],
) -> Weights:
    """Return the model of one of the plan's trainings, with no evaluation. Each site holds its cohorts pooled."""
    names = tuple(sites)
    training = replace(plan.trainings[index], held_out=()) if len(names) > 1 else Training((), names, 1, False, 1)
    only = replace(plan, sites=names, trainings=(*plan.trainings[:index], training))
    with tempfile.TemporaryDirectory() as folder:
        return _federate(only, sites, Path(folder), seed, start, on_round, first=index)[0].model


def _federate(
    plan: Plan,
    sites: Mapping[str, Sequence[Cohort]],
    folder: Path,
    seed: int | None,
    start: SavedModel | None,
    on_round: Callable[[int], None],
    first: int = 0,
) -> tuple[Coordinator, dict[str, Weights]]:
    """Run the real coordinator and sites, from the training `first` on. `on_round` is told the rounds done so far."""
    keys = {site: Ed25519PrivateKey.generate() for site in sites}
    roster = [
        Member(name=site, origin=sites[site][0].folder.origin, signing_key=key.public_key().public_bytes_raw().hex())
        for site, key in keys.items()
    ]
    frozen = freeze(plan.study, roster)
    nodes = {site: node for node, site in enumerate(sites, _FIRST_NODE)}
    stays = {site: _pooled([cohort.labelled() for cohort in cohorts]) for site, cohorts in sites.items()}
    scored: dict[str, Weights] = {}

    class Reporting(Host):
        def save(self, progress: Progress, state: State | None) -> None:
            on_round(progress.rounds_done(plan)[0])
            if scoring := progress.asked_to_evaluate - scored.keys():
                scored.update(dict.fromkeys(scoring, coordinator.scored))

    @cache
    def app_of(site: str) -> ClientApp:
        """A site is set up by its first message, since an open database cannot pass into a fork."""
        torch.set_num_threads(1)  # Nor can the threads that a notebook may have given torch.
        (folder / site).mkdir(parents=True)
        ledger = ledgers.enter_context(closing(Ledger(folder / site / LEDGER)))
        ledger.database.change("PRAGMA synchronous = OFF")  # A crash loses the whole run anyway. Its end is synced.
        ledger.reserve(frozen.hash, plan.study.name, cost_of(frozen), None, plan.reservation_at(site))
        ledger.approve(frozen.hash)
        participant = Participant(site, frozen, plan, ledger, keys[site], lambda weights: None, _raise, seed)
        participant.load(*stays[site])
        ledger.record(frozen.hash, plan.queries_at(site)[APPROVAL], APPROVAL)  # A real site pays for it too.
        return client_app({frozen.hash: participant}.__getitem__, ledger, lambda study, fault: _raise(fault))

    def answer(site: str, message: Message, context: Context) -> Message:
        return app_of(site)(message, context)

    coordinator = Coordinator(frozen, plan, Reporting(), Progress(training=first), seed=seed, start=start)
    apps = {node: partial(answer, site) for site, node in nodes.items()}
    with ExitStack() as ledgers, LocalGrid(apps, _processes_for(plan, first)) as grid:
        server_app(coordinator, nodes)(grid, grid.context)
    for site in sites:
        with closing(Ledger(folder / site / LEDGER)) as ledger:
            ledger.end(frozen.hash, plan.study.name, "ended")
    return coordinator, scored


def _processes_for(plan: Plan, first: int = 0) -> int:
    """Small steps spend their time in Python, which threads cannot share out. Only Linux on a CPU forks safely."""
    sites = len(plan.sites)
    descents = [query for query in plan.queries.values() if query.descent]
    shared = sum(each.rounds_of(query) for each in plan.trainings[first:] if len(each.sites) > 1 for query in descents)
    has_many_small_steps = sites >= _MANY_SITES or (shared >= _MANY_ROUNDS and plan.study.model.size == "compact")
    can_fork = sys.platform == "linux" and device().type == "cpu" and not multiprocessing.current_process().daemon
    return min(sites, 2 * cores()) if can_fork and has_many_small_steps else 0


def _pooled(cohorts: Sequence[Cohort]) -> tuple[Inputs, torch.Tensor, NDArray[np.int64]]:
    """Two sites may use one number for different patients, so each patient gets a new one."""
    if len(cohorts) == 1:
        return cohorts[0].inputs, cohorts[0].labels, cohorts[0].steps
    parts = [
        replace(each.inputs, patient=each.inputs.patient.unique(return_inverse=True)[1] * len(cohorts) + number)
        for number, each in enumerate(cohorts)
    ]
    return (
        Inputs.join(parts),
        torch.cat([each.labels for each in cohorts]),
        np.concatenate([each.steps for each in cohorts]),
    )


def _raise(fault: Exception) -> NoReturn:
    """Every site is on this machine, so its error may be shown."""
    raise fault
