"""docs/own-encoder.md, with its package installed by pip and real processes."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest

from clinmm.predict import Predictor
from clinmm.runtime.codes import Code, RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm_client.approval import approve
from clinmm_client.export import export
from tests.network.deployment import Deployment, run, until
from tests.support import succeed

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[2] / "docs/own-encoder.md").read_text()
BLOCKS = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL))
SMALL = ["--set", "training.rounds=10", "--set", "evaluation.folds=2", "--set", "model.direct=false"]


def install(folder, edit=lambda code: code):
    """Returns an environment in which the package is installed."""
    (folder / "recent").mkdir(parents=True)
    for text in (BLOCKS["toml"], edit(BLOCKS["python"])):
        (folder / "recent" / text.split()[1]).write_text(text)
    offline = ["--no-index", "--no-build-isolation", "--disable-pip-version-check", "--target", "packages"]
    subprocess.run([sys.executable, "-m", *BLOCKS["sh"].split("\n")[0].split(), *offline], cwd=folder, check=True)
    paths = [str(folder / "packages"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def test_the_example_trains_predicts_and_explains(tmp_path, monkeypatch):
    simulate, predict = (shlex.split(line)[1:] for line in BLOCKS["sh"].splitlines()[1:])
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", install(tmp_path)["PYTHONPATH"])
        succeed(*simulate, *SMALL, "--seed", 0, cwd=tmp_path)
        succeed(*predict, "--pages", 2, cwd=tmp_path)
    assert json.loads((tmp_path / "run/results.json").read_text())["pooled"]["auroc"]["estimate"] > 0.65
    assert "from the package clinmm-recent==1.0" in (tmp_path / "run/report.html").read_text()
    assert pl.read_csv(tmp_path / "risk.csv")["risk_sd"].min() > 0
    assert "by when each was measured" in (tmp_path / "pages.html").read_text()
    with pytest.raises(ClinmmError, match=r"clinmm-recent 1\.0, which is not installed here"):
        Predictor(tmp_path / "run/model")


def test_a_site_runs_it_only_once_allowed_installed_and_tested(tmp_path, sites, monkeypatch):
    (importers := tmp_path / "importers").mkdir()
    trace = f"import os\nopen(os.path.join({str(importers)!r}, str(os.getpid())), 'w').close()\n"
    right = install(tmp_path / "right", lambda code: code + trace)
    mixing = install(tmp_path / "mixing", lambda code: code.replace("(steps), 1)", "(steps), 0)"))
    monkeypatch.setenv("PYTHONPATH", right["PYTHONPATH"])
    allowing = 'min_sites = 1\nallowed_own_encoders = ["recent"]\n'

    with closing(Deployment(tmp_path, sites, silence=60)) as network:
        network.launch("ab")
        offers, clients = network.sites["a"], {str(network.processes[site].popen.pid) for site in "ab"}
        with monkeypatch.context() as patch:
            patch.syspath_prepend(tmp_path / "right/packages")
            study = network.submit("model.name=recent", "training.rounds=2", approvers=())
        until(lambda: all(network.processes[site].said("refused (POLICY)") for site in "ab"))
        with pytest.raises(RefusalError, match=r"code from clinmm-recent==1\.0 \(allowed_own_encoders\)"):
            approve(offers, study)
        assert not clients & {path.name for path in importers.iterdir()}

        for site in "ab":
            (tmp_path / site / "policy.toml").write_text(allowing)
        assert offers.stance(study) == Code.PACKAGE  # This process no longer finds it.
        assert "CODE THAT IS NOT CLINMM'S" in run("clinmm-client", "studies", "--home", tmp_path / "a")
        refusal = run("clinmm-client", "approve", study, "--home", tmp_path / "a", env=mixing, status=1)
        assert "depends on the other stays" in " ".join(refusal.split())
        assert offers.home.ledger.state(study) is None

        monkeypatch.syspath_prepend(tmp_path / "right/packages")
        for each in network.sites.values():
            approve(each, study, anyway=True)
        assert network.end_of(study)["stage"] == "finished"
        assert clients <= {path.name for path in importers.iterdir()}
        offers.refresh()
        export(offers, study, tmp_path / "export")
        assert json.loads((tmp_path / "export/metrics.json").read_text())["auroc"]
        (tmp_path / "a/policy.toml").write_text("min_sites = 1\nallowed_own_encoders = []\n")
        with pytest.raises(RefusalError, match="allowed_own_encoders"):
            export(offers, study, tmp_path / "again")
