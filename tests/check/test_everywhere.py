"""A site's mapping holds in every command that reads the site."""

import json
import shutil

import polars as pl
import pytest

from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.predict import evaluate, predict
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from clinmm_client.approval import approve
from clinmm_client.decisions import own_cohort
from tests.network.deployment import SITES, Deployment, run
from tests.support import study

STUDY = study("model.name=logistic", "training.rounds=3")
LOCAL = {"ICU_ADMISSION": "icu admit", "MEDS_DEATH": "died", "LOINC/8867-4": "pulse"}
MAPPING = """
"icu admit" = "ICU_ADMISSION"
died = "MEDS_DEATH"
pulse = { to = "heart_rate", unit = "/min", factor = 2 }
"""


@pytest.fixture
def local(sites, tmp_path):
    """The same hospitals, with codes of their own and no mapping."""
    folder = shutil.copytree(sites, tmp_path / "local")
    for path in folder.glob("*/data/*.parquet"):
        pl.read_parquet(path).with_columns(pl.col("code").replace(LOCAL)).write_parquet(path)
    return folder


@pytest.mark.slow
def test_simulate_predict_and_evaluate_give_what_standard_codes_give(sites, local, tmp_path):
    with pytest.raises(ClinmmError, match=r"(?s)ICU_ADMISSION.*clinmm check"):
        simulate(STUDY, local, out=tmp_path / "refused")
    for path in local.glob("*/data/*.parquet"):
        halved = pl.col("numeric_value") / pl.when(code="pulse").then(2).otherwise(1)
        pl.read_parquet(path).with_columns(halved.cast(pl.Float32)).write_parquet(path)
        (path.parents[1] / "mapping.toml").write_text(MAPPING)

    def outputs(data, out):
        model = simulate(STUDY, data, out=out / "run", seed=1).folder / "model"
        predict(model, data, out / "risk.csv")
        evaluate(model, data, out / "exact")
        return [(out / name).read_bytes() for name in ("run/model/model.safetensors", "risk.csv", "exact/metrics.json")]

    assert outputs(local, tmp_path / "one") == outputs(sites, tmp_path / "other")


@pytest.mark.slow
def test_a_client_drafts_accepts_and_uses_the_mapping(sites, local, tmp_path):
    deployment = Deployment(tmp_path, local)
    try:
        deployment.start("server")
        offers, *_ = map(deployment.enrol, "abc")
        study_hash = deployment.submit(approvers=())
        assert offers.refresh() is None
        check = ("clinmm-client", "check", "--home", tmp_path / "a")
        assert "--accept" in run(*check, status=1)
        report = json.loads(run(*check, "--accept", "--json"))[-1]["report"]
        assert (report["findings"], report["sites"][SITES["a"]]["mapping"]["accepted"]) == ([], len(LOCAL))
        assert approve(offers, study_hash, anyway=True).check["findings"] == []
        cohort = own_cohort(offers.home, offers.study(study_hash))
        standard = load_cohort(*find_sites(sites / SITES["a"]), STUDY)
        assert cohort.stays.equals(standard.stays)
        assert cohort.inputs.values.equal(standard.inputs.values)
    finally:
        deployment.close()
