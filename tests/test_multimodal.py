"""The built-in studies with notes and images, on their synthetic hospitals."""

import json
from statistics import fmean

import numpy as np
import polars as pl
import pytest
import torch

from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.data.synthetic import write_synthetic_sites
from clinmm.methods.dp_sgd.optimiser import Lasso, take_step
from clinmm.models.network import Network
from clinmm.models.start import starting_weights
from clinmm.planning.plan import make_plan
from clinmm.privacy.randomness import Randomness
from clinmm.simulate import simulate
from clinmm.study.file import load_study
from clinmm_client.decisions import _what_is_read
from tests.pretrained.tiny import write_bert, write_densenet
from tests.support import EVERY_MODALITY, MODELS, OpenSite, clinmm, random_inputs, study

LACKING = {
    "pneumonia": {"community": ["notes"], "general": [], "rural": ["images"], "teaching": []},
    "rehabilitation": {"community": [], "general": ["images"], "specialist": ["notes"], "teaching": []},
}


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hospitals")
    for name in LACKING:
        write_synthetic_sites(folder / name, load_study(name, ["synthetic.patients=100"]).synthetic)
    return folder


@pytest.mark.parametrize("name", LACKING)
def test_some_sites_lack_a_modality(hospitals, name):
    chosen = load_study(name).model_copy(update={"knowledge": None})
    inputs = {site.name: load_cohort(site, chosen).inputs for site in find_sites(hospitals / name)}
    lacking = {
        site.removeprefix("synthetic-"): [each for each in ("notes", "images") if not getattr(own, each).any()]
        for site, own in inputs.items()
    }
    assert lacking == LACKING[name]


def test_in_rehabilitation_one_stratum_and_then_compatible_actions_follow_the_prediction(hospitals):
    events = pl.concat(shard for site in find_sites(hospitals / "rehabilitation") for shard in site.shards())
    later = events.filter(
        pl.col("time") > (pl.col("time").filter(code="REHABILITATION_ADMISSION").first() + pl.duration(days=84))
    )
    plans = later.sort("time").group_by("subject_id").agg("code")["code"].to_list()
    assert len(plans) == events["subject_id"].n_unique()
    assert {plan[0] for plan in plans} == {f"RISK//{each}" for each in ("low", "moderate", "high", "critical")}
    for _, *actions in plans:
        assert all(action.startswith("ACTION//") for action in actions)
        assert sum(action.endswith("monitoring") for action in actions) == 1
        assert sum(action.endswith(("bed_rest", "physiotherapy", "reintegration")) for action in actions) <= 1
    assert len(set(map(tuple, plans))) > 50


@pytest.mark.parametrize("model", ["kstamm", "mstgca-prototypes"])
def test_a_paper_size_encoder_learns_from_clipped_gradients(model):
    settings = ["model.size=paper", "model.steps=2", "model.direct=false", "training.sampling_rate=1"]
    chosen = study(*MODELS[model], *EVERY_MODALITY, *settings, "training.rounds=6", "privacy.epsilon=100")
    inputs, labels = random_inputs(chosen, 20)
    site, state = OpenSite(make_plan(chosen, "ab"), inputs, labels), {"weights": starting_weights(chosen, 0.3, 0)}

    def loss():
        network = Network(chosen)
        network.set_weights(torch.tensor(state["weights"]))
        return network.losses(inputs, labels).mean().item()

    before = loss()
    for number in range(6):
        update = site.update(state["weights"], 20.0, Randomness.seeded(number, ""))
        take_step(state, update, number, chosen.training, Lasso(np.arange(0), 0.0, np.zeros(0, np.float32)))
    assert loss() < 0.8 * before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "measure", "least"), [("pneumonia", "auroc", 0.75), ("rehabilitation", "kappa", 0.15)]
)
def test_the_study_learns_under_default_privacy(tmp_path, name, measure, least):
    run = simulate(load_study(name, ["synthetic.patients=600", "evaluation.folds=2"]), out=tmp_path / "run", seed=0)
    assert max(run.results["privacy"]["spent"].values()) <= 8
    assert fmean(site[measure]["estimate"] for site in run.exact.values()) > least


@pytest.mark.slow
def test_real_clients_and_predict_use_encoders_from_folders(small_knowledge, tmp_path):
    sites = tmp_path / "sites"
    write_synthetic_sites(sites, load_study("pneumonia", ["synthetic.patients=50", "synthetic.sites=2"]).synthetic)
    settings = [
        f"notes.encoder={write_bert(tmp_path / 'bert')}",
        f"images.encoder={write_densenet(tmp_path / 'densenet')}",
        "images.pixels=32",
        f"knowledge.sha256='{small_knowledge.sha256}'",
        "training.rounds=2",
    ]
    options = [part for setting in settings for part in ("--set", setting)]
    done = clinmm("simulate", "pneumonia", "--data", sites, "--out", tmp_path / "run", "--network", *options)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "run/results.json").read_text())["study"]["images"]["width"] == 1024
    done = clinmm("predict", tmp_path / "run", sites, "--out", tmp_path / "risk.csv")
    assert "Embedding" not in done.stderr
    assert pl.read_csv(tmp_path / "risk.csv")["risk"].n_unique() > 120  # Of 125. At six digits, two may coincide.


def test_a_site_is_shown_the_codes_that_concepts_read():
    read = _what_is_read(load_study("pneumonia", ['knowledge.codes=["ICD10CM/*"]']))
    assert read["concepts (from ICD10CM/*)"] == ["ICD10CM/*"]
