"""Seeded synthetic hospitals, which differ in case mix, in how often the outcome comes, and in what they record."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import numpy as np
import polars as pl

from clinmm.data.store import write_sites
from clinmm.data.synthetic.recorder import Recorder
from clinmm.study.schema import Synthetic

_PATIENTS_IN_A_SHARD = 2000


def write_synthetic_sites(folder: Path, options: Synthetic, seed: int = 0) -> None:
    """Write one MEDS folder for each hospital of the scenario. Each scenario is the module of its name here."""
    write_sites(folder, _shards(folder, options, seed), "synthetic", "clinmm synthetic hospital")


def _shards(folder: Path, options: Synthetic, seed: int) -> Iterator[tuple[str, pl.DataFrame]]:
    scenario = import_module(f"{__name__}.{options.scenario}")
    for number in range(options.sites):
        repeat, index = divmod(number, len(scenario.HOSPITALS))
        hospital, random = scenario.HOSPITALS[index], np.random.default_rng([seed, number])
        name = f"synthetic-{hospital.kind}" + (f"-{repeat + 1}" if repeat else "")
        subjects = (number + 1) * 1_000_000 + np.arange(round(options.patients * hospital.size))
        for start in range(0, len(subjects), _PATIENTS_IN_A_SHARD):
            patients = pl.DataFrame({"site": name, "subject_id": subjects[start : start + _PATIENTS_IN_A_SHARD]})
            yield name, pl.concat(scenario.records(Recorder(patients, hospital, random, folder / name)))
