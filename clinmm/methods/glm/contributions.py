"""What each stay adds to a regression's sums. Arrays have the stays on their last axis.

Only operations on single elements are used, so that not even the rounding of a stay's row depends on who else is there.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from clinmm.methods.glm.families import Family
from clinmm.methods.glm.queries import MIDDLE, SCORE_PARTS
from clinmm.methods.method import Weights
from clinmm.privacy.query import Query
from clinmm.privacy.sums import Rows
from clinmm.statistics.estimates import Floats

Positions = NDArray[np.int64]


class Point(NamedTuple):
    """Where the coordinator asks for the sums, and in what coordinates. Whatever it sends, the rows stay bounded."""

    coefficients: Floats
    basis: Floats
    """A lower triangle that whitens the columns, so that neither rounding nor noise hides a direction."""
    gain: float
    """Under DP it scales the information to its bound, and otherwise the deviance to the fixed point's range."""

    def message(self) -> Weights:
        """The network's weights, which end with the intercept, and then the rest."""
        parts = np.roll(self.coefficients, -1), self.basis[np.tril_indices(len(self.basis))], [self.gain]
        return np.concatenate(parts, dtype=np.float32)

    @classmethod
    def read(cls, message: Weights, size: int) -> Self:
        basis = np.zeros((size, size))
        basis[np.tril_indices(size)] = message[size:-1]
        return cls(np.roll(message[:size], 1).astype(np.float64), basis, abs(float(message[-1])))


def stay_rows(
    query: Query,
    point: Point,
    family: Family,
    columns_of: Callable[[Positions], Floats],
    labels: NDArray[np.float32],
    patients: Positions,
) -> Rows:
    """Return the rows of a query. With z the whitened columns, v the variance and w the weight, a stay adds

    w * residual * z and w * v * z z' to Newton's sums. Its patient adds (the sum of w * residual * z)^2 to the middle.
    Without DP, w is 1. Under DP it is the largest, up to 1, that keeps both within the bound for any outcome.
    """
    assert query.size
    size = len(point.coefficients)
    by_patient = cache(lambda: np.argsort(patients, kind="stable"))

    @np.errstate(all="ignore")
    def rows(sampled: Positions) -> Floats:
        starts = np.flatnonzero(np.diff(patients[sampled], prepend=patients[sampled[:1]] - 1))
        stays = _same_each_round(sampled, starts, patients, by_patient())
        eta, z = _predictor_and_whitened(point, columns_of(stays))
        outcome = family.outcome(labels[stays].astype(np.float64))
        mean = family.mean(eta)
        residual = outcome - mean
        variance = family.variance(mean)
        if query.sigma:
            squared = sum(z * z)
            variance = point.gain * variance
            weight = 1 / np.maximum(1, np.maximum(family.reach(mean) * np.sqrt(squared), variance * squared))
            part = SCORE_PARTS.get(query.name, 1)
            residual = part**0.5 * weight * residual.clip(-family.reach(mean), family.reach(mean))
            variance = (1 - part) ** 0.5 * weight * variance
        found = np.zeros((query.size or 0, len(stays)))
        if query.name == MIDDLE:
            scores = np.zeros_like(z)
            scores[:, starts] = np.add.reduceat(residual * z, starts, 1)
            _write_products(found, scores, scores)
            return found.T
        found[:size] = residual * z
        _write_products(found[size:], variance * z, z)
        if not query.sigma:
            found[-1] = point.gain * family.loss(eta, outcome)
        return found.T

    return rows


def symmetric(products: Floats, size: int) -> Floats:
    """Return the matrix whose lower triangle `_write_products` wrote."""
    lower = np.zeros((size, size))
    lower[np.tril_indices(size)] = products
    return (lower + lower.T) * np.where(np.eye(size), 0.5, 0.5**0.5)


def _write_products(out: Floats, left: Floats, right: Floats) -> None:
    """Write the lower triangle of each stay's outer product, with the norm of the whole matrix."""
    start = 0
    for row in range(len(left)):
        np.multiply(2**0.5 * left[row], right[:row], out=out[start : start + row])
        out[start + row] = left[row] * right[row]
        start += row + 1


def _predictor_and_whitened(point: Point, columns: Floats) -> tuple[Floats, Floats]:
    eta = np.full(columns.shape[1], point.coefficients[0])
    z = np.repeat(point.basis[:, :1], len(eta), 1)
    for at, column in enumerate(columns, 1):
        eta += point.coefficients[at] * column
        if point.basis[at:, at].any():
            z[at:] += point.basis[at:, at, None] * column
    return eta, z


def _same_each_round(sampled: Positions, starts: Positions, patients: Positions, by_patient: Positions) -> Positions:
    """Return as many stays of each patient as the gate drew, as a run that starts where the patient's id says.

    The gate draws anew in each round among more stays than count, and Newton's method would never settle.
    """
    own = patients[sampled]
    first, end = (np.searchsorted(patients, own, side, by_patient) for side in ("left", "right"))
    rank = np.arange(len(sampled)) - np.repeat(starts, np.diff(starts, append=len(sampled)))
    start = (own.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)).astype(np.int64)
    return by_patient[first + (start + rank) % (end - first)]
