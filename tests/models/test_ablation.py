import tomllib

import pytest
import torch

from clinmm.models.random_inputs import random_inputs_for, random_network
from clinmm.runtime.errors import ClinmmError
from clinmm.study.encoders import ENCODERS
from clinmm.study.file import built_in_studies, check_without, load_study, parse_study, study_text
from clinmm.tasks.binary.config import Config

TEXTS = built_in_studies()


def checked(text, *settings):
    study = parse_study(text, "mine.toml", settings)
    check_without(study, tomllib.loads(text), "mine.toml")
    return study


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("demo", ["name=kstamm", "without=[graph,labs,nodes]"], "graph, nodes, which .* cross_modal, temporal_att"),
        ("demo", ["name=logistic", "without=cross_modal"], "logistic has no parts"),
        ("demo", ["name=mskt", "without=non_stationary"], "names non_stationary"),
        ("demo", ["without=notes"], "names notes, .* inputs are vitals, labs"),
        ("hematoma", ["without=knowledge"], "names knowledge, .* non_stationary"),
    ],
)
def test_a_part_or_an_input_that_is_not_there_is_refused(name, settings, message):
    with pytest.raises(ClinmmError, match=message):
        checked(TEXTS[name], *(f"model.{setting}" for setting in settings))


@pytest.mark.parametrize(
    ("name", "without"),
    [("hematoma", "non_stationary"), ("next-visit", "graph"), ("pneumonia", "[notes,images,knowledge]")],
)
def test_a_part_of_the_head_or_an_input_is_taken_also_once_the_study_is_written_out(name, without):
    study = checked(TEXTS[name], "model.name=logistic", f"model.without={without}")
    assert checked(study_text(study)) == study


def test_a_study_is_checked_as_it_is_loaded():
    assert load_study("demo", ["knowledge.concepts=5", "model.without=knowledge"]).knowledge is None
    with pytest.raises(ClinmmError, match="names knowledge"):
        load_study("demo", ["model.without=knowledge"])


def test_a_part_is_known_once_a_tasks_head_declares_it(monkeypatch):
    with pytest.raises(ClinmmError, match=r"'prior', but should be one of .*cross_modal.*non_stationary"):
        load_study("demo", ["model.without=prior"])
    monkeypatch.setattr(Config, "head_parts", ("prior",))
    assert load_study("demo", ["model.without=prior"]).model.without == ["prior"]


@pytest.mark.parametrize("name", [name for name, entry in ENCODERS.items() if not entry.method])
def test_an_encoders_parts_are_those_that_change_it(name):
    def result(without):
        text = TEXTS["next-visit" if name == "dhg4dp" else "demo"]
        study = parse_study(text, "", [f"model.name={name}", "model.steps=3", f"model.without=[{without}]"])
        with torch.no_grad():
            return random_network(study).encoder(random_inputs_for(study, 2, torch.Generator().manual_seed(0)))

    own, every = ENCODERS[name].parts, {part for entry in ENCODERS.values() for part in entry.parts}
    whole = result("")
    assert torch.equal(result(",".join(every - {*own, "edges"})), whole)
    assert [part for part in own if torch.equal(result(part), whole)] == []
