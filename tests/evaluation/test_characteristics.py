"""Site characteristics and subgroups, from the tensors to what the report says."""

import numpy as np
import pytest
import torch

from clinmm.evaluation.characteristics import characteristic_cells, characteristics
from clinmm.evaluation.queries import evaluation_queries
from clinmm.evaluation.subgroups import subgroups_of
from clinmm.planning.plan import make_plan
from clinmm.report.differences import differences
from clinmm.report.page import Items
from clinmm.runtime.errors import ClinmmError
from clinmm.study.features import MEASURED, names
from tests.support import EVERY_MODALITY, random_inputs, study

STUDY = study()
LACTATE, AGE = names(STUDY.features, *MEASURED).index("lactate"), names(STUDY.features, "static").index("age")


def test_without_noise_the_shares_are_those_of_the_patients():
    inputs, _ = random_inputs(STUDY, 500)
    inputs.seen[:200, :, LACTATE] = False
    found = characteristics(STUDY, {"a": characteristic_cells(STUDY, inputs).sum(0)}, {"a": 0})
    measured, known = inputs.seen[..., LACTATE].any(1), inputs.known[:, AGE]
    expected = measured, inputs.summaries[measured, LACTATE, 0] > 0, known, inputs.static[known, AGE] > 0
    ours = [getattr(found[name], part)["a"].estimate for name in ("lactate", "age") for part in ("recorded", "above")]
    assert ours == pytest.approx([each.float().mean().item() for each in expected], abs=1e-4)


def test_the_report_names_the_site_that_measures_differently_and_no_other():
    random, noise = np.random.default_rng(0), make_plan(STUDY, "abcd").queries["characteristics"].noise
    counts = {}
    for seed, site in enumerate("abcd"):
        inputs, _ = random_inputs(STUDY, 2000, seed)
        inputs.seen[: 1200 * (site == "c"), :, LACTATE] = False
        inputs.codes[..., 0] = 0
        counts[site] = random.normal(characteristic_cells(STUDY, inputs).sum(0), noise)
    section = differences(characteristics(STUDY, counts, dict.fromkeys(counts, noise)), private=True)
    a, b, c, d = next(block for block in section.blocks if isinstance(block, Items)).items
    assert c.startswith("c: lactate recorded (")
    assert all(line.endswith("nothing stands out.") for line in (a, b, d))
    never = names(STUDY.features, "codes")[0].replace("_", " ")
    table, note = section.blocks[-2:]
    assert note.text.endswith(f": {never}.")
    assert never not in [row[0] for row in table.rows]
    assert "temperature above 37 °C" in [row[0] for row in table.rows]


def test_a_shares_standard_error_holds_the_noise():
    random, (inputs, _) = np.random.default_rng(0), random_inputs(STUDY, 1500)
    inputs.seen[:600, :, LACTATE] = False
    sites = {str(n): random.normal(characteristic_cells(STUDY, inputs).sum(0), 40) for n in range(300)}
    found = characteristics(STUDY, sites, dict.fromkeys(sites, 40))["lactate"]
    for part, among in (("recorded", 1500), ("above", 900)):
        values, errors = np.array([(one.estimate, one.se) for one in getattr(found, part).values()]).T
        assert errors.mean() == pytest.approx(np.sqrt(values.var() + 0.245 / among), rel=0.12)


def test_a_site_that_is_small_beside_the_noise_gets_no_share():
    counts = characteristic_cells(STUDY, random_inputs(STUDY, 100)[0]).sum(0)
    assert characteristics(STUDY, {"a": counts}, {"a": 40})["age"].recorded == {"a": None}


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
