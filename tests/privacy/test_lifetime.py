"""The Renyi filter, against Google's dp-accounting."""

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, pld, rdp

from clinmm.planning.plan import make_plan
from clinmm.privacy.accounting import Mechanism, gaussian_epsilon, gaussian_precision
from clinmm.privacy.lifetime import Account, Budget
from tests.support import study

LIFETIME = Budget(10, 1e-4)


def composed(accountant, mechanisms):
    for each in mechanisms:
        event = GaussianDpEvent(each.sigma)
        accountant.compose(
            PoissonSampledDpEvent(each.sampling_rate, event) if each.sampling_rate < 1 else event, each.steps
        )
    return accountant


@pytest.mark.parametrize("seed", range(20))
def test_the_filter_stops_where_dp_accounting_reaches_the_lifetime_epsilon(seed):
    random = np.random.default_rng(seed)
    lifetime = Budget(random.choice([2, 5, 10, 30]), random.choice([1e-6, 1e-4]))
    taken = []
    while not (account := Account(lifetime, [taken])).is_overdrawn:
        taken = [
            *taken,
            Mechanism(random.uniform(4, 30), 1, random.choice([0.01, 0.25, 1]), int(random.integers(1, 20))),
        ]
    within, beyond = (composed(rdp.RdpAccountant([account.order]), each) for each in (taken[:-1], taken))
    assert within.get_epsilon(lifetime.delta) <= lifetime.epsilon < beyond.get_epsilon(lifetime.delta)
    assert account.divergence(taken) == pytest.approx(beyond._rdp[0], rel=1e-6)


@pytest.mark.parametrize(("epsilon", "least", "most"), [(1, 58, 64), (3, 8, 8), (8, 1, 1)])
def test_real_plans_fit_as_often_as_the_site_is_told_and_cost_less_than_the_budget(epsilon, least, most):
    plan = make_plan(study(f"privacy.epsilon={epsilon}"), "abcd")
    mechanisms = [query.repeated() for query in plan.queries.values()]
    cost, taken = Budget(epsilon, 1e-5), []
    while Account(LIFETIME, taken).cost_within(cost, mechanisms):
        taken.append(mechanisms)
    assert least <= Account(LIFETIME).studies_left(cost) <= len(taken) <= most
    together = [Mechanism(each.sigma, 1, each.sampling_rate, each.steps * len(taken)) for each in mechanisms]
    assert composed(pld.PLDAccountant(value_discretization_interval=1e-3), together).get_epsilon(1e-4) < 10


def test_a_cost_with_no_renyi_bound_is_subtracted():
    account = Account(LIFETIME, [Budget(8, 1e-5)])
    assert vars(account.left) == pytest.approx({"epsilon": 2, "delta": 9e-5})
    assert account.cost_within(Budget(2, 1e-5))
    assert not account.cost_within(Budget(3, 1e-5))
    assert Account(LIFETIME, [Budget(8, 1e-5), Budget(2.1, 1e-5)]).is_overdrawn


@pytest.mark.parametrize("lifetime", [Budget(0, 1e-4), Budget(10, 0)])
def test_a_budget_of_nothing_pays_for_nothing(lifetime):
    account = Account(lifetime)
    assert (account.studies_left(Budget(0.1, 1e-5)), account.share_left, account.is_overdrawn) == (0, 0, False)


@pytest.mark.parametrize("epsilon", [0.001, 0.05, 1, 8, 100])
def test_one_gaussian_release_converts_both_ways(epsilon):
    assert gaussian_epsilon(gaussian_precision(epsilon, 1e-5), 1e-5) == pytest.approx(epsilon, rel=1e-6)


def test_what_is_left_pays_for_one_study_of_that_epsilon_and_little_more():
    account = Account(LIFETIME, [[Mechanism(0.7, 1)]])
    assert account.cost_within(Budget(account.left.epsilon, 1e-5))
    assert not account.cost_within(Budget(1.05 * account.left.epsilon, 1e-5))
    assert 9.9 < Account(LIFETIME, [[Mechanism(10, 1)]]).left.epsilon < 10
