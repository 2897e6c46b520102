"""A DP step against the same step without DP (plain), and against stock Opacus (opacus).

python benchmarks/step.py [plain] [opacus] [--model NAME]... [--size compact|paper]...
"""

import argparse
import copy
import gc
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import torch
from measure import header, row
from peers.stock_opacus import MODES, Losses, Stepper

from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.data.synthetic import write_synthetic_sites
from clinmm.methods.method import method_of
from clinmm.models.encoder import ALONE
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.planning.plan import make_plan
from clinmm.privacy.clipping import Clipper
from clinmm.privacy.gate import Gate, Round
from clinmm.privacy.randomness import Randomness
from clinmm.privacy.sampling import Patients
from clinmm.runtime.compute import device
from clinmm.study.encoders import ENCODERS
from clinmm.study.file import load_study
from clinmm.study.schema import Study, Synthetic

PATIENTS = 2000
RATE = 0.25
MODELS = [name for name, entry in ENCODERS.items() if not entry.method]
OWN_STUDIES = {"dhg4dp": "next-visit", "mskt": "hematoma"}
MICRO_BATCHES = {"compact": (64, 128, 256, 512), "paper": (4, 8, 16, 32, 64)}
SECONDS, LEAST_TURNS = 3.0, 3
"""The contenders of a row take turns for so long, and at least so often."""


def study_of(model: str, size: str, *more: str) -> Study:
    graph = ["model.graph=prototypes"] * (model == "mstgca")  # Its default differs with and without DP.
    settings = [f"model.name={model}", f"model.size={size}", f"training.sampling_rate={RATE}", *graph, *more]
    return load_study(OWN_STUDIES.get(model, "icu-mortality"), settings)


def cohort_of(study: Study, scratch: Path) -> tuple[Inputs, torch.Tensor]:
    scenario = (study.synthetic or Synthetic()).scenario
    if not (sites := scratch / scenario).exists():
        write_synthetic_sites(sites, Synthetic(scenario=scenario, sites=2, patients=PATIENTS))
    cohort = max((load_cohort(site, study).labelled() for site in find_sites(sites)), key=lambda each: len(each.inputs))
    rows = torch.isin(cohort.inputs.patient, cohort.inputs.patient.unique()[:PATIENTS]).nonzero()[:, 0]
    return cohort.inputs[rows], cohort.labels[rows]


@cache
def weights_of(model: str, size: str) -> torch.Tensor:
    torch.manual_seed(0)
    return Network(study_of(model, size)).weights()


def our_step(study: Study, inputs: Inputs, labels: torch.Tensor) -> Callable[[], object]:
    """All that the gate computes in a round, without its ledger and masks."""
    plan, weights = make_plan(study, "abcd"), weights_of(study.model.name, study.model.size).numpy()
    query, patients = plan.queries["training"], Patients(inputs.patient.numpy())
    network = Network(study).to(device())
    gradients = method_of(study, plan.queries).contributions(query, weights, network, inputs, labels)
    stays = int(inputs.patient.unique(return_counts=True)[1].clamp(max=query.stays).sum())
    round = Round("", plan.trainings[0], {}, weights, stays, stays)
    gate, randomness = Gate(None, "", patients, None, sys.exit), Randomness.seeded(0, "")
    return lambda: gate._descend(query, round, gradients, 1, randomness)


def seconds(work: Callable[[], object]) -> float:
    """Processor time, or on a GPU the time that passes. A step ends by copying its result, which waits for the GPU."""
    clock = time.process_time if device().type == "cpu" else time.perf_counter
    start = clock()
    work()
    return clock() - start


def side_by_side(*steps: Callable[[], object]) -> list[float]:
    """The mean milliseconds of each, after one step to warm up."""
    turns = [[seconds(step) for step in steps]]
    while len(turns) <= LEAST_TURNS or sum(map(sum, turns[1:])) < SECONDS:
        turns.append([seconds(step) for step in steps])
    return [1000 * fmean(times) for times in zip(*turns[1:], strict=True)]


