"""Regression as a user meets it: from a table to a report, and from equation.csv to each prediction."""

import csv
import json
import math
import re
from statistics import fmean

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
import torch
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import clinmm
from clinmm.models.equation import equation
from clinmm.models.inputs import SUMMARIES
from clinmm.models.random_inputs import random_inputs_for, random_network
from clinmm.study.features import CODED, MEASURED, names
from tests.support import EVERY_MODALITY, TASKS, score, study, succeed

FUNCTIONS = {"ln": math.log, "exp": math.exp, "asinh": math.asinh, "min": min, "max": max, "abs": abs}
TERMS = [
    {"feature": "age", "min": 35, "knots": [45, 55, 65, 75]},
    {"feature": "crp", "log": True, "knots": [20], "spline": "linear"},
    {"interaction": ["age", "stage"]},
]


def by_hand(rows, record):
    """Follow an equation's rows. `record` has, for each feature that is not missing, the names that its rows use."""
    values, sums = {}, {"coefficient": 0, "competing": 0}
    for row in rows:
        given = next((record[name] for name in row["feature"].split(" or ") if name in record), None)
        if row["feature"] and given is None:
            values[row["term"]] = float(row["if_missing"])
        else:
            text = re.sub(r"\[(.*?)\]", lambda name: f"({values[name[1]]!r})", row["value"]).replace("^", "**")
            own = dict(given or {})
            if summary := re.fullmatch(r"(mean|first|last|lowest|highest)\((.*)\)", text):
                text, own["x"] = summary[2], own[summary[1]]
            totals = {"sum": sums["coefficient"], "competing_sum": sums["competing"]}
            values[row["term"]] = eval(text, {"__builtins__": {}}, FUNCTIONS | own | totals)
        sums = {key: total + float(row.get(key) or 0) * values[row["term"]] for key, total in sums.items()}
    return values["prediction"]


