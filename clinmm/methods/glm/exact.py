"""The maximum-likelihood fit, from sums with no noise.

The sums come in fixed point. So each round asks for them in the coordinates that made the last round's information a
multiple of the identity, which leaves every direction the same few digits of rounding.
"""

import numpy as np

from clinmm.methods.glm.contributions import Point
from clinmm.methods.glm.fit import LONGEST_STEP, Fit, Fitted, inverse_of, whitening
from clinmm.methods.glm.queries import MIDDLE
from clinmm.methods.glm.shape import Mask
from clinmm.methods.method import State, Summed
from clinmm.privacy.query import Query, Training
from clinmm.statistics.estimates import Floats

_SIZE = 1 / 8
"""Of a stay's mean addition to a sum, which leaves it room to grow before the fixed point's bound."""
_ALIASED = 1e-9
"""A column is dropped if earlier ones leave less than this of its variance, in squared spreads."""
_ALIASING_ROUNDS = 5
"""Later, it is separation that makes a column's information vanish."""
_TOLERANCE = 1e-7
"""Of the squared length of the last step, in standard errors."""


class ExactFit(Fit):
    """Its state also has the last accepted point `base`, with the `step` from it, its `loss` and its `covariance`."""

    def start(self, coefficients: Floats, training: Training, stays: float) -> State:
        kept = np.ones(self.size, bool)
        return {
            "weights": coefficients,
            "basis": _SIZE**0.5 * whitening(self.imagined_moments(), kept),
            "gain": np.array([_SIZE]),
            "kept": kept,
            "empty": ~kept,
            "sites": np.array([len(training.sites)]),
            "steps": np.zeros(1),
            "converged": np.zeros(1, bool),
            "finished": np.zeros(1, bool),
        }

    def wants(self, state: State, query: Query) -> bool:
        if query.name == MIDDLE:
            return "middle" not in state and "covariance" in state
        return not state["finished"][0]

    def advance(self, state: State, summed: Summed) -> None:
        point = self.point(state)
        if summed.saturated:
            state["basis"] = state["basis"] / 8
            state["gain"] = state["gain"] / 64
        elif summed.query.name == MIDDLE:
            back = inverse_of(point.basis, state["kept"])
            state["middle"] = back @ self.shape.symmetric(summed.values) @ back.T * (state["stays"] / summed.stays)
        elif self._overshot(state, summed, summed.values[-1] / point.gain):
            state["weights"] = state["estimate"] = (state["base"] + point.coefficients) / 2
        else:
            self._step(state, summed, point)

    def fitted(self, state: State) -> Fitted:
        kept = state["kept"]
        nothing = np.zeros((self.size, self.size))
        faults = {"empty": state["empty"], "collinear": ~kept & ~state["empty"]}
        if "covariance" not in state:
            return Fitted(state["weights"], None, {"no information": kept | ~kept}, nothing)
        step = np.abs(state["step"])
        errors = np.sqrt(state["dispersion"] * np.diag(state["covariance"]))
        is_moving = (step > 0.01) | (step > 0.05 * errors + 1e-5)
        is_moving |= is_moving.any() & (errors > 30)  # Separation has taken away all the patients who spoke of it.
        faults["separation" if state["converged"][0] else "unsettled"] = is_moving & kept
        covariance = state["dispersion"] * state["covariance"]
        if "middle" in state:
            covariance = state["covariance"] @ state["middle"] @ state["covariance"]
        freedom = np.inf if self.family.dispersion or "middle" in state else state["stays"][0] - kept.sum()
        return Fitted(state["estimate"], covariance, faults, nothing, freedom)

    def _overshot(self, state: State, summed: Summed, loss: float) -> bool:
        is_comparable = "loss" in state and summed.stays == state["stays"][0] and not state["converged"][0]
        return is_comparable and loss > 1.0001 * state["loss"][0] + state["loss"][1]

    def _step(self, state: State, summed: Summed, point: Point) -> None:
        was_kept = state["kept"]
        rounding = 10 * self.shape.block**0.5 * summed.noise
        levels, axes = np.linalg.eigh(self.shape.symmetric(summed.values[self.size : -1])[np.ix_(was_kept, was_kept)])
        back = inverse_of(point.basis, was_kept)
        root = back[:, was_kept] @ axes * np.sqrt(levels.clip(min=rounding))
        information = root @ root.T
        if levels[-1] < rounding and not state["steps"][0]:  # There are no patients.
            state["finished"] = np.array([summed.stays <= len(summed.sites)])
            state["basis"] = 8 * state["basis"]
            return
        least = _ALIASED * self.total(information)
        kept = _independent(information, was_kept, least) if state["steps"][0] < _ALIASING_ROUNDS else was_kept
        state["empty"] = state["empty"] | (was_kept & ~kept & (np.diag(information) < 10 * least))
        # A QR factor keeps the digits that forming the information loses under separation.
        triangle = np.eye(self.size)
        triangle[np.ix_(kept, kept)] = np.transpose(np.linalg.qr(root[kept].T, "r"))
        white = inverse_of(triangle, kept)
        base = point.coefficients * kept
        score = white @ (back @ summed.values[: self.size] + information @ (point.coefficients - base))
        step = white.T @ score
        loss = max(summed.values[-1], summed.noise) / point.gain
        dispersion = self.family.dispersion or 2 * loss / max(1, summed.stays - kept.sum())
        is_resolved = (
            levels[0] > 100 * rounding and summed.values[-1] > 1e4 * summed.noise and kept.sum() == len(levels)
        )
        converged = is_resolved and score @ score < _TOLERANCE * dispersion + rounding**2 / levels[0]
        length = max(np.sqrt(score @ score / self.total(information)), np.abs(step[self.is_indicator]).max(initial=0))
        damping = 1.0 if self.family.dispersion is None else 1 / max(1, length / LONGEST_STEP)
        state |= {
            "weights": base + damping * step,
            "estimate": base + damping * step,  # The coordinator nudges the weights after a lost round.
            "basis": white * (_SIZE * summed.stays) ** 0.5,
            "gain": np.array([min(1e20, _SIZE * summed.stays / loss)]),
            "kept": kept,
            "base": base,
            "step": step,
            "loss": np.array([loss if kept.sum() == len(levels) else np.inf, rounding / point.gain]),
            "covariance": white.T @ white,
            "dispersion": np.array([dispersion]),
            "stays": np.array([summed.stays]),
            "steps": state["steps"] + 1,
            "converged": np.array([converged]),
            "finished": np.array([converged and len(summed.sites) == state["sites"][0]]),
        }


def _independent(information: Floats, kept: Mask, least: float) -> Mask:
    """Return the kept columns, less each that the ones before it determine."""
    rest = information.copy()
    found = kept.copy()
    for at in np.flatnonzero(kept):
        found[at] = rest[at, at] > least
        if found[at]:
            rest -= np.outer(rest[at], rest[at]) / rest[at, at]
    return found
