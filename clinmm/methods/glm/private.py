"""The fit from noised sums, with Mallows weights and a sandwich (Avella-Medina, Bradshaw and Loh, 2023).

The `newton` rounds find a start, by steps that are shrunk against the noise, and coordinates in which the noise harms
every direction alike. The `fit` rounds keep those coordinates. The estimate is one step from the mean of their points,

    estimate = mean point + H^-1 (mean score),    covariance = H^-1 (middle + noise) H^-1,

which holds for the information H that was used, whatever its own noise, as far as the step is short.
"""

from typing import NamedTuple

import numpy as np

from clinmm.methods.glm.contributions import Point
from clinmm.methods.glm.families import Family
from clinmm.methods.glm.fit import LONGEST_STEP, Fit, Fitted, inverse_of, whitening
from clinmm.methods.glm.queries import FIT, MIDDLE
from clinmm.methods.glm.shape import Mask, Shape
from clinmm.methods.method import State, Summed
from clinmm.models.glm import Design
from clinmm.privacy.query import Query, Training
from clinmm.statistics.estimates import Floats

LENGTH = 1.3
"""Of a typical stay's longest score, over the bound. A longer one wastes less of the budget, and evens weights less."""
CLEARANCE = 9.0
"""How far the information should stand above its noise. It takes as much of the bound from the score as that needs."""
PARTS = (0.15, 1.0)
"""The least and the most that a typical stay's information may be, over its score."""
LEAST_LEVEL = 0.15
"""Whitening adds this share of the mean information to each direction. More zoom would weigh rare levels down."""
SPREAD = 1.5
"""The standard deviation of the linear predictor towards which the first steps are shrunk."""
PRIOR = 0.3
"""The weight of the study's own suggestion in a typical stay's length, against the noise's reach."""
_UNKNOWN_SPREAD = 5.0
"""The linear predictor's spread along a direction that the noise hides, which is as large as any clinical effect."""


class Spectrum(NamedTuple):
    """The pooled information in a point's coordinates."""

    levels: Floats
    axes: Floats
    """[size, kept columns]."""
    floor: float
    """What noise alone would reach."""

    @property
    def inverse(self) -> Floats:
        return self.axes / self.levels.clip(min=self.floor) @ self.axes.T


