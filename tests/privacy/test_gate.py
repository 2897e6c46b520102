"""The gate, handed contributions and requests that no task or method of clinmm would give it."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from clinmm.privacy.fixed_point import FixedPoint
from clinmm.privacy.gate import Gate, Round
from clinmm.privacy.ledger import Ledger
from clinmm.privacy.lifetime import Budget
from clinmm.privacy.masking import Masks
from clinmm.privacy.query import Descent, Query, Training
from clinmm.privacy.sampling import Patients
from clinmm.privacy.sums import Gradients
from clinmm.runtime.codes import RefusalError
from clinmm.runtime.compute import device, padded

OWNERS = np.array([0, 1, 1, 1, 2, 3, 4, 5, 6, 7])
SIZE = 4
ONCE = Query("once", "", SIZE, bound=20.0, share=0.3, stays=3, sigma=4.0)
SUMMED = replace(ONCE, name="summed", rounds=2, runs=2)
GRADIENT = replace(SUMMED, name="gradient", size=None, descent=Descent(1.0))
BUCKETED = replace(GRADIENT, name="bucketed", descent=Descent(1.0, buckets=8))
QUERIES = [ONCE, SUMMED, GRADIENT, BUCKETED]
ALONE = Training((), ("a",), 1, False, 1)
MASKED = Training((), ("a", "b", "c"), 2, True, 1)
KEYS = {site: Ed25519PrivateKey.generate() for site in "abc"}
ROSTER = {site: key.public_key().public_bytes_raw() for site, key in KEYS.items()}
VALUES = np.random.default_rng(0).normal(size=(len(OWNERS), SIZE))


@pytest.fixture
def new_gate(tmp_path):
    """Gates with one seed, and so with the same noise."""
    numbers = itertools.count()

    def make(queries=QUERIES, failures=None, cost=Budget(8, 1e-5)):  # noqa: B008
        ledger = Ledger(tmp_path / f"{next(numbers)}.sqlite")
        ledger.reserve("study", "", cost, None, [*queries, ALONE, MASKED])
        ledger.approve("study")
        on_failure = pytest.fail if failures is None else failures.append
        return Gate(ledger, "study", Patients(OWNERS), Masks("study", "a", KEYS["a"], ROSTER), on_failure, seed=0)

    return make


def round_of(number=0, training=ALONE, keys=None, weight=0.0):
    return Round(f"round {number}", training, keys or {}, np.full(SIZE, weight, np.float32), 10.0, 10.0)


def listed(gate, sites):
    return {site: gate.masks.key if site == "a" else Masks("study", site, KEYS[site], ROSTER).key for site in sites}


def hostile(query, patient, fault):
    """Ordinary contributions, but for one patient's."""

    def rows(stays):
        is_theirs, values = OWNERS[stays] == patient, VALUES[stays]
        if not is_theirs.any():
            return values
        if fault == "raises":
            raise ZeroDivisionError
        if fault == "more rows":
            return np.vstack([values, values])
        if fault == "a raw record":
            return np.hstack([values, values])
        return np.where(is_theirs[:, None], fault, values)

    if not query.descent:
        return rows
    model = torch.nn.Linear(SIZE, 1, bias=False).to(device())

    def losses(batch):
        with np.errstate(all="ignore"):
            given = rows(padded(batch.rows, batch.size).numpy()).astype(np.float32)
        return model(torch.tensor(given, device=device()))[:, 0]

    return Gradients(model, losses, 32)


def noised_sum(gate, query, contributions):
    if not query.rounds:
        return np.array(gate.release(query, contributions))
    values, saturated = FixedPoint.of(query, ALONE, 10.0).decode(gate.upload(query, round_of(), contributions))
    assert not saturated
    return values * (query.divisor(10.0) if query.descent else 1)


@pytest.mark.parametrize("patient", [0, 1])
@pytest.mark.parametrize("fault", [1e3, -1e15, 1e300, np.inf, np.nan, "raises", "more rows", "a raw record"])
@pytest.mark.parametrize("query", QUERIES, ids=lambda query: query.name)
def test_no_contribution_moves_a_release_past_its_bound(new_gate, query, fault, patient):
    failures = []
    found = noised_sum(new_gate(failures=failures), query, hostile(query, patient, fault))
    without = noised_sum(new_gate(), query, hostile(query, patient, 0.0))
    shift, rounding = np.linalg.norm(found - without), 0.2
    assert shift <= query.mechanism.sensitivity + rounding
    assert len(failures) == isinstance(fault, str)
    if fault == 1e3:
        assert shift > 0.9 * query.bound
    elif (isinstance(fault, str) or not np.isfinite(fault)) and not query.buckets:
        assert shift <= rounding  # Nobody else's contribution was lost with it.


def test_the_noise_is_sigma_times_the_bound(new_gate):
    wide = replace(ONCE, size=20_000)
    noise = new_gate([wide]).release(wide, lambda stays: np.zeros((len(stays), 20_000)))
    assert np.std(noise) == pytest.approx(80, rel=0.02)


def test_a_release_is_on_record_before_any_contribution_is_computed(new_gate):
    gate, recorded = new_gate(), []
    gate.release(ONCE, lambda stays: recorded.extend(gate.ledger.releases("study")) or VALUES[stays])
    assert recorded == ["once"]


