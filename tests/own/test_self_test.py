"""The self-test passes sound encoders, and names the mistake in each unsound one."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from clinmm.models.encoder import ALONE, Encoder
from clinmm.models.network import Network
from clinmm.models.self_test import first_problem, require_self_test
from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import parse_study, study_text
from tests.support import EVERY_MODALITY, MODELS, study


class Trial(Encoder):
    """Each case gives it another `body`, and perhaps an `extra` layer."""

    width, extra = 16, nn.Identity

    def __init__(self, layout, options):
        super().__init__()
        self.read, self.other = nn.Linear(layout.measured, 16), type(self).extra()

    def trunk(self, inputs, mode=ALONE):
        return self.body(inputs.values, mode)

    def body(self, x, mode):
        return self.read(x).tanh().mean(1)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes a package's metadata where Python finds it. It offers `Trial`."""
    monkeypatch.setitem(sys.modules, "trials", sys.modules[__name__])
    monkeypatch.setattr("clinmm.models.plugins._imported", {})

    def install(package="trials", version="1.0", target="trials:Trial"):
        (folder := tmp_path / f"{package}-{version}" / f"{package}-{version}.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
        (folder / "entry_points.txt").write_text(f"[clinmm.encoders]\ntrial = {target}\n")
        monkeypatch.syspath_prepend(folder.parent)

    return install


def sound(self, x):
    return self.read(x).tanh().mean(1)


def centred(h):
    return h - h.mean(0)


def remembers(self, x, mode):
    self.latest = x
    return sound(self, x)


def mixes_only_gradients(self, x, mode):
    mean = (h := sound(self, x)).mean(0)
    return h + (mean - mean.detach())


MISTAKES = {
    "a mean over the batch": (lambda self, x, mode: centred(sound(self, x)), "depends on the other stays"),
    "only in training": (
        lambda self, x, mode: centred(sound(self, x)) if mode.keep else sound(self, x),
        "depends on the other stays",
    ),
    "only beside NaN": (lambda self, x, mode: sound(self, x) + 0 * x.sum(), "depends on the other stays"),
    "the size of the batch": (lambda self, x, mode: sound(self, x) / len(x), "depends on the other stays"),
    "a trace of a neighbour": (lambda self, x, mode: sound(self, x + 1e-5 * x.nan_to_num().tanh().roll(1, 0)), "round"),
    "only gradients mix": (mixes_only_gradients, "depends on the other stays"),
    "a weight outside its layer": (
        lambda self, x, mode: sound(self, x) + 0.05 * F.linear(x[:, 0], self.read.weight),
        "gradient of encoder.read.weight differs",
    ),
    "around the layer's call": (lambda self, x, mode: self.read.forward(x).mean(1), "gradient of encoder.read"),
    "in place": (lambda self, x, mode: self.read(x).relu_().mean(1), "in place"),
    "time folded into the batch": (
        lambda self, x, mode: self.read(x.flatten(0, 1)).view(len(x), -1, 16).mean(1),
        "one row for each patient",
    ),
    "torch's dropout": (lambda self, x, mode: F.dropout(sound(self, x)), "two different results"),
    "state": (remembers, "changes encoder.latest"),
    "another width": (lambda self, x, mode: sound(self, x)[:, :8], r"shape \[3, 8\]"),
    "an empty record": (lambda self, x, mode: sound(self, x / x.norm(dim=(1, 2), keepdim=True)), "empty record"),
    "an empty batch": (lambda self, x, mode: sound(self, x).view(len(x), -1), r"RuntimeError: cannot reshape"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_caught_and_named(install, monkeypatch, mistake):
    install()
    body, cause = MISTAKES[mistake]
    monkeypatch.setattr(Trial, "body", body)
    with pytest.raises(ClinmmError, match=f"trial of trials==1.0 failed the sensitivity self-test.*{cause}"):
        require_self_test(study("model.name=trial"))


@pytest.mark.parametrize(
    "layer", [lambda: nn.GRU(2, 2), lambda: nn.BatchNorm1d(2, affine=False), lambda: nn.ParameterList([torch.ones(1)])]
)
def test_a_layer_that_cannot_be_clipped_is_named(install, monkeypatch, layer):
    install()
    monkeypatch.setattr(Trial, "extra", layer)
    with pytest.raises(ClinmmError, match=r"The layer encoder\.other .* cannot be clipped"):
        require_self_test(study("model.name=trial", "privacy.enabled=false"))


def test_a_random_constant_and_a_forward_of_its_own_are_refused(install, monkeypatch):
    def with_constant():
        (layer := nn.Identity()).register_buffer("scale", torch.rand(16))
        return layer

    install()
    monkeypatch.setattr(Trial, "extra", with_constant)
    monkeypatch.setattr(Trial, "body", lambda self, x, mode: sound(self, x) * self.other.scale)
    assert "Two copies" in first_problem(study("model.name=trial"))
    monkeypatch.setattr(Trial, "forward", Trial.trunk)
    assert "Define trunk" in first_problem(study("model.name=trial"))


def test_sound_encoders_pass_and_the_patients_graph_does_not(install):
    install()
    assert first_problem(study("model.name=trial")) is None
    assert first_problem(study(*MODELS["logistic"])) is None  # It has no weights.
    assert first_problem(study(*MODELS["timegraph"], *EVERY_MODALITY)) is None
    narrow = 'features.third={modality = "labs", codes = ["C"], range = [0, 9], centre = 1, scale = 1}'
    settings = (*EVERY_MODALITY, narrow, "model.without=[vitals,scales]", "model.steps=3")
    assert first_problem(study(*MODELS["timegraph"], *settings)) is None
    assert "links_patients" in first_problem(study(*MODELS["mstgca-patients"]))


def test_a_study_pins_the_package_and_is_refused_beside_another_version(install):
    install()
    text = study_text(first := study("model.name=trial"))
    assert 'package = "trials==1.0"' in text
    Network(first)
    install(version="2.0")
    with pytest.raises(ClinmmError, match=r"package trials 1\.0, but 2\.0 is installed"):
        Network(parse_study(text, "study"))
    with pytest.raises(ClinmmError, match="Restart"):
        Network(study("model.name=trial"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["name=trail"], "one of logistic, .*, trial"),
        (["name=trial"], "others==1.0 and trials==1.0 each offer trial"),
        (["name=trials:Trial"], "should be one of"),
        (["name=trials:Trial", "package=trials==1.0"], "should match"),
        (["name=getcwd", "package=os==1.0"], "not installed here"),
        (["name=another", "package=trials==1.0"], "does not offer it"),
        (["name=trial", "package=trials"], "an exact version"),
        (["name=trial", "package=others==1.0"], "could not be built .ModuleNotFoundError: No module named 'absent'"),
        (["name=kstamm", "package=trials==1.0"], "built in"),
    ],
)
def test_a_study_reaches_only_what_a_package_offers(install, settings, cause):
    install()
    install("others", target="absent:Trial")
    with pytest.raises(ClinmmError, match=cause):
        Network(study(*(f"model.{setting}" for setting in settings)))
