"""What the manual tells a coordinator and a hospital to type."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing

import polars as pl
import pytest

from clinmm.evaluation.queries import evaluation_queries
from clinmm.planning.plan import make_plan
from clinmm.simulate import simulate
from tests.network.deployment import SITES, Process, Relay, free_port, run, until
from tests.support import QUICK, command, study

pytestmark = pytest.mark.slow


@pytest.fixture
def processes():
    started = []
    yield started
    for process in started:
        process.kill()


def test_from_init_to_export_and_a_follow_up_at_a_new_hospital(tmp_path, sites, processes):
    def server(*arguments, **options):
        return run("clinmm-server", *arguments, "--home", tmp_path / "server", cwd=tmp_path, **options)

    def client(name, *arguments, **options):
        return run("clinmm-client", "--home", tmp_path / name, *arguments, cwd=tmp_path, **options)

    def join(name):
        server("invite", name, "--out", f"{name}.json")
        assert f"Enrolled as {name}" in client(name, "enrol", f"{name}.json", "--data", sites / SITES[name])
        processes.append(Process(command("clinmm-client", "run", "--home", tmp_path / name)))

    def finish(run_folder):
        until(lambda: (tmp_path / run_folder / "results.json").exists())
        until(lambda: json.loads(server("status", "--json"))["studies"][-1]["stage"] == "finished")
        return json.loads((tmp_path / run_folder / "results.json").read_text())

    server("init", "--address", f"localhost:{free_port()}")
    processes.append(Process(command("clinmm-server", "run", "--home", tmp_path / "server", "--silence", 10)))
    until(lambda: processes[0].said("Listening"))
    for name in "abc":
        join(name)
    assert "another `run`" in client("a", "run", status=1)
    assert (tmp_path / "a").stat().st_mode & 0o077 == (tmp_path / "a/signing.key").stat().st_mode & 0o077 == 0
    opted_out = pl.read_parquet(sites / SITES["a"] / "data/0.parquet")["subject_id"].unique().sort()[:20]
    (tmp_path / "a/opt-out.txt").write_text("\n".join(map(str, opted_out)))

    study_hash = server("submit", "demo", "--out", "run", *QUICK, "--set", "privacy.epsilon=8").split()[-1]
    shown = client("a", "studies")
    assert all(part in shown for part in (study_hash, "lactate", "10 updates", "b (trains)", "Epsilon 8", "pending"))
    assert all(query.text in " ".join(shown.split()) for query in evaluation_queries(study()))
    assert "Patients are told apart by the source's own ids" in shown
    checked = client("a", "check")
    assert [line[:2] for line in checked.split("\n\n")[0].splitlines()] == ["ok"] * 11
    assert all(part in checked for part in ("Patient flow", "  opted out", "heart_rate"))
    assert "20 have opted out" in checked
    assert "whole hash" in client("a", "approve", study_hash[:8], status=1)
    for name in "ab":
        assert "Patients are told apart by" in client(name, "approve", study_hash)
    assert all(part in server("status") for part in ("connected", "b: approved", "c: pending", "waiting for c"))
    assert json.loads(client("a", "ledger", "--json"))["studies"][0]["releases"] == 1
    client("c", "approve", study_hash)
    results = finish("run")

    ledger = json.loads(client("a", "ledger", "--json"))
    assert (ledger["more"]["studies"], ledger["studies"][0]["spent"]) == (2, results["privacy"]["spent"]["a"])
    assert "is whole" in client("a", "audit")
    planned = sum(query.runs for query in make_plan(study("training.rounds=5"), "abc").queries.values())
    assert sum(entry["event"] == "release" for entry in json.loads(client("a", "audit", "--json"))) == planned
    (tmp_path / "a/studies" / study_hash / "model/model.safetensors").write_bytes(b"damaged")
    client("a", "export", study_hash[:8], "--out", "ours")
    assert json.loads((tmp_path / "ours/metrics.json").read_text())["patients"] == 270 - 20
    assert (tmp_path / "ours/model/model.safetensors").read_bytes() == (
        tmp_path / "run/model/model.safetensors"
    ).read_bytes()

    join("d")
    follow_up = server(
        "submit", "run/model", "--validate", "d", "--out", "later", "--set", "privacy.epsilon=6"
    ).split()[-1]
    model_hash = (tmp_path / "run/model/card.txt").read_text().split()[-1]
    assert model_hash in client("d", "studies")
    client("d", "approve", follow_up)
    later = finish("later")
    assert (later["trainings"], list(later["held_out"]), later["study"]["model_hash"]) == ([], ["d"], model_hash)
    assert later["held_out"]["d"]["patients"] == pytest.approx(180, abs=25)
    assert 5.9 < later["privacy"]["spent"]["d"] <= 6

    processes[1].popen.terminate()
    assert processes[1].ended() == 0
    assert json.loads(server("status", "--json"))["sites"]["a"]["state"] == "not connected"
    assert not any(process.said("Traceback") for process in processes)


def test_enrolment_through_a_proxy_and_what_check_says_of_each_failure(deploy, sites):
    deployment = deploy()
    server, home = deployment.start("server"), ["--home", deployment.folder / "a"]

    def failures(**options):
        findings = json.loads(run("clinmm-client", "check", "--json", *home, status=1, **options))
        return {finding["check"]: finding["text"] for finding in findings if finding["passed"] is False}

    with closing(Relay(proxy=True)) as proxy:
        clean = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        behind = clean | {"HTTPS_PROXY": f"http://it:secret@127.0.0.1:{proxy.to(deployment.port)}"}
        data = shutil.copytree(sites / SITES["a"], deployment.folder / "data")
        run("clinmm-client", "enrol", deployment.invite("a"), "--data", data, *home, env=behind)
        assert proxy.requests[0].startswith(f"CONNECT localhost:{deployment.port} ")
        assert "Basic aXQ6c2VjcmV0" in proxy.requests[0]
        (data / "data/0.parquet").write_bytes(b"PAR1")
        (deployment.folder / "a/policy.toml").write_text("min_site = 3")
        assert list(failures(env=behind)) == ["policy", "data"]
    assert "Cannot connect to the proxy" in failures(env=clean | {"https_proxy": f"127.0.0.1:{free_port()}"})["port"]
    server.kill()
    assert "Allow that outbound" in failures(env=clean)["port"]
    refused = run("clinmm-client", "enrol", deployment.invite("a"), "--data", data, *home, env=clean, status=1)
    assert "Cannot connect to localhost" in refused
    assert "still good" in refused


def test_help_status_and_enrolment_do_not_load_torch():
    modules = "cli, enrol, status, offers, decisions"
    script = f"import sys; from clinmm_client import {modules}; from clinmm_server import cli, status, enrolment;"
    assert subprocess.check_output([sys.executable, "-c", script + "print('torch' in sys.modules)"]) == b"False\n"


def test_the_network_gives_the_same_model_and_results_as_one_process(sites, tmp_path):
    chosen = study("training.rounds=4")
    local, network = (simulate(chosen, sites, tmp_path / str(flag), seed=3, network=flag) for flag in (False, True))
    assert (local.folder / "model/model.safetensors").read_bytes() == (
        network.folder / "model/model.safetensors"
    ).read_bytes()
    assert local.results["held_out"] == network.results["held_out"]
    files = [sorted(path.relative_to(run.folder) for path in run.folder.rglob("*")) for run in (local, network)]
    assert files[0] == files[1]
