"""The installed command, in real processes."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from contextlib import closing, suppress

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.privacy.ledger import Ledger
from tests.support import QUICK, clinmm, command, study


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    result = clinmm("simulate", cwd=home)
    assert result.returncode == 0, result.stderr
    (run,) = (home / "runs").iterdir()
    return run, result.stdout


def test_the_demo_is_private_and_learns(demo):
    run, printed = demo
    results = json.loads((run / "results.json").read_text())
    assert (results["format"], results["privacy"]["epsilon"], results["seeded"]) == (2, 3, False)
    assert all(training["masked"] for training in results["trainings"])
    assert len(results["held_out"]) == 4
    for site, metrics in results["held_out"].items():
        assert 0.6 < metrics["auroc"]["estimate"] < metrics["auroc"]["high"] <= 1
        assert f"{metrics['auroc']['estimate']:.3f}" in next(line for line in printed.splitlines() if site in line)
        with closing(Ledger(run / "sites" / site / "ledger.sqlite")) as ledger:
            assert ledger.spent(results["study"]["hash"]) == pytest.approx(results["privacy"]["spent"][site], abs=1e-12)
        assert 2.95 < results["privacy"]["spent"][site] <= 3


def test_a_model_alone_predicts_and_evaluates_and_every_output_says_synthetic(demo, tmp_path):
    run, printed = demo
    model, data = shutil.copytree(run / "model", tmp_path / "model"), run / "synthetic-data"
    predicted = clinmm("predict", model, data, "--out", tmp_path / "risk.csv")
    evaluated = clinmm("evaluate", model, data / "synthetic-rural", "--out", tmp_path / "metrics")
    risks = pl.read_csv(tmp_path / "risk.csv", try_parse_dates=True).filter(site="synthetic-rural")
    cohort = load_cohort(*find_sites(data / "synthetic-rural"), study())
    assert risks.columns[:3] == ["subject_id", "prediction_time", "risk"]
    assert risks[:, :2].equals(cohort.stays[:, :2])
    metrics = json.loads((tmp_path / "metrics/metrics.json").read_text())["sites"]["synthetic-rural"]
    assert metrics["auroc"]["estimate"] == pytest.approx(roc_auc_score(cohort.labels, risks["risk"]), abs=1e-4)
    assert "flatter" in evaluated.stdout
    files = [run / "report.html", run / "results.json", model / "card.txt", *run.glob("sites/*/metrics.json")]
    texts = [path.read_text() for path in (*files, tmp_path / "risk.csv", tmp_path / "metrics/metrics.json")]
    assert all("synthetic" in text for text in (printed, predicted.stdout, evaluated.stdout, *texts))


def test_new_then_plan(tmp_path):
    assert clinmm("new", "icu-mortality", "--out", "mine.toml", cwd=tmp_path).returncode == 0
    plan = json.loads(
        clinmm("plan", "mine.toml", "--sites", 5, "--set", "privacy.epsilon=3", "--json", cwd=tmp_path).stdout
    )
    assert len(plan["trainings"]) == 6
    assert 2.97 < plan["privacy"]["total"] <= 3
    assert "needs 3 sites" in clinmm("plan", "demo").stdout
    again = clinmm("new", "--out", "mine.toml", cwd=tmp_path)
    assert (again.returncode, "--overwrite" in again.stderr) == (1, True)
    assert "icu-mortality" in (tmp_path / "mine.toml").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["simulate", "nowhere.toml"], "nowhere.toml: neither a study file nor a built-in study"),
        (["simulate", "--set", "privacy.eps=3"], "unknown key privacy.eps"),
        (["simulate", "icu-mortality"], "Add --data"),
        (["import", "physionet2012", "nowhere", "--out", "sites"], "nowhere: there is no such folder"),
        (["predict", ".", ".", "--out", "risk.csv"], "not a saved model"),
        (["plan", "sepsis"], "--sites N"),
        (["new", "--out", "/dev/null/study.toml"], "Check the path"),
    ],
)
def test_a_mistake_ends_with_a_message_and_leaves_nothing(tmp_path, arguments, message):
    result = clinmm(*arguments, cwd=tmp_path)
    assert result.returncode == 1
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(sites, tmp_path, number):
    arguments = command("clinmm", "simulate", "--data", sites, "--out", "run", "--set", "training.rounds=500")
    with subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Holding out"))
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_terminal_shows_a_bar_with_the_time_left(sites, tmp_path):
    ours, theirs = pty.openpty()
    arguments = command("clinmm", "simulate", "--data", sites, *QUICK, "--set", "training.rounds=40")
    shown = b""
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
    assert all(part in shown.decode() for part in ("Holding out", "━", "0:00:0", "left"))


def test_help_does_not_load_torch():
    script = "import sys, clinmm.cli; clinmm.cli.app(['simulate', '--help'], standalone_mode=False); "
    script += "print(sorted({'torch', 'flwr', 'polars', 'rich.markdown'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("\n[]\n")


@pytest.mark.slow
def test_a_simulation_opens_no_socket(sites, tmp_path):
    script = """
import os, sys
watched = {"socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"}
sys.addaudithook(lambda event, arguments: event in watched and os._exit(9))
from clinmm.cli import main
main()
"""
    arguments = [sys.executable, "-c", script, "simulate", "--data", sites, *QUICK, "--set", "model.name=mstgca"]
    assert subprocess.run(arguments, cwd=tmp_path, check=False).returncode == 0
