"""The default policy's lifetime budget, spent by real processes."""

import json
from contextlib import closing

import pytest

from clinmm.data.synthetic import write_synthetic_sites
from clinmm.study.file import load_study
from clinmm.study.schema import Synthetic
from clinmm_client.approval import approve
from clinmm_server.submission import submit
from tests.network.deployment import Deployment, run, until

pytestmark = pytest.mark.slow


def test_the_default_hospital_runs_eight_default_studies_and_is_refused_a_ninth(tmp_path):
    write_synthetic_sites(tmp_path / "data", Synthetic(sites=3, patients=1000))
    chosen = load_study("demo", ["model.name=logistic"])
    with closing(Deployment(tmp_path, tmp_path / "data", silence=10)) as deployment:
        deployment.launch("abc")
        home = ("--home", tmp_path / "a")
        assert "about 8 more studies at epsilon 3" in run("clinmm-client", "ledger", *home)
        for number in range(8):
            study = submit(deployment.home, chosen, tmp_path / f"run-{number}", (), ()).hash
            for site in deployment.sites.values():
                assert site.refresh() is None
                approve(site, study, anyway=True)
            assert deployment.end_of(study)["stage"] == "finished"
        until(lambda: deployment.sites["a"].home.ledger.state(study) == "ended")

        ninth = submit(deployment.home, chosen, tmp_path / "ninth", (), ()).hash
        assert "Ask for a cheaper study" in run("clinmm-client", "approve", ninth, "--anyway", *home, status=1)
        until(lambda: set(deployment.state(ninth)["sites"].values()) == {"refused (BUDGET)"})
        ledger = json.loads(run("clinmm-client", "ledger", "--json", *home))
        assert [round(each["spent"], 1) for each in ledger["studies"]] == [3.0] * 8
        assert ledger["more"]["studies"] == 0
        assert "is whole" in run("clinmm-client", "audit", *home)
