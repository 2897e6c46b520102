"""Survival measures against lifelines on random inputs, against published values, and against a known truth."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from lifelines import AalenJohansenFitter, CoxPHFitter, KaplanMeierFitter
from lifelines.utils import concordance_index
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score
from survival import coverage, survival_metrics

from clinmm.evaluation.metrics import Scored
from clinmm.tasks.survival.measures import scores_of
from tests.support import succeed
from tests.test_docs import blocks, shell

pytestmark = pytest.mark.filterwarnings("ignore:Starting with pandas version 4.0")


def random_stays(seed, causes=1, digits=12):
    random = np.random.default_rng(seed)
    size = random.integers(60, 400)
    outputs = random.normal(random.uniform(-2, 0), random.uniform(0.3, 1.5), size).round(digits // 2)
    hazards = [np.full(size, random.uniform(0.1, 1)), np.exp(random.uniform(0, 1) * outputs), np.full(size, 0.4)]
    ends = random.exponential(1 / np.array(hazards[: causes + 1]))
    ends[0] = ends[0].clip(max=1)
    return Scored(outputs, np.column_stack([ends.min(0).round(digits), ends.argmin(0)]))


def exact(found, competing=False):
    return survival_metrics(competing).statistics(found)


def error(one):
    return np.linalg.norm(one.slopes)


@pytest.mark.parametrize("digits", [2, 12], ids=["ties", "no ties"])
@pytest.mark.parametrize("seed", range(4))
def test_the_c_index_the_curve_and_the_slope_agree_with_lifelines(seed, digits):
    found = random_stays(seed, digits=digits)
    (time, event), ours = found.labels.T, exact(found)
    assert ours["c_index"].value == pytest.approx(concordance_index(time, -found.outputs, event))
    curve = KaplanMeierFitter().fit(time, event)
    assert ours["observed_risk"].value == pytest.approx(1 - curve.predict(1))
    events, at_risk = curve.event_table[["observed", "at_risk"]].to_numpy().T
    greenwood = curve.predict(1) * (events / at_risk / (at_risk - events)).sum() ** 0.5
    assert error(ours["observed_risk"]) == pytest.approx(greenwood)
    frame = pd.DataFrame({"time": time, "event": event, "score": scores_of(found.outputs)})
    cox = CoxPHFitter().fit(frame, "time", "event", robust=digits > 2)
    assert ours["calibration_slope"].value == pytest.approx(cox.params_["score"], abs=2e-3)
    assert digits == 2 or error(ours["calibration_slope"]) == pytest.approx(cox.standard_errors_["score"], rel=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_with_competing_events_the_risks_and_the_weights_for_censoring_agree_with_lifelines(seed):
    found = random_stays(seed, causes=2)
    (time, ending), ours = found.labels.T, exact(found, competing=True)
    for key, event in (("observed_risk", 1), ("competing_risk", 2)):
        fitted = AalenJohansenFitter(calculate_variance=False).fit(time, ending, event)
        assert ours[key].value == pytest.approx(fitted.cumulative_density_.iloc[-1, 0])
    assert ours["kaplan_meier_risk"].value == pytest.approx(1 - KaplanMeierFitter().fit(time, ending == 1).predict(1))
    is_lost = (ending == 0) & (time < 1)
    weights = ~is_lost / KaplanMeierFitter().fit(time, is_lost).survival_function_at_times(time).to_numpy()
    assert ours["auroc"].value == pytest.approx(roc_auc_score(ending == 1, found.outputs, sample_weight=weights))
    assert ours["brier"].value == pytest.approx(np.mean(weights * np.square(expit(found.outputs) - (ending == 1))))


@pytest.mark.slow
def test_the_rotterdam_equation_validates_at_gbsg_as_published(real_data):
    gbsg = pl.read_csv(real_data / "rotterdam-gbsg" / "gbsg.csv")
    size, grade, nodes, days, status = gbsg.select("size", "grade", "nodes", "rfstime", "status").to_numpy().T
    nodes = nodes.clip(max=19)
    cubic = (nodes**3 - (nodes - 1).clip(min=0) ** 3 * 9 / 8 + (nodes - 9).clip(min=0) ** 3 / 8) / 81
    index = 0.34184 * ((size > 20) & (size <= 50)) + 0.57355 * (size > 50) + 0.36171 * (grade == 3)
    risks = 1 - 0.804 ** np.exp(index + 0.30397 * nodes - 0.81117 * cubic)
    found = Scored(logit(risks), np.column_stack([(days / 1826).clip(max=1), status * (days <= 1826)]))
    kind = survival_metrics(False)
    published = {"c_index": 0.652, "auroc": 0.677, "oe_ratio": 1.017, "calibration_slope": 1.056}
    for ours in (kind.exact(found, np.arange(len(days))), kind.released(kind.contributions(found).sum(0), 0)):
        assert {key: ours[key].estimate for key in published} == pytest.approx(published, abs=0.01)


@pytest.mark.slow
def test_the_manuals_example_gives_the_published_risks_in_pbcseq(real_data, tmp_path):
    (tmp_path / "pbcseq.csv").symlink_to(real_data / "pbcseq" / "pbcseq.csv")
    for command in blocks("docs/survival.md", "sh")[0].splitlines():
        shell(command, tmp_path)
    curves = pl.read_csv(tmp_path / "run/tables/curves.csv").filter(site="All sites", days=3652)
    published = {"kaplan_meier_risk": 0.521, "observed_risk": 0.487, "competing_risk": 0.103}
    assert dict(curves.select("measure", "estimate").iter_rows()) == pytest.approx(published, abs=0.01)
    pooled = json.loads((tmp_path / "run/results.json").read_text())["pooled"]
    assert all(pooled[key]["low"] < value < pooled[key]["high"] for key, value in published.items())
    succeed("predict", "run", "sites/dealt-1", "--out", "risks.csv", cwd=tmp_path)
    assert 0.4 < pl.read_csv(tmp_path / "risks.csv")["risk"].mean() < 0.6


@pytest.mark.slow
def test_the_noised_intervals_hold_the_truth_at_sites_and_pooled():
    """There are enough repeats to judge each measure over the four sites and their pool, but not each alone."""
    found = coverage(True, 3.3, 250, 4)
    for measure in survival_metrics(True).measures:
        held = [held for (_, key), rows in found.items() if key == measure.key for held, _ in rows]
        assert len(held) > 1100
        assert 0.93 <= np.mean(held) <= 0.97, measure.key
