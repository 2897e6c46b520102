"""A regression across sites: each stay contributes its score and information, and the coordinator solves."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clinmm.methods import method
from clinmm.methods.glm.coefficients import coefficients
from clinmm.methods.glm.contributions import Point, stay_rows
from clinmm.methods.glm.exact import ExactFit
from clinmm.methods.glm.families import Hazards, family_of
from clinmm.methods.glm.fit import Fitted
from clinmm.methods.glm.private import PrivateFit
from clinmm.methods.glm.queries import FIT, MIDDLE, NEWTON
from clinmm.methods.glm.shape import Shape
from clinmm.methods.method import State, Summed, Weights
from clinmm.models.glm import Design
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.privacy.query import Query, Training
from clinmm.privacy.sums import Rows
from clinmm.statistics.estimates import Floats
from clinmm.study.schema import Study
from clinmm.study.terms import INTERCEPT


class Method(method.Method):
    """A round's message is a `Point`, and the state is that of an `ExactFit` or a `PrivateFit`."""

    def __init__(self, study: Study, queries: Mapping[str, Query]) -> None:
        super().__init__(study, queries)
        self._network = Network(study)
        self._design = Design(study)
        self._family = family_of(study)
        self._shape = Shape.of(study)
        parts = self._design, self._family, self._shape
        self._fit = PrivateFit(*parts, queries.get(FIT, queries[NEWTON])) if study.privacy.enabled else ExactFit(*parts)

    def contributions(self, query: Query, weights: Weights, network: Network, inputs: Inputs, labels: Tensor) -> Rows:
        point = Point.read(weights, self._shape)
        columns_of = partial(self._design.matrix, inputs)
        return stay_rows(query, point, self._family, columns_of, labels.numpy(), inputs.patient.numpy())

    def trial_message(self, weights: Weights) -> Weights:
        return Point(self._shape, self._coefficients_in(weights), self._shape.pairs.astype(np.float64), 1.0).message()

    def start(self, weights: Weights, training: Training, stays: float) -> State:
        return self._fit.start(self._coefficients_in(weights), training, stays)

    def wants(self, state: State, query: Query) -> bool:
        return self._fit.wants(state, query)

    def weights_for(self, state: State, query: Query) -> Weights:
        return self._fit.point(state).message()

    def advance(self, state: State, summed: Summed) -> None:
        self._fit.advance(state, summed)

    def model(self, state: State) -> Weights:
        self._network.head.set_coefficients(torch.tensor(self._fitted(state).coefficients).view(self._shape.causes, -1))
        return self._network.weights().numpy()

    def results(self, state: State) -> dict[str, Any]:
        equation = self._network.head.equation
        assert equation
        found = coefficients(self._design, self._shape, equation, self._fitted(state))
        results: dict[str, Any] = {"family": self._family.name, "coefficients": found}
        if isinstance(self._family, Hazards) and (intercept := found[INTERCEPT].estimate) is not None:
            results["baseline_survival"] = math.exp(-math.exp(min(intercept, 100)))
        return results

    def _fitted(self, state: State) -> Fitted:
        """An interval in which nobody was at risk keeps the hazard of the one before."""
        fitted = self._fit.fitted(state)
        if MIDDLE in self.queries and "middle" not in state:
            fitted = fitted._replace(covariance=None)
        blocks = fitted.coefficients.reshape(self._shape.causes, -1).copy()
        widths = self._family.widths
        for cause, at in np.argwhere((self._fit.is_intercept & ~state["kept"]).reshape(blocks.shape)):
            blocks[cause, at] = blocks[cause, at - 1] + math.log(widths[at] / widths[at - 1])
        return fitted._replace(coefficients=blocks.ravel())

    def _coefficients_in(self, weights: Weights) -> Floats:
        self._network.set_weights(torch.tensor(weights))
        return self._network.head.coefficients().numpy().ravel()
