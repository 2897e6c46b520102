"""The budget of all of a site's studies together, kept by a Renyi filter (Feldman and Zrnic, 2021).

At one order, the Renyi divergences of releases add up, even where each is chosen after seeing the last. The order
follows from the budget alone, so it is fixed in advance. Nothing here imports torch, since `status` needs it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from clinmm.privacy.accounting import Mechanism, gaussian_epsilon, gaussian_precision

_ORDERS = range(2, 257)
USUAL_DELTA = 1e-5


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float

    def covers(self, cost: "Budget") -> bool:
        return cost.epsilon <= self.epsilon + 1e-9 and cost.delta <= self.delta + 1e-15


Cost = Budget | Sequence[Mechanism]
"""A study's releases, or only its epsilon and delta. Those have no Renyi bound, and are subtracted from the budget."""


class Account:
    """A lifetime budget, with the costs that count against it."""

    def __init__(self, lifetime: Budget, costs: Iterable[Cost] = ()) -> None:
        self.lifetime = lifetime
        self._costs = list(costs)
        subtracted = [cost for cost in self._costs if isinstance(cost, Budget)]
        self.rest = Budget(
            lifetime.epsilon - math.fsum(cost.epsilon for cost in subtracted),
            lifetime.delta - math.fsum(cost.delta for cost in subtracted),
        )
        """What the filter has to work with."""
        self.order, capacity = _order_and_capacity(self.rest)
        self._used = math.fsum(self.divergence(cost) for cost in self._costs if not isinstance(cost, Budget))
        self.room = capacity - self._used
        """The Renyi divergence that is left."""

    def divergence(self, mechanisms: Iterable[Mechanism]) -> float:
        return math.fsum(each.steps * _divergence(each.sigma, each.sampling_rate, self.order) for each in mechanisms)

    @property
    def is_overdrawn(self) -> bool:
        return self.room < 0 or not self.rest.covers(Budget(0, 0))

    def cost_within(self, stated: Budget, mechanisms: Sequence[Mechanism] | None = None) -> Cost | None:
        """Return how one more study would be counted, or None if it does not fit.

        With no mechanisms it is taken for one Gaussian release. The filter loses a little on a single study, so one
        that needs the whole budget is subtracted instead. That is sound only before the filter has counted anything.
        """
        releases = _gaussian(stated) if mechanisms is None else mechanisms
        if self.is_overdrawn:
            return None
        if self.divergence(releases) <= self.room:
            return releases
        return stated if not self._used and self.rest.covers(stated) else None

    def studies_left(self, stated: Budget) -> int:
        """Return about how many more studies of this cost would fit."""
        if (cost := self.cost_within(stated)) is None:
            return 0
        if isinstance(cost, Budget):
            return 1 + Account(self.lifetime, [*self._costs, cost]).studies_left(stated)
        return int(self.room / self.divergence(cost))

    @property
    def left(self) -> Budget:
        """About the dearest single study that would still fit. It falls with each study, by less than its epsilon."""
        epsilon = max(0.0, self.rest.epsilon)
        if self._used:
            now, at_first = (
                gaussian_epsilon(2 * room / self.order, USUAL_DELTA) for room in (self.room, self.room + self._used)
            )
            epsilon = now * epsilon / max(epsilon, at_first) if now else 0.0
        return Budget(math.floor(100 * epsilon + 1e-6) / 100, max(0.0, self.rest.delta))

    @property
    def share_left(self) -> float:
        """The part of the lifetime budget that is left, from 0 to 1."""
        order, capacity = _order_and_capacity(self.lifetime)
        return max(0.0, self.room / self.order) / (capacity / order) if capacity else 0.0


def _gaussian(cost: Budget) -> list[Mechanism]:
    return [Mechanism(gaussian_precision(cost.epsilon, cost.delta) ** -0.5, 1.0)]


@lru_cache(maxsize=64)
def _order_and_capacity(budget: Budget) -> tuple[int, float]:
    """Return the order at which most Gaussian releases fit, and the divergence that the budget allows there.

    The conversion is Theorem 21 of Balle et al. (2020).
    """

    def capacity(order: int) -> float:
        return budget.epsilon - math.log1p(-1 / order) + math.log(budget.delta * order) / (order - 1)

    if budget.epsilon <= 1e-9 or budget.delta <= 1e-15:
        return _ORDERS[0], 0.0
    best = max(_ORDERS, key=lambda order: capacity(order) / order)
    return best, max(0.0, capacity(best))


@lru_cache(maxsize=4096)
def _divergence(sigma: float, rate: float, order: int) -> float:
    """Return that of one Gaussian sum over a Poisson sample, exactly (Mironov, Talwar and Zhang, 2019)."""
    if rate == 1:
        return order / (2 * sigma**2)
    terms = [
        math.log(math.comb(order, taken))
        + taken * math.log(rate)
        + (order - taken) * math.log1p(-rate)
        + taken * (taken - 1) / (2 * sigma**2)
        for taken in range(order + 1)
    ]
    return max(0.0, float(np.logaddexp.reduce(terms)) / (order - 1))
