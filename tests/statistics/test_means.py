import numpy as np
import pytest

from clinmm.statistics.estimates import clustered_variance
from clinmm.statistics.means import Bounded, Means

MEANS = Means(Bounded("error", 0, 60, share=3), Bounded("recall", 0, 1))


def sample(random, size):
    values = {"error": random.exponential(6, size), "recall": random.beta(2, 3, size)}
    return values, {"recall": random.random(size) < 0.5}


def test_no_stay_adds_more_than_one():
    odd = [np.nan, np.inf, -np.inf, 3e38, -1]
    norms = [
        np.linalg.norm(MEANS.contributions({"error": [60 * value], "recall": [value]}, {"recall": [weight]}).sum(0))
        for value in [*np.linspace(0, 1, 101), *odd]
        for weight in [0, 0.5, 1, *odd]
    ]
    assert max(norms) == pytest.approx(1, rel=1e-12)
    assert MEANS.contributions({"error": [], "recall": []}).sum(0).tolist() == [0] * MEANS.cells


def test_without_noise_a_release_gives_the_exact_means_and_variances():
    values, weights = sample(np.random.default_rng(0), 300)
    released, exact = MEANS.released(MEANS.contributions(values, weights).sum(0), 0), MEANS.statistics(values, weights)
    assert released["recall"].value == pytest.approx(values["recall"][weights["recall"]].mean())
    for key, one in exact.items():
        found = released[key].estimate("plain")
        assert found.estimate == pytest.approx(one.value)
        assert found.se**2 == pytest.approx(clustered_variance(one.slopes, np.arange(300)))


@pytest.mark.parametrize("noise", [0, 2, 6])
def test_intervals_cover_the_truth(noise):
    random, covered = np.random.default_rng(1), []
    for _ in range(1000):
        summary = MEANS.contributions(*sample(random, 500)).sum(0) + random.normal(0, noise, MEANS.cells)
        found = MEANS.released(summary, noise)
        pairs = ((found["error"].estimate("plain"), 6), (found["recall"].estimate("logit"), 0.4))
        covered.append([one.low <= truth <= one.high for one, truth in pairs])
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.02)


def test_too_few_patients_give_no_mean():
    assert MEANS.released(MEANS.contributions(*sample(np.random.default_rng(0), 15)).sum(0), 2) == {
        "error": None,
        "recall": None,
    }
