import re
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from scipy.special import logit

from clinmm.models.encoder import ALONE
from clinmm.models.random_inputs import random_network
from clinmm.predict import Predictor, predict
from clinmm.predict.attribution import attribute
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from clinmm.study.file import load_study
from tests.support import EVERY_MODALITY, MODELS, TASKS, clinmm, random_inputs, study

SITE = "synthetic-data/synthetic-general"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = ["synthetic.sites=3", "synthetic.patients=250", "training.rounds=20"]
    return simulate(load_study("rehabilitation", settings), out=tmp_path_factory.mktemp("it") / "run", seed=0).folder


@pytest.fixture(scope="module")
def predictor(run):
    return Predictor(run / "model")


@pytest.fixture(scope="module")
def cohort(predictor, run):
    return predictor.read(run / SITE)


def test_the_command_writes_classes_uncertainty_plans_steps_and_pages(run, predictor, tmp_path):
    files = ["--out", "risk.csv", "--trajectories", "steps.csv", "--explain", "pages.html", "--pages", 7]
    result = clinmm("predict", run / "model", run / SITE, *files, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Explained the 7 stays with the highest risk" in result.stdout
    table, task = pl.read_csv(tmp_path / "risk.csv"), predictor.study.task
    chances = [f"probability_{name}" for name in task.classes]
    stay, more = ["subject_id", "prediction_time"], ["entropy", "risk_sd", "plan", "site", "note", "warning"]
    assert table.columns == [*stay, "risk", "class", *chances, *more]
    assert table[chances].sum_horizontal().to_numpy() == pytest.approx(1, abs=1e-5)
    assert table["risk"].equals(table["probability_critical"])
    assert table["class"].to_list() == [task.classes[at] for at in table[chances].to_numpy().argmax(1)]
    assert 0 < table["entropy"].min() < table["entropy"].max() <= 1
    plans = [plan.split(" > ") for plan in table["plan"].drop_nulls()]
    assert len({tuple(plan) for plan in plans}) > 3
    for pair in (set(pair) for plan in plans for pair in combinations(plan, 2)):
        assert len(pair) == 2
        assert not any(pair <= set(group) for group in task.plan.incompatible)
    steps = pl.read_csv(tmp_path / "steps.csv")
    assert steps["step"].to_list() == list(range(1, 13)) * len(table)
    assert steps.filter(step=12)[chances].to_numpy() == pytest.approx(table[chances].to_numpy(), abs=1e-4)
    page = (tmp_path / "pages.html").read_text()
    assert re.findall(r"<h2>Patient (\d+)", page) == list(map(str, table.sort("risk")["subject_id"][::-1][:7]))
    assert page.count("Attention is not cause. This is research software and no medical device.") == 7
    assert "(synthetic data)" in page


def test_explaining_scores_the_cohort_once(run, tmp_path, monkeypatch):
    scored, predictions = [], Predictor._scorer
    monkeypatch.setattr(Predictor, "_scorer", lambda *given: scored.append(given) or predictions(*given))
    predict(run / "model", run / SITE, tmp_path / "risk.csv", explain=tmp_path / "pages.html", pages=1)
    assert len(scored) == 1


def test_the_report_has_the_measures_of_classes_and_plans(run):
    page = (run / "report.html").read_text()
    assert all(title in page for title in ("kappa", "Macro F1", "Plan validity"))


def test_no_later_event_reaches_a_step(run, predictor, cohort, tmp_path):
    rows, site = list(range(20)), shutil.copytree(run / SITE, tmp_path / "site")
    whole = predictor.trajectories(cohort, rows)
    ends = whole.filter(step=5).select("subject_id", end="time")
    for shard in (site / "data").rglob("*.parquet"):
        events = pl.read_parquet(shard).join(ends, on="subject_id")
        events.filter((pl.col("time") <= pl.col("end")).fill_null(True)).drop("end").write_parquet(shard)
    cut = predictor.trajectories(predictor.read(site))
    early = pl.col("step") <= 5
    assert cut.filter(early)["risk"].to_numpy() == pytest.approx(whole.filter(early)["risk"].to_numpy(), abs=1e-5)
    assert (cut.filter(step=6)["risk"] - whole.filter(step=6)["risk"]).abs().max() > 1e-3


def test_an_explanation_adds_up_and_names_what_it_can(predictor, cohort):
    table = predictor.predictions(cohort)
    for row, found in zip([9, 2, 9], predictor.explanations(cohort, [9, 2, 9]), strict=True):
        assert found.prediction == table.row(row, named=True)
        assert found.trajectory["risk"][-1] == pytest.approx(table["risk"][row], abs=1e-5)
        attributed = sum(each.log_odds for each in found.features + found.concepts)
        assert found.reference + attributed + found.rest == pytest.approx(logit(table["risk"][row]), abs=1e-4)
        assert sum(found.attention_by_modality.values()) == pytest.approx(1, abs=1e-4)
        assert sum(found.attention_by_step) == pytest.approx(1, abs=1e-4)
        assert found.attention_by_modality["images"] == 0  # This site has none.
        events = pl.concat(cohort.folder.shards()).filter(subject_id=table["subject_id"][row])
        last = events.filter(pl.col("code").is_in(predictor.study.features["barthel_index"].codes))["numeric_value"][-1]
        (shown,) = (each.value for each in found.features if each.name == "barthel_index")
        assert float(shown.split()[0]) == pytest.approx(last, rel=1e-3)
    assert predictor.explanations(cohort, []) == []


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize("model", MODELS)
def test_attributions_are_the_integral_of_the_gradient(model, task):
    chosen = study(*MODELS[model], *EVERY_MODALITY, *TASKS[task])
    network, (inputs, _) = random_network(chosen), random_inputs(chosen, 3)
    found = attribute(network, inputs, ALONE)
    with torch.no_grad():
        outputs = network.cpu()(inputs)
        change = network.head.explained(outputs, outputs) - found.reference
    assert found.features.shape == (3, len(chosen.features))
    assert (found.features.sum(1) + found.concepts.sum(1) + found.rest).numpy() == pytest.approx(change, abs=1e-5)
    assert attribute(network, inputs[2:], ALONE).features == pytest.approx(found.features[2:], abs=1e-5)
    if model == "logistic":
        assert found.rest.abs().max() < 1e-3
    if (model, task) == ("logistic", "binary"):  # A code's attribution is then its weight.
        weights = network.head.linear.weight.detach().cpu()[0, network.encoder.overlapping :][:4]
        assert found.features[:, 6:10] == pytest.approx(inputs.codes.amax(1) * weights, abs=1e-5)


@pytest.mark.slow
def test_a_kstamm_explanation_names_concepts(tmp_path):
    settings = ["synthetic.sites=2", "synthetic.patients=100", "training.rounds=3"]
    run = simulate(load_study("pneumonia", settings), out=tmp_path / "run", seed=0).folder
    site = sorted((run / "synthetic-data").iterdir())[0].rename(run / "<b>=site")
    predict(run / "model", site, tmp_path / "risk.csv", explain=tmp_path / "pages.html", pages=5)
    page = (tmp_path / "pages.html").read_text()
    assert re.search(r"\(HP/\d+\)", page)
    assert "&lt;b&gt;=site" in page
    assert "<b>=site" not in page


def test_results_repeat_and_passes_change_only_the_uncertainty(predictor, cohort):
    table, plain = predictor.predictions(cohort), predictor.predictions(cohort, passes=0)
    assert table.equals(predictor.predictions(cohort))
    assert table.drop("entropy", "risk_sd").equals(plain.drop("entropy"))
    chances = plain.select("^probability_.*$").to_numpy()
    assert plain["entropy"].to_numpy() == pytest.approx(-(chances * np.log(chances)).sum(1) / np.log(4))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"explain": "pages.html", "patients": ["nobody"]}, "No stay of patient 'nobody'"),
        ({"patients": ["1"]}, "Add --explain"),
        ({"explain": "risk.csv"}, "a different file each"),
        ({"passes": 10**6}, "from 0 to 1,000"),
    ],
)
def test_a_wrong_request_writes_nothing(run, tmp_path, options, cause):
    options = {key: tmp_path / value if key == "explain" else value for key, value in options.items()}
    with pytest.raises(ClinmmError, match=cause):
        predict(run / "model", run / SITE, tmp_path / "risk.csv", **options)
    assert not list(tmp_path.iterdir())


def test_the_example_in_the_docs(run, monkeypatch, capsys):
    text = (Path(__file__).parents[2] / "docs/predictions.md").read_text()
    monkeypatch.chdir(run.parent)
    exec(text.split("```python")[1].split("```")[0], {})
    assert "'vitals':" in capsys.readouterr().out
