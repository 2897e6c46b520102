"""Who was still followed at each time, and the Aalen-Johansen estimate that follows from it."""

from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from clinmm.statistics.estimates import Floats, Statistic
from clinmm.tasks.survival.config import CENSORED, COMPETING, OUTCOME

Places = NDArray[np.int64]


class RiskSets:
    """Groups of stays, each with its count, its ending, and the last step of time at which it was at risk.

    Nothing happens at step 0, and the `last` step holds those who reached the horizon with no event. A group is one
    stay where times are exact, and a cell of a table where they are released.
    """

    def __init__(self, steps: Places, endings: Places, counts: Floats, last: int, *, tied: bool = True) -> None:
        self.tied = tied
        """Whether a step's events happened at one moment. Otherwise they are spread over its interval."""
        self.steps = steps
        self.endings = endings
        self.counts = counts
        self.last = last
        self._ends = (endings != CENSORED) | (steps == last)
        self.at_risk = from_top(self.by_step(counts)).clip(min=1e-12)
        self._left = (self.at_risk - self.by_step(counts * self._ends)).clip(min=1e-12)
        self.survival: Floats = np.append(1, np.cumprod(self._left / self.at_risk)[:-1])
        """The share with no event before each step."""
        self._weights = (self.survival / self.at_risk)[steps] * self._ends
        self.shares: Floats = counts * self._weights
        """Of all patients, those whom each group stands for. Censored groups hand theirs on to those followed on."""

    @classmethod
    def exact(cls, times: Floats, endings: Places) -> tuple[Self, Floats]:
        """Return the stays with these times, in horizons, and the time of each step from 1 on."""
        moments = np.unique(times[endings != CENSORED])
        last = len(moments) + 1
        steps = np.where((times >= 1) & (endings == CENSORED), last, np.searchsorted(moments, times, "right"))
        return cls(steps, endings, np.ones(len(times)), last), moments

    def by_step(self, values: Floats) -> Floats:
        return totals(self.steps, values, self.last + 1)

    def mean(self, values: NDArray[np.bool_] | Floats) -> Statistic:
        """Return the mean that a value of each group would have with no censoring. Its slopes allow for the weights."""
        own = self.by_step(self.shares * values)
        later = from_top(own) - own
        if_left = later / self._left
        through_weights = np.cumsum(if_left - (own + later) / self.at_risk)[self.steps]
        slopes = self._weights * values + through_weights - self._ends * if_left[self.steps]
        return Statistic(float(own.sum()), slopes, bottom_slopes=1 / self.at_risk[0])

    def incidence(self, ending: int, step: int | None = None) -> Statistic:
        """Return the cumulative incidence of an ending, up to this step or the horizon."""
        return self.mean((self.endings == ending) & (self.steps <= (self.last if step is None else step)))

    def kaplan_meier(self, step: int | None = None) -> Statistic:
        """Return the outcome's incidence with competing events as censoring. Untied ones leave halfway through."""
        competed = self.endings == COMPETING
        sooner = np.flatnonzero(competed & (not self.tied))
        counts = self.counts.copy()
        counts[sooner] /= 2
        endings = np.append(np.where(competed, CENSORED, self.endings), np.full(len(sooner), CENSORED))
        steps = np.append(self.steps, self.steps[sooner] - 1)
        found = RiskSets(steps, endings, np.append(counts, counts[sooner]), self.last).incidence(OUTCOME, step)
        slopes, of_sooner = np.split(found.slopes, [len(counts)])
        slopes[sooner] = (slopes[sooner] + of_sooner) / 2
        return replace(found, slopes=slopes)


def totals(places: Places, values: Floats, size: int = 0) -> Floats:
    """Return the sum of the values at each place."""
    return np.asarray(np.bincount(places, values, size), np.float64)


def from_top(counts: Floats) -> Floats:
    """Return how many are at each place or after it."""
    return counts[::-1].cumsum()[::-1]
