"""The paired difference from a released joint table, against DeLong's test and by simulation."""

import numpy as np
import pytest
from scipy.special import ndtr
from scipy.stats import rankdata

from clinmm.evaluation.comparators import comparator_rows, released_at_site
from clinmm.evaluation.metrics import Scored, metrics_of
from clinmm.site_results.paired import paired_differences
from tests.support import TASKS, study

SCORE = 'comparators.old={feature = "age", scale = "score"}'
GAPS = np.array([1.3, 1.0])
TRUE_DIFFERENCE = -np.diff(ndtr(GAPS / 2**0.5))[0]


def two_scores(count, random, correlation=0.8):
    """Within each outcome the two are normal, so each one's AUROC is known."""
    labels = 1 * (random.random(count) < 0.15)
    errors = random.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], count)
    first, second = (GAPS * (errors + GAPS * (labels[:, None] - 0.5)) - 1.7).T
    return Scored(first, labels), Scored(second, labels)


def released(chosen, model, other, noise=0.0, random=None):
    sums = comparator_rows(metrics_of(chosen), model, {"old": other}).sum(0)
    sums += noise and random.normal(0, noise, len(sums))
    return released_at_site(chosen, chosen.comparators["old"], sums, noise, None)


def delong(first, second, labels):
    def placements(scores):
        ranks = rankdata(scores)
        return [(ranks[labels == k] - rankdata(scores[labels == k])) / (labels != k).sum() for k in (0, 1)]

    others, events = (a - b for a, b in zip(placements(first), placements(second), strict=True))
    return events.mean(), (others.var(ddof=1) / len(others) + events.var(ddof=1) / len(events)) ** 0.5


@pytest.mark.parametrize("correlation", [0, 0.8, 0.97])
def test_the_difference_is_delongs_on_the_patients_who_have_a_score(correlation):
    chosen = study(SCORE)
    model, other = two_scores(3000, np.random.default_rng(0), correlation)
    other.outputs[:400] = np.nan
    value, se = delong(model.outputs[400:], other.outputs[400:], model.labels[400:])
    exact = paired_differences(metrics_of(chosen), model[400:], other[400:], np.arange(2600))["auroc"]
    assert (exact.estimate, exact.se) == pytest.approx((value, se), rel=1e-9)
    own, difference = released(chosen, model, other)
    assert (own["patients"], own["unscored"]) == (2600, 400)
    assert "oe_ratio" not in own
    assert difference["auroc"].estimate == pytest.approx(value, abs=0.003)
    assert 0.95 * se < difference["auroc"].se < 1.2 * se


def test_a_survival_tasks_differences_are_near_the_exact_ones():
    chosen = study(*TASKS["survival"], SCORE)
    random = np.random.default_rng(0)
    first = random.normal(-1, 1, 1500)
    second = 0.8 * first + random.normal(0, 0.6, 1500)
    event, leaves = random.exponential(np.exp(-first)), random.uniform(0, 3, 1500).clip(max=1)
    labels = np.column_stack([np.minimum(event, leaves), event < leaves])
    model, other = (Scored(np.log(np.expm1(np.exp(each))), labels) for each in (first, second))
    exact = paired_differences(metrics_of(chosen), model, other, np.arange(1500))
    for key, found in released(chosen, model, other)[1].items():
        assert found.estimate == pytest.approx(exact[key].estimate, abs=0.004)
        assert found.se == pytest.approx(exact[key].se, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "noise"), [(1000, 0), (1000, 3.6), (4000, 3.6)])
def test_the_interval_of_a_difference_covers_the_truth(count, noise):
    chosen = study(SCORE)
    random = np.random.default_rng(1)
    found = [released(chosen, *two_scores(count, random), noise, random)[1]["auroc"] for _ in range(300)]
    assert 0.92 <= np.mean([one.low <= TRUE_DIFFERENCE <= one.high for one in found]) <= 0.985
