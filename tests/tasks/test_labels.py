"""The labels of a regression and of phenotypes."""

from dataclasses import fields

import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clinmm.data.codes import Patterns
from clinmm.data.site import load_cohort, outcome_problem
from clinmm.data.store import find_sites, write_sites
from clinmm.data.task_labels import labels_of
from clinmm.runtime.errors import ClinmmError
from clinmm.study.features import Feature
from clinmm.study.file import load_study
from clinmm.tasks.multilabel.config import Phenotypes
from tests.support import event_table

IN, OUT, DEATH, KIDNEY, SEPSIS = "ICU_ADMISSION", "HOSPITAL_DISCHARGE", "MEDS_DEATH", "ICD10CM/N179", "ICD9CM/0389"
PHENOTYPES = f'task.phenotypes.groups={{sepsis = ["ICD9CM/038*"], kidney = ["{KIDNEY}"]}}'


def labels(name, rows, *settings):
    stays = labels_of(load_study(name, settings)).found(event_table(*((1, *row) for row in rows)))
    return stays.filter(pl.col("excluded").is_null())["label"].to_list()


def cohort_of(folder, study, rows):
    write_sites(folder, [("a", event_table(*rows))], "synthetic", "test")
    return load_cohort(find_sites(folder)[0], study)


@pytest.mark.parametrize(
    ("rows", "settings", "days"),
    [
        ([(120, OUT)], [], [3]),
        ([(96, DEATH), (120, OUT)], [], [2]),
        ([(120, OUT), (900, DEATH)], [], [3]),
        ([(24, OUT)], [], []),
        ([], [], [None]),
        ([(24 * 400, OUT)], [], [None]),
        ([(72, OUT), (72, IN), (240, OUT)], [], [1, 5]),
        ([(60, "OFF"), (120, OUT)], ["task.outcome=OFF"], [0.5]),
        ([(120, OUT), (200, "OFF")], ["task.outcome=OFF"], [3]),
        ([(120, OUT)], ["task.outcome=OFF", "task.horizon=30d"], [None]),
        ([(120, OUT)], ["task.outcome=OFF", "task.horizon=30d", "task.data_until=2021-01-01"], [30]),
        ([(120, OUT)], ["task.horizon=30d", "task.data_until=2020-01-20"], [None]),
        ([(120, OUT)], ["task.quantity.unit=h"], [72]),
    ],
)
def test_the_time_left_runs_to_the_outcome_death_or_the_horizon(rows, settings, days):
    assert labels("length-of-stay", [(0, IN), *rows], *settings) == pytest.approx(days)


def test_values_in_another_unit_are_refused(tmp_path):
    study = load_study("length-of-stay", ["task.quantity.unit=h"])
    rows = [row for who in range(4) for row in ((who, 0, IN), (who, None, "GENDER//M"), (who, 200 + who, OUT))]
    assert "4 of its 4 stays have a value outside 0.5 to 60" in outcome_problem(cohort_of(tmp_path, study, rows), study)


@pytest.mark.parametrize(
    ("rows", "settings", "wanted"),
    [
        ([(0, KIDNEY), (99, OUT)], [], [[True, False]]),
        ([(99, SEPSIS), (99, OUT)], [], [[False, True]]),
        ([(-1, KIDNEY), (None, KIDNEY), (5, "ICD10CM/Z00"), (99, OUT), (100, SEPSIS)], [], [[False, False]]),
        ([(90, DEATH), (99, SEPSIS), (99, OUT)], [], [[False, True]]),
        ([(99, OUT)], [], [None]),
        ([(99, OUT)], ["task.phenotypes.coded=[]"], [[False, False]]),
        ([(5, KIDNEY)], [], [None]),
        ([(5, KIDNEY), (99, OUT), (200, IN), (210, SEPSIS), (299, OUT)], [], [[True, False], [False, True]]),
        ([(5, KIDNEY), (99, SEPSIS), (99, OUT)], ["task.horizon=2d", f"task.followed_until={OUT}"], [[True, False]]),
    ],
)
def test_a_phenotype_is_a_code_from_the_index_event_to_the_horizon(rows, settings, wanted):
    assert labels("phenotypes", [(0, IN), *rows], PHENOTYPES, *settings) == wanted


