import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit
from statsmodels.stats.meta_analysis import combine_effects
from statsmodels.stats.proportion import proportion_confint

from clinmm.statistics.estimates import Estimate, NoisedRatio
from clinmm.statistics.meta_analysis import pool, pool_ratios, pooled_metrics
from clinmm.tasks.binary.measures import AUROC

KEYS = ("estimate", "low", "high", "prediction_low", "prediction_high")


def estimates(values, errors):
    return [
        Estimate(value, error, value - 2 * error, value + 2 * error)
        for value, error in zip(values, errors, strict=True)
    ]


@pytest.mark.slow
def test_the_validations_of_euroscore_as_published_by_metamisc(real_data):
    with (real_data / "euroscore.csv").open() as file:
        n, o, e, c = np.array([[row[key] for key in "NOEc"] for row in csv.DictReader(file)], float).T
    half = n / 2 - 1
    variance = c * (1 - c) * (1 + half * (1 - c) / (2 - c) + half * c / (1 + c)) / (o * (n - o))
    auroc = pool(estimates(c, variance**0.5), "logit")
    ratio = pool(estimates(o / e, o / e * ((1 - o / n) / o) ** 0.5), "log")
    assert [getattr(auroc, key) for key in KEYS] == pytest.approx(
        [0.788902, 0.7650864, 0.8109, 0.6818676, 0.8669518], abs=1e-5
    )
    published = [1.1075973, 0.8998973, 1.3632352, 0.429525, 2.8561122]
    assert [getattr(ratio, key) for key in KEYS] == pytest.approx(published, abs=1e-5)


@given(st.integers(0, 10**6), st.integers(3, 30), st.sampled_from([0, 0.1, 1]))
def test_reml_is_the_peak_of_the_restricted_likelihood(seed, count, spread):
    random = np.random.default_rng(seed)
    errors = random.uniform(0.02, 0.5, count)
    values = random.normal(1, np.hypot(errors, spread))
    contrasts = np.diff(np.eye(count), axis=0)

    def likelihood(tau):
        covariance = contrasts @ np.diag(errors**2 + tau**2) @ contrasts.T
        differences = contrasts @ values
        return -np.linalg.slogdet(covariance)[1] - differences @ np.linalg.solve(covariance, differences)

    found = pool(estimates(values, errors), "plain")
    assert likelihood(found.tau) >= max(map(likelihood, np.linspace(0, 4, 200))) - 1e-9


@given(st.integers(0, 10**6), st.integers(3, 30))
def test_the_interval_agrees_with_statsmodels(seed, count):
    """It has no REML, so it is given the variance between sites as part of each site's."""
    random = np.random.default_rng(seed)
    errors, values = random.uniform(0.05, 0.3, count), random.normal(1, 0.4, count)
    found = pool(estimates(expit(values), errors * expit(values) * expit(-values)), "logit")
    theirs = combine_effects(values, errors**2 + found.tau**2, use_t=True)
    expected = theirs.mean_effect_fe, *theirs.conf_int(use_t=True)[2]
    assert [getattr(found, key) for key in KEYS[:3]] == pytest.approx(expit(expected))


def test_sites_of_one_size_give_the_textbook_forms():
    values = np.array([0.2, 0.9, 0.5, 1.4, 0.7])
    found, variance = pool(estimates(values, [0.1] * 5), "plain"), values.var(ddof=1)
    ahead = stats.t.ppf(0.975, 3) * np.sqrt(variance - 0.01 + variance / 5)
    assert (found.tau**2, found.i_squared) == pytest.approx((variance - 0.01, 1 - 0.01 / variance))
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert (found.prediction_low, found.prediction_high) == pytest.approx((0.74 - ahead, 0.74 + ahead))


def test_sites_that_happen_to_agree_do_not_give_a_certain_forecast():
    found = pool(estimates([0.8] * 4, [0.02] * 4), "logit")
    assert found.prediction_high - found.prediction_low > 0.08


def test_too_few_sites_give_no_number_and_say_so():
    sites = [{"auroc": one} for one in (*estimates([0.7, 0.8], [0.02, 0.02]), None)]
    assert pooled_metrics([AUROC], sites) == {
        "auroc": None,
        "not_estimated": "pooling needs 3 sites with an estimate, and only 2 have one",
    }
    assert pool(estimates([0.7, 0.8, 1.0], [0.02, 0.02, 0.0]), "logit") is None


def test_many_small_sites_that_hide_their_differences_still_give_a_prediction_that_covers():
    random = np.random.default_rng(0)
    held = []
    for _ in range(400):
        found = pool(estimates(random.normal(0, np.hypot(0.2, 0.2), 12), [0.2] * 12), "plain")
        held.append(np.diff(stats.norm.cdf([found.prediction_low, found.prediction_high], 0, 0.2)))
    assert np.mean(held) > 0.94


def noised_shares(random, sites, size, noise=10.0):
    """Hits over hits and misses, each with noise. The true share is 0.8."""
    hits = random.binomial(size, 0.8, sites)
    hits, misses = random.normal([hits, size - hits], noise)
    variances = noise**2, noise**2, 2 * noise**2
    return [NoisedRatio(top, bottom, *variances, size) for top, bottom in zip(hits, hits + misses, strict=True)]


def test_sites_too_small_for_a_figure_of_their_own_are_pooled_without_a_shift():
    random = np.random.default_rng(0)
    studies = [noised_shares(random, 40, 25) for _ in range(150)]
    assert np.mean([one.estimate("logit") is None for one in studies[0]]) > 0.4
    found = [pool_ratios(ratios, "logit") for ratios in studies]
    values = np.array([one.estimate for one in found])
    assert {one.sites for one in found} == {40}
    assert abs(values.mean() - 0.8) < 0.25 * values.std()
    assert np.mean([one.low < 0.8 < one.high for one in found]) > 0.9


def test_empty_sites_neither_make_a_pooled_figure_nor_move_one():
    random = np.random.default_rng(0)
    large, empty = noised_shares(random, 3, 2000), noised_shares(random, 20, 0)
    assert pool_ratios(empty, "logit") is None
    assert pool_ratios(large[:2] + empty, "logit") is None
    assert pool_ratios(large + empty, "logit").estimate == pytest.approx(
        pool_ratios(large, "logit").estimate, abs=0.002
    )


def test_with_no_noise_a_ratios_interval_is_wilsons():
    found = NoisedRatio(12, 40, 0, 0, 0, 40).estimate("logit")
    assert (found.low, found.high) == pytest.approx(proportion_confint(12, 40, method="wilson"))
