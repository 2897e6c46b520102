"""The time and memory of every command, and of the Python API, from small studies to large ones.

python benchmarks/scale.py [help] [small] [medium] [wide] [large]
"""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from measure import clinmm, header, row, run, run_parts

SIZES = {"small": (2, 250), "medium": (4, 2500), "wide": (50, 200), "large": (10, 20_000)}
"""The sites, and the patients at an average one."""
LARGEST_STEP = 2500
"""Patients. Past it the sampling rate is lowered, as the manual advises."""


def helps(_: Path) -> None:
    header("--help, the median of 9", "command", "seconds")
    for name, *rest in (["clinmm"], ["clinmm", "simulate"], ["clinmm", "import"], ["clinmm-server"], ["clinmm-client"]):
        seconds = median(run(Path(sys.executable).with_name(name), *rest, "--help").seconds for _ in range(9))
        row(" ".join([name, *rest]), f"{seconds:.2f}")


def commands(size: str, scratch: Path) -> None:
    (count, each), here = SIZES[size], scratch / size
    sites, model = here / "sites", here / "run/model"
    patients = _apart(_write_data, sites, here / "events.csv", count, each)
    columns = ["--subject", "subject_id", "--time", "time", "--code", "code", "--value", "numeric_value"]
    rate = ["--set", f"training.sampling_rate={min(0.25, LARGEST_STEP / (count * each))}"]
    header(f"{patients:,} patients at {count} sites", "command", "seconds", "peak MB")
    for command in (
        ["import", "table", here / "events.csv", *columns, "--site-by", "site", "--out", here / "imported"],
        ["check", "demo", "--data", sites],
        ["plan", "demo", "--data", sites],
        ["simulate", "demo", "--data", sites, "--out", here / "run", *rate],
        ["pretrain", "demo", sites, "--out", here / "pretrained", *rate],
        ["predict", model, sites, "--out", here / "risk.csv"],
        ["evaluate", model, sites, "--out", here / "exact"],
        ["report", here / "run"],
    ):
        cost = clinmm(*command)
        row(f"`{command[0]}`", f"{cost.seconds:.1f}", f"{cost.megabytes:,.0f}")
    row("`Predictor`, once imported", f"{_apart(_predict, model, sites):.1f}", "")


def _apart(work: Callable[..., Any], *arguments: object) -> Any:
    """In a process of its own. A command's peak memory would otherwise start from this one's."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(work, *arguments).result()


def _predict(model: Path, sites: Path) -> float:
    from clinmm.predict import Predictor

    start, predictor = time.perf_counter(), Predictor(model)
    for site in sites.iterdir():
        predictor.predictions(predictor.read(site))
    return time.perf_counter() - start


def _write_data(sites: Path, path: Path, count: int, each: int) -> int:
    """The sites, and every event as a row of one CSV file. Returns the patients."""
    import polars as pl

    from clinmm.data.store import find_sites
    from clinmm.data.synthetic import write_synthetic_sites
    from clinmm.study.schema import Synthetic

    write_synthetic_sites(sites, Synthetic(sites=count, patients=each), seed=1)
    patients = 0
    with path.open("wb") as file:
        for site in find_sites(sites):
            for shard in site.shards():
                table = shard.select("subject_id", "time", "code", "numeric_value", site=pl.lit(site.name))
                table.drop_nulls("time").write_csv(file, include_header=not patients)
                patients += shard["subject_id"].n_unique()
    return patients


if __name__ == "__main__":
    run_parts(__doc__, {"help": helps, **{size: partial(commands, size) for size in SIZES}})
