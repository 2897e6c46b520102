"""The likelihoods. Each has its canonical link, so a stay's score is its residual times its columns."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy.special import expit, xlogy

from clinmm.methods.glm.config import FAMILIES
from clinmm.statistics.estimates import Floats
from clinmm.study.schema import Study

_LARGEST_LOG_MEAN = 30.0


class Family(ABC):
    """A likelihood in the linear predictor `eta` of the study's network, and an outcome of about that size."""

    name: str
    origin = 0.0
    unit = 1.0
    """On the link's scale and in the outcome's own unit, a prediction is `origin + unit * eta`."""
    dispersion: float | None = 1.0
    """None if it is estimated."""
    ends = (0.0, 1.0)
    """The lowest and the highest outcome."""
    highest_variance = math.inf

    def __init__(self, study: Study) -> None:
        self.task: Any = study.task

    def outcome(self, labels: Floats) -> Floats:
        return labels

    @abstractmethod
    def mean(self, eta: Floats) -> Floats: ...

    @abstractmethod
    def variance(self, mean: Floats) -> Floats: ...

    @abstractmethod
    def loss(self, eta: Floats, outcome: Floats) -> Floats:
        """Return half of each stay's deviance."""

    def reach(self, mean: Floats) -> Floats:
        """Return the largest residual that any outcome could give."""
        return np.maximum(self.ends[1] - mean, mean - self.ends[0])


class Logistic(Family):
    name = "logistic"
    highest_variance = 0.25

    def mean(self, eta: Floats) -> Floats:
        return np.asarray(expit(eta))

    def variance(self, mean: Floats) -> Floats:
        return mean * (1 - mean)

    def loss(self, eta: Floats, outcome: Floats) -> Floats:
        return np.logaddexp(0, eta * (1 - 2 * outcome))


class _OfNumber(Family):
    """The outcome is the task's quantity, less `_zero` and over `_one`."""

    def _measure_in(self, zero: float, one: float) -> None:
        self._zero = zero
        self._one = one
        low, high = self.task.quantity.range
        self.ends = (low - zero) / one, (high - zero) / one

    def outcome(self, labels: Floats) -> Floats:
        return np.asarray(self.task.quantity.value(labels) - self._zero) / self._one


class Linear(_OfNumber):
    name = "linear"
    dispersion = None
    highest_variance = 1.0

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self.origin = self.task.quantity.centre
        self.unit = self.task.quantity.spread
        self._measure_in(self.origin, self.unit)

    def mean(self, eta: Floats) -> Floats:
        return eta

    def variance(self, mean: Floats) -> Floats:
        return np.ones_like(mean)

    def loss(self, eta: Floats, outcome: Floats) -> Floats:
        return np.square(outcome - eta) / 2


class Poisson(_OfNumber):
    name = "poisson"

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        centre = self.task.quantity.centre
        self.origin = math.log(centre)
        self.dispersion = 1 / centre
        self._measure_in(0, centre)

    def mean(self, eta: Floats) -> Floats:
        return np.exp(eta.clip(-_LARGEST_LOG_MEAN, _LARGEST_LOG_MEAN))

    def variance(self, mean: Floats) -> Floats:
        return mean

    def loss(self, eta: Floats, outcome: Floats) -> Floats:
        return np.asarray(xlogy(outcome, outcome) - outcome * eta - outcome + self.mean(eta))


def family_of(study: Study) -> Family:
    by_name = {each.name: each for each in (Logistic, Linear, Poisson)}
    return by_name[study.model.family or FAMILIES[study.task.kind][0]](study)
