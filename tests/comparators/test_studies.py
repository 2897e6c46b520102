"""Studies with comparators, from a table to their results."""

import json

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import clinmm
from clinmm.evaluation.metrics import describe_task
from clinmm.planning.plan import make_plan
from clinmm.predict import predict
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from clinmm.study.file import parse_study, study_text, written_study
from clinmm_client.decisions import _what_leaves
from clinmm_client.policy import Policy
from tests.support import TASKS, federation, study

STATIC = {"modality": "static"}
FEATURES = {
    "age": STATIC | {"codes": ["age"], "range": [0, 120], "centre": 60, "scale": 5},
    "lactate": STATIC | {"codes": ["lactate"], "range": [0.1, 90], "centre": 2, "scale": 0.6, "log": True},
    "saps": STATIC | {"codes": ["saps"], "range": [0, 1], "centre": 0.1, "scale": 0.05},
    "ward_a": STATIC | {"codes": ["ward//A"], "reference": True},
    "ward_b": STATIC | {"codes": ["ward//B"]},
}
COMPARATORS = {
    "saps": {"feature": "saps"},
    "rank": {"coefficients": {"age": 1}, "scale": "score"},
    "published": {
        "intercept": -4.5,
        "coefficients": {"age": 0.04, "age_above_70": 0.02, "lactate_log": 0.9, "ward_b": 0.3},
        "terms": [{"feature": "age", "knots": [70], "spline": "linear"}, {"feature": "lactate", "log": True}],
    },
    "simple": {"model": {"name": "glm"}, "features": ["age", "ward"]},
}


def compared(*settings, comparators=COMPARATORS):
    task = {"labels": "died", "observe": "0h"}
    content = {"name": "Death", "task": task, "features": FEATURES, "comparators": json.loads(json.dumps(comparators))}
    return written_study(content, "test", ["model.name=logistic", "model.steps=1", "training.rounds=12", *settings])


def cohort(count=2000):
    random = np.random.default_rng(0)
    age = random.normal(60, 15, count).clip(18, 99).round()
    lactate = np.exp(random.normal(0.7, 0.6, count)).round(1)
    ward = random.choice(["A", "B"], count)
    log_odds = 0.04 * age + 0.9 * np.log(lactate) + 0.3 * (ward == "B") - 4.5
    return pl.DataFrame(
        {
            "mrn": np.arange(count),
            "hospital": np.resize(["East", "North", "South", "West"], count),
            "age": age,
            "lactate": np.where(random.random(count) < 0.1, np.nan, lactate),
            "ward": ward,
            "saps": np.where(random.random(count) < 0.2, np.nan, expit(log_odds + random.normal(0, 1, count)).round(3)),
            "died": 1 * (random.random(count) < expit(log_odds)),
        }
    ).fill_nan(None)


@pytest.fixture(scope="module")
def table_sites(tmp_path_factory):
    return clinmm.Sites.from_frame(cohort(), site="hospital", subject="mrn", label="died")


@pytest.fixture(scope="module")
def run(table_sites, tmp_path_factory):
    chosen = compared("privacy.enabled=false", 'evaluation.subgroups=["ward", "age"]')
    return simulate(chosen, table_sites.path, tmp_path_factory.mktemp("compared") / "run", seed=0)


def held_out(run, site):
    found = pl.read_csv(run.folder / "sites" / site / "predictions.csv")
    return found.join(cohort(), left_on="subject_id", right_on="mrn")


def test_each_kind_of_comparator_gives_the_risks_that_it_should(run):
    found = held_out(run, "East")
    age, lactate, is_b = found["age"].to_numpy(), found["lactate"].to_numpy(), (found["ward"] == "B").to_numpy()
    published = expit(-4.5 + 0.04 * age + 0.02 * (age - 70).clip(min=0) + 0.9 * np.log(lactate) + 0.3 * is_b)
    others = cohort().filter(pl.col("hospital") != "East")
    fit = sm.Logit(others["died"].to_numpy(), sm.add_constant(others.select("age", pl.col("ward") == "B").to_numpy()))
    simple = expit(fit.fit(disp=0).params @ [np.ones(len(age)), age, is_b])
    assert len(found) == 500
    assert (found["label"] == found["died"]).all()
    for name, risks in {"saps": found["saps"].to_numpy(), "published": published, "simple": simple}.items():
        assert found[f"risk_of_{name}"].to_numpy() == pytest.approx(risks, abs=1e-4, nan_ok=True), name


