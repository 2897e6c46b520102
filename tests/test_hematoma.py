"""The built-in study of a trajectory, through all that users call."""

import json
from pathlib import Path
from statistics import fmean

import polars as pl
import pytest

from clinmm.check import check_sites
from clinmm.data.store import find_sites, write_sites
from clinmm.data.synthetic import write_synthetic_sites
from clinmm.drafting import draft_study
from clinmm.models.random_inputs import random_network
from clinmm.models.saved import write_model
from clinmm.predict import evaluate, predict
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from clinmm.study.file import load_study
from tests.support import event_table, succeed

SMALL = ["synthetic.sites=2", "synthetic.patients=120", "training.rounds=3", "model.steps=3"]


def test_a_study_reports_predicts_explains_and_evaluates(tmp_path):
    run = simulate(load_study("hematoma", SMALL), out=tmp_path / "run", seed=0, compare=True)
    site = run.folder / "synthetic-data/synthetic-teaching"
    assert "a rise of 12.5 mL or 33%" in (run.folder / "report.html").read_text()
    assert "The mean change in hematoma volume" in (run.folder / "sites" / site.name / "report.html").read_text()
    assert run.exact[site.name]["joining"]["difference"]["mse"]
    assert run.comparison["models"]["logistic"]["mean"]["coverage"]

    files = {"explain": tmp_path / "why.html", "trajectories": tmp_path / "steps.csv"}
    predict(run.folder, site, tmp_path / "risks.csv", pages=2, **files)
    table, events = pl.read_csv(tmp_path / "risks.csv"), pl.read_parquet(site / "data")
    first = events.filter(code="HEMATOMA_VOLUME").sort("time").unique("subject_id", keep="first").sort("subject_id")
    assert table.columns[:3] == ["subject_id", "prediction_time", "risk"]
    assert table["latest"].to_list() == pytest.approx(first["numeric_value"].to_list(), rel=1e-5)
    assert (table["low_24h"] < table["forecast_24h"]).all()
    assert (table["forecast_24h"] < table["high_24h"]).all()
    assert f"rises from {table.sort('risk')['latest'][-1]:.4g} to" in files["explain"].read_text()
    assert pl.read_csv(files["trajectories"]).filter(step=3)["risk"].to_list() == pytest.approx(table["risk"], abs=1e-5)
    assert evaluate(run.folder, site, tmp_path / "exact")["sites"][site.name]["mse"]["estimate"] > 0


def test_no_step_before_the_first_measurement_has_a_forecast(tmp_path):
    study = load_study("hematoma", SMALL)
    write_model(tmp_path, study, random_network(study).weights().numpy(), {"synthetic": True, "trained_at": []}, [])
    events = event_table((1, 0, "STROKE_ADMISSION"), (1, 3, "HEMATOMA_VOLUME", 20))
    write_sites(tmp_path / "sites", [("here", events)], "hospital", "test")
    files = {"explain": tmp_path / "why.html", "trajectories": tmp_path / "steps.csv"}
    predict(tmp_path, tmp_path / "sites", tmp_path / "risks.csv", **files)
    steps = pl.read_csv(files["trajectories"])
    assert steps["latest"].to_list() == [None, pytest.approx(20), pytest.approx(20)]
    assert steps["risk"].is_null().to_list() == [True, False, False]
    assert 'points="430.0,' in files["explain"].read_text()


def test_a_site_with_little_follow_up_and_no_expansion_is_warned_and_evaluated(tmp_path):
    study = load_study("hematoma", SMALL)
    write_synthetic_sites(tmp_path / "sites", study.synthetic)
    shard = tmp_path / "sites/synthetic-teaching/data/0.parquet"
    is_scan, is_late = pl.col("code") == "HEMATOMA_VOLUME", pl.col("time").dt.day() > 1
    events = pl.read_parquet(shard).filter(
        ~is_scan | (pl.col("subject_id") % 3 > 0) | (pl.col("time").dt.hour() < 1) & ~is_late
    )
    events.with_columns(pl.when(is_scan).then(10).otherwise("numeric_value").alias("numeric_value")).write_parquet(
        shard
    )
    run = simulate(load_study("hematoma", [*SMALL, "privacy.enabled=false"]), tmp_path / "sites", tmp_path / "run")
    for found in (run.exact["synthetic-teaching"], run.results["held_out"]["synthetic-teaching"]):
        assert found["auroc"] is None
        assert found["mse_saved"]["estimate"] == pytest.approx(-found["mse"]["estimate"], rel=1e-3)
    assert "lack hematoma_volume before or after" in str(check_sites(study, find_sites(tmp_path / "sites")))
    with pytest.raises(ClinmmError, match=r"hematoma is not drafted from data.*Leave out --from"):
        draft_study(tmp_path / "sites", "mine", "hematoma")


@pytest.mark.slow
def test_the_commands_run_it_over_the_network(tmp_path):
    settings = [f"--set={setting}" for setting in SMALL]
    assert "mskt with" in succeed("plan", "hematoma", "--sites", 2)
    assert "Coverage" in succeed("simulate", "hematoma", "--network", "--out", tmp_path / "run", *settings)
    assert "hematoma_volume (mL)" in succeed("check", "hematoma", "--data", tmp_path / "run/synthetic-data")


@pytest.mark.slow
def test_real_bilirubin_is_covered_has_calibrated_risks_and_beats_carrying_the_last_value_forward(real_data, tmp_path):
    table = real_data / "pbcseq/pbcseq.csv"
    succeed("import", "table", table, "--subject=id", "--time=day", "--deal=3", "--out", tmp_path / "sites")
    study = Path(__file__).parent.parent / "benchmarks/pbcseq.toml"
    succeed(
        "simulate",
        study,
        "--data",
        tmp_path / "sites",
        "--out",
        tmp_path / "run",
        "--set=privacy.enabled=false",
        "--seed=0",
    )
    sites = [json.loads(path.read_text()) for path in tmp_path.glob("run/sites/*/metrics.json")]
    assert 0.92 < fmean(site["coverage"]["estimate"] for site in sites) < 0.97
    assert fmean(site["mse_saved"]["estimate"] for site in sites) > 0
    assert 0.93 < fmean(site["oe_ratio"]["estimate"] for site in sites) < 1.07
