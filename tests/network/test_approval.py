"""A study runs on the data that were approved, with real processes."""

import json
import shutil

import polars as pl
import pytest

from clinmm_client.enrol import enrol
from clinmm_client.offers import Offers
from tests.network.deployment import SITES, run, until

pytestmark = pytest.mark.slow


def test_other_data_that_are_imported_after_approving_do_not_reach_the_study(deploy, sites):
    deployment = deploy()
    deployment.launch("bc")
    data, home = shutil.copytree(sites / SITES["a"], deployment.folder / "data"), deployment.folder / "a"
    deployment.sites["a"] = Offers(enrol(home, deployment.invite("a"), data, ""))
    study = deployment.submit("training.rounds=2", "privacy.epsilon=8", approvers="b")

    def client(*arguments, **options):
        return run("clinmm-client", *arguments, "--home", home, **options)

    (shard,) = data.glob("data/*.parquet")
    events, is_temperature = pl.read_parquet(shard), pl.col("unit") == "Cel"
    fahrenheit = pl.when(is_temperature).then(pl.col("numeric_value") * 1.8 + 32).otherwise("numeric_value")
    events.with_columns(numeric_value=fahrenheit).write_parquet(shard)
    shown = client("approve", study, status=1)
    assert all(part in shown for part in ("[degF]", "Many patients have values of temperature", "--anyway"))
    assert deployment.state(study)["sites"]["a"] == "pending"
    events.write_parquet(shard)
    assert "No problems" in client("approve", study, "--anyway", "--by", "The steward", "--reference", "2027/12")

    deployment.start("a")
    next(home.glob("snapshots/*.zip")).unlink()
    until(lambda: "APPROVE_AGAIN" in deployment.state(study)["sites"]["a"])
    client("approve", study, "--anyway")

    shutil.rmtree(data)
    shutil.copytree(sites / SITES["d"], data)
    (home / "opt-out.txt").write_text(str(events["subject_id"].min()))
    (home / "policy.toml").write_text("lifetime_epsilon = 20")
    run("clinmm-client", "approve", study, "--anyway", "--home", deployment.folder / "c")
    assert deployment.end_of(study)["stage"] == "finished"
    results = json.loads((deployment.folder / "run/results.json").read_text())
    assert results["held_out"]["a"]["patients"] == pytest.approx(269, abs=40)  # The other data have 180.
    for out in (deployment.folder / "ours", deployment.folder / "again"):
        client("export", study[:8], "--out", out)
        assert json.loads((out / "metrics.json").read_text())["patients"] == 269
        assert not list(home.glob("snapshots/*.zip"))
    log = client("audit", "--last", 1000)
    assert all(part in log for part in ("by=The steward", "reference=2027/12", "data_sha256=", "[10.0, 20.0]"))
