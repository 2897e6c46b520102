import math
import tracemalloc

import pytest
from opacus.accountants import PRVAccountant
from scipy.stats import norm

from clinmm.privacy.accounting import Mechanism, epsilon_of, quick_epsilon_of

# From Google's dp-accounting: PLD, add or remove, Poisson sampling.
VECTORS = [
    (0.01, 1.0, 1000, 1e-5, 1.8282),
    (0.004, 1.1, 15000, 1e-5, 2.2955),
    (0.1, 2.0, 200, 1e-5, 3.3597),
    (0.25, 4.0, 100, 1e-6, 3.0449),
    (0.02, 0.7, 2000, 1e-5, 12.8830),
    (1, 10, 50, 1e-5, 2.9432),
]


@pytest.mark.parametrize(("rate", "sigma", "steps", "delta", "reference"), VECTORS)
def test_epsilon_is_just_above_the_reference(rate, sigma, steps, delta, reference):
    assert reference <= epsilon_of([Mechanism(sigma, 1.0, rate, steps)], delta) <= reference + 0.02


def test_four_trainings_compose_however_they_are_interleaved():
    rounds = [Mechanism(2.0, 1.0, 0.1, 1)] * 800
    assert epsilon_of(rounds, 1e-5) == pytest.approx(7.28, abs=0.03)
    other = Mechanism(5.0, 1.0)
    assert epsilon_of([*rounds[:400], other, *rounds[400:]], 1e-5) == epsilon_of([other, *rounds], 1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("delta", [1e-2, 1e-5, 1e-10])
@pytest.mark.parametrize("history", [[(4.6, 0.25, 120), (3.0, 1.0, 1)], [(0.6, 0.02, 7)], [(90.0, 0.5, 40)]])
def test_the_accountant_gives_what_the_whole_of_opacus_does(history, delta):
    whole = PRVAccountant()
    whole.history = history
    ours = epsilon_of([Mechanism(sigma, 1.0, rate, steps) for sigma, rate, steps in history], delta)
    assert ours == pytest.approx(whole.get_epsilon(delta), abs=2e-4)


def test_many_steps_at_a_huge_epsilon_take_little_memory_and_are_not_understated():
    reference = 84.74  # From dp-accounting, as above.
    tracemalloc.start()
    epsilon = epsilon_of([Mechanism(4.6, 1.0, 0.25, 30_000)], 1e-5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reference <= epsilon <= 1.003 * reference
    assert peak < 300e6


def test_past_the_reach_of_a_grid_the_bound_is_by_renyi_dp():
    mechanisms = [Mechanism(0.5, 1.0, 0.25, 30_000)]
    assert epsilon_of(mechanisms, 1e-5) == quick_epsilon_of(mechanisms, 1e-5)


def test_no_release_costs_nothing():
    assert epsilon_of([Mechanism(1.0, 1.0, steps=0)], 1e-5) == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scale", [0.4, 1, 8])
def test_unsampled_releases_cost_as_one_what_they_cost_apart(scale):
    history = [(12.0 * scale, 1.0, 1), (3.0 * scale, 1.0, 2), (7.0 * scale, 1.0, 1), (3.0 * scale, 0.25, 60)]
    apart = PRVAccountant()
    apart.history = history
    ours = epsilon_of([Mechanism(sigma, 1.0, rate, steps) for sigma, rate, steps in history], 1e-5)
    assert ours == pytest.approx(apart.get_epsilon(1e-5), abs=0.002)


@pytest.mark.parametrize("sigmas", [(0.2, 0.5), (1.0, 2.0, 2.0), (30.0, 40.0)])
def test_unsampled_releases_are_never_reported_below_their_exact_cost(sigmas):
    mu = sum(sigma**-2 for sigma in sigmas) ** 0.5

    def delta(epsilon):
        return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)

    epsilon = epsilon_of([Mechanism(sigma, 1.0) for sigma in sigmas], 1e-5)
    assert delta(epsilon) <= 1e-5 <= delta(epsilon - 0.02)
