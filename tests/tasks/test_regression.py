import numpy as np
import pytest
from hypothesis import given
from hypothesis import seed as examples_from
from hypothesis import strategies as st
from known_truth import metrics_for, regression
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics import mean_absolute_error

from clinmm.evaluation.metrics import Scored, metrics_of
from clinmm.evaluation.performance import Performance
from clinmm.study.file import load_study
from clinmm.tasks.regression.config import Quantity
from clinmm.tasks.regression.sections import sections

KIND = metrics_of(load_study("length-of-stay"))


def test_the_exact_measures_are_scikit_learns():
    scored = regression(np.random.default_rng(0), 400)
    predicted, real = KIND.columns(scored.outputs)["prediction"], scored.labels
    found = {key: one.value for key, one in KIND.statistics(scored).items()}
    error, of_median = mean_absolute_error(real, predicted), mean_absolute_error(real, np.full(400, np.median(real)))
    wanted = {"mae": error, "median_mae": of_median, "mae_saved": of_median - error}
    assert found == pytest.approx(wanted | {"exceeded": np.mean(real > predicted)})


@examples_from(0)
@given(st.integers(0, 1000), st.floats(-1, 1), st.booleans())
def test_without_noise_a_release_gives_the_exact_measures(seed, shift, log):
    """Near a shift of 1 the knots are sparse, and one sample in a hundred gets a `median_mae` se up to 19% wide."""
    kind = metrics_for(
        kind="regression", quantity=Quantity(unit="d", range=[1, 300], centre=50, scale=0.5 if log else 12, log=log)
    )
    random = np.random.default_rng(seed)
    outputs = random.normal(shift, 1, 500)
    scored = Scored(outputs, kind.truth(outputs + random.normal(0, 1.3, 500)))
    released, exact = kind.released(kind.contributions(scored).sum(0), 0), kind.exact(scored, np.arange(500))
    assert released["patients"] == 500
    assert vars(released["mae"]) == pytest.approx(vars(exact["mae"]))
    assert released["exceeded"].estimate == pytest.approx(exact["exceeded"].estimate)
    assert 0.97 < released["median_mae"].se / exact["median_mae"].se < 1.15
    assert released["median_mae"].estimate == pytest.approx(exact["median_mae"].estimate, rel=0.004)
    assert released["mae_saved"].se >= exact["mae_saved"].se
    for point in released["calibration"]:
        assert point["lower_quartile"] < point["median"] < point["upper_quartile"]


def test_a_median_far_from_the_centre_is_not_compared_with():
    scored = Scored(np.full(100, 3.5), np.linspace(30, 50, 100))
    found = KIND.released(KIND.contributions(scored).sum(0), 0)
    assert (bool(found["mae"]), found["median_mae"], found["mae_saved"]) == (True, None, None)
    assert KIND.findings({"a": Performance(**found)}) == []
    assert "no MAE of the median" in str(sections(KIND, {"a": Performance(**found)}, None))


def test_noise_alone_gives_no_estimate():
    for seed in range(20):
        found = KIND.released(np.random.default_rng(seed).normal(0, 1.5, KIND.cells), 1.5)
        assert "too few patients" in found["not_estimated"]


def test_the_sites_own_model_is_as_good_as_a_median_regression():
    random = np.random.default_rng(0)
    features = random.normal(size=(600, 4)).astype(np.float32)
    positions = features[:, 0] + 1.5 * random.exponential(size=600) - 1
    own = KIND.own_model(features, Scored(positions, KIND.truth(positions)), np.arange(600)).outputs
    best = QuantileRegressor(alpha=0).fit(features, positions).predict(features)
    assert np.abs(own - positions).mean() == pytest.approx(np.abs(best - positions).mean(), rel=0.02)


SIZES = st.integers(-12, 12).map(lambda power: 10.0**power)


@given(SIZES, SIZES, st.floats(1.001, 1e3), st.booleans(), st.floats(width=32), st.floats(width=32))
def test_under_any_quantity_a_stay_adds_at_most_one(centre, scale, width, log, output, label):
    kind = metrics_for(
        kind="regression",
        quantity=Quantity(unit="d", range=[centre / width, centre * width], centre=centre, scale=scale, log=log),
    )
    summary = kind.contributions(Scored(np.array([output]), kind.truth(np.float32([label])))).sum(0)
    assert summary.shape == (kind.cells,)
    assert np.linalg.norm(summary) <= 1 + 1e-12
    assert kind.released(100 * summary, 0)["patients"] == 100
