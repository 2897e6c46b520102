import numpy as np
import pytest
import torch

from clinmm.evaluation.metrics import Scored, metrics_of
from clinmm.evaluation.scoring import scored
from clinmm.models.network import Network
from clinmm.models.random_inputs import random_network
from clinmm.models.saved import SavedModel
from clinmm.models.start import starting_weights
from clinmm.study.vocabulary import MOST_NEXT
from tests.support import MODELS, TASKS, random_inputs, study

CHOSEN = study(*MODELS["logistic"], *TASKS["next-visit"])
KIND = metrics_of(CHOSEN)
RATES = np.random.default_rng(0).permutation(60) / 200 + 0.001


@pytest.fixture(scope="module")
def cohort():
    """With the released rates in the weights, and then noise on them as large as that of a long training."""
    network, (inputs, labels) = Network(CHOSEN), random_inputs(CHOSEN, 4000)
    weights = torch.tensor(starting_weights(CHOSEN, RATES.tolist(), 0))
    network.set_weights(weights + 10 * torch.randn(len(weights), generator=torch.Generator().manual_seed(0)))
    with torch.no_grad():
        return scored(network, inputs, labels), network.cpu()(inputs).numpy()


def test_recall_and_the_baseline_equal_a_loop_over_stays(cohort):
    found, log_odds = cohort[0][np.arange(200)], cohort[1][:200]
    expected = {measure.key: [] for measure in KIND.measures}
    for label, own in zip(found.labels.tolist(), log_odds, strict=True):
        coming, earlier = {abs(code) for code in label[:MOST_NEXT] if code}, [c for c in label[MOST_NEXT:] if c]
        baseline = earlier + [code for code in np.argsort(-RATES) + 1 if code not in earlier]
        for rank in (10, 20):
            for who, listed in (("", np.argsort(-own) + 1), ("baseline_", baseline)):
                for part, codes in (("", coming), ("new_", coming - {*earlier}), ("recurring_", coming & {*earlier})):
                    if codes:
                        expected[f"{who}{part}recall_at_{rank}"].append(len(codes & {*listed[:rank]}) / len(codes))
            ours, theirs = (expected[f"{who}recall_at_{rank}"][-1] for who in ("", "baseline_"))
            expected[f"gain_at_{rank}"].append(ours - theirs)
    exact, released = KIND.exact(found, np.arange(200)), KIND.released(KIND.contributions(found).sum(0), 0.0)
    for key, values in expected.items():
        for metrics in (exact, released):
            assert metrics[key].estimate == pytest.approx(np.mean(values))
            assert metrics[key].se == pytest.approx(np.std(values) / len(values) ** 0.5, abs=1e-7)
    assert released["classes"] == exact["classes"]


def test_the_commonest_codes_are_the_studys_even_where_it_starts_from_a_saved_model():
    start, network = SavedModel(CHOSEN, random_network(CHOSEN), False, [], []), Network(CHOSEN)
    network.set_weights(torch.tensor(starting_weights(CHOSEN, RATES.tolist(), 0, start)))
    assert network.head.released.weight.argsort().tolist() == RATES.argsort().tolist()
    assert torch.equal(network.head.terms.weight, start.network.head.terms.weight)


def test_released_intervals_cover_the_truth_under_noise(cohort):
    found, random = cohort[0], np.random.default_rng(1)
    truth, covered = KIND.statistics(found), []
    for _ in range(150):
        summary = KIND.contributions(found[random.integers(4000, size=400)]).sum(0)
        metrics = KIND.released(summary + 3 * random.normal(size=KIND.cells), 3.0)
        keys = ("recall_at_10", "new_recall_at_20", "baseline_recall_at_10", "gain_at_10")
        covered += [metrics[key].low <= truth[key].value <= metrics[key].high for key in keys]
    assert 0.92 <= np.mean(covered) <= 0.98
    assert "too few" in KIND.released(3 * random.normal(size=KIND.cells), 3.0)["not_estimated"]


def test_the_rates_follow_the_tallies_through_their_noise():
    random, labels = np.random.default_rng(0), np.zeros((5000, MOST_NEXT), np.int16)
    has = random.random((5000, 60)) < np.where(np.arange(60) < 20, RATES, 0)
    labels[:, :60] = has * np.arange(1, 61)
    sums = np.append(KIND.count(labels), KIND.tally(labels).sum(0))
    assert KIND.rates(sums + 10 * random.normal(size=62)) == pytest.approx(has.mean(0), rel=0.25, abs=0.015)
    assert all(0 < rate < 1 for sums in (np.zeros(62), -np.ones(62), np.full(62, 1e9)) for rate in KIND.rates(sums))


def test_the_sites_own_model_finds_recurring_codes_and_never_sees_the_patient_that_it_scores(cohort):
    found, patients = cohort[0][np.arange(600)], np.arange(600) // 2
    own = KIND.own_model(None, found, patients)
    assert KIND.statistics(own)["recurring_recall_at_10"].value > 0.95
    labels = found.labels.copy()
    labels[:2, :MOST_NEXT] = -np.resize(np.arange(1, 61), MOST_NEXT)
    other = KIND.own_model(None, Scored(found.outputs, labels), patients)
    assert np.array_equal(other.outputs[:2], own.outputs[:2])
    assert not np.array_equal(other.outputs, own.outputs)
