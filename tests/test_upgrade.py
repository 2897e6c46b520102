"""The first release writes site data, runs, models and homes, and today's commands open them."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.network.deployment import ROOT, free_port, until
from tests.support import command

pytestmark = pytest.mark.slow

RELEASE = "60a1c08"
SMALL = ["training.rounds=3", "synthetic.sites=3", "synthetic.patients=300"]
STUDIES = {
    "binary": ("demo", *SMALL),
    "multiclass": ("rehabilitation", *SMALL),
    "patient-graph": ("demo", *SMALL, "model.name=mstgca", "privacy.enabled=false"),
    "multilabel": ("phenotypes", *SMALL, "model.name=logistic"),
    "regression": ("length-of-stay", *SMALL, "model.name=timegraph"),
    "next-visit": ("next-visit", *SMALL),
    "trajectory": ("hematoma", *SMALL),
    "table": ("table.toml", "training.rounds=3"),
}
SITES = {"a": "synthetic-cardiac", "b": "synthetic-general", "c": "synthetic-teaching"}


class Version:
    """The commands of one copy of the source, run in `folder`."""

    def __init__(self, source, folder):
        self.source, self.folder = source.resolve(), folder
        self.python_path = os.pathsep.join(str(self.source / part) for part in ("", "client", "server"))

    def _process_options(self):
        return {"cwd": self.folder, "env": os.environ | {"PYTHONPATH": self.python_path}}

    def run(self, *commands):
        """What each command prints. All must succeed."""
        script = [sys.executable, Path(__file__).with_name("several_commands.py")]
        given = json.dumps([list(map(str, arguments)) for arguments in commands])
        result = subprocess.run(script, input=given, capture_output=True, text=True, **self._process_options())
        assert result.returncode == 0, result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        report = json.loads(result.stdout)
        assert all(Path(package).is_relative_to(self.source) for package in report["packages"])
        return report["outputs"]

    def at_each_site(self, *arguments):
        """The JSON that a client's command prints, by site."""
        outputs = self.run(*(client(site, *arguments, "--json") for site in SITES))
        return dict(zip(SITES, map(json.loads, outputs), strict=True))

    def studies(self):
        """The coordinator's studies, by name."""
        (status,) = self.run(server("status", "--json"))
        return {study["name"]: study for study in json.loads(status)["studies"]}

    def submit(self, name, rounds, approvers=SITES):
        options = set_options(f"name={name}", f"training.rounds={rounds}", "privacy.epsilon=2")
        (printed,) = self.run(server("submit", "demo", "--out", name, *options))
        self.run(*(client(site, "approve", printed.split()[-1]) for site in approvers))

    def wait_for(self, name, condition):
        """The study, once it meets the condition. Each look starts a process, so they are a second apart."""
        deadline = time.monotonic() + 300
        while not condition(study := self.studies()[name]):
            assert time.monotonic() < deadline, study
            time.sleep(1)
        return study

    def wait_until_ended(self, name):
        return self.wait_for(name, lambda study: study["stage"] not in ("waiting", "running"))

    @contextmanager
    def serving(self, *commands):
        """Run services until the block ends, and then kill them. None may end by itself or print a traceback."""
        log, processes = self.folder / f"{commands[0][0]}.log", []
        try:
            with log.open("w") as file:
                for arguments in commands:
                    options = {"stdout": file, "stderr": file, **self._process_options()}
                    processes.append(subprocess.Popen(command(*arguments), **options))
            yield log
            assert all(process.poll() is None for process in processes)
            assert "Traceback" not in log.read_text()
        finally:
            for process in processes:
                process.kill()
                process.wait()
            print(log.read_text()[-5000:])

    @contextmanager
    def coordinator_running(self):
        with self.serving(server("run")) as log:
            until(lambda: "Listening" in log.read_text())
            yield

    def clients_running(self):
        return self.serving(*(client(site, "run") for site in SITES))


def server(*arguments):
    return ["clinmm-server", *arguments, "--home", "server"]


def client(site, *arguments):
    return ["clinmm-client", *arguments, "--home", site]


