import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import built_in_studies, draft_text, load_study, study_text
from clinmm.study.roster import FrozenStudy, Member
from clinmm.study.schema import Study

TASK = 'name = "mine"\n[task]\nindex = "IN"\nobserve = "2d"\noutcome = "OUT"\n'


@pytest.fixture
def load(tmp_path):
    def load(text, *settings):
        (tmp_path / "study.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_study(tmp_path / "study.toml", settings)

    return load


def test_the_defaults_are_private(load):
    study = load(TASK)
    assert (study.privacy.enabled, study.privacy.epsilon, study.aggregation.secure) == (True, 3, True)


@pytest.mark.parametrize("name", built_in_studies())
def test_a_draft_and_a_saved_study_mean_the_same_as_their_source(load, name):
    draft = draft_text(name)
    uncommented = re.sub(r"(?m)^# (\w+ = (?!\.\.\.))", r"\1", draft)
    assert uncommented != draft
    assert load(draft) == load(uncommented) == load(study_text(load_study(name))) == load_study(name)


@pytest.mark.parametrize("name", built_in_studies())
def test_a_stored_study_may_hold_null_for_the_keys_of_other_kinds(name):
    stored = load_study(name).model_dump(mode="json")
    stored["task"] = (
        dict.fromkeys(["classes", "plan", "visits", "phenotypes", "quantity", "trajectory"]) | stored["task"]
    )
    assert Study.model_validate(stored) == load_study(name)


def test_a_file_saved_on_windows_reads_the_same(load):
    assert load(b"\xef\xbb\xbf" + TASK.replace("\n", "\r\n").encode()) == load(TASK)


def test_what_a_study_says_about_itself_stays_text_and_survives_saving(load):
    study = load(TASK + '[about]\npurpose = """Two\nlines"""', "about.ethics=2024.10")
    assert study.about.stated() == {
        "Purpose": "Two\nlines",
        "Investigator": "Not stated",
        "Ethics reference": "2024.10",
    }
    assert load(study_text(study)) == study != load(TASK)


def test_settings_override_the_file(load):
    study = load(TASK, "model.name=mstgca", "privacy.epsilon=.5", "privacy.delta = 1e-6", "task.observe=12h", "name=7b")
    assert (study.model.graph, study.privacy.epsilon, study.privacy.delta) == ("prototypes", 0.5, 1e-6)
    assert (study.task.observe, study.name) == ("12h", "7b")
    assert load(TASK, "model.name=mstgca", "privacy.enabled=False").model.graph == "patients"


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (TASK + "[privacy]\nepsilom = 3", [], r"study.toml: unknown key privacy.epsilom. Did you mean epsilon\?"),
        (TASK + "epsilon = 3", [], r"unknown key task.epsilon. Did you mean privacy.epsilon\?"),
        (TASK + "seed = 3", [], "unknown key task.seed"),
        (TASK, ["privcy.epsilon=3"], r"--set: unknown key privcy. Did you mean privacy\?"),
        (TASK, ["privacy.sampling_rate=1"], r"Did you mean training.sampling_rate\?"),
        (TASK, ["model.horizon=1d"], r"Did you mean task.horizon\?"),
        (TASK, ["evaluation.classes=2"], r"Did you mean task.classes\?"),
        (TASK, ["task.horizn=1d"], r"--set: unknown key task.horizn. Did you mean horizon\?"),
        (TASK, ["task.kind=binry"], "kind is 'binry', but should be one of binary, multiclass"),
        (TASK, ["task.kind=[1]"], "should be one of binary"),
        (TASK, ["task=binary"], "task is a table"),
        (TASK, ["task.quantity.centre=1"], 'unknown key task.quantity. It needs kind = "regression"'),
        (TASK, ["privacy.epsilon=0"], "--set: privacy.epsilon is 0, but should be greater than 0"),
        (TASK, ["privacy.epsilon=nan"], "finite"),
        (TASK, ["privacy.epsilon=true"], "valid number"),
        (TASK, ["privacy.epsilon=0,5"], "valid number"),
        (TASK, ["privacy.evaluation_share=0.1"], "0.2"),
        (TASK, ["privacy=off"], "privacy is a table"),
        (TASK, ["model.name=gpt"], "one of logistic, glm, kstamm"),
        (TASK, ["model.graph=patients"], "only to"),
        (TASK, ["task.horizon=soon"], '"30d", or "discharge"'),
        (TASK, ["features=ward"], "built-in dictionary: .*icu"),
        (TASK, ["privacy.noise=shared", "training.strategy=fedavg"], "one local step"),
        (TASK, ["epsilon"], "KEY=VALUE"),
        (TASK, ["name.first=x"], "not a table"),
        (TASK[:-8], [], "not valid TOML"),
        (TASK + "horizon\xa0= '30d'", [], r"in .horizon.xa0= .*no-break"),
        (TASK + "horizon = \u201c30d\u201d", [], 'Use "straight quotes"'),
        (TASK + "[task]", [], "only once"),
        (TASK + 'discharge = "ADT\\OUT"', [], "single quotes"),
        (TASK + '[privacy]\nepsilon = "3"', [], "valid number, with no quotes"),
        ("a = " + "[" * 5000, [], "nested too deeply"),
        (TASK.encode("utf-16"), [], "not UTF-8"),
        ("", [], "name is missing.*\n.*task is missing"),
        (TASK + '[features.x]\nmodality = "labs"\ncodes = ["X"]', [], "features.x: a number needs all of range"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(load, text, settings, message):
    with pytest.raises(ClinmmError, match=message):
        load(text, *settings)


@given(st.sampled_from(["name", "features", "task.observe", "model", "model.steps", "privacy.delta", "a.b"]), st.text())
def test_any_setting_gives_a_study_or_a_message(key, value):
    try:
        outcome = load_study("demo", [f"{key}={value}"]).name
    except ClinmmError as error:
        outcome = str(error)
    assert outcome


def test_the_hash_covers_every_value_and_key_but_not_the_spelling(load):
    def hashed(study, *keys):
        roster = [Member(name=name, origin="hospital", signing_key=key * 64) for name, key in keys or ("a1", "b2")]
        frozen = FrozenStudy(study=study, roster=roster, submission="", model_hash=None)
        return FrozenStudy.parse(frozen.model_dump_json()).hash

    original = hashed(load(TASK))
    assert hashed(load(TASK + "[privacy] # why not\nepsilon = 3"), "b2", "a1") == original
    assert hashed(load(TASK, "privacy.epsilon=3.01")) != original
    assert hashed(load(TASK), "a1", "b3") != original


def test_a_study_may_not_fill_a_sites_memory():
    with pytest.raises(ClinmmError, match="the limit is 250,000"):
        load_study("rehabilitation", ["model.steps=256", "notes.width=4096"])
