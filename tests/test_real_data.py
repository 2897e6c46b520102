"""The documented commands on the PhysioNet data."""

import json
import shutil
from statistics import fmean

import polars as pl
import pytest

from tests.support import succeed

pytestmark = pytest.mark.slow


def exact(run):
    return {path.parent.name: json.loads(path.read_text()) for path in sorted(run.glob("sites/*/metrics.json"))}


@pytest.fixture(scope="module")
def units(real_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("2012") / "sites"
    succeed("import", "physionet2012", real_data / "physionet2012", "--out", out)
    return out


@pytest.mark.parametrize(("private", "least"), [("true", 0.80), ("false", 0.83)])
@pytest.mark.parametrize("model", ["kstamm", "mstgca"])
def test_icu_mortality(units, tmp_path, model, private, least):
    settings = ["--set", f"model.name={model}", "--set", f"privacy.enabled={private}", "--seed", 1]
    succeed("simulate", "icu-mortality", "--data", units, "--out", tmp_path / "run", *settings)
    sites = exact(tmp_path / "run").values()
    assert [(site["stays"], site["events"]) for site in sites] == [(1167, 153), (1656, 77), (2917, 561), (2260, 331)]
    assert fmean(site["auroc"]["estimate"] for site in sites) >= least
    released = json.loads((tmp_path / "run/results.json").read_text())["held_out"].values()
    for ours, site in zip(released, sites, strict=True):
        assert ours["auroc"]["low"] < site["auroc"]["estimate"] < ours["auroc"]["high"]
    assert "units, not separate hospitals" in (tmp_path / "run/report.html").read_text()
    succeed("predict", tmp_path / "run/model", units, "--out", tmp_path / "risk.csv")
    risks = pl.read_csv(tmp_path / "risk.csv")
    assert risks["subject_id"].n_unique() == len(risks) == 8000
    assert risks["risk"].mean() == pytest.approx(1122 / 8000, rel=0.2)
    assert risks["risk_sd"].min() > 0


def test_icu_mortality_over_the_network_gives_the_same_model(units, tmp_path):
    for name, options in (("here", []), ("there", ["--network"])):
        settings = ["--set", "training.rounds=10", "--seed", 3, *options]
        succeed("simulate", "icu-mortality", "--data", units, "--out", tmp_path / name, *settings)
    here, there = ((tmp_path / name / "model/model.safetensors").read_bytes() for name in ("here", "there"))
    assert here == there


def test_a_check_of_the_2012_data_raises_no_alarm(units):
    assert json.loads(succeed("check", "icu-mortality", "--data", units, "--json"))["findings"] == []
    assert not list(units.glob("*/mapping.toml"))


@pytest.fixture(scope="module")
def hospitals(real_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("2019") / "sites"
    return out, succeed("import", "physionet2019", real_data / "physionet2019", "--out", out)


def test_a_check_finds_the_calcium_of_hospital_b_and_its_remedy_works(hospitals, tmp_path):
    (finding,) = json.loads(succeed("check", "sepsis", "--data", hospitals[0], "--json"))["findings"]
    assert [finding[key] for key in ("site", "topic", "feature")] == ["hospital-b", "likely unit mismatch", "calcium"]
    assert "(19%)" in finding["text"]
    site = shutil.copytree(hospitals[0] / "hospital-b", tmp_path / "b")
    (site / "mapping.toml").write_text(finding["line"])
    report = json.loads(succeed("check", "sepsis", "--data", site, "--json"))
    assert report["findings"] == []
    assert report["sites"]["b"]["features"]["calcium"]["implausible"] < 10


def test_sepsis(hospitals, tmp_path):
    data, printed = hospitals
    counts = [line.split()[:3] for line in printed.splitlines() if line.startswith("hospital")]
    assert counts == [["hospital-a", "15,252", "1,334"], ["hospital-b", "15,000", "860"]]
    succeed("simulate", "sepsis", "--data", data, "--out", tmp_path / "run", "--seed", 1)
    sites = exact(tmp_path / "run")
    assert [site["stays"] + sum(site["excluded"].values()) for site in sites.values()] == [15252, 15000]
    assert all(0.55 < site["auroc"]["estimate"] < 0.85 for site in sites.values())  # Higher would mean a leak.
    assert sites["hospital-b"]["impossible_values"]["calcium"] > 1000
