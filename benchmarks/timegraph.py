"""The timegraph encoder on PhysioNet 2012: AUROC at held-out units, and what ten times the measurements cost.

python benchmarks/timegraph.py [accuracy] [alone] [memory]
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path

import polars as pl
import torch
from held_out import NO_DP, imported, table
from measure import clinmm, header, row, run_parts

from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites, write_sites
from clinmm.models.network import Network
from clinmm.privacy.clipping import Clipper
from clinmm.runtime.compute import device
from clinmm.study.file import load_study

MODEL = "model.name=timegraph"
STAYS = 384


def accuracy(scratch: Path, *settings: str) -> None:
    cases = [[MODEL, *settings], [MODEL, *settings, NO_DP]]
    table("icu-mortality", imported("physionet2012", scratch), cases)


def denser(events: pl.DataFrame, times: int) -> pl.DataFrame:
    """Each measurement so many times, five seconds apart, so that time nodes multiply as edges do."""
    events = events.filter(pl.col("subject_id").rank("dense") <= STAYS)
    measured = events.filter(pl.col("numeric_value").is_not_null(), pl.col("time").is_not_null())
    copies = (measured.with_columns(pl.col("time") + pl.duration(seconds=5 * copy)) for copy in range(1, times))
    return pl.concat([events, *copies]).sort("subject_id", "time")


def peak_megabytes(step: Callable[[], object]) -> float:
    """The most that torch's tensors held at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns()))) / 1e6


def milliseconds(step: Callable[[], object]) -> float:
    def once() -> float:
        start = time.process_time()
        step()
        return 1e3 * (time.process_time() - start)

    return min(once() for _ in range(5))


def memory(scratch: Path) -> None:
    study, units = load_study("icu-mortality", [MODEL]), find_sites(imported("physionet2012", scratch))[2:]
    network = Network(study).to(device())
    clipper = Clipper(network, study.privacy.clip)
    columns = ["measurements a stay", "inputs, MB", "a DP step, MB", "a DP step, ms", "a plain step, ms"]
    header(f"{STAYS} stays a site, on one core", *columns, "a study of 2 sites and 2 rounds, MB")
    for times in (1, 10):
        sites = scratch / f"times-{times}"
        write_sites(sites, ((unit.name, denser(pl.concat(unit.shards()), times)) for unit in units), "unit", "denser")
        cohort = load_cohort(find_sites(sites)[0], study)
        inputs = cohort.inputs.to(device())
        losses = partial(network.losses, inputs, cohort.labels.to(device()))
        private, plain = partial(clipper.clipped_sum, losses, len(inputs)), partial(clipper.gradient, losses)
        options = ["--set", MODEL, "--set", "training.rounds=2", "--set", "training.sampling_rate=1"]
        whole = clinmm("simulate", "icu-mortality", "--data", sites, "--out", scratch / f"run-{times}", *options)
        row(
            f"{len(inputs.measurements) / len(inputs):,.0f}",
            f"{sum(tensor.nbytes for tensor in vars(inputs).values()) / 1e6:.1f}",
            *(f"{cost:,.0f}" for cost in (peak_megabytes(private), milliseconds(private), milliseconds(plain))),
            f"{whole.megabytes:,.0f}",
        )


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "alone": lambda scratch: accuracy(scratch, "model.direct=false"), "memory": memory}
    run_parts(__doc__, parts)