@pytest.mark.parametrize("change", [{"sigma": 0.0}, {"sigma": 3.9}, {"bound": 21.0}, {"stays": 4}, {"name": "other"}])
def test_a_query_that_was_not_reserved_is_refused(new_gate, change):
    gate = new_gate()
    with pytest.raises(RefusalError, match="NOT_IN_PLAN"):
        gate.release(replace(ONCE, **change), pytest.fail)
    assert not gate.ledger.releases("study")


@pytest.mark.parametrize("change", [{"noise_sharers": 400}, {"threshold": 1}, {"masked": False}])
def test_a_training_that_was_not_reserved_is_refused(new_gate, change):
    gate = new_gate()
    training = replace(MASKED, **change)
    with pytest.raises(RefusalError, match="NOT_IN_PLAN"):
        gate.upload(GRADIENT, round_of(0, training, listed(gate, "abc" * training.masked)), hostile(GRADIENT, 0, 0.0))


def test_a_masked_query_cannot_be_released_in_the_clear_nor_the_reverse(new_gate):
    gate = new_gate()
    for ask in (lambda: gate.release(SUMMED, pytest.fail), lambda: gate.upload(ONCE, round_of(), pytest.fail)):
        with pytest.raises(RefusalError, match="NOT_IN_PLAN"):
            ask()


def test_a_query_runs_no_more_often_than_was_reserved(new_gate):
    gate = new_gate()
    for number in range(2):
        gate.upload(SUMMED, round_of(number), VALUES.__getitem__)
    with pytest.raises(RefusalError, match="NOT_IN_PLAN"):
        gate.upload(SUMMED, round_of(2), pytest.fail)
    assert list(gate.ledger.releases("study")) == ["round 0", "round 1"]


@pytest.mark.parametrize("query", [replace(ONCE, sigma=0.0), replace(ONCE, sigma=0.3), replace(SUMMED, runs=100)])
def test_queries_that_cost_more_than_the_study_states_cannot_be_reserved(new_gate, query):
    with pytest.raises(RefusalError, match="cost more"):
        new_gate([query])


def test_withdrawing_stops_a_release_that_is_being_computed(new_gate):
    for ask in (
        lambda *own: Gate.release(own[0], ONCE, own[1]),
        lambda *own: own[0].upload(SUMMED, round_of(), own[1]),
    ):
        gate = new_gate()
        with pytest.raises(RefusalError, match="NOT_APPROVED"):
            ask(gate, lambda stays, gate=gate: gate.ledger.end("study", "", "withdrawn") or VALUES[stays])


def test_a_release_that_a_crash_cut_short_is_computed_once_more_and_charged_once(new_gate):
    gate = replace(new_gate(), seed=None)
    gate.ledger.record("study", ONCE, "once")
    assert gate.release(ONCE, VALUES.__getitem__) == gate.release(ONCE, pytest.fail)
    assert list(gate.ledger.releases("study")) == ["once"]


def test_after_a_restart_the_same_request_gets_the_same_bytes_and_any_other_a_refusal(new_gate, tmp_path):
    gate = new_gate()
    asked = round_of(0, MASKED, listed(gate, "abc"))
    first = gate.upload(SUMMED, asked, VALUES.__getitem__)
    restarted = replace(gate, ledger=Ledger(gate.ledger.database.path), masks=Masks("study", "a", KEYS["a"], ROSTER))
    assert np.array_equal(restarted.upload(SUMMED, asked, pytest.fail), first)
    fewer = {site: asked.keys[site] for site in "ab"}
    for other in ({"keys": fewer}, {"weights": asked.weights + 1}, {"total_count": 11.0}):
        with pytest.raises(RefusalError, match="ALREADY_RELEASED"):
            gate.upload(SUMMED, replace(asked, **other), pytest.fail)
    (stored,) = tmp_path.glob("*.upload-*")
    stored.write_bytes(stored.read_bytes()[:-4] + bytes(4))
    with pytest.raises(RefusalError, match="ALREADY_RELEASED"):
        gate.upload(SUMMED, asked, pytest.fail)
    gate.ledger.end("study", "", "ended")
    assert not stored.exists()


def test_without_noise_one_state_is_answered_for_one_set_of_sites_only(new_gate):
    exact = replace(SUMMED, sigma=0.0, runs=9)
    gate = new_gate([exact], cost=None)
    for number, sites, weight in ((0, "abc", 0.0), (1, "abc", 0.0), (2, "ab", 0.5)):
        gate.upload(exact, round_of(number, MASKED, listed(gate, sites), weight), VALUES.__getitem__)
    with pytest.raises(RefusalError, match="ALREADY_RELEASED"):
        gate.upload(exact, round_of(3, MASKED, listed(gate, "ab")), pytest.fail)


@pytest.mark.parametrize(
    ("query", "sharers"),
    [
        (GRADIENT, [33, 2, 1, 1]),
        (BUCKETED, [1] * 4),
        (SUMMED, [1] * 4),
        (replace(GRADIENT, descent=Descent(1, 2)), [1] * 4),
    ],
)
def test_a_site_adds_all_of_its_noise_unless_enough_honest_sites_are_listed(query, sharers):
    fifty = Training((), tuple(map(str, range(50))), 2, True, 50 - 17)
    assert [fifty.sharers(query, count) for count in (50, 19, 18, 3)] == sharers
