"""What each stay adds to a regression's sums. Arrays have the stays on their last axis.

Only operations on single elements are used, so that not even the rounding of a stay's row depends on who else is there.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from clinmm.methods.glm.families import Family, inner_products
from clinmm.methods.glm.queries import MIDDLE
from clinmm.methods.glm.shape import Shape
from clinmm.methods.method import Weights
from clinmm.privacy.query import Query
from clinmm.privacy.sums import Rows
from clinmm.statistics.estimates import Floats

Positions = NDArray[np.int64]


class Point(NamedTuple):
    """Where the coordinator asks for the sums, and in what coordinates. Whatever it sends, the rows stay bounded."""

    shape: Shape
    coefficients: Floats
    basis: Floats
    """A lower triangle that whitens the columns, so that neither rounding nor noise hides a direction."""
    gain: float
    """Under DP it sets the information's part of the bound. Otherwise it scales the deviance."""

    def message(self) -> Weights:
        return np.concatenate([self.coefficients, self.basis[self.shape.pairs], [self.gain]], dtype=np.float32)

    @classmethod
    def read(cls, message: Weights, shape: Shape) -> Self:
        coefficients, basis, gain = np.split(message.astype(np.float64), [shape.size, -1])
        return cls(shape, coefficients, shape.triangle(basis), abs(float(gain[0])))


def stay_rows(
    query: Query,
    point: Point,
    family: Family,
    columns_of: Callable[[Positions], Floats],
    labels: NDArray[np.float32],
    patients: Positions,
) -> Rows:
    """Return the rows of a query.

    With z the whitened columns, a stay adds its score, w * residual * z, and its information, w * variance * z z'.
    A patient adds the outer product of their stays' summed scores to the middle of the sandwich. Without DP, w is 1.
    Under DP it is the largest weight, up to 1, that keeps the two together within the bound whatever the outcome.
    """
    shape = point.shape
    by_patient = cache(lambda: np.argsort(patients, kind="stable"))

    @np.errstate(all="ignore")
    def rows(sampled: Positions) -> Floats:
        starts = np.flatnonzero(np.diff(patients[sampled], prepend=patients[sampled[:1]] - 1))
        stays = sampled if query.sigma else _same_each_round(sampled, starts, patients, by_patient())
        eta, z = _predictor_and_whitened(point, columns_of(stays))
        outcome, exposure = family.outcome(labels[stays].astype(np.float64))
        mean = family.mean(eta)
        residual = outcome - exposure * mean
        variance = exposure * family.variance(mean)
        if query.sigma:
            largest = point.gain**2 * _squared_information(family.variance(mean), z)
            weight = 1 / np.sqrt(np.maximum(1, family.squared_score(mean, z) + largest))
            residual *= weight
            variance = point.gain * weight * variance
        scores = _by_cause(residual[:, :, None] * z)
        found = np.zeros((query.size or 0, len(stays)))
        if query.name == MIDDLE:
            of_patients = np.zeros_like(scores)
            of_patients[..., starts] = np.add.reduceat(scores, starts, -1)
            _add_products(found, of_patients, of_patients)
            return found.T
        found[: shape.size] = scores.reshape(shape.size, -1)
        for interval in range(shape.intervals):
            _add_products(found[shape.size :], variance[:, interval, None] * z[:, interval], z[:, interval])
        if not query.sigma:
            found[-1] = point.gain * family.loss(eta, outcome, exposure).sum((0, 1))
        return found.T

    return rows


def _squared_information(variance: Floats, z: Floats) -> Floats:
    """Return the squared norm [B] of the information of a stay that is followed to the end, which is the largest."""
    total = np.zeros(variance.shape[-1])
    for interval in range(z.shape[1]):
        products = variance * inner_products(z, z[:, interval, None]) ** 2
        total += sum(variance[:, interval] * _by_cause(products))
    return total


def _by_cause(cells: Floats) -> Floats:
    """Sum [causes, intervals, ...] over the intervals."""
    return np.asarray(sum(cells.swapaxes(0, 1)))


def _add_products(out: Floats, left: Floats, right: Floats) -> None:
    """Add each stay's outer products of two arrays [causes, block, B], as `Shape.symmetric` reads them."""
    start = 0
    for cause, row in np.ndindex(left.shape[:2]):
        out[start : start + row] += 2**0.5 * left[cause, row] * right[cause, :row]
        out[start + row] += left[cause, row] * right[cause, row]
        start += row + 1


def _predictor_and_whitened(point: Point, columns: Floats) -> tuple[Floats, Floats]:
    """Return the linear predictors [causes, intervals, B], and the whitened columns [causes, intervals, block, B]."""
    causes, intervals, block = point.shape.causes, point.shape.intervals, point.shape.block
    coefficients = point.coefficients.reshape(causes, block, 1)
    basis = np.einsum("cicj->cji", point.basis.reshape(causes, block, causes, block))[..., None]
    eta = np.zeros((causes, columns.shape[1]))
    z = np.zeros((causes, block, columns.shape[1]))
    for at, column in enumerate(columns, intervals):
        eta += coefficients[:, at] * column
        if basis[:, at].any():
            z[:, at:] += basis[:, at, at:] * column
    return coefficients[:, :intervals] + eta[:, None], basis[:, :intervals] + z[:, None]


def _same_each_round(sampled: Positions, starts: Positions, patients: Positions, by_patient: Positions) -> Positions:
    """Return as many stays of each patient as the gate drew, as a run that starts where the patient's id says.

    The gate draws anew in each round among more stays than count, and an exact fit would never settle. Under DP
    the gate's own draw stands: a contribution must follow from the patient's record, of which the id is no part.
    """
    own = patients[sampled]
    first, end = (np.searchsorted(patients, own, side, by_patient) for side in ("left", "right"))
    rank = np.arange(len(sampled)) - np.repeat(starts, np.diff(starts, append=len(sampled)))
    start = (own.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)).astype(np.int64)
    return by_patient[first + (start + rank) % (end - first)]
