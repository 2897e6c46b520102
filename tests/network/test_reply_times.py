"""What a coordinator can time, at a real site with one heavily monitored patient."""

import re
import shutil
import statistics
from datetime import timedelta

import polars as pl
import pytest

from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm_client.enrol import enrol
from clinmm_client.offers import Offers
from clinmm_client.workload import LOADING_SECONDS
from tests.network.deployment import SITES, until
from tests.support import study

pytestmark = pytest.mark.slow
SETTINGS = ["model.name=timegraph", "training.rounds=6", "privacy.epsilon=8"]


def monitor_one_patient(folder):
    """Record the heart rate of one patient of the cohort every half second."""
    (site,) = find_sites(folder)
    patient, end = load_cohort(site, study(*SETTINGS)).stays.select("subject_id", "prediction_time").row(0)
    events = pl.read_parquet(folder / "data/0.parquet")
    times = pl.datetime_range(end - timedelta(hours=23), end, "500ms", eager=True).to_frame("time")
    reading = events.filter(code="LOINC/8867-4").head(1).drop("time")
    added = reading.with_columns(subject_id=pl.lit(patient, pl.Int64)).join(times, how="cross").select(events.columns)
    pl.concat([events, added]).sort("subject_id", "time").write_parquet(folder / "data/0.parquet")
    assert len(added) > 160_000
    assert load_cohort(site, study(*SETTINGS)).inputs.measurement_counts.max() > 2000


def test_each_round_takes_its_deadline_whether_or_not_it_samples_the_monitored_patient(deploy, sites, tmp_path):
    deployment = deploy(watched=True, silence=30)
    data = shutil.copytree(sites / SITES["a"], tmp_path / "monitored")
    monitor_one_patient(data)
    deployment.start("server")
    deployment.sites["a"] = Offers(enrol(tmp_path / "a", deployment.invite("a"), data, ""))
    deployment.start("a")
    for name in "bc":
        deployment.enrol(name)
        deployment.start(name)
    hash = deployment.submit(*SETTINGS)
    assert deployment.end_of(hash)["stage"] == "finished"

    site = deployment.processes["a"]
    until(lambda: site.said("the deadline for training starts from"))
    assert site.said("stays with over 2000 measurements are thinned to that: 1")
    (first,) = re.findall(r"deadline for training starts from ([\d.]+) s", "".join(site.lines))
    notes = [[*path.name.split(), float(str(path.readlink()))] for path in (tmp_path / "notes").glob("took a *")]
    assert min(note[-1] for note in notes if note[2] == "loading") >= LOADING_SECONDS
    rounds = [note[-1] for note in notes if note[2] == "training"]
    assert len(rounds) >= 12
    assert min(rounds) > 0.99 * float(first)
    # A busy machine may make a round late, and wake the process late.
    ladder = [0.99 * float(first) * 2**doublings for doublings in range(9)]
    overshoots = [min(taken - rung for rung in ladder if taken > rung) for taken in rounds]
    print(f"The deadline began at {first} s, and the rounds took {sorted(rounds)}")
    assert statistics.median(overshoots) < 0.05 + 0.05 * float(first)
