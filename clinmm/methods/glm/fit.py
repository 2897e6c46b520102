"""What the coordinator's two ways of fitting share. Their coefficients are those of the network's columns."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from clinmm.methods.glm.contributions import Point
from clinmm.methods.glm.families import Family
from clinmm.methods.glm.shape import Mask, Shape
from clinmm.methods.method import State, Summed
from clinmm.models.glm import Design
from clinmm.privacy.query import Query, Training
from clinmm.statistics.estimates import Floats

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
    """Its state has the next round's `Point`, with the coefficients as `weights`, and which columns are `kept`."""

    def __init__(self, design: Design, family: Family, shape: Shape) -> None:
        self.family = family
        self.shape = shape
        self.size = shape.size
        self.is_intercept = shape.mask(True, [False] * shape.terms)
        self.is_indicator = shape.mask(shape.intervals > 1, [term.is_indicator for term in design.terms])
        self.is_missing = shape.mask(False, [term.kind == "missing" for term in design.terms])
        self._design = design

    def imagined_moments(self) -> Floats:
        """Return the columns' mean products as far as the study alone suggests them."""
        columns = self._design.imagined(2000)
        means = np.outer(self.family.widths, columns.mean(1))
        products = columns @ columns.T / columns.shape[1] + 1e-3 * np.eye(len(columns))
        block = np.block([[np.diag(self.family.widths), means], [means.T, products]])
        return np.kron(np.eye(self.shape.causes) / self.shape.causes, block).astype(np.float64)

    def total(self, information: Floats) -> float:
        """Return the sum of the stays' variances, which is the information on the intercepts."""
        return float(np.diag(information)[self.is_intercept].sum())

    def point(self, state: State) -> Point:
        """Return the next round's point exactly as the sites read it."""
        return Point.read(Point(self.shape, state["weights"], state["basis"], state["gain"][0]).message(), self.shape)

    @abstractmethod
    def start(self, coefficients: Floats, training: Training, stays: float) -> State: ...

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
