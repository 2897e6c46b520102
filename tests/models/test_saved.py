import hashlib
import json

import torch

from clinmm.evaluation.results import Results
from clinmm.models.random_inputs import random_network
from clinmm.models.saved import STUDY, load_model, weights_hash, write_model
from clinmm.report.card import save_model
from clinmm.runtime.toml_writer import toml_text
from clinmm_server.results import write_results
from tests.support import TASKS, federation, study


def test_a_trajectory_model_of_the_first_format_opens_with_its_own_risks_and_a_needless_switch(tmp_path):
    chosen = study(*TASKS["trajectory"], "task.trajectory.calibrated=false")
    weights = random_network(chosen).weights().numpy()
    write_model(tmp_path, chosen, weights, {"synthetic": True, "trained_at": ["a"]}, [])
    content = chosen.model_dump(exclude_none=True, exclude={"task": {"trajectory": {"calibrated"}}})
    content["model"]["without"] = ["hypergraph"]
    (tmp_path / STUDY).write_text(text := toml_text(content))
    manifest = json.loads((tmp_path / "model.json").read_text()) | {"format": 1}
    manifest["sha256"][STUDY] = hashlib.sha256(text.encode()).hexdigest()
    (tmp_path / "model.json").write_text(json.dumps(manifest))

    saved = load_model(tmp_path)
    assert (saved.hash, saved.seen_at) == (weights_hash(weights), ["a"])
    forecast, outputs = saved.network.head.forecast, torch.linspace(-0.5, 0.5, 18).view(2, 9)
    assert torch.equal(forecast.risk(outputs), forecast.scheduled_risk(outputs))


def test_a_model_names_the_sites_that_trained_it_and_remembers_those_that_only_counted(tmp_path):
    chosen = study("model.name=logistic", "training.rounds=2", "evaluation.folds=2", "privacy.enabled=false")
    coordinator = federation(tmp_path, chosen, (30, 30, 30, 30, 30)).run()
    results = write_results(tmp_path, coordinator, seeded=True)
    results["trainings"][-1]["rounds_missed"] = {"b": 1, "c": 2, "d": 2}
    results["sites"]["d"]["classes"] = None
    save_model(tmp_path / "first", chosen, coordinator.model, Results(**results))
    first = load_model(tmp_path / "first")
    assert (first.trained_at, first.seen_at) == (list("abe"), list("abce"))
    assert "Trained at: a, b, e. No update came from c, whose counts" in (tmp_path / "first/card.txt").read_text()

    results["trainings"][-1]["sites"] = ["x"]
    results["sites"]["x"] = results["sites"]["a"]
    results["held_out"]["x"] = results["held_out"]["a"]
    save_model(tmp_path / "second", chosen, coordinator.model, Results(**results), first)
    second = load_model(tmp_path / "second")
    assert (second.trained_at, second.seen_at) == (list("xabe"), list("xabce"))
    assert (
        "Trained at: x. It began from a model that was trained at a, b, e."
        in (tmp_path / "second/card.txt").read_text()
    )
