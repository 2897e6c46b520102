"""What stays at a site: its own model, paired differences and the recalibration."""

import numpy as np
import pytest
import statsmodels.api as sm
from known_truth import binary, metrics_for, multiclass, multiclass_metrics
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from clinmm.evaluation.metrics import Scored
from clinmm.site_results.paired import mean_over_sites, paired_differences
from clinmm.site_results.recalibration import Recalibration
from clinmm.statistics.estimates import Estimate
from clinmm.statistics.ridge import cross_validated, fit, one_class
from tests.evaluation.scores import THRESHOLDS

KIND = metrics_for(THRESHOLDS)


def test_a_paired_difference_is_delongs():
    random = np.random.default_rng(0)
    first = binary(random, 400)
    second = Scored((first.outputs + random.normal(size=400)).round(1), first.labels)
    wins = np.array(
        [(1 + np.sign(s.outputs[s.labels == 1, None] - s.outputs[s.labels == 0])) / 2 for s in (first, second)]
    )
    gaps = wins[0] - wins[1]
    variance = sum(gaps.mean(axis).var(ddof=1) / gaps.mean(axis).size for axis in (0, 1))
    found = paired_differences(KIND, first, second, np.arange(400))["auroc"]
    assert (found.estimate, found.se**2) == pytest.approx((gaps.mean(), variance))


def test_a_mean_over_sites_needs_them_all():
    sites = [Estimate(0.1, 0.03, 0.04, 0.16), Estimate(0.3, 0.04, 0.22, 0.38)]
    assert [mean_over_sites(sites).estimate, mean_over_sites(sites).se] == pytest.approx([0.2, 0.025])
    assert mean_over_sites([*sites, None]) is None


def test_the_sites_own_model_is_scikit_learns_ridge():
    random = np.random.default_rng(0)
    features = random.normal(size=(600, 8)).astype(np.float32)
    labels = (features[:, :3] + random.gumbel(size=(600, 3))).argmax(1)
    design = np.hstack([features, np.ones((600, 1), np.float32)])
    weights = fit(one_class, design, np.eye(3)[labels], 12.0, np.zeros((9, 3)))
    assert pytest.approx(LogisticRegression(C=1 / 12).fit(features, labels).coef_, abs=0.01) == weights[:-1].T


def test_cross_validation_learns_a_signal_and_never_sees_a_patient_twice():
    random = np.random.default_rng(0)
    features, patients = random.normal(size=(300, 150)).astype(np.float32), np.repeat(np.arange(300), 3)

    def auroc(labels):
        logits = cross_validated(one_class, features[patients], np.eye(2)[labels[patients].astype(np.int64)], patients)
        return roc_auc_score(labels[patients], KIND.outputs_of(logits))

    assert auroc(random.random(300) < 0.4) < 0.6
    assert auroc(features[:, :5].sum(1) > 0) > 0.8


def test_a_recalibration_is_a_logistic_regression_on_the_log_odds():
    scored = binary(np.random.default_rng(0), 2000)
    found = Recalibration.fit("a", "hash", KIND, scored)
    line = sm.Logit(scored.labels, sm.add_constant(scored.outputs)).fit(disp=0)
    assert (found.intercepts[1], found.slope) == pytest.approx(line.params, abs=1e-4)
    assert expit(found.apply(KIND, scored.outputs)) == pytest.approx(line.predict(), abs=1e-4)


def test_a_small_site_gets_only_an_intercept_and_a_tiny_one_nothing():
    scored = binary(np.random.default_rng(0), 150)
    found = Recalibration.fit("a", "hash", KIND, scored)
    assert (found.slope, expit(found.apply(KIND, scored.outputs)).sum()) == pytest.approx((1, scored.labels.sum()))
    assert Recalibration.fit("a", "hash", KIND, scored[np.arange(30)]) is None


def test_a_recalibration_of_several_classes_finds_their_rates():
    scored = multiclass(np.random.default_rng(0), 20_000)
    found = Recalibration.fit("a", "hash", multiclass_metrics(), scored)
    assert [found.slope, *found.intercepts] == pytest.approx([1.5, *np.log([1, 2 / 3, 1 / 3, 2 / 9])], abs=0.08)
