import json

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from known_truth import binary, metrics_for
from scipy.special import expit, logit
from sklearn import metrics
from statsmodels.stats.proportion import proportion_confint

from clinmm.evaluation.metrics import Scored
from clinmm.statistics.estimates import Measure, interval
from clinmm.statistics.meta_analysis import pooled_metrics
from clinmm.tasks.binary.histogram import Fit
from clinmm.tasks.binary.metrics import measures
from tests.evaluation.scores import THRESHOLDS, exact, released

KIND = metrics_for(THRESHOLDS)


def test_delong_with_ties_as_published_by_proc():
    counts = [37, 20, 3, 8, 4, 2, 12, 1, 8, 18]
    scored = Scored(np.repeat(np.tile(np.arange(5.0), 2), counts), np.repeat([0] * 5 + [1] * 5, counts))
    for found in (exact(KIND, scored)["auroc"], exact(KIND, scored[np.arange(113)[::-1]])["auroc"]):
        assert found.estimate == pytest.approx(0.82367886, abs=1e-8)
        assert found.se**2 == pytest.approx(0.00146991471, abs=1e-11)


def test_net_benefit_as_published_by_dcurves():
    counts = [24, 91, 81, 554]
    scored = Scored(np.repeat([0.0, 0.0, -4.0, -4.0], counts), np.repeat([1, 0, 1, 0], counts))
    for found in (exact(KIND, scored), released(KIND, scored)):
        assert found["net_benefit_at_0.1"].estimate == pytest.approx(0.0185185, abs=1e-7)
        assert found["decision_curve"]["net_benefit"][9] == pytest.approx(0.0185185, abs=1e-5)


@given(st.integers(0, 10**6), st.integers(150, 1500), st.sampled_from([0, 1, 9]))
def test_exact_measures_agree_with_scikit_learn_and_statsmodels(seed, size, digits):
    drawn = binary(np.random.default_rng(seed), size)
    scores, labels = drawn.outputs.round(digits), drawn.labels
    found, risks = exact(KIND, Scored(scores, labels)), expit(scores)
    line = sm.Logit(labels, sm.add_constant(scores)).fit(disp=0, cov_type="HC0")
    shift = sm.GLM(labels, np.ones(size), sm.families.Binomial(), offset=scores).fit(tol=1e-12, cov_type="HC0")
    expected = {
        "calibration_intercept": shift.params[0],
        "auroc": metrics.roc_auc_score(labels, scores),
        "auprc": metrics.average_precision_score(labels, scores),
        "brier": metrics.brier_score_loss(labels, risks),
        "oe_ratio": labels.sum() / risks.sum(),
        "calibration_slope": line.params[1],
    }
    assert {key: found[key].estimate for key in expected} == pytest.approx(expected, abs=1e-7)
    assert found["calibration_slope"].se == pytest.approx(line.bse[1], rel=1e-5)
    assert found["calibration_intercept"].se == pytest.approx(shift.bse[0], rel=1e-5)
    for risk in THRESHOLDS:
        passes, false, missed, hits = metrics.confusion_matrix(labels, risks >= risk).ravel()
        shares = {"sensitivity": (hits, missed), "specificity": (passes, false), "ppv": (hits, false)}
        for key, (right, wrong) in (shares | {"npv": (passes, missed)}).items():
            one = found[f"{key}_at_{risk}"]
            wilson = proportion_confint(right, right + wrong, method="wilson")
            assert (one.estimate, one.low, one.high) == pytest.approx((right / (right + wrong), *wilson))
        assert found[f"net_benefit_at_{risk}"].estimate == pytest.approx((hits - false * risk / (1 - risk)) / size)


@pytest.mark.parametrize("tied", [True, False])
def test_each_slope_is_the_derivative_of_its_measure(tied):
    random = np.random.default_rng(0)
    logits = np.linspace(-4, 2, 9)
    table = random.uniform(500, 2000, (2, 9)) * np.stack([expit(-logits), expit(logits)])
    for cell in np.ndindex(table.shape):
        step = np.zeros_like(table)
        step[cell] = 0.01
        less, here, more = (
            measures.statistics(table + sign * step, logits, THRESHOLDS, tied=tied) for sign in (-1, 0, 1)
        )
        for key, one in here.items():
            assert one.slopes[cell] == pytest.approx((more[key].value - less[key].value) / 0.02, rel=1e-3, abs=1e-8)