def against_plain(scratch: Path, models: Sequence[str], sizes: Sequence[str]) -> None:
    header("A step with and without DP", "model", "size", "weights", "no DP, ms", "DP, ms", "ratio")
    cases = [(model, size) for model in models for size in (sizes[:1] if model == "logistic" else sizes)]
    for model, size, *more in cases + [(*case, "model.graph=patients") for case in cases if case[0] == "mstgca"]:
        private, plain = study_of(model, size, *more), study_of(model, size, *more, "privacy.enabled=false")
        data = cohort_of(private, scratch)
        without, with_ = side_by_side(our_step(plain, *data), our_step(private, *data))
        cells = f"{len(weights_of(model, size)):,}", f"{without:.1f}", f"{with_:.1f}", f"{with_ / without:.2f}"
        row(", ".join(f"`{name}`" for name in (model, *more)), size, *cells)


def correct_modes(study: Study, inputs: Inputs, labels: torch.Tensor) -> dict[str, Stepper]:
    """The modes that run, and whose clipped sum is within 1% of ours at a norm that clips every patient."""
    network, clip, rows = Network(study), 1e-3, torch.arange(6)
    network.set_weights(weights_of(study.model.name, study.model.size))
    copies = {mode: (copy.deepcopy(network), copy.deepcopy(network)) for mode in MODES}
    ours, found = Clipper(network, clip).clipped_sum(lambda: network.losses(inputs[rows], labels[rows]), len(rows)), {}
    for mode, (checked, timed) in copies.items():
        stepper = Stepper(mode, Losses(checked, inputs, labels), clip, 1.0, 0.0)
        stepper.losses.mode = ALONE
        try:
            stepper.step(rows, 4)
        except (RuntimeError, NotImplementedError, AttributeError, ValueError):
            continue
        if (stepper.clipped_sum() - ours).norm() < 0.01 * ours.norm():
            found[mode] = Stepper(mode, Losses(timed, inputs, labels), study.privacy.clip, 1.0, 1e-6)
    return found


def fastest(steppers: dict[str, Stepper], micro_batches: Sequence[int]) -> tuple[str, int]:
    """By the time for a patient, in the better of two micro-batches."""

    def cost(mode: str, size: int) -> float:
        return min(seconds(lambda: steppers[mode].micro_batch(torch.arange(size))) for _ in range(2)) / size

    return min(((mode, size) for mode in steppers for size in micro_batches), key=lambda choice: cost(*choice))


def sampled_step(stepper: Stepper, micro_batch: int) -> None:
    stepper.step((torch.rand(len(stepper.losses.labels)) < RATE).nonzero()[:, 0], micro_batch)


def against_opacus(scratch: Path, models: Sequence[str], sizes: Sequence[str]) -> None:
    if device().type != "cpu":
        sys.exit("Opacus is timed on the CPU only. Set CUDA_VISIBLE_DEVICES= to compare with it.")
    columns = "correct modes", "the fastest", "micro-batch", "Opacus, ms", "clinmm, ms", "times faster"
    header("A DP step against Opacus", "model", "size", *columns)
    for model in (name for name in models if name in ("kstamm", "mstgca")):
        for size in sizes:
            study = study_of(model, size)
            inputs, labels = cohort_of(study, scratch)
            steppers = correct_modes(study, inputs, labels)
            mode, micro_batch = fastest(steppers, MICRO_BATCHES[size])

            their_step = partial(sampled_step, steppers[mode], micro_batch)
            theirs, ours = side_by_side(their_step, our_step(study, inputs, labels))
            cells = mode, micro_batch, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}"
            row(f"`{model}`", size, ", ".join(steppers), *cells)


if __name__ == "__main__":
    parts = {"plain": against_plain, "opacus": against_opacus}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--model", action="append", choices=MODELS)
    parser.add_argument("--size", action="append", choices=list(MICRO_BATCHES))
    given = parser.parse_args()
    if device().type == "cpu" and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    gc.freeze()  # As the commands do. Or a collection would fall on one contender or the other.
    warnings.simplefilter("ignore")  # Opacus's hooks warn of inputs that need no gradient.
    with tempfile.TemporaryDirectory() as scratch:
        for part in given.parts:
            parts[part](Path(scratch), given.model or MODELS, given.size or list(MICRO_BATCHES))
