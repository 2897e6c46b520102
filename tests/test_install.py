"""The commands work from a wheel and from a git install, outside the checkout, and on the oldest libraries allowed."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support import QUICK

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent


def run(*arguments, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, arguments)), cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-10_000:] + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit of its own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
    ):
        run("git", *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_study(repository, scripts, tmp_path, source):
    target = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(scripts / "pip", "wheel", "--no-deps", repository, cwd=tmp_path)
        (target,) = tmp_path.glob("clinmm-*.whl")
    run(scripts / "pip", "uninstall", "--yes", "clinmm", cwd=tmp_path)
    run(scripts / "pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", target, cwd=tmp_path)
    run(scripts / "clinmm", "new", "--out", "study.toml", cwd=tmp_path)
    run(
        scripts / "clinmm", "simulate", "study.toml", "--out", "run", *QUICK, "--set", "model.name=mstgca", cwd=tmp_path
    )
    run(scripts / "clinmm", "predict", "run/model", "run/synthetic-data", "--out", "risk.csv", cwd=tmp_path)
    assert (tmp_path / "risk.csv").read_text().startswith("subject_id,prediction_time,risk")
    assert "Calibration" in (tmp_path / "run/report.html").read_text()


AT_THE_FLOORS = [
    "tests/data/mapping/test_units.py",  # pint
    "tests/data/importers/test_table.py",  # polars, pyarrow, meds, fastexcel
    "tests/data/importers/test_omop_database.py",  # sqlalchemy, psycopg
    "tests/pretrained/test_dicom.py",  # pydicom
    "tests/pretrained/test_images.py",  # pillow
    "tests/pretrained/test_store.py",  # huggingface-hub, transformers
    "tests/predict/test_predict.py",  # captum, safetensors
    "tests/privacy/test_accounting.py",  # opacus, scipy
    "tests/network/test_operations.py",  # grpcio, cryptography, filelock, prometheus-client, typer
    "tests/network/test_proxy.py",
]


def floors():
    """Each library's oldest allowed version, as a pin. torch keeps its locked one, since any other is gigabytes."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (each for name, listed in project["optional-dependencies"].items() if name != "dev" for each in listed)
    pins = dict(re.match(r"([\w\[\]-]+)[>=]=([\d.]+)", each).groups() for each in (*project["dependencies"], *extras))
    pins["torch"] = re.search(r"^torch==(.+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    return [f"{name}=={version}" for name, version in pins.items()]


def test_the_oldest_libraries_allowed_install_together_and_work(repository, scripts, tmp_path):
    """It comes last, and takes over the environment of the tests above, so that only what differs is installed."""
    for_tests = ["pytest", "hypothesis", "xlsxwriter"]
    run(scripts / "pip", "install", "--no-compile", f"{repository}[notes,images]", *floors(), *for_tests, cwd=tmp_path)
    run(scripts / "clinmm", "simulate", "demo", "--out", "run", *QUICK, "--set", "model.name=mstgca", cwd=tmp_path)
    run(scripts / "pytest", "-q", "-m", "not slow", *AT_THE_FLOORS, cwd=repository)
