import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from known_truth import multiclass, multiclass_metrics
from sklearn import metrics
from statsmodels.stats.inter_rater import cohens_kappa

from clinmm.evaluation.metrics import Scored
from tests.evaluation.scores import exact, released

KIND = multiclass_metrics()


@given(st.integers(0, 10**6), st.integers(300, 1500))
def test_the_measures_agree_with_scikit_learn_and_statsmodels(seed, size):
    scored = multiclass(np.random.default_rng(seed), size)
    pair = scored.labels, scored.outputs.argmax(1)
    expected = {
        "kappa": metrics.cohen_kappa_score(*pair),
        "macro_f1": metrics.f1_score(*pair, average="macro"),
        "accuracy": metrics.accuracy_score(*pair),
    }
    for found in (exact(KIND, scored), released(KIND, scored)):
        assert {key: found[key].estimate for key in expected} == pytest.approx(expected)
        assert found["confusion"] == metrics.confusion_matrix(*pair).tolist()
        assert found["kappa"].se == pytest.approx(cohens_kappa(metrics.confusion_matrix(*pair)).std_kappa)


@pytest.mark.parametrize("noise", [0.0, 10.0])
def test_the_standard_error_holds_the_noise(noise):
    kind, random = multiclass_metrics(plans=True), np.random.default_rng(0)

    def draw():
        plans = {"plan_valid": random.random(2000) < 0.9, "plan_agreement": random.beta(1, 1, 2000)}
        return released(kind, replace(multiclass(random, 2000), **plans), noise, random)

    runs = [draw() for _ in range(400)]
    for key in ("kappa", "macro_f1", "accuracy", "plan_validity"):
        estimates, errors = np.array([(run[key].estimate, run[key].se) for run in runs]).T
        assert errors.mean() == pytest.approx(estimates.std(), rel=0.12)
    assert np.mean([run["plan_validity"].estimate for run in runs]) == pytest.approx(0.9, abs=0.003)
    assert np.mean([run["plan_agreement"].low <= 0.5 <= run["plan_agreement"].high for run in runs]) > 0.93


def test_a_rare_class_takes_macro_f1_away_and_a_single_class_everything():
    labels = np.repeat([0, 1, 2, 3], [200, 100, 100, 3])
    found = released(KIND, Scored(np.eye(4)[labels], labels))
    assert (found["kappa"].estimate, found["macro_f1"]) == (1, None)
    assert "too few" in released(KIND, Scored(np.eye(4)[labels[:205]], labels[:205]))["not_estimated"]


@given(
    st.lists(st.sampled_from([-1e9, -30, 0, 0, 0.0625, 1, 12, 400, 400, 1e5, 1e9]), min_size=16, max_size=16),
    st.sampled_from([0, 2, 300]),
)
def test_whatever_a_site_sends_gives_ordered_finite_intervals_or_none(cells, noise):
    found = KIND.released(np.array(cells, float), noise)
    json.dumps(found, allow_nan=False, default=vars)
    assert all(one.low <= one.estimate <= one.high for m in KIND.measures if (one := found[m.key]))