def test_repeating_each_patients_stay_does_not_narrow_an_interval():
    scored = binary(np.random.default_rng(0), 1000)
    once, thrice = exact(KIND, scored), KIND.exact(scored[np.tile(np.arange(1000), 3)], np.tile(np.arange(1000), 3))
    assert (thrice["patients"], thrice["stays"]) == (1000, 3000)
    for measure in KIND.measures:
        assert thrice[measure.key].se == pytest.approx(once[measure.key].se, rel=0.01)


def test_the_curves_agree_with_scikit_learn():
    scored = binary(np.random.default_rng(0), 3000)
    false, true, _ = metrics.roc_curve(scored.labels, scored.outputs, drop_intermediate=False)
    for found, tolerance in ((exact(KIND, scored), 1e-4), (released(KIND, scored), 0.02)):
        points = np.column_stack([found["roc"]["false_positive_rate"], found["roc"]["sensitivity"]])
        assert np.hypot(points[:, :1] - false, points[:, 1:] - true).min(1).max() < tolerance
        sizes, observed = np.array([(point["patients"], point["observed"]) for point in found["calibration"]]).T
        assert (sizes.sum(), sizes @ observed) == pytest.approx((3000, scored.labels.sum()), abs=1)


@pytest.mark.parametrize(("centre", "spread"), [(-5, 1.2), (-3, 0.5), (-2, 1.5), (0, 3), (2, 1.5)])
def test_the_bins_alone_bias_no_measure(centre, spread):
    random = np.random.default_rng(0)
    scores = random.normal(centre, spread, 200_000)
    scored = Scored(scores, (random.random(200_000) < expit(scores)).astype(np.int64))
    ours, truth = released(KIND, scored), KIND.statistics(scored)
    for key, tolerance in {
        "auroc": 0.003,
        "auprc": 0.004,
        "oe_ratio": 0.02,
        "calibration_intercept": 0.03,
        "calibration_slope": 0.04,
        "brier": 0.001,
    }.items():
        assert ours[key].estimate == pytest.approx(truth[key].value, abs=tolerance)
    for risk in THRESHOLDS:
        assert ours[f"net_benefit_at_{risk}"].estimate == pytest.approx(truth[f"net_benefit_at_{risk}"].value)


@pytest.mark.parametrize("noise", [2.0, 10.0])
def test_the_standard_error_holds_the_noise(noise):
    random = np.random.default_rng(0)
    runs = [released(KIND, binary(random, 3000), noise, random) for _ in range(200)]
    for key in ("auroc", "oe_ratio", "calibration_intercept", "sensitivity_at_0.2", "net_benefit_at_0.2"):
        estimates, errors = np.array([(run[key].estimate, run[key].se) for run in runs]).T
        assert errors.mean() == pytest.approx(estimates.std(), rel=0.15)


def test_the_jacobian_of_the_fit_is_close_to_its_derivative():
    random = np.random.default_rng(0)
    noised = KIND.histogram(KIND.contributions(binary(random, 2000)).sum(0) + random.normal(0, 2, KIND.cells))
    fit = Fit.of(noised, KIND.bins, 2.0)
    assert fit.counts.min() > 0
    assert (fit.counts.ravel() + fit.misfit)[noised.ravel() > 100] == pytest.approx(noised[noised > 100], rel=0.02)
    direction = KIND.histogram(random.normal(size=KIND.cells))
    less, more = (Fit.of(noised + sign * 0.2 * direction, KIND.bins, 2.0) for sign in (-1, 1))
    change = (more.counts - less.counts).ravel() + more.misfit - less.misfit
    assert np.linalg.norm(change / 0.4 - fit.jacobian @ direction.ravel()) < 0.1 * np.linalg.norm(direction)


def test_each_patient_adds_a_norm_of_one_and_the_count_of_events_carries_little_more_than_one_sums_noise():
    scored = Scored(np.linspace(-10, 6, 400), np.arange(400) % 2)
    assert np.linalg.norm(KIND.contributions(scored), axis=1) == pytest.approx(1)
    counts = [np.bincount(KIND.bins.of(scored.outputs[first::2])) for first in (0, 1)]
    assert KIND.histogram(KIND.contributions(scored).sum(0)) == pytest.approx(np.array(counts))
    assert np.linalg.norm(KIND.bins.recovery.sum(1)) < 1.75


