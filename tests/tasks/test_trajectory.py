import numpy as np
import pytest
import torch

from clinmm.evaluation.metrics import Scored, metrics_of
from clinmm.evaluation.performance import Performance
from clinmm.planning.plan import make_plan
from clinmm.tasks.trajectory import process
from clinmm.tasks.trajectory.forecast import MOST_MEASUREMENTS
from clinmm.tasks.trajectory.sections import sections
from tests.support import TASKS, study

PRIVATE = study(*TASKS["trajectory"])
KIND, EXACT = metrics_of(PRIVATE), metrics_of(study(*TASKS["trajectory"], "privacy.enabled=false"))
KEYS = [measure.key for measure in KIND.of_errors]


def truthful(size, seed=0):
    """Stays that follow the very processes that the model gives them, and are measured at the study's times."""
    random, forecast = np.random.default_rng(seed), KIND.forecast
    outputs = random.normal(0, 0.2, (size, 1 + process.PARAMETERS))
    mean, covariance = (x.numpy() for x in forecast.moments(torch.tensor(outputs)))
    values = mean + (np.linalg.cholesky(covariance) @ random.normal(size=(size, 3, 1)))[..., 0]
    labels = np.zeros((size, 1 + 2 * MOST_MEASUREMENTS), np.float32)
    labels[:, 0] = forecast.expanded(torch.tensor(outputs[:, 0]), torch.tensor(values.max(1)))
    labels[:, 1:4], labels[:, 1 + MOST_MEASUREMENTS :][:, :3] = forecast.times, values
    return Scored(outputs, labels, disturbed=outputs + np.eye(outputs.shape[1])[0] * 0.1)


def test_a_true_model_is_found_to_be_calibrated():
    found = KIND.exact(truthful(4000), np.arange(4000))
    assert found["coverage"].estimate == pytest.approx(0.95, abs=0.01)
    assert found["variance_calibration"].estimate == pytest.approx(1, abs=0.05)
    assert (found["oe_ratio"].estimate, found["calibration_slope"].estimate) == pytest.approx((1, 1), abs=0.12)
    assert [abs(point["observed"] - point["forecast"]) < 1.5 * point["margin"] for point in found["course"]] == [
        True
    ] * 3


def test_the_risk_that_is_scored_is_the_one_that_predict_gives_and_a_site_calibrates_its_own():
    scored = truthful(300)
    scored.labels[::2, 0] = 0  # As if these were not measured when it would have shown.
    lowered = Scored(np.hstack([scored.outputs, np.tile([-0.8, 0], (300, 1))]), scored.labels)
    risk, found = KIND.columns(lowered.outputs)["risk"], KIND.statistics(lowered)
    assert (risk < KIND.columns(scored.outputs)["risk"]).all()
    assert found["brier"].value == pytest.approx(np.mean((risk - scored.labels[:, 0]) ** 2))
    own = KIND.own_model(np.zeros((300, 1), np.float32), scored, np.arange(300))
    assert KIND.statistics(own)["oe_ratio"].value == pytest.approx(1, abs=0.02)


def test_the_measures_are_those_of_the_columns_that_predict_gives():
    scored = truthful(50)
    columns, found = KIND.columns(scored.outputs), KIND.statistics(scored)
    forecast, low, high = (
        np.stack([columns[f"{name}_{at}"] for at in KIND.course.at], 1) for name in ("forecast", "low", "high")
    )
    real = KIND.forecast.value(torch.tensor(scored.labels[:, 1 + MOST_MEASUREMENTS :][:, :3])).numpy()
    errors = real - forecast
    expected = {
        "mse": errors**2,
        "mse_saved": (real - columns["latest"][:, None]) ** 2 - errors**2,
        "mae": abs(errors),
        "coverage": (low <= real) & (real <= high),
        "width": high - low,
        "variance_calibration": (errors / ((high - low) / 2 / 1.959964)) ** 2,
        "rnh": (0.1 * KIND.feature.scale / abs(errors)).clip(max=1),
    }
    assert {key: found[key].value for key in KEYS} == pytest.approx(
        {key: x.mean() for key, x in expected.items()}, rel=1e-5
    )
    assert columns["threshold"] == pytest.approx(columns["latest"] + 1.5)


def test_without_privacy_a_release_gives_the_exact_figures():
    scored = truthful(300)
    released, exact = EXACT.released(EXACT.contributions(scored).sum(0), 0), EXACT.exact(scored, np.arange(300))
    for key in KEYS:
        assert vars(released[key]) == pytest.approx(vars(exact[key]), rel=1e-6)
    assert released["classes"] == exact["classes"]
    for point, own in zip(released["course"], exact["course"], strict=True):
        assert point | {"margin": own["margin"]} == pytest.approx(own)
        assert own["margin"] <= point["margin"]  # It cannot tell that every stay has a third of a weight there.


@pytest.mark.slow
def test_released_intervals_hold_the_truth():
    population, random = truthful(20_000), np.random.default_rng(1)
    truth, noise = KIND.statistics(population), make_plan(PRIVATE, "abcd").queries["evaluation"].noise
    parts = np.stack(
        [KIND.contributions(population[np.arange(start, start + 100)]).sum(0) for start in range(0, 20_000, 100)]
    )
    held = []
    for _ in range(300):
        found = KIND.released(parts[random.integers(200, size=6)].sum(0) + random.normal(0, noise, KIND.cells), noise)
        held.append([found[key].low <= truth[key].value <= found[key].high for key in KEYS])
    assert np.mean(held, 0).min() > 0.91


def test_forecasts_that_are_too_sure_have_a_variance_calibration_above_1_and_one_stay_moves_it_little():
    scored = truthful(2000)
    values, forecast = scored.labels[:, 1 + MOST_MEASUREMENTS :][:, :3], KIND.forecast
    values += 0.3 * (values - forecast.moments(torch.tensor(scored.outputs))[0].numpy())

    def released():
        return KIND.released(KIND.contributions(scored).sum(0), 0)["variance_calibration"].estimate

    assert (before := released()) == pytest.approx(1.3**2, rel=0.07)
    values[0] = 1e6
    assert 0 < released() - before <= 9 / 2000


def test_a_small_site_gives_no_estimate_and_one_with_few_expansions_gives_no_auroc():
    assert "too few" in KIND.released(KIND.contributions(truthful(12)).sum(0), 2)["not_estimated"]
    scored = truthful(300)
    found = KIND.released(KIND.contributions(scored[scored.labels[:, 0] == 0]).sum(0), 2)
    assert found["mse"]
    assert found["auroc"] is None
    assert "not_estimated" not in found
    assert [section.title for section in sections(KIND, {"a": Performance(**found)}, None)] == [
        "Forecasts",
        "Risk of expansion",
    ]


def test_a_sites_own_model_finds_a_linear_rise():
    scored = truthful(400)
    features = (5 * scored.outputs[:, 1:2]).astype(np.float32)
    own, blind = (KIND.statistics(KIND.own_model(x, scored, np.arange(400))) for x in (features, 0 * features))
    assert own["mse"].value < 0.95 * blind["mse"].value
    assert own["coverage"].value == pytest.approx(0.95, abs=0.025)
