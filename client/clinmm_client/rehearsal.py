"""How long a query's sum may take on this machine, found by timing it on random stays. No patient is read."""

import math
import statistics
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, cycle, takewhile

import numpy as np
import torch

from clinmm.evaluation.contributions import contributions
from clinmm.evaluation.flow import FLOW, flow_rows
from clinmm.evaluation.metrics import metrics_of
from clinmm.methods.method import method_of
from clinmm.models.network import Network
from clinmm.models.random_inputs import fullest_inputs_for
from clinmm.planning.plan import Plan
from clinmm.privacy.deadline import Clock
from clinmm.privacy.query import Query
from clinmm.privacy.randomness import Randomness
from clinmm.privacy.sampling import Patients, widths_for
from clinmm.privacy.sums import Gradients, summed_gradients, summed_rows
from clinmm.runtime.compute import device

MARGIN = 1.5
SLACK_SECONDS = 0.03
"""On top of the margin, for the pauses that any process meets."""
STAYS_IF_UNCOUNTED = 20_000
"""Stands in for the released count, for the count itself and at a site that only validates."""
PATIENTS_IN_FLOW = 2_000_000
"""No released count says how many patients the rules leave out."""
_DISTINCT_STAYS = 256
_MOST_TIMED_ROWS = 4096
"""The time of a sum of rows is in proportion to its stays, so no more than these are timed."""
_RUNS = 3


def deadline_of(
    query: Query, plan: Plan, network: Network, label_shape: torch.Size, counts: list[float] | None, clock: Clock
) -> float:
    """Return the seconds to allow for one sum, over a sample of a site that has released these counts, or none yet."""
    usual = STAYS_IF_UNCOUNTED * plan.study.task.most_rows // plan.study.task.max_stays
    counted, most = _stays(query, plan, counts) if counts else (usual, usual)
    most = PATIENTS_IN_FLOW if query.name == FLOW else most
    timed = most if query.descent else min(most, _MOST_TIMED_ROWS)
    work = _random_sum(query, plan, network, label_shape, _costliest_patients(timed, query.stays), counted)
    times = []
    for _ in range(_RUNS):
        start = clock.now()
        work()
        wait_for_device()
        times.append(clock.now() - start)
    return MARGIN * statistics.median(times) * most / timed + SLACK_SECONDS


def wait_for_device() -> None:
    """Return when the GPU, if there is one, has done all that it was given."""
    if device().type != "cpu":
        torch.accelerator.synchronize()


def _stays(query: Query, plan: Plan, counts: list[float]) -> tuple[float, int]:
    """The released count of stays, and that count with four standard deviations of its noise and of the sampling."""
    classes = len(metrics_of(plan.study).classes)
    counted = max(1.0, sum(counts[:classes]))
    most = counted + 4 * plan.queries["count"].noise * classes**0.5
    return counted, math.ceil(most + 4 * (most * query.stays * (1 / query.sampling_rate - 1)) ** 0.5)


def _costliest_patients(stays: int, cap: int) -> Patients:
    """Patients of each width, who have the fewest stays for it and so are padded most."""
    sizes = cycle(width // 2 + 1 for width in widths_for(cap))
    ends = list(takewhile(lambda end: end < stays, accumulate(sizes)))
    return Patients(np.searchsorted(ends, np.arange(stays), side="right"))


def _random_sum(
    query: Query, plan: Plan, network: Network, label_shape: torch.Size, patients: Patients, counted: float
) -> Callable[[], object]:
    """The gate's own sum, at the network's present weights. A few random stays take turns, to spare memory."""
    if query.name == FLOW:
        steps = flow_rows(query, np.zeros(len(patients), np.int64))
        return lambda: summed_rows(query, patients, steps, query.size or 0, _draws(), _raise)
    inputs = fullest_inputs_for(plan.study, _DISTINCT_STAYS, torch.Generator().manual_seed(0))
    labels = torch.zeros(_DISTINCT_STAYS, *label_shape)
    weights = network.weights().cpu().numpy()
    method = method_of(plan.study, plan.queries)
    given = (
        method.contributions(query, method.trial_message_of(query, weights), network, inputs, labels)
        if query.rounds
        else contributions(query, network, inputs, labels)
    )
    if isinstance(given, Gradients):
        gradients = replace(given, losses=lambda batch: given.losses(batch._replace(rows=batch.rows % len(inputs))))
        return lambda: summed_gradients(query, patients, gradients, counted, _draws(), _raise)
    size = query.size or len(weights)
    return lambda: summed_rows(query, patients, lambda rows: given(rows % len(inputs)), size, _draws(), _raise)


def _draws() -> Randomness:
    """The same sample each time, so that only the machine's speed moves a deadline."""
    return Randomness.seeded(0, "rehearsal")


def _raise(failure: Exception) -> None:
    raise failure
