"""The likelihoods. Each has its canonical link, so a stay's score is its residual times its columns."""

from typing import Any

import numpy as np
from scipy.special import expit, xlogy

from clinmm.methods.glm.config import FAMILIES
from clinmm.statistics.estimates import Floats
from clinmm.study.schema import Study

_LARGEST_LOG_MEAN = 30.0
Exposure = Floats | float
"""The part [intervals, B] of each interval for which a stay was at risk, or 1."""


class Family:
    """A likelihood in the linear predictor `eta` [causes, intervals, B] of the study's network."""

    name: str
    dispersion: float | None = 1.0
    """None if it is estimated."""
    ends = (0.0, 1.0)
    """The lowest and the highest outcome."""
    widths: Floats = np.ones(1)
    """Each interval's part of the horizon."""

    def __init__(self, study: Study) -> None:
        self.task: Any = study.task

    def outcome(self, labels: Floats) -> tuple[Floats, Exposure]:
        return labels, 1.0

    def mean(self, eta: Floats) -> Floats:
        """Return the outcome's mean for an exposure of 1. This and the next two are Poisson's unless overridden."""
        return np.exp(eta.clip(-_LARGEST_LOG_MEAN, _LARGEST_LOG_MEAN))

    def variance(self, mean: Floats) -> Floats:
        return mean

    def loss(self, eta: Floats, outcome: Floats, exposure: Exposure) -> Floats:
        """Return half of the deviance."""
        saturated = xlogy(outcome, outcome / np.maximum(exposure, 1e-9)) - outcome
        return np.asarray(saturated - outcome * eta + exposure * self.mean(eta))

    def reach(self, mean: Floats) -> Floats:
        """Return the largest residual that any outcome could give."""
        return np.maximum(self.ends[1] - mean, mean - self.ends[0])

    def squared_score(self, mean: Floats, z: Floats) -> Floats:
        """Return the squared length [B] of the longest score that any outcome could give."""
        return np.asarray(self.reach(mean) ** 2 * _squared_lengths(z))[0, 0]


class Logistic(Family):
    name = "logistic"

    def mean(self, eta: Floats) -> Floats:
        return np.asarray(expit(eta))

    def variance(self, mean: Floats) -> Floats:
        return mean * (1 - mean)

    def loss(self, eta: Floats, outcome: Floats, exposure: Exposure) -> Floats:
        return np.logaddexp(0, eta * (1 - 2 * outcome))


class Poisson(Family):
    """The outcome is counted in multiples of the quantity's centre."""

    name = "poisson"

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        quantity = self.task.quantity
        self.dispersion = 1 / quantity.centre
        self.ends = quantity.range[0] / quantity.centre, quantity.range[1] / quantity.centre

    def outcome(self, labels: Floats) -> tuple[Floats, Exposure]:
        return self.task.quantity.value(labels) / self.task.quantity.centre, 1.0


class Linear(Family):
    """The outcome is the distance from the quantity's centre, in its spreads."""

    name = "linear"
    dispersion = None

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        low, high = self._distance(np.array(self.task.quantity.range))
        self.ends = low, high

    def outcome(self, labels: Floats) -> tuple[Floats, Exposure]:
        return self._distance(self.task.quantity.value(labels)), 1.0

    def mean(self, eta: Floats) -> Floats:
        return eta

    def variance(self, mean: Floats) -> Floats:
        return np.ones_like(mean)

    def loss(self, eta: Floats, outcome: Floats, exposure: Exposure) -> Floats:
        return np.square(outcome - eta) / 2

    def _distance(self, values: Floats) -> Floats:
        return np.asarray((values - self.task.quantity.centre) / self.task.quantity.spread)


class Hazards(Family):
    """Cause-specific hazards that are flat within intervals. That is a Poisson model of each interval's events."""

    name = "hazards"

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self.widths = np.diff(self.task.edges)

    def outcome(self, labels: Floats) -> tuple[Floats, Exposure]:
        time, ending = labels.T
        edges = self.task.edges[:, None]
        in_interval = (time > edges[1:-1]).sum(0) == np.arange(len(self.widths))[:, None]
        of_cause = ending == 1 + np.arange(self.task.causes)[:, None, None]
        return 1.0 * (of_cause & in_interval), ((time - edges[:-1]) / self.widths[:, None]).clip(0, 1)

    def squared_score(self, mean: Floats, z: Floats) -> Floats:
        """A score's length is convex in the time within an interval, so it is longest at one of the ends."""
        by_end = np.cumsum(mean[:, :, None] * z, 1)
        without_event = _squared_lengths(by_end).max(1)
        by_start = by_end - mean[:, :, None] * z
        with_event = np.maximum(_squared_lengths(z - by_start), _squared_lengths(z - by_end)).max(1)
        return np.asarray(sum(without_event) + (with_event - without_event).clip(min=0).max(0))


def inner_products(one: Floats, other: Floats) -> Floats:
    """Return those of vectors [causes, intervals, block, B]. Each is added up in the same order, whatever B is."""
    return np.asarray(sum(np.moveaxis(one * other, 2, 0)))


def _squared_lengths(z: Floats) -> Floats:
    return inner_products(z, z)


def family_of(study: Study) -> Family:
    by_name = {each.name: each for each in (Logistic, Linear, Poisson, Hazards)}
    return by_name[study.model.family or FAMILIES[study.task.kind][0]](study)
