"""Regression through the real gate and coordinator, against statsmodels."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy.special import expit

from clinmm.models.random_inputs import emptied, random_inputs_for
from clinmm.planning.plan import make_plan
from clinmm.privacy.fixed_point import FixedPoint, keeps_noise
from clinmm.runtime.errors import ClinmmError
from clinmm.study.features import names
from clinmm.study.file import load_study, parse_study, study_text, written_study
from tests.support import federation

NUMBER = {"modality": "static", "range": [-1e5, 1e5]}
FEATURES = {
    "age": NUMBER | {"codes": ["age"], "centre": 60, "scale": 12},
    "crp": NUMBER | {"codes": ["crp"], "range": [0.01, 1e4], "centre": 10, "scale": 0.5, "log": True},
    "year": NUMBER | {"codes": ["year"], "centre": 2015, "scale": 5},
    "smoker": {"modality": "static", "codes": ["smoker"], "scale": 0.4},
    "stage_1": {"modality": "static", "codes": ["stage//1"], "reference": True},
    "stage_2": {"modality": "static", "codes": ["stage//2"]},
    "stage_3": {"modality": "static", "codes": ["stage//3"]},
}
TERMS = [
    {"feature": "age", "max": 85, "knots": [45, 60, 75]},
    {"feature": "crp", "knots": [20], "spline": "linear"},
    {"interaction": ["year", "smoker"]},
]
QUANTITY = {"range": [0, 5000], "centre": 4, "scale": 3}
KINDS = {
    "logistic": {},
    "linear": {"kind": "regression", "quantity": QUANTITY},
    "poisson": {"kind": "regression", "quantity": QUANTITY},
    "hazards": {"kind": "survival", "horizon": "100d", "intervals": 4},
}
FAMILIES = {"logistic": sm.families.Binomial, "linear": sm.families.Gaussian, "poisson": sm.families.Poisson}


def glm(*settings, family="logistic", terms=TERMS, features=FEATURES):
    task = {"labels": "y", "observe": "0h"} | KINDS[family]
    model = {"name": "glm", "family": family, "terms": terms, "steps": 1}
    content = {"name": "test", "task": task, "model": model, "features": features}
    return written_study(content, "test", ["privacy.enabled=false", "evaluation.folds=0", *settings])


def patients(count, seed, family="logistic"):
    """Columns, with NaN for a missing value, and the outcome `y`."""
    random = np.random.default_rng(seed)
    stage = random.choice([1, 2, 3, 0], count, p=[0.5, 0.3, 0.15, 0.05])
    table = {
        "age": random.normal(60, 14, count).round() + 3 * stage,
        "crp": 10 * np.exp(random.normal(0, 0.9, count)),
        "year": random.integers(2005, 2025, count).astype(float),
        "smoker": 1.0 * (random.random(count) < 0.25),
        **{f"stage_{level}": np.where(stage == level, 1.0, np.nan) for level in (1, 2, 3)},
    }
    slopes = random.normal(0, 0.4, 3)
    eta = slopes @ [(table["age"] - 60) / 20, np.log(table["crp"] / 10), table["smoker"]] + 0.5 * (stage == 3)
    table["age"][random.random(count) < 0.1] = np.nan
    outcomes = {
        "logistic": random.random(count) < expit(eta - 1),
        "linear": 100 + 30 * eta + random.normal(0, 10, count),
        "poisson": random.poisson(np.exp(eta + 2)),
    }
    times = random.exponential([np.exp(-eta), 2 * np.exp(eta / 2), np.full(count, 3), np.ones(count)])
    times[3] = 1
    outcomes["hazards"] = np.column_stack([times.min(0), np.array([1, 2, 0, 0])[times.argmin(0)]])
    return table | {"y": 1.0 * outcomes[family], "patient": np.arange(count)}


def matrix(table):
    """The terms in their own units, written out."""
    age = np.nan_to_num(table["age"], nan=60).clip(max=85)
    cubes = [(age - knot).clip(min=0) ** 3 for knot in (45, 60, 75)]
    stages = [np.nan_to_num(table[f"stage_{level}"]) for level in (1, 2, 3)]
    return {
        "intercept": np.ones(len(age)),
        "age": age,
        "age_cubic": (cubes[0] - cubes[1] * (75 - 45) / (75 - 60) + cubes[2] * (60 - 45) / (75 - 60)) / (75 - 45) ** 2,
        "crp": table["crp"],
        "crp_above_20": (table["crp"] - 20).clip(min=0),
        "smoker": table["smoker"],
        "stage_2": stages[1],
        "stage_3": stages[2],
        "year": table["year"],
        "year:smoker": table["year"] * table["smoker"],
        "age_missing": 1.0 * np.isnan(table["age"]),
        "stage_missing": 1 - sum(stages),
    }


def tensors(study, table):
    static = {name: study.features[name] for name in names(study.features, "static")}
    scaled = [
        each.scaled(table[name], np) if each.range else table[name] * (not each.reference) / (each.scale or 1)
        for name, each in static.items()
    ]
    scaled = torch.tensor(np.column_stack(scaled), dtype=torch.float32)
    inputs = emptied(random_inputs_for(study, len(scaled), torch.Generator()))
    inputs = replace(inputs, patient=torch.tensor(table["patient"]), static=scaled.nan_to_num(), known=~scaled.isnan())
    labels = study.task.quantity.position(table["y"]) if study.task.kind == "regression" else table["y"]
    return inputs, torch.tensor(labels, dtype=torch.float32)


def fit(folder, study, table, sites=3, **how):
    inputs, labels = tensors(study, table)
    made = federation(folder, study, [1] * sites)
    for number, site in enumerate(made.sites.values()):
        own = torch.tensor(np.flatnonzero(table["patient"] % sites == number))
        site.load(inputs[own], labels[own])
    coordinator = made.run(**how)
    return coordinator.method.results(coordinator.state)["coefficients"], coordinator


def assert_same(found, columns, expected, tolerance=2e-4):
    for name, estimate, se, (low, high) in zip(
        columns, expected.params, expected.bse, expected.conf_int(), strict=True
    ):
        own = found[name]
        assert (own.estimate, own.se, own.low, own.high) == pytest.approx((estimate, se, low, high), abs=tolerance * se)


def reference(columns, outcome, family="logistic", **keys):
    model = sm.GLM(outcome, np.column_stack(list(columns.values())), FAMILIES[family]())
    return model.fit(tol=1e-12, use_t=family == "linear" and not keys, **keys)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("seed", "count"), [(0, 200), (1, 3000)])
def test_without_dp_it_is_the_pooled_fit_of_statsmodels(tmp_path, family, seed, count):
    table = patients(count, seed, family)
    found, coordinator = fit(tmp_path, glm(family=family), table)
    columns = matrix(table)
    assert list(found) == list(columns)
    assert_same(found, columns, reference(columns, table["y"], family))
    assert coordinator.progress.logs[0].completed <= 12


@pytest.mark.parametrize("family", FAMILIES)
def test_a_patients_stays_are_a_cluster(tmp_path, family):
    table = patients(500, 2, family)
    repeats = np.random.default_rng(0).integers(1, 4, 500)
    table = {name: np.repeat(column, repeats) for name, column in table.items()}
    table["crp"] = table["crp"] * np.random.default_rng(0).uniform(0.5, 2, len(table["crp"]))
    clusters = {"cov_type": "cluster", "cov_kwds": {"groups": table["patient"], "use_correction": False}}
    found = fit(tmp_path, glm("task.max_stays=3", family=family), table)[0]
    assert_same(found, matrix(table), reference(matrix(table), table["y"], family, **clusters))


def test_the_nudge_after_a_lost_round_moves_no_reported_coefficient(tmp_path):
    found, coordinator = fit(tmp_path, glm(), patients(200, 0))
    coordinator._move_on(coordinator.plan.trainings[-1], coordinator.progress.logs[0])
    assert coordinator.method.results(coordinator.state)["coefficients"] == found


def by_interval(study, table, cause):
    """The Poisson fit of a row for each interval that a stay began."""
    edges = study.task.edges
    time, ending = table["y"].T
    stay, interval = np.nonzero(time[:, None] > edges[:-1])
    columns = {at: 1.0 * (interval == at) for at in np.unique(interval)}
    columns |= {name: column[stay] for name, column in matrix(table).items() if name != "intercept"}
    happened = (ending[stay] == cause) & (time[stay] <= edges[interval + 1])
    exposure = np.minimum(time[stay], edges[interval + 1]) - edges[interval]
    model = sm.GLM(1.0 * happened, np.column_stack(list(columns.values())), sm.families.Poisson(), exposure=exposure)
    return columns, model.fit(tol=1e-12)


@pytest.mark.parametrize("competing", [[], ['task.competing=["transplant"]']])
def test_hazards_are_a_poisson_fit_by_interval_and_close_to_coxs(tmp_path, competing):
    study, table = glm(*competing, family="hazards"), patients(1500, 1, "hazards")
    found = fit(tmp_path, study, table)[0]
    for cause, prefix in enumerate(["", "competing/"][: study.task.causes], 1):
        columns, expected = by_interval(study, table, cause)
        cox = sm.PHReg(table["y"][:, 0], np.column_stack(list(matrix(table).values())[1:]), table["y"][:, 1] == cause)
        for at, (name, of_cox) in enumerate(zip(list(columns)[4:], cox.fit().params, strict=True), 4):
            own = found[prefix + name]
            assert (own.estimate, own.se) == pytest.approx((expected.params[at], expected.bse[at]), abs=2e-4 * own.se)
            assert own.estimate == pytest.approx(of_cox, abs=0.3 * own.se)
        hazards = np.exp(expected.params[:4]) * np.diff(study.task.edges)
        se = (hazards @ expected.cov_params()[:4, :4] @ hazards) ** 0.5 / hazards.sum()
        own = found[prefix + "intercept"]
        assert (own.estimate, own.se) == pytest.approx((np.log(hazards.sum()), se), abs=2e-4 * se)


def test_an_interval_or_a_cause_with_no_events_spoils_no_term(tmp_path):
    study, table = glm('task.competing=["transplant"]', family="hazards"), patients(800, 2, "hazards")
    table["y"][(table["y"][:, 0] <= study.task.edges[1]) | (table["y"][:, 1] == 2), 1] = 0
    found = fit(tmp_path, study, table)[0]
    columns, expected = by_interval(study, table, 1)
    assert [found[name].estimate for name in list(columns)[4:]] == pytest.approx(expected.params[4:], rel=1e-3)
    assert found["intercept"].se
    assert all("separation" in each.not_estimated for name, each in found.items() if name.startswith("competing/"))


def test_an_interval_that_nobody_reached_keeps_the_last_hazard_and_marks_the_intercept(tmp_path):
    study, table = glm(family="hazards"), patients(800, 3, "hazards")
    table["y"][table["y"][:, 0] > 0.6] = 0.6, 0
    found, coordinator = fit(tmp_path, study, table)
    assert [name for name, each in found.items() if each.not_estimated] == ["intercept"]
    assert coordinator.model[-1] == pytest.approx(coordinator.model[-2], abs=1e-5)


def test_it_settles_when_patients_have_more_stays_than_count(tmp_path):
    table = patients(1200, 3) | {"patient": np.arange(1200) // 4}
    found, coordinator = fit(tmp_path, glm(), table)
    assert all(each.se for each in found.values())
    assert coordinator.progress.logs[0].completed <= 12


def test_the_final_fit_is_the_same_after_folds_that_start_alike(tmp_path):
    table = patients(800, 4) | {"y": np.arange(800) // 4 % 3 // 2 * 1.0}
    found, coordinator = fit(tmp_path, glm("evaluation.folds=4"), table, sites=4)
    assert len({log.start for log in coordinator.progress.logs.values()}) == 1
    assert not any(log.skipped for log in coordinator.progress.logs.values())
    assert_same(found, matrix(table), reference(matrix(table), table["y"]))


def test_values_far_from_the_studys_scale_are_neither_clamped_nor_cut(tmp_path):
    table = patients(600, 5, "linear")
    table["year"] = (table["year"] - 2015) * 2000
    found, coordinator = fit(tmp_path, glm(family="linear"), table)
    assert coordinator.progress.logs[0].saturated
    assert_same(found, matrix(table), reference(matrix(table), table["y"], "linear"))


def test_an_empty_level_and_a_collinear_term_are_marked_and_the_rest_is_fitted_without_them(tmp_path):
    table = patients(900, 6)
    table["stage_3"] = np.full(900, np.nan)
    table["year"] = 2000 + 2 * table["crp"]
    found = fit(tmp_path, glm(terms=TERMS[:2]), table)[0]
    assert "no patient has it" in found["stage_3"].not_estimated
    assert "collinearity" in found["year"].not_estimated
    assert found["year"].estimate is found["stage_3"].se is None
    columns = {name: column for name, column in matrix(table).items() if not name.startswith(("year", "stage_3"))}
    assert_same(found, columns, reference(columns, table["y"]))


def test_a_separated_level_is_marked_and_the_rest_is_the_fit_without_its_patients(tmp_path):
    table = patients(900, 7)
    table["y"][table["stage_3"] == 1] = 0
    found = fit(tmp_path, glm(), table)[0]
    assert [name for name, each in found.items() if each.estimate is None] == ["stage_3"]
    assert "separation" in found["stage_3"].not_estimated
    rest = table["stage_3"] != 1
    columns = {name: column[rest] for name, column in matrix(table).items() if name != "stage_3"}
    assert_same(found, columns, reference(columns, table["y"][rest]))


@pytest.mark.parametrize("outcome", [lambda table: table["year"] > 2015, lambda table: table["year"] < 0])
def test_complete_separation_gives_no_number(tmp_path, outcome):
    table = patients(300, 8)
    found = fit(tmp_path, glm(), table | {"y": 1.0 * outcome(table)})[0]
    assert "separation" in found["intercept"].not_estimated
    assert not any(each.se and each.se < 10 * abs(each.estimate) for each in found.values())


@pytest.mark.parametrize("private", ["false", "true"])
def test_an_empty_cohort_gives_no_sound_number(tmp_path, private):
    study = glm(f"privacy.enabled={private}")
    made = federation(tmp_path, study, [1] * 3)
    for site in made.sites.values():
        site.load(*(part[:0] for part in tensors(study, patients(10, 0))))
    coordinator = made.run()
    found = coordinator.method.results(coordinator.state)["coefficients"]
    assert all(each.not_estimated or each.caution for each in found.values())


def test_under_dp_the_intervals_hold_the_pooled_fit_and_faults_change_no_release(tmp_path):
    table = patients(9000, 9)
    study = glm("privacy.enabled=true", "privacy.epsilon=8", terms=[])
    found, coordinator = fit(tmp_path / "sound", study, table)
    columns = {name: column for name, column in matrix(table).items() if name in found}
    columns["age"] = np.nan_to_num(table["age"], nan=60)
    expected = reference(columns, table["y"])
    for name, estimate, se in zip(columns, expected.params, expected.bse, strict=True):
        assert se < found[name].se < 3 * se
        assert abs(found[name].estimate - estimate) < 3 * found[name].se or name.startswith(("crp", "intercept"))

    table["stage_3"] = np.full(9000, np.nan)
    table["year"] = 2015 + 5 * np.nan_to_num(table["age"] - 60) / 12
    faulty, other = fit(tmp_path / "faulty", study, table)
    assert {name for name, each in faulty.items() if each.caution} == {"intercept", "age", "year", "stage_3"}
    assert other.progress.asked == coordinator.progress.asked


def test_folds_take_only_newtons_steps_and_the_whole_epsilon_is_spent(tmp_path):
    study = glm("privacy.enabled=true", "evaluation.folds=3")
    coordinator = fit(tmp_path, study, patients(3000, 0))[1]
    planned = {name: query.runs for name, query in coordinator.plan.queries.items() if query.rounds}
    assert coordinator.progress.asked["a"] == planned == {"newton": 3 * 6, "fit": 3, "sandwich": 2}


def test_shared_noise_adds_up_to_what_the_coordinator_reckons_with(tmp_path):
    study = glm("privacy.enabled=true", "privacy.noise=shared", "training.rounds=20")
    made = federation(tmp_path, study, [1] * 6)
    for site in made.sites.values():
        site.load(*(part[:0] for part in tensors(study, patients(10, 0))))
    sums = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("clinmm.methods.glm.method.Method.advance", lambda self, state, summed: sums.append(summed))
        made.run()
    for name in ("newton", "fit", "sandwich"):
        own = [each for each in sums if each.query.name == name]
        assert own[0].noise == pytest.approx(own[0].query.noise * (6 / (6 - 2)) ** 0.5, rel=1e-3)
        assert np.std([each.values for each in own]) == pytest.approx(own[0].noise, rel=0.15)


def test_a_part_of_shared_noise_is_never_cut_or_rounded_away():
    plan = make_plan(glm("privacy.enabled=true", "privacy.noise=shared"), "abcdef")
    query, training = plan.queries["fit"], plan.trainings[0]
    code = FixedPoint.of(query, training, 10)
    beyond = np.array([2 * code.bound, -3 * code.bound])
    values, cut = code.decode(code.encode_wrapping(beyond) + code.encode_wrapping(1 - beyond))
    assert (values.tolist(), cut) == (pytest.approx([1, 1], abs=1e-3), 0)
    assert keeps_noise(query, training, 1e5, 4)
    assert not keeps_noise(query, training, 1e8, 4)


def test_the_study_reads_back_from_its_own_text():
    assert parse_study(study_text(glm()), "saved").model == glm().model


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ([{"feature": "weight"}], "weight, which is no feature"),
        ([{"feature": "age"}, {"feature": "age", "max": 3}], "names age twice"),
        ([{"feature": "age", "knots": [1, 2]}], "three knots or more"),
        ([{"feature": "age", "knots": [1, 3, 2]}], "knots should rise"),
        ([{"feature": "age", "log": True}], "above zero"),
        ([{"feature": "age", "summary": "mean"}], "takes no summary"),
        ([{"feature": "smoker", "max": 1}], "is a flag"),
        ([{"interaction": ["age", "stage_1"]}], "stage_1 cannot be in an interaction"),
        ([{"interaction": ["age", "stage"]}] * 2, "two terms would be called age:stage_2"),
        ([{"max": 3}], "needs feature"),
    ],
)
def test_a_wrong_term_is_explained(terms, message):
    with pytest.raises(ClinmmError, match=message):
        glm(terms=terms)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("demo", ["model.name=glm", "model.family=poisson"], "should be logistic"),
        ("demo", ["model.name=glm", "training.method=dp-sgd"], 'needs method = "glm"'),
        ("demo", ["training.method=glm"], 'needs model.name = "glm"'),
        ("demo", ["model.family=linear"], 'apply only to name = "glm"'),
        ("phenotypes", ["model.name=glm"], "a glm serves a task of kind"),
    ],
)
def test_a_glm_is_refused_where_it_does_not_fit(name, settings, message):
    with pytest.raises(ClinmmError, match=message):
        load_study(name, settings)