class PrivateFit(Fit):
    """Its state also has the pooled `information` with the `noise` of its entries, and the sums of the last rounds."""

    def __init__(self, design: Design, family: Family, shape: Shape, fit: Query) -> None:
        super().__init__(design, family, shape)
        self._fit = fit

    def start(self, coefficients: Floats, training: Training, stays: float) -> State:
        kept = np.ones(self.size, bool)
        mean = self.family.mean(coefficients[self.is_intercept])
        reach = self.family.reach(mean).max(keepdims=True)
        sites = len(training.sites)
        noise = self._fit.noise * (sites / training.sharers(self._fit, sites) / self._fit.rounds) ** 0.5
        part = np.clip(CLEARANCE * noise * (2 * self.shape.block) ** 0.5 * self.size / stays, *PARTS)
        moments = self.imagined_moments()
        return {
            "weights": coefficients,
            "basis": whitening(moments, kept) * LENGTH / reach / self.size**0.5,
            "gain": part * reach**2 / self.family.variance(mean).sum() / LENGTH,
            "kept": kept,
            "start": coefficients,
            "length": LENGTH / reach,
            "imagined": whitening(moments, kept),
            "stays": np.array([stays]),
            "fewest": np.array([stays]),
            "steps": np.zeros(1),
        }

    def advance(self, state: State, summed: Summed) -> None:
        if summed.saturated:
            return
        point = self.point(state)
        name = summed.query.name
        whole = state["stays"][0] / summed.stays  # A round that lacks sites stands for all of them.
        values = whole * summed.values
        noise = whole * summed.noise
        if name == MIDDLE:
            state["middle"] = np.vstack([*state.get("middle", ()), np.append(values, noise)])
            return
        self._pool(state, point, self.shape.symmetric(values[self.size :]) / point.gain, noise / point.gain)
        score = values[: self.size] * state["kept"]
        if name == FIT:
            row = np.concatenate([point.coefficients, score, [noise]])
            state["fits"] = np.vstack([*state.get("fits", ()), row])
            state["fewest"] = np.minimum(state["fewest"], summed.stays)
            step = self._estimate(state, point)[0] - point.coefficients
        else:
            step = self._shrunk_step(state, point, score, noise)
            self._whiten(state, point, is_last=summed.round == summed.query.rounds - 1)
        if self.family.dispersion:
            step = np.where(self.is_indicator, step.clip(-LONGEST_STEP, LONGEST_STEP), step)
            step /= max(1, np.linalg.norm(np.linalg.solve(state["imagined"].T, step)) / 2 / LONGEST_STEP)
        state["weights"] = (point.coefficients + step) * state["kept"]

    def fitted(self, state: State) -> Fitted:
        point = self.point(state)
        faults = {"rare": ~state["kept"]}
        if "fits" not in state or "middle" not in state:
            return Fitted(point.coefficients, None, faults, np.zeros_like(point.basis))
        estimate, step, noise = self._estimate(state, point)
        spectrum = self._spectrum(state, point)
        # The information's own noise, times the step, acts as more noise on the score.
        added = (noise**2 + state["noise"] ** 2 * (step @ step) / 2) * np.eye(self.size)
        middle = self._middle(state, spectrum) * (state["stays"] / state["fewest"]) + added
        sandwich = spectrum.inverse @ middle @ spectrum.inverse
        is_hidden = spectrum.levels < spectrum.floor
        axes = spectrum.axes[:, is_hidden]
        unknown = (1 - spectrum.levels[is_hidden] / spectrum.floor).clip(max=1) * _UNKNOWN_SPREAD / state["length"]
        # Noise tilts a hidden direction a little towards every column. Only a larger tilt makes a coefficient unknown.
        clear = point.basis.T @ spectrum.axes[:, ~is_hidden] / spectrum.levels[~is_hidden]
        loadings = point.basis.T @ axes
        loadings *= np.abs(loadings) > 2 * state["noise"] * np.linalg.norm(clear, axis=1, keepdims=True)
        bias = loadings * unknown**2 @ loadings.T
        doubtful = bias + loadings @ axes.T @ sandwich @ axes @ loadings.T
        return Fitted(estimate, point.basis.T @ sandwich @ point.basis + bias, faults, doubtful)

    def _pool(self, state: State, point: Point, fresh: Floats, noise: float) -> None:
        """Average the information with that of earlier rounds, unless they differ by more than noise would."""
        kept = state["kept"]
        fresh = fresh * np.outer(kept, kept)
        weight = 0.0
        if "information" in state:
            change = point.basis @ state["information"] @ point.basis.T - fresh
            weight = self._trust(change, kept, noise, most=noise**2 / (noise**2 + state["noise"][0] ** 2))
            fresh = fresh + weight * change
        back = inverse_of(point.basis, kept)
        state["information"] = back @ fresh @ back.T
        state["noise"] = np.array([noise * (1 - weight) ** 0.5])

    def _spectrum(self, state: State, point: Point) -> Spectrum:
        kept = state["kept"]
        levels, axes = np.linalg.eigh((point.basis @ state["information"] @ point.basis.T)[np.ix_(kept, kept)])
        return Spectrum(
            levels, np.eye(self.size)[:, kept] @ axes, state["noise"][0] * (2 * kept.sum() / self.shape.causes) ** 0.5
        )

    def _shrunk_step(self, state: State, point: Point, score: Floats, noise: float) -> Floats:
        """Return Newton's step, with a pull towards the start. It is shorter the more of the score is noise."""
        spectrum = self._spectrum(state, point)
        levels = spectrum.levels.clip(min=spectrum.floor)
        state["steps"] = state["steps"] + 1
        pull = (noise * state["length"] / SPREAD) ** 2 / state["steps"]
        moved = spectrum.axes.T @ inverse_of(point.basis, state["kept"]).T @ (point.coefficients - state["start"])
        wanted = spectrum.axes.T @ score - pull / levels * moved
        share = max(2 / (state["steps"][0] + 1), 1 - self.size * noise**2 / (wanted @ wanted))
        return np.asarray(share * point.basis.T @ spectrum.axes @ (wanted / (levels + pull / levels)))

    def _whiten(self, state: State, point: Point, *, is_last: bool) -> None:
        """Choose the next round's coordinates. After the last, drop each missing indicator that seems empty."""
        spectrum = self._spectrum(state, point)
        back = inverse_of(point.basis, state["kept"])
        if is_last:
            error = state["noise"] * np.square(back).sum(1)
            state["kept"] = ~self.is_missing | (np.diag(state["information"]) > 3 * error)
        root = back @ spectrum.axes * np.sqrt(spectrum.levels.clip(min=0))
        information = root @ root.T
        imagined = np.linalg.inv(state["imagined"].T @ state["imagined"])
        level = np.trace(state["imagined"] @ information @ state["imagined"].T) / self.size
        floor = spectrum.floor * self.size / state["length"] ** 2
        metric = information + (LEAST_LEVEL * level + floor) * imagined
        basis = whitening(metric, state["kept"])
        moments = (information + floor * imagined * PRIOR) / (self.total(information) + floor * PRIOR)
        state["basis"] = basis * state["length"] / np.trace(basis @ moments @ basis.T) ** 0.5

    def _estimate(self, state: State, point: Point) -> tuple[Floats, Floats, float]:
        """Return the estimate from the `fit` rounds, its step in their coordinates, and the noise of their score."""
        precision = state["fits"][:, -1] ** -2
        mean = np.average(state["fits"][:, :-1], 0, precision)
        step = self._spectrum(state, point).inverse @ mean[self.size :]
        return mean[: self.size] + point.basis.T @ step, step, precision.sum() ** -0.5

    def _middle(self, state: State, spectrum: Spectrum) -> Floats:
        """Return the score's sampling covariance, shrunk against its noise towards a multiple of the information."""
        kept = state["kept"]
        precision = state["middle"][:, -1] ** -2
        noised = self.shape.symmetric(np.average(state["middle"][:, :-1], 0, precision)) * np.outer(kept, kept)
        shape = spectrum.axes * spectrum.levels.clip(min=spectrum.floor) @ spectrum.axes.T
        change = shape * np.trace(noised) / np.trace(shape) - noised
        levels, axes = np.linalg.eigh(noised + self._trust(change, kept, precision.sum() ** -0.5) * change)
        return np.asarray(axes * levels.clip(min=0) @ axes.T)

    def _trust(self, change: Floats, kept: Mask, noise: float, most: float = 1.0) -> float:
        """Return the weight of a guess that differs by `change` from a noised matrix (James and Stein)."""
        return float(min(most, noise**2 * self.shape.pairs[np.ix_(kept, kept)].sum() / np.square(change).sum()))
