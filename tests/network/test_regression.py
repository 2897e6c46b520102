"""A regression across real processes."""

import json

import pytest

from tests.network.deployment import run, until

pytestmark = pytest.mark.slow


def test_a_regression_is_allowed_approved_and_exported_and_outlasts_a_restart(deploy):
    deployment = deploy()
    deployment.launch("abc")
    home = deployment.folder / "a"
    (home / "policy.toml").write_text('allowed_models = ["logistic", "kstamm"]')
    settings = "model.name=glm", 'model.features=["age", "heart_rate"]', "training.rounds=6", "evaluation.folds=3"
    study = deployment.submit(*settings, approvers="bc")

    def client(*arguments, **options):
        return " ".join(run("clinmm-client", *arguments, "--home", home, **options).split())

    shown = client("studies")
    assert 'add "glm" to that list' in shown
    assert "sums from which a regression's next coefficients follow" in shown
    (home / "policy.toml").write_text('allowed_models = ["logistic", "kstamm", "glm"]')
    deployment.approve("a", study)
    until(lambda: deployment.sites["a"].home.ledger.count_of_releases(study) > 17)
    deployment.processes["server"].kill()
    deployment.start("server")
    assert deployment.end_of(study)["stage"] == "finished"
    found = json.loads((deployment.folder / "run/results.json").read_text())["coefficients"]
    assert all(found[name]["low"] < found[name]["high"] for name in ("intercept", "age", "heart_rate"))
    until(lambda: deployment.sites["a"].home.ledger.state(study) == "ended")
    client("export", study[:8], "--out", deployment.folder / "ours")
    ours, theirs = (deployment.folder / name / "model/equation.csv" for name in ("ours", "run"))
    assert ours.read_bytes() == theirs.read_bytes()
    assert "Odds ratio" in (deployment.folder / "ours/shared/report.html").read_text()
