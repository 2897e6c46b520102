"""A regression and phenotypes, from data to reports and predictions."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from scipy.special import logit

from clinmm.check import check_sites
from clinmm.data.importers import Columns, Job, import_sites
from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.drafting import draft_study
from clinmm.evaluation.metrics import metrics_of
from clinmm.models.network import Network
from clinmm.predict import Predictor, evaluate, predict
from clinmm.report.rebuild import rebuild_reports
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from clinmm.simulate.alternatives import Alternative, held_out_models
from clinmm.site_results import scored_cohort
from clinmm.study.file import load_study, parse_study
from tests.support import succeed

SMALL = ["model.name=logistic", "model.steps=2", "training.rounds=15", "evaluation.characteristics=false"]
SMALL += ["synthetic.sites=2", "synthetic.patients=300", "privacy.enabled=false"]
SITE = "synthetic-data/synthetic-general"
HOSTILE = "<b>=1"


def run_of(tmp_path_factory, name, *settings):
    return simulate(load_study(name, [*SMALL, *settings]), out=tmp_path_factory.mktemp("it") / "run", seed=0)


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    return run_of(tmp_path_factory, "length-of-stay")


@pytest.fixture(scope="module")
def coded(tmp_path_factory):
    groups = f'{{sepsis = ["ICD10CM/A41*"], "{HOSTILE}" = ["ICD10CM/N17*"], never = ["ICD10CM/Q*"]}}'
    return run_of(tmp_path_factory, "phenotypes", f"task.phenotypes.groups={groups}")


def test_the_days_predicted_are_those_that_the_reports_judge(days, tmp_path):
    table, _ = predict(days.folder, days.folder / SITE, tmp_path / "days.csv", explain=tmp_path / "why.html", pages=2)
    assert table.columns == ["subject_id", "prediction_time", "prediction", "site", "note", "warning"]
    ends = (
        pl.concat(find_sites(days.folder / SITE)[0].shards())
        .filter(code="HOSPITAL_DISCHARGE")
        .sort("subject_id", "time")
    )
    real = ((ends["time"] - table["prediction_time"]).dt.total_seconds() / 86400).clip(0.5, 60)
    (metrics,) = evaluate(days.folder, days.folder / SITE, tmp_path / "metrics")["sites"].values()
    assert metrics["mae"]["estimate"] == pytest.approx((real - table["prediction"]).abs().mean(), rel=1e-4)
    assert metrics["median_mae"]["estimate"] == pytest.approx((real - real.median()).abs().mean(), rel=1e-4)
    assert metrics["mae_saved"]["low"] > 0
    assert f"Prediction: {table['prediction'].max():.1f} days" in (tmp_path / "why.html").read_text()
    assert "own median for everyone" in (days.folder / "report.html").read_text()
    assert "Was it worth joining?" in (days.folder / "sites/synthetic-general/report.html").read_text()


def test_each_phenotype_has_its_column_and_its_row_in_the_reports(coded, tmp_path):
    table, _ = predict(coded.folder, coded.folder / SITE, tmp_path / "p.csv", explain=tmp_path / "why.html", pages=2)
    chances = table.select(pl.col("^probability_.*$"))
    assert chances.columns == [f"probability_{name}" for name in (HOSTILE, "never", "sepsis")]
    assert table["risk"].to_list() == chances.max_horizontal().to_list()
    for metrics in (*coded.results["held_out"].values(), *coded.exact.values()):
        assert (metrics["counted"], metrics["having"]["never"]) == ([HOSTILE, "sepsis"], 0)
        assert metrics["macro_auroc"]["low"] > 0.55
    assert coded.exact["synthetic-general"]["joining"]["alone"]["auroc_of_sepsis"]["estimate"] > 0.65
    assert "cover only 2 of the 3 phenotypes" in (coded.folder / "report.html").read_text()
    assert len(rebuild_reports(coded.folder)) == 3
    for page in (*coded.folder.rglob("report.html"), tmp_path / "why.html"):
        assert HOSTILE not in page.read_text()
        assert "&lt;b&gt;=1" in page.read_text()


def test_attributions_add_up_to_the_prediction_or_to_the_likeliest_phenotype(days, coded):
    for run, scaled in (
        (days, lambda said: np.log(said["prediction"] / 7) / 0.9),
        (coded, lambda said: logit(said["risk"])),
    ):
        predictor = Predictor(run.folder)
        for each in predictor.explanations(predictor.read(run.folder / SITE), range(8)):
            total = each.reference + sum(part.log_odds for part in each.features)
            assert total == pytest.approx(scaled(each.prediction), abs=0.01)


def test_a_check_counts_each_phenotype_and_names_one_that_nobody_has(coded):
    found = check_sites(Predictor(coded.folder).study, find_sites(coded.folder / SITE))
    assert found["passed"]
    assert found["sites"]["synthetic-general"]["flow"]["counts"]["with sepsis"] > 50
    assert [each["text"] for each in found["findings"] if each["topic"] == "outcome"] == ["No stay has never."]


def test_a_drafted_study_of_phenotypes_reads_no_other_codes(coded):
    study = parse_study(draft_study(coded.folder / "synthetic-data", "mine", "phenotypes")[0], "draft")
    assert study.task == load_study("phenotypes").task
    assert set(study.features) <= set(load_study("phenotypes").features)


def imported(tmp_path, cells):
    random = np.random.default_rng(0)
    rows = [f"{n};{'ab'[n % 2]};{random.integers(20, 90)};{cell};{cell}" for n, cell in enumerate(cells)]
    (tmp_path / "table.csv").write_text("\n".join(["id;site;age;y;billed", *rows]))
    import_sites("table", [tmp_path / "table.csv"], tmp_path / "sites", Job(site_by="site"), Columns("id", label="y"))
    return tmp_path / "sites"


@pytest.mark.parametrize(
    ("values", "mark"),
    [
        (np.random.default_rng(0).lognormal(1, 1, 400).round(2), "."),
        (np.random.default_rng(0).normal(-300, 40, 400).round(1), ","),
        (np.arange(400) % 30, "."),
        (np.arange(400) % 7 / 2, ","),
    ],
)
def test_a_column_of_numbers_is_drafted_as_a_regression(tmp_path, values, mark):
    sites = imported(tmp_path, [str(value).replace(".", mark) for value in values] + [""])
    text, remarks = draft_study(sites, "mine")
    study = parse_study(text, "draft")
    assert (study.task.kind, list(study.features)) == ("regression", ["age"])
    assert any("billed: alone it gives the outcome away" in remark for remark in remarks)
    low, high = study.task.quantity.range
    assert np.mean((low <= values) & (values <= high)) > 0.99
    assert high - low < 1.5 * np.ptp(values)
    cohort = load_cohort(find_sites(sites)[0], study)
    assert cohort.labelled().stays.sort("subject_id")["label"].to_list() == pytest.approx(values[::2], rel=1e-6)
    assert cohort.labelled().excluded == {"have no number as their label": 1}


def test_a_word_among_numbers_is_named(tmp_path):
    with pytest.raises(ClinmmError, match=r"row 202, column y: 'long' is not a number"):
        imported(tmp_path, [*range(200), "long"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "key"), [("length-of-stay", "mae"), ("phenotypes", "macro_auroc")])
def test_a_private_timegraph_is_compared_with_its_alternatives(sites, tmp_path, name, key):
    settings = ["model.name=timegraph", "training.rounds=1", "evaluation.folds=2", "model.steps=2", "privacy.epsilon=8"]
    study = load_study(name, settings)
    models = simulate(study, sites, tmp_path / "run", seed=0, compare=True).comparison["models"]
    assert list(models) == ["study", "without_dp", "pooled", "logistic"]
    assert all(model["mean"][key]["low"] < model["mean"][key]["high"] for model in models.values())


@pytest.mark.slow
def test_phenotypes_over_the_network(tmp_path):
    settings = ["model.name=logistic", "training.rounds=2", "synthetic.sites=2", "synthetic.patients=600"]
    settings.append("privacy.epsilon=8")
    options = [part for setting in settings for part in ("--set", setting)]
    succeed("simulate", "phenotypes", "--network", "--seed", 0, "--out", tmp_path / "run", *options)
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert all(site["macro_auroc"]["estimate"] > 0.5 for site in results["held_out"].values())
    assert 7.9 < max(results["privacy"]["spent"].values()) <= 8


@pytest.mark.slow
def test_length_of_stay_beats_the_median_on_real_data(real_data, tmp_path):
    import_sites("physionet2012", [real_data / "physionet2012"], tmp_path / "sites")
    study = load_study("length-of-stay", ["model.name=logistic", "privacy.enabled=false"])
    cohorts = {site.name: load_cohort(site, study).labelled() for site in find_sites(tmp_path / "sites")}
    network, saved = Network(study), []
    for site, weights in held_out_models(Alternative("", study), cohorts, 1, lambda done: None).items():
        network.set_weights(torch.tensor(weights))
        saved.append(metrics_of(study).statistics(scored_cohort(network, cohorts[site]))["mae_saved"].value)
    assert np.mean(saved) > 0.15
