"""Subgroups by sex and age."""

import numpy as np
import pytest
import torch

from clinmm.evaluation.queries import evaluation_queries
from clinmm.evaluation.subgroups import subgroups_of
from clinmm.planning.plan import make_plan
from clinmm.runtime.errors import ClinmmError
from clinmm.study.features import names
from tests.support import EVERY_MODALITY, random_inputs, study

STUDY = study()
AGE = names(STUDY.features, "static").index("age")


def test_subgroups_split_at_the_ages_given():
    chosen = study("evaluation.ages=[80, 50]")
    inputs, age = random_inputs(chosen, 6)[0], chosen.features["age"]
    inputs.static[:, AGE] = (torch.tensor([49.9, 50, 79.9, 80, 200, 60]) - age.centre) / age.scale
    inputs.known[:, AGE] = torch.arange(6) < 5
    groups = {group.title: group.holds(inputs) for group in subgroups_of(chosen)}
    assert list(groups) == ["Male", "Female or unknown", "Under 50", "50 to 79", "80 and over"]
    assert np.array_equal(groups["Male"], ~groups["Female or unknown"])
    assert [np.flatnonzero(rows).tolist() for rows in groups.values()][2:] == [[0], [1, 2], [3, 4]]


def test_released_subgroups_are_opt_in_and_training_pays_for_them():
    assert "subgroups" not in [query.name for query in evaluation_queries(STUDY)]
    plain, split = (make_plan(each, "abcd") for each in (STUDY, study("evaluation.subgroups=true")))
    assert sum(query.share for query in split.queries.values()) == pytest.approx(1)
    assert split.queries["training"].sigma > 1.05 * plain.queries["training"].sigma
    assert 7.9 < split.spent("a", {name: query.runs for name, query in split.queries.items()}) <= 8
    with pytest.raises(ClinmmError, match="needs a static feature called age"):
        make_plan(study(*EVERY_MODALITY, "evaluation.subgroups=true"), "abcd")