@pytest.mark.parametrize("name", COMPARATORS)
def test_a_comparator_and_the_model_are_compared_on_the_patients_who_have_a_score(run, name):
    results = run.results["comparators"][name]
    column = "age" if name == "rank" else f"risk_of_{name}"
    for site, exact in run.exact.items():
        found = held_out(run, site).drop_nulls(column)
        model, own = (roc_auc_score(found["died"], found[each]) for each in ("risk", column))
        assert results["held_out"][site]["unscored"] == 500 - len(found)
        assert results["held_out"][site]["auroc"]["estimate"] == pytest.approx(own, abs=0.01)
        assert results["difference"]["held_out"][site]["auroc"]["estimate"] == pytest.approx(model - own, abs=0.015)
        assert exact["comparators"][name]["difference"]["auroc"]["estimate"] == pytest.approx(model - own, abs=2e-4)
    assert results["difference"]["pooled"]["auroc"]["sites"] == results["pooled"]["auroc"]["sites"] == 4
    assert ("oe_ratio" in results["pooled"]) == (name != "rank")


def test_comparators_change_nothing_of_the_model(run, table_sites, tmp_path):
    features = 'model.features=["age", "lactate", "ward"]'
    alone = simulate(
        compared("privacy.enabled=false", features, comparators={}), table_sites.path, tmp_path / "r", seed=0
    )
    new = cohort(50).drop("saps")
    first, second = (clinmm.Model.load(each.folder).predict(new)["risk"].to_numpy() for each in (run, alone))
    assert first == pytest.approx(second, abs=1e-6)
    assert held_out(run, "East")["risk"].to_numpy() == pytest.approx(held_out(alone, "East")["risk"], abs=2e-6)


def test_the_report_draws_the_comparators(run):
    for figure in ("forest", "calibration", "decision-curve"):
        assert "published" in (run.folder / "figures" / f"comparators-{figure}.svg").read_text()
    page = (run.folder / "report.html").read_text()
    assert "The AUROC of the comparator “saps” was" in page
    assert "A logistic model predicts the outcome “died”, from what was known at the time of prediction." in page
    assert "The model read 4 patient characteristics" in page


def test_subgroups_are_the_levels_of_the_listed_categories(run):
    sizes = {title: found["held_out"]["East"]["patients"] for title, found in run.results["subgroups"].items()}
    east = cohort().filter(hospital="East")
    in_b, young = (east["ward"] == "B").sum(), (east["age"] < 65).sum()
    wards = {"ward: A": 500 - in_b, "ward: B": in_b, "ward: not recorded": 0}
    assert sizes == wards | {"Under 65": young, "65 and over": 500 - young}
    with pytest.raises(ClinmmError, match="'lactate', which is no category"):
        make_plan(compared('evaluation.subgroups=["lactate"]'), "abc")


def test_a_tables_file_gets_a_prediction_for_each_row(run, tmp_path):
    path = tmp_path / "new.csv"
    path.write_text("Ward,MRN,age,lactate\nB,007,80,4\n,,,\nZ,=1+1,50,NA\nB,007,80,4\n\n\n")
    found, _ = predict(run.folder, path, tmp_path / "out.csv")
    frame = pl.DataFrame({"ward": ["B", None, "Z", "B"], "age": [80, None, 50, 80], "lactate": [4, None, None, 4]})
    assert found.drop("row", "subject_id").equals(clinmm.Model.load(run.folder).predict(frame))
    written = pl.read_csv(tmp_path / "out.csv", infer_schema=False)
    assert written.select("row", "subject_id").rows() == [("1", "007"), ("2", None), ("3", "'=1+1"), ("4", "007")]
    path.write_text("mrn,ward,age,lactate\n1,B,80,4\nTotal,,80,4\n")
    assert "totals" in predict(run.folder, path, tmp_path / "total.csv")[0]["warning"][1]
    path.write_text("ward,age\nB,80\n")
    with pytest.raises(ClinmmError, match=r"new\.csv: has no column lactate"):
        predict(run.folder, path, tmp_path / "other.csv")


