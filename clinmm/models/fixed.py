"""A comparator that is not trained: a risk or a score in the data, or a published equation."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from clinmm.models.glm import Design
from clinmm.models.inputs import Inputs
from clinmm.models.narrowing import narrowed
from clinmm.study.comparators import Comparator
from clinmm.study.model import Model
from clinmm.study.schema import Study

_LEAST_RISK = 1e-6
_ROUNDING = 1e-5
"""A risk is stored as a scaled float32, so one of exactly 0 or 1 may come back just outside."""


class FixedScore:
    """Gives each stay's log-odds, or NaN where something that they need is missing.

    A score that only ranks is put, in its order, where the bins of a released histogram are finest.
    """

    def __init__(self, study: Study, comparator: Comparator) -> None:
        self._study = study
        self._comparator = comparator
        model = Model(name="glm", terms=comparator.terms)
        read = {"features": comparator.reads(study.features), "notes": None, "images": None, "knowledge": None}
        self._part = study.model_copy(update={"model": model, **read})
        self._design = Design(self._part)
        terms = self._design.terms
        given = comparator.weights
        self._typical, *weights = np.array([0, *(given.get(t.name, 0) for t in terms)]) @ np.linalg.inv(
            self._design.scaling
        )
        self._weights = np.array(weights)
        used = [terms[at] for place, term in enumerate(terms) if term.name in given for at in term.factors or [place]]
        needed = {name for term in used for name in term.features}
        self._gaps = [
            at
            for at, term in enumerate(terms)
            if term.kind == "missing" and needed & {*term.features} and term.name not in given
        ]

    def __call__(self, inputs: Inputs) -> NDArray[np.float64]:
        columns = self._design.matrix(narrowed(inputs, self._study, self._part), np.arange(len(inputs)))
        with np.errstate(all="ignore"):
            # A matrix product would round by a stay's place in the batch.
            distance = sum(weight * column for weight, column in zip(self._weights, columns, strict=True) if weight)
            found = self._log_odds(distance + np.zeros(len(inputs)))
        return np.where(columns[self._gaps].any(0) | ~np.isfinite(found), np.nan, found)

    def _log_odds(self, distance: NDArray[np.float64]) -> NDArray[np.float64]:
        """`distance` is the sum of the terms, less that of a typical patient."""
        comparator = self._comparator
        if comparator.only_ranks:
            return 2 * np.arcsinh(distance / (np.linalg.norm(self._weights) or 1)) - 2
        total = self._typical + distance + (comparator.intercept or 0)
        if comparator.feature:
            risk = total / (100 if comparator.scale == "percent" else 1)
            return np.where(abs(risk - 0.5) <= 0.5 + _ROUNDING, logit(risk.clip(_LEAST_RISK, 1 - _LEAST_RISK)), np.nan)
        if comparator.baseline_survival:
            hazard = -np.log(comparator.baseline_survival) * np.exp(total)
            return np.log(np.expm1(hazard.clip(1e-100, 100)))
        return total