@pytest.mark.parametrize(("events", "noise"), [(0, 0), (9, 0), (0, 2), (11, 2), (19, 10)])
def test_too_few_events_give_no_number_but_a_noised_ratio_to_those_expected(events, noise):
    scored = Scored(np.linspace(-4, 1, 2000), (np.arange(2000) >= 2000 - events).astype(np.int64))
    found = KIND.released(KIND.contributions(scored).sum(0), noise)
    assert [measure.key for measure in KIND.measures if found[measure.key]] == ["oe_ratio"] * bool(noise)
    assert not noise or found["oe_ratio"].low <= events / expit(scored.outputs).sum() <= found["oe_ratio"].high
    assert found["not_estimated"] == "too few patients with the outcome, by the released count"


@given(
    st.lists(
        st.sampled_from([-1e9, -30, 0, 0, 0, 0.0625, 1, 12, 400, 1e5, 1e9]), min_size=KIND.cells, max_size=KIND.cells
    ),
    st.sampled_from([0, 0.3, 2, 300]),
)
def test_whatever_a_site_sends_gives_ordered_finite_intervals_or_none(cells, noise):
    found = KIND.released(np.array(cells, float), noise)
    json.dumps(found, allow_nan=False, default=vars)
    for measure in KIND.measures:
        if one := found[measure.key]:
            assert one.low <= one.estimate <= one.high
            assert measure.scale != "logit" or 0 <= one.low <= one.high <= 1


@pytest.mark.parametrize("outputs", [0.0, np.nan, np.inf, -np.inf, "perfect"])
def test_a_model_that_is_constant_broken_or_perfect(outputs):
    labels = np.arange(400) % 4 // 3
    scored = Scored(10.0 * labels - 5 if outputs == "perfect" else np.full(400, outputs), labels)
    for found in (exact(KIND, scored), released(KIND, scored)):
        json.dumps(found, allow_nan=False, default=vars)
        assert found["auroc"].estimate == pytest.approx(1 if outputs == "perfect" else 0.5, abs=1e-6)
    assert exact(KIND, scored)["calibration_slope"] is None


@given(st.lists(st.floats(0.001, 0.999), min_size=1, max_size=8, unique=True).map(sorted))
def test_any_thresholds_are_edges_and_give_the_exact_counts(thresholds):
    kind, scored = metrics_for(thresholds), binary(np.random.default_rng(0), 500)
    assert set(logit(thresholds)) <= set(kind.bins.edges)
    ours, truth = released(kind, scored), exact(kind, scored)
    for key in (f"sensitivity_at_{risk}" for risk in thresholds):
        assert vars(ours[key]) == pytest.approx(vars(truth[key]), abs=1e-6)
    json.dumps(released(kind, scored, 2.0, np.random.default_rng(0)), allow_nan=False, default=vars)


@pytest.mark.parametrize(("spread", "is_resolved"), [(0.02, False), (0.1, False), (0.6, True)])
def test_risks_too_close_for_the_bins_get_intervals_that_hold_the_truth_and_are_not_pooled(spread, is_resolved):
    kind, random = metrics_for([0.2]), np.random.default_rng(0)
    truth = random.normal(size=20_000)
    found = Scored(-2.4 + spread * truth, (random.random(20_000) < 1 / (1 + np.exp(2.4 - truth))).astype(int))
    metrics, true = kind.released(kind.contributions(found).sum(0), 0), kind.statistics(found)
    assert all(metrics[key].low < true[key].value < metrics[key].high for key in ("auroc", "oe_ratio"))
    assert (metrics["auroc"].se < 0.01) == is_resolved
    pooled = pooled_metrics(kind.measures, [metrics] * 3)
    assert bool(pooled["auroc"]) == is_resolved
    reason = "pooling needs 3 sites, and at 3 of the 3 the model's risks were too alike to be pooled"
    assert pooled.get("not_estimated") == (None if is_resolved else reason)


@pytest.mark.filterwarnings("error")
def test_a_bin_that_denoising_nearly_emptied_is_spread_without_a_warning():
    counts = np.full((2, len(KIND.bins)), 50.0)
    counts[:, 0] = 1e-320
    assert KIND.bins.shapes(counts).sum(-1) == pytest.approx(1)


def test_risks_too_close_for_the_bins_keep_no_other_measure_from_being_pooled():
    kind, other = metrics_for([0.2]), Measure("mse", "MSE", "plain")
    found = Scored(np.full(2000, -2.4), (np.arange(2000) % 10 == 0).astype(int))
    metrics = kind.released(kind.contributions(found).sum(0), 0) | {"mse": interval(0.3, 1e-4, "plain")}
    pooled = pooled_metrics([other, *kind.measures], [metrics] * 3)
    assert (pooled["mse"].estimate, pooled["auroc"], pooled.get("not_estimated")) == (pytest.approx(0.3), None, None)