def saved_equation(model):
    with (model / "equation.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def records(frame):
    """Each row's features by the names that a draft gives them."""
    for row in frame.iter_rows(named=True):
        numbers = {name: {"x": row[name]} for name in ("age", "crp") if row[name] is not None}
        yield numbers | ({f"stage_{row['stage']}": {"x": 1}} if row["stage"] else {})


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    age, crp = random.normal(60, 12, 900).round(), (10 * np.exp(random.normal(0, 1, 900))).round(1)
    stage = random.choice(["early", "late", "spread", ""], 900, p=[0.5, 0.3, 0.17, 0.03])
    eta = (age - 60) / 20 + 0.3 * np.log(crp / 10) + 0.8 * (stage == "spread")
    columns = {
        "id": np.arange(900),
        "hospital": random.choice(["north", "south", "west"], 900),
        "age": np.where(random.random(900) < 0.08, np.nan, age),
        "crp": crp,
        "stage": stage,
        "died": 1 * (random.random(900) < expit(eta - 1)),
        "visits": random.poisson(np.exp(1.5 + eta / 2)),
    }
    return pl.DataFrame(columns, nan_to_null=True).with_columns(pl.col("stage").replace("", None))


def drafted(frame, label, model, **keys):
    table = frame.select("id", "hospital", "age", "crp", "stage", label)
    sites = clinmm.Sites.from_frame(table, site="hospital", subject="id", label=label)
    tables = {"privacy": {"enabled": False}, "evaluation": {"folds": 0}} | keys
    return clinmm.Study.draft(sites).replace(model=model, **tables).simulate(sites, seed=0), table


@pytest.mark.parametrize(
    ("label", "model", "keys"),
    [
        ("died", {"name": "glm", "terms": TERMS}, {"privacy": {"epsilon": 8}}),
        ("visits", {"name": "glm", "terms": TERMS}, {}),
        ("visits", {"name": "glm", "family": "poisson"}, {}),
        ("died", {"name": "logistic"}, {"training": {"rounds": 10}}),
    ],
)
def test_every_prediction_follows_by_hand_from_the_equation(frame, label, model, keys):
    run, table = drafted(frame, label, model, **keys)
    predicted = run.model.predict(table)["risk" if label == "died" else "prediction"]
    rows = saved_equation(run.folder / "model")
    assert predicted.to_list() == pytest.approx([by_hand(rows, each) for each in records(frame)], rel=1e-4, abs=1e-5)
    title = "Coefficients" if model["name"] == "glm" else "What the model relies on"
    assert title in (run.folder / "report.html").read_text()
    listed = dict(run.coefficients.select("term", "estimate").iter_rows())
    assert listed == pytest.approx(
        {row["term"]: float(row["coefficient"]) for row in rows if row["term"] in listed}, rel=1e-4
    )
    assert bool(listed) == (model["name"] == "glm")
    if model["name"] == "logistic":
        relied_on = json.loads((run.folder / "results.json").read_text())["reliance"]
        effects = {each["feature"]: each["effect"] for each in relied_on}
        typical = {"age": {"x": 60}, "crp": {"x": 10}}
        risks = by_hand(rows, typical), by_hand(rows, typical | {"stage_spread": {"x": 1}})
        assert effects["stage_spread"] == pytest.approx(np.diff([math.log(p / (1 - p)) for p in risks])[0], abs=1e-3)


@pytest.mark.parametrize("model", ["logistic", "glm"])
@pytest.mark.parametrize("task", ["binary", "regression", "survival", "competing"])
def test_the_equation_covers_readings_over_a_window_and_codes(model, task):
    chosen = study(f"model.name={model}", EVERY_MODALITY[0], 'model.without=["notes", "images"]', *TASKS[task])
    network, inputs = random_network(chosen), random_inputs_for(chosen, 20, torch.Generator().manual_seed(0))
    inputs.summaries[..., :5] = inputs.summaries[..., :5].abs().clamp(max=3)
    inputs.static[:] = 1.0 * (inputs.static > 0)
    header, *table = equation(network)
    rows = [dict(zip(header, row, strict=True)) for row in table]
    outputs = score(network, inputs)
    for at, expected in enumerate(
        chosen.task.quantity.value(outputs) if chosen.task.kind == "regression" else expit(outputs)
    ):
        record = {}
        for name, numbers in zip(names(chosen.features, *MEASURED), inputs.summaries[at].tolist(), strict=True):
            own = dict(zip(SUMMARIES, numbers, strict=True))
            values = {key: chosen.features[name].unscaled(own[key]) for key in SUMMARIES[:5]}
            charting = {"x": values["last"], "parts": math.expm1(own["often"]), "time": own["latest"]}
            record |= {name: values | charting} if own["measured"] else {}
        flags = [*inputs.codes[at].amax(0).tolist(), *inputs.static[at].tolist()]
        record |= {name: {"x": x} for name, x in zip(names(chosen.features, *CODED, "static"), flags, strict=True)}
        assert by_hand(rows, record) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_three_commands_give_the_odds_ratios_of_statsmodels(frame, tmp_path):
    table = frame.drop("visits").drop_nulls().with_columns(crp=pl.when(id=7).then(900).otherwise("crp"))
    table.write_csv(tmp_path / "patients.csv")
    roles = "--subject", "id", "--site-by", "hospital", "--label", "died"
    succeed("import", "table", "patients.csv", *roles, "--out", "sites", cwd=tmp_path)
    succeed("new", "--from", "sites", "--out", "study.toml", cwd=tmp_path)
    settings = "--set", "model.name=glm", "--set", "privacy.enabled=false"
    said = succeed("simulate", "study.toml", "--data", "sites", "--out", "run", *settings, cwd=tmp_path)
    results = json.loads((tmp_path / "run/results.json").read_text())
    expected = smf.logit("died ~ age + crp + stage", table.to_pandas()).fit(disp=0)
    own = {re.sub(r"\[T\.(.*)\]", r"_\1", name).lower(): name for name in expected.params.index}
    assert results["coefficients"].keys() == own.keys()
    for name, found in results["coefficients"].items():
        pair = expected.params[own[name]], expected.bse[own[name]]
        assert (found["estimate"], found["se"]) == pytest.approx(pair, rel=1e-4)
    assert f"age, per 10 (odds ratio {math.exp(10 * expected.params['age']):.2f}, 95% interval" in said
    assert results["held_out"]["north"]["calibration_intercept"]["se"] > 0
    assert (tmp_path / "run/figures/coefficients.svg").exists()


@pytest.mark.slow
def test_gusto_gives_the_published_model_and_its_validation_by_region(tmp_path, real_data):
    folder = real_data / "gusto"
    table = pl.read_csv(
        folder / "gusto.csv", columns=["day30", "regl", "age", "Killip", "sysbp", "pulse", "pmi", "miloc", "tx", "sex"]
    )
    table.write_csv(tmp_path / "gusto.csv")
    roles = "--site-by", "regl", "--label", "day30", "--one-row-per-patient"
    succeed("import", "table", "gusto.csv", *roles, "--out", "sites", cwd=tmp_path)
    succeed("new", "--from", "sites", "--out", "drafted.toml", cwd=tmp_path)
    text = (tmp_path / "drafted.toml").read_text().replace('name = "logistic"', 'name = "glm"')
    terms = '\nterms = [{ feature = "sysbp", max = 120 }, { feature = "pulse", knots = [50], spline = "linear" }]'
    text = text.replace("\n# terms = []", terms).replace("\n# enabled = true", "\nenabled = false")
    (tmp_path / "with.toml").write_text(re.sub(r"(?m)^sex_.*\n", "", text))
    (tmp_path / "without.toml").write_text(re.sub(r"(?m)^tx_.*\n", "", text))  # Sex takes the place of treatment.

    settings = "evaluation.folds=0", "features.tx_sk.reference=false", "features.tx_sk_tpa.reference=true"
    settings = [part for setting in settings for part in ("--set", setting)]
    succeed("simulate", "with.toml", "--data", "sites", "--out", "with", *settings, cwd=tmp_path)
    found = json.loads((tmp_path / "with/results.json").read_text())["coefficients"]
    own = {"min(sysbp,120)": "sysbp", "max(pulse-50,0)": "pulse_above_50"}
    published = pl.read_csv(folder / "reference_coefficients.csv")
    assert len(found) == len(published) == 13
    for term, estimate, se, *_ in published.iter_rows():
        each = found[own.get(term, term.lower().replace("=", "_"))]
        assert (each["estimate"], each["se"]) == pytest.approx((estimate, se), abs=2e-4)
    risks = clinmm.Model.load(tmp_path / "with/model").predict(table)["risk"]
    assert round(roc_auc_score(table["day30"], risks), 3) == 0.820

    succeed("simulate", "without.toml", "--data", "sites", "--out", "without", cwd=tmp_path)
    exact = [json.loads(path.read_text()) for path in (tmp_path / "without/sites").glob("*/metrics.json")]
    released = json.loads((tmp_path / "without/results.json").read_text())["held_out"].values()
    assert len(exact) == 16
    for sites, tolerance in ((exact, 0.003), (released, 0.01)):  # A released histogram has bins.
        ratios = [each["oe_ratio"]["estimate"] for each in sites]
        assert fmean(each["auroc"]["estimate"] for each in sites) == pytest.approx(0.819, abs=0.003)
        assert (min(ratios), max(ratios)) == pytest.approx((0.85, 1.22), abs=tolerance)


@pytest.mark.slow
def test_rotterdam_gives_the_published_hazard_ratios(tmp_path, real_data):
    table = pl.read_csv(real_data / "rotterdam-gbsg" / "rotterdam.csv")
    died_later = (pl.col("recur") == 0) & (pl.col("death") == 1) & (pl.col("rtime") < pl.col("dtime"))
    table.select(
        "pid",
        "nodes",
        size=pl.col("size").replace({"<=20": "small", "20-50": "medium", ">50": "large"}),
        grade=(pl.col("grade") == 3).cast(pl.Int8),
        site=pl.format("part {}", pl.col("pid") % 3),
        days=pl.when(died_later).then("dtime").otherwise("rtime"),
        event=pl.max_horizontal("recur", "death"),
    ).write_csv(tmp_path / "rotterdam.csv")
    roles = "--subject", "pid", "--site-by", "site", "--label", "event", "--follow-up", "days", "--follow-up-unit", "d"
    succeed("import", "table", "rotterdam.csv", *roles, "--out", "sites", cwd=tmp_path)
    succeed("new", "--from", "sites", "--out", "study.toml", cwd=tmp_path)
    terms = 'model.terms=[{feature = "nodes", max = 19, knots = [0, 1, 9]}]'
    settings = "model.name=glm", terms, "task.horizon=1826d", "privacy.enabled=false", "evaluation.folds=0"
    settings = [part for setting in settings for part in ("--set", setting)]
    succeed("simulate", "study.toml", "--data", "sites", "--out", "run", *settings, cwd=tmp_path)
    results = json.loads((tmp_path / "run/results.json").read_text())
    published = {"size_medium": 0.34184, "size_large": 0.57355, "nodes": 0.30397, "nodes_cubic": -0.81117}
    published["grade"] = 0.36171
    assert {name: results["coefficients"][name]["estimate"] for name in published} == pytest.approx(published, abs=0.02)
    assert results["baseline_survival"] == pytest.approx(0.804, abs=0.02)
