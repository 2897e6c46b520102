"""Validating an existing score in a study with no model, and the manual's examples."""

import json

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import clinmm
from clinmm.simulate import simulate
from tests.comparators.test_studies import COMPARATORS, cohort, compared
from tests.support import succeed
from tests.test_docs import blocks, shell

GBSG = """
name = "The Rotterdam equation at GBSG"
task = { kind = "survival", labels = "status", observe = "0h", horizon = "1826d" }
model = { name = "none" }
privacy = { enabled = false }
[features]
nodes = { modality = "static", codes = ["nodes"], range = [0, 100], centre = 3, scale = 4 }
size_20_50 = { modality = "static", codes = ["medium"] }
size_over_50 = { modality = "static", codes = ["large"] }
grade_3 = { modality = "static", codes = ["poor"] }
"""


def test_a_study_with_no_model_validates_its_comparators(tmp_path):
    sites = clinmm.Sites.from_frame(cohort(), site="hospital", subject="mrn", label="died")
    chosen = compared("model.name=none", "training={}", "privacy.epsilon=20", comparators={"saps": COMPARATORS["saps"]})
    run = simulate(chosen, sites.path, tmp_path / "run", seed=0)
    results = run.results["comparators"]["saps"]
    east = cohort().filter(hospital="East").drop_nulls("saps")
    auroc = roc_auc_score(east["died"], east["saps"])
    assert results["difference"] is None
    assert results["held_out"]["East"]["auroc"]["estimate"] == pytest.approx(auroc, abs=0.03)
    assert results["pooled"]["oe_ratio"]["sites"] == 4
    assert run.exact["East"]["comparators"]["saps"]["own"]["auroc"]["estimate"] == pytest.approx(auroc)
    assert pl.read_csv(run.folder / "sites/East/predictions.csv")["risk_of_saps"].count() == len(east)
    assert "saps" in (run.folder / "figures/comparators-calibration.svg").read_text()
    assert "Stays with no score" in (run.folder / "sites/East/report.html").read_text()


@pytest.mark.slow
def test_the_rotterdam_equation_validates_at_gbsg_as_published(real_data, tmp_path):
    """A study needs two sites, so a second holds half of the patients again, under other ids."""
    size = pl.col("size")
    flags = {"medium": size.is_between(20, 50, "right"), "large": size > 50, "poor": pl.col("grade") == 3}
    gbsg = pl.read_csv(real_data / "rotterdam-gbsg" / "gbsg.csv").select(
        "pid", "nodes", "rfstime", "status", site=pl.lit("GBSG"), **{k: v.cast(int) for k, v in flags.items()}
    )
    other = gbsg.head(343).with_columns(pl.col("pid") + 10_000, pl.col("rfstime") + 1, site=pl.lit("Other"))
    pl.concat([gbsg, other]).write_csv(tmp_path / "gbsg.csv")
    (tmp_path / "study.toml").write_text(GBSG + blocks("docs/comparators.md", "toml")[1])
    roles = "--subject pid --site-by site --label status --follow-up rfstime --follow-up-unit d"
    succeed("import", "table", "gbsg.csv", *roles.split(), "--out", "sites", cwd=tmp_path)
    succeed("simulate", "study.toml", "--data", "sites", "--out", "run", cwd=tmp_path)
    released = json.loads((tmp_path / "run/results.json").read_text())["comparators"]["rotterdam"]["held_out"]["GBSG"]
    exact = json.loads((tmp_path / "run/sites/GBSG/metrics.json").read_text())["comparators"]["rotterdam"]["own"]
    published = {"c_index": 0.652, "auroc": 0.677, "oe_ratio": 1.017, "calibration_slope": 1.056}
    for found in (released, exact):
        assert {key: found[key]["estimate"] for key in published} == pytest.approx(published, abs=0.01)


@pytest.mark.slow
def test_the_manuals_example_runs_with_real_processes(tmp_path):
    (tmp_path / "make_table.py").write_text(blocks("docs/tutorial.md", "python")[0])
    steps = [line[2:] for line in "".join(blocks("docs/tutorial.md", "console")).splitlines() if line.startswith("$ ")]
    for step in steps[: next(at for at, step in enumerate(steps) if step.startswith("clinmm new")) + 1]:
        shell(step, tmp_path)
    with (tmp_path / "study.toml").open("a") as file:
        file.write(blocks("docs/comparators.md", "toml")[0])
    printed = shell(f"{blocks('docs/comparators.md', 'sh')[0].strip()} --network --set training.rounds=10", tmp_path)
    for name in ("lactate", "published", "simple"):
        assert f"The AUROC of the comparator “{name}” was" in printed
    held_out = pl.read_csv(tmp_path / "compared/sites/East/predictions.csv")
    assert roc_auc_score(held_out["label"], held_out["risk_of_simple"]) > 0.6