def test_nothing_that_means_a_phenotype_reaches_the_inputs(tmp_path, small_knowledge):
    """Not by a feature, a concept, an earlier stay, or a local code that is mapped to more than the diagnosis."""
    features = {"twin": "SNOMED/1", "wide": "ICD10CM/*", "spelled": "icd-10/N17.9", "other": "ICD9CM/428*"}
    settings = [f'{name} = {{modality = "codes", codes = ["{code}"]}}' for name, code in features.items()]
    groups = 'task.phenotypes.groups={kidney = ["ICD10CM/N17*"], all = ["ICD10CM/*"]}'
    study = load_study("phenotypes", [groups, f"features={{{', '.join(settings)}}}"])
    study = study.model_copy(update={"knowledge": small_knowledge})
    assert "wide" not in study.features
    rows = [(who, *row) for who in (1, 2) for row in ((0, IN), (1, "ICD9CM/4280"))] + [(1, 99, "END"), (2, 99, OUT)]
    rows += [(1, -500, KIDNEY), (1, 2, KIDNEY), (1, 2, "ICD10CM/I509"), (1, 3, "AKI")]
    folder = cohort_of(tmp_path, study, rows).folder
    (folder.path / "mapping.toml").write_text(f'AKI = ["SNOMED/1", "{KIDNEY}"]\nEND = ["{OUT}", "{KIDNEY}"]\n')
    cohort = load_cohort(folder, study)
    assert cohort.labels.tolist() == [[1, 1], [0, 0]]
    assert cohort.inputs.codes.any()
    for field in fields(cohort.inputs)[1:]:
        assert torch.equal(getattr(cohort.inputs[:1], field.name), getattr(cohort.inputs[1:], field.name)), field.name


CODES = st.lists(st.sampled_from(["A", "B", "//"]), min_size=1, max_size=4).map("".join)
PATTERNS = st.builds(str.__add__, CODES, st.sampled_from(["", "*"]))


@given(PATTERNS, PATTERNS, CODES)
def test_a_feature_that_can_match_a_phenotypes_code_is_left_out(of_label, of_feature, more):
    features = {"x": Feature(modality="codes", codes=[of_feature])}
    kept = Phenotypes(groups={"a": [of_label], "b": ["Z"]}).without_leaks(features)
    both = Patterns([(of_label, "label"), (of_feature, "feature")])
    tried = [pattern.removesuffix("*") + end for pattern in (of_label, of_feature) for end in ("", more, f"//{more}")]
    assert bool(kept) != any(len(both.find(code)) == 2 for code in tried)


@pytest.mark.parametrize("name", ["length-of-stay", "phenotypes"])
@pytest.mark.parametrize("rows", [[(1, None, "x")], [(1, 0, IN)], [(1, 0, IN), (1, 1, OUT)]])
def test_a_site_with_no_labelled_stay_loads(tmp_path, name, rows):
    study = load_study(name)
    cohort = cohort_of(tmp_path, study, rows).labelled()
    assert cohort.labels.shape == ((0, 9) if study.task.hidden_codes else (0,))
    assert outcome_problem(cohort, study)


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("demo", "task.kind=regression", "task.quantity is missing"),
        ("phenotypes", "task.kind=binary", 'task.phenotypes. It needs kind = "multilabel"'),
        ("phenotypes", "task.outcome=X", "give index, and no outcome"),
        ("phenotypes", 'task.phenotypes.groups.all=["*"]', "every one shares a code with a phenotype"),
        ("length-of-stay", "task.quantity.unit=days", 'quantity.unit of "h", "d" or "a"'),
        ("length-of-stay", "task.quantity.range=[0, 30]", "needs a range above zero"),
        ("length-of-stay", "task.quantity.centre=70", "with centre inside it"),
    ],
)
def test_a_task_that_does_not_fit_together_says_why(name, setting, message):
    with pytest.raises(ClinmmError, match=message):
        load_study(name, [setting])
