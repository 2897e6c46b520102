"""What the coordinator's two ways of fitting share. They work on the network's columns, with the intercept first."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve_triangular

from clinmm.methods.glm.contributions import Point
from clinmm.methods.glm.families import Family
from clinmm.methods.method import State, Summed, Weights
from clinmm.models.glm import Design
from clinmm.privacy.query import Query, Training
from clinmm.statistics.estimates import Floats

Mask = NDArray[np.bool_]
LONGEST_STEP = 2.0
"""Of a curved likelihood's linear predictor, by its root mean square, and of any indicator's coefficient."""


class Fitted(NamedTuple):
    coefficients: Floats
    covariance: Floats | None
    """None if the rounds that it needs were lost."""
    faults: dict[str, Mask]
    """By a key of `coefficients.FAULTS`, the columns that have it."""
    doubtful: Floats
    """The part of the covariance that rests on directions about which noise hides the information."""
    degrees_of_freedom: float = np.inf


class Fit(ABC):
    """Its state has the `weights`, `basis` and `gain` of the next round's `Point`, and which columns are `kept`."""

    def __init__(self, design: Design, family: Family) -> None:
        self.family = family
        self.size = 1 + design.width
        self.is_indicator = np.array([False, *(term.is_indicator for term in design.terms)])
        self.is_missing = np.array([False, *(term.kind == "missing" for term in design.terms)])
        self._design = design

    def imagined_moments(self) -> Floats:
        """Return the columns' mean products as far as the study alone suggests them."""
        columns = self._design.imagined(2000)
        columns = np.vstack([np.ones(columns.shape[1]), columns])
        return columns @ columns.T / columns.shape[1] + 1e-3 * np.eye(self.size)

    def point(self, state: State) -> Point:
        """Return the next round's point exactly as the sites read it."""
        sent = Point(self.coefficients_in(state["weights"]), state["basis"], state["gain"][0])
        return Point.read(sent.message(), self.size)

    def coefficients_in(self, weights: Weights) -> Floats:
        return np.roll(weights, 1).astype(np.float64)

    def weights_of(self, coefficients: Floats) -> Weights:
        return np.roll(coefficients, -1).astype(np.float32)

    @abstractmethod
    def start(self, weights: Weights, training: Training, stays: float) -> State: ...

    @abstractmethod
    def advance(self, state: State, summed: Summed) -> None: ...

    def wants(self, state: State, query: Query) -> bool:
        return True

    @abstractmethod
    def fitted(self, state: State) -> Fitted: ...


def whitening(matrix: Floats, kept: Mask) -> Floats:
    """Return the lower triangle W that makes W @ matrix @ W.T the identity on the kept columns. The rest is zero."""
    return inverse_of(np.linalg.cholesky(np.where(np.outer(kept, kept), matrix, np.eye(len(kept)))), kept)


def inverse_of(triangle: Floats, kept: Mask) -> Floats:
    """Return the inverse of a lower triangle on the kept columns, and zero elsewhere."""
    inside = np.outer(kept, kept)
    identity = np.eye(len(kept))
    return np.asarray(solve_triangular(np.where(inside, triangle, identity), identity, lower=True) * inside)
