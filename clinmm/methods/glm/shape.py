"""How a regression's coefficients and sums are laid out."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from clinmm.statistics.estimates import Floats
from clinmm.study.schema import Study
from clinmm.study.terms import terms_of

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Shape:
    """A block of coefficients for each cause: an intercept for each interval, and then the terms.

    Only a survival task has more than one cause or interval. The causes' likelihoods are apart, so no sum joins two.
    """

    causes: int
    intervals: int
    terms: int

    @classmethod
    def of(cls, study: Study) -> Self:
        terms = len(terms_of(study.features, study.model.terms))
        return cls(getattr(study.task, "causes", 1), getattr(study.task, "intervals", 1), terms)

    @property
    def block(self) -> int:
        return self.intervals + self.terms

    @property
    def size(self) -> int:
        return self.causes * self.block

    @cached_property
    def pairs(self) -> Mask:
        """The entries of a matrix [size, size] that are sent: each block's lower triangle."""
        return np.kron(np.eye(self.causes), np.tri(self.block)).astype(bool)

    def mask(self, intercepts: bool, terms: list[bool]) -> Mask:
        """Return one value for each coefficient."""
        return np.array(([intercepts] * self.intervals + terms) * self.causes)

    def triangle(self, entries: NDArray[np.floating]) -> Floats:
        matrix = np.zeros(self.pairs.shape)
        matrix[self.pairs] = entries
        return matrix

    def symmetric(self, entries: Floats) -> Floats:
        """Return a symmetric matrix from its `pairs`. Those off the diagonal were sent times the root of 2."""
        lower = self.triangle(entries)
        return (lower + lower.T) * np.where(np.eye(self.size), 0.5, 0.5**0.5)