@pytest.mark.slow
def test_a_private_glm_comparator_learns_beside_a_rule_on_one_of_its_features(tmp_path):
    sites = clinmm.Sites.from_frame(cohort(8000), site="hospital", subject="mrn", label="died")
    simple = {"simple": {"model": {"name": "glm"}, "features": ["age", "lactate", "ward"]}}
    chosen = compared('cohort.include=[{feature = "age", min = 30}]', comparators=simple)
    run = simulate(chosen, sites.path, tmp_path / "run", seed=0)
    found = pl.read_csv(run.folder / "sites/East/predictions.csv")
    found = found.join(cohort(8000), left_on="subject_id", right_on="mrn", suffix="_given")
    assert found["age"].min() == 30
    (risk,) = (name for name in found.columns if "simple" in name)
    assert roc_auc_score(found["died"], found[risk]) > 0.66


def test_comparators_are_not_trained_where_nobody_would_score_them(tmp_path):
    with pytest.raises(ClinmmError, match="nobody would score"):
        federation(tmp_path, compared("evaluation.folds=0"))


def test_a_private_study_trains_its_comparators_within_its_epsilon(tmp_path):
    chosen = compared("training.rounds=3", 'comparators.small={model = {name = "logistic"}, features = ["age"]}')
    assert parse_study(study_text(chosen), "again").comparators == chosen.comparators
    sites = federation(tmp_path, chosen, (60, 80, 100, 70), validators="d")
    coordinator = sites.run()
    plan = sites.plan
    runs = {name: query.runs for name, query in plan.queries.items()}
    assert (runs["training"], runs["training of small"], runs["newton of simple"]) == (2 * 3, 3 * 3, 3 * 6)
    assert len(sites.ledgers["a"].releases(sites.frozen.hash)) == sum(runs.values())
    assert 2.95 < plan.spent("a", runs) <= 3
    assert np.array_equal(sites.scored["d"], coordinator.scored)
    assert "comparators" in coordinator.progress.summaries["d"].releases

    leaves = " ".join(_what_leaves(sites.frozen, "a"))
    assert "The comparator simple is a generalised linear model of age, ward" in leaves
    assert "The comparator published is a fixed equation, with an intercept of -4.5" in leaves
    policy = Policy(allowed_models=["logistic"])
    assert "It uses the model glm (allowed_models)." in " ".join(policy.objections(sites.frozen, "a"))


@pytest.mark.parametrize(
    ("comparator", "message"),
    [
        ({}, "needs one of feature, coefficients and model"),
        ({"feature": "sofa"}, "comparators.x: sofa is no feature of the study"),
        ({"feature": "age"}, "age is no risk from 0 to 1"),
        ({"feature": "saps", "intercept": 1}, "takes no intercept"),
        ({"coefficients": {"age": 1}}, "needs intercept"),
        ({"intercept": 0, "coefficients": {"age_cubic": 1}}, "age_cubic is no term"),
        ({"intercept": 0, "coefficients": {"ward_a": 1}}, "ward_a is no term"),
        ({"model": {"name": "glm"}, "features": ["height"]}, "height is no feature"),
        ({"model": {"name": "timegraph"}}, "needs inputs of its own"),
    ],
)
def test_a_comparator_that_cannot_be_scored_is_refused(comparator, message):
    with pytest.raises(ClinmmError, match=message):
        compared(comparators={"x": comparator})


def test_death_is_not_said_to_compete_with_itself():
    assert "competing" not in describe_task(study(*TASKS["survival"]), in_words=True)
    assert "competing" in describe_task(study(*TASKS["competing"]), in_words=True)
