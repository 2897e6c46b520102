"""What a site can take from a study that ended early."""

import json

import pytest

from clinmm.runtime.errors import ClinmmError
from clinmm_client.decisions import withdraw
from clinmm_client.export import export
from tests.network.deployment import run, until

pytestmark = pytest.mark.slow


def test_a_stopped_study_gives_a_site_its_own_report_and_the_partial_results(deploy, tmp_path):
    deployment = deploy(watched=True)
    deployment.launch("abc", die_at={"b": "evaluate:before"})  # The study waits for b, after a has scored its fold.
    study = deployment.submit("training.rounds=4", "privacy.epsilon=8", "about.ethics=REC 7")
    deployment.processes["b"].ended()
    site = deployment.sites["a"]
    with pytest.raises(ClinmmError, match="still running"):
        export(site, study, tmp_path / "early")
    for name in "cb":
        withdraw(deployment.sites[name], study)
        deployment.sites[name].refresh()
    assert deployment.end_of(study)["stage"] == "stopped"
    with pytest.raises(ClinmmError, match="did not see"):
        export(deployment.sites["c"], study, tmp_path / "left")
    until(lambda: deployment.processes["a"].said("has ended"))
    deployment.processes["server"].kill()

    out = tmp_path / "ours"
    for again in ([], ["--overwrite"]):
        said = run("clinmm-client", "export", study[:8], "--out", out, "--home", site.home.path, *again)
    assert "none, since the study ended early" in said
    assert not (out / "model").exists()
    own = json.loads((out / "metrics.json").read_text())
    assert (own["final_model"], own["seen"], own["stays"]) == (None, False, pytest.approx(290, abs=30))
    assert (out / "shared/results.json").read_bytes() == (tmp_path / "run/results.json").read_bytes()
    shared = (out / "shared/report.html").read_text()
    assert "These results are partial" in shared
    assert "REC 7" in shared
    assert "REC 7" in (out / "report.html").read_text()