def set_options(*settings):
    return [part for setting in settings for part in ("--set", setting)]


def data_of(kind):
    return "sites" if kind == "table" else f"{kind}/synthetic-data"


def predict(kind, out):
    return ["clinmm", "predict", f"{kind}/model", data_of(kind), "--passes", 3, "--out", out]


def stored(path):
    return json.loads(path.read_text())


def write_table(path):
    """Two visits for each of 300 patients at three hospitals, with numbers, categories and empty cells."""
    random, rows = np.random.default_rng(0), 600
    patient = np.arange(rows) // 2
    age = random.normal(65, 12, rows).round()
    columns = {
        "mrn": [f"P{number:04}" for number in patient],
        "hospital": np.array(["north", "south", "west"])[patient % 3],
        "visit date": ["2020-01-15", "2020-06-20"] * (rows // 2),
        "age": age,
        "Creatinine (mg/dL)": pl.Series(random.lognormal(0, 0.4, rows).round(2)).scatter(range(0, rows, 7), None),
        "smoker": random.choice(["yes", "no"], rows),
        "diabetes": random.integers(0, 2, rows),
        "ward": random.choice(["medical", "surgical", "cardiac"], rows),
        "readmitted": (age + random.normal(0, 15, rows) > 72).astype(int),
    }
    pl.DataFrame(columns).write_csv(path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("upgrade")


@pytest.fixture(scope="module")
def today(folder):
    return Version(ROOT, folder)


@pytest.fixture(scope="module")
def release(tmp_path_factory, folder):
    """The first release, once it has imported a table, simulated each study, and predicted with each model."""
    source = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, "clinmm", "client", "server"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.fail(f"This test needs commit {RELEASE}. Run it in a git clone with the whole history.", pytrace=False)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=source, check=True)
    write_table(folder / "table.csv")
    commands = [
        ["clinmm", "import", "table", "table.csv", "--site-by", "hospital", "--label", "readmitted", "--out", "sites"],
        ["clinmm", "new", "--from", "sites", "--out", "table.toml"],
    ]
    for kind, (study, *settings) in STUDIES.items():
        data = ["--data", "sites"] * (kind == "table")
        commands.append(["clinmm", "simulate", study, *data, *set_options(*settings), "--seed", 1, "--out", kind])
        commands.append(predict(kind, f"{kind}-before.csv"))
    version = Version(source, folder)
    version.run(*commands)
    return version


def test_a_saved_model_of_each_kind_predicts_as_it_did(release, today, folder):
    today.run(*(predict(kind, f"{kind}-after.csv") for kind in STUDIES))
    for kind in STUDIES:
        before, after = (pl.read_csv(folder / f"{kind}-{when}.csv") for when in ("before", "after"))
        assert stored(folder / kind / "model/model.json")["format"] == 1
        assert before[:, 2].n_unique() > 50
        assert_frame_equal(after.select(before.columns), before, rel_tol=1e-5, abs_tol=2e-6)


def test_the_reports_of_each_run_are_rebuilt_from_its_results(release, today, folder):
    copies = {kind: shutil.copytree(folder / kind, folder / "copies" / kind) for kind in STUDIES}
    reports = sorted((folder / "copies").rglob("report.html"))
    assert len(reports) == len(STUDIES) * (1 + len(SITES))
    for report in reports:
        report.unlink()
    today.run(*(["clinmm", "report", copy] for copy in copies.values()))
    assert sorted((folder / "copies").rglob("report.html")) == reports
    for kind, copy in copies.items():
        results = stored(copy / "results.json")
        assert results == stored(folder / kind / "results.json")
        assert all(site in (copy / "report.html").read_text() for site in results["held_out"])
    for metrics in stored(folder / "table/results.json")["held_out"].values():
        assert f"{metrics['auroc']['estimate']:.3f}" in (copies["table"] / "report.html").read_text()


def test_an_imported_table_and_its_drafted_study_are_checked_and_trained_on(release, today, folder):
    checked, _ = today.run(
        ["clinmm", "check", "table.toml", "--data", "sites", "--json"],
        ["clinmm", "simulate", "table.toml", "--data", "sites", "--set", "training.rounds=3", "--out", "table-again"],
    )
    assert list(json.loads(checked)["sites"]) == ["north", "south", "west"]
    for site in ("north", "south", "west"):
        before, after = (stored(folder / run / "sites" / site / "metrics.json") for run in ("table", "table-again"))
        assert after["patients"] == before["patients"] > 0


def test_homes_keep_their_studies_and_the_privacy_spent_and_then_run_a_new_study(release, today, folder):
    release.run(server("init", "--address", f"localhost:{free_port()}"))
    with release.coordinator_running():
        for site, data in SITES.items():
            enrol = client(site, "enrol", f"{site}.json", "--data", folder / data_of("binary") / data)
            release.run(server("invite", site, "--out", f"{site}.json"), enrol)
        with release.clients_running():
            release.submit("finished", rounds=3)
            assert release.wait_until_ended("finished")["stage"] == "finished"
            release.run(client("a", "export", release.studies()["finished"]["id"], "--out", "export-before"))
            release.submit("waiting", rounds=3, approvers="a")
            release.submit("killed", rounds=2000)
            release.wait_for("killed", lambda study: study["rounds_done"] >= 3)
    studies = release.studies()
    assert {name: study["stage"] for name, study in studies.items()} == {
        "finished": "finished",
        "waiting": "waiting",
        "killed": "running",
    }
    ledgers, logs = release.at_each_site("ledger"), release.at_each_site("audit")

    assert today.studies() == studies
    assert today.at_each_site("audit") == logs
    for site, ledger in today.at_each_site("ledger").items():
        assert ledgers[site]["left"]["epsilon"] < ledger["left"]["epsilon"] < 10  # By the filter, and not by adding.
        assert_same_spending(ledger, ledgers[site])

    with today.coordinator_running(), today.clients_running():
        for name in ("waiting", "killed"):
            ended = today.wait_until_ended(name)
            assert ended["stage"] == "stopped"
            assert "submit it again" in ended["note"].lower()
        logged = [folder / site / "client.log" for site in SITES]
        until(lambda: all(f"{studies['killed']['id']} has ended" in path.read_text() for path in logged))
        for shown in today.at_each_site("studies").values():
            assert {study["hash"] for study in shown} == {study["hash"] for study in studies.values()}
        for site, ledger in today.at_each_site("ledger").items():
            assert_same_spending(ledger, ledgers[site])
            assert {study["state"] for study in ledger["studies"]} == {"ended"}
            spent = {study["name"]: study["spent"] for study in ledger["studies"]}
            assert 0 < spent["killed"] < spent["finished"] <= 2
            assert 0.94 < ledger["share_left"] < 0.96  # Epsilon 2 in so few steps takes a twentieth.
        assert [status["studies"] for status in today.at_each_site("status").values()] == [{}] * len(SITES)

        today.run(*(client(site, "export", studies["finished"]["id"], "--out", f"export-{site}") for site in "ab"))
        weights = (folder / "finished/model/model.safetensors").read_bytes()
        before = stored(folder / "export-before/metrics.json")
        after = stored(folder / "export-a/metrics.json")
        assert all((folder / f"export-{site}/model/model.safetensors").read_bytes() == weights for site in "ab")
        assert after["auroc"]["estimate"] == pytest.approx(before["auroc"]["estimate"])

        today.submit("new", rounds=3)
        assert today.wait_until_ended("new")["stage"] == "finished"
    assert stored(folder / "new/results.json")["privacy"]["spent"] == pytest.approx(dict.fromkeys(SITES, 2), abs=0.05)
    assert all(0.88 < ledger["share_left"] < 0.92 for ledger in today.at_each_site("ledger").values())
    for site, log in today.at_each_site("audit").items():
        assert log[: len(logs[site])] == logs[site]


def assert_same_spending(ledger, earlier):
    for study, before in zip(ledger["studies"], earlier["studies"], strict=True):
        assert (study["hash"], study["releases"]) == (before["hash"], before["releases"])
        assert study["spent"] == pytest.approx(before["spent"], abs=1e-9)
