"""A regression across sites: each stay contributes its score and information, and the coordinator solves."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from clinmm.methods import method
from clinmm.methods.glm.coefficients import coefficients
from clinmm.methods.glm.contributions import Point, stay_rows
from clinmm.methods.glm.exact import ExactFit
from clinmm.methods.glm.families import family_of
from clinmm.methods.glm.private import PrivateFit
from clinmm.methods.glm.queries import MIDDLE
from clinmm.methods.method import State, Summed, Weights
from clinmm.models.glm import Design
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.privacy.query import Query, Training
from clinmm.privacy.sums import Rows
from clinmm.study.schema import Study


class Method(method.Method):
    """A round's message is a `Point`, and the state is that of an `ExactFit` or a `PrivateFit`."""

    def __init__(self, study: Study, queries: Mapping[str, Query]) -> None:
        super().__init__(study, queries)
        self._design = Design(study)
        self._family = family_of(study)
        self._fit = (PrivateFit if study.privacy.enabled else ExactFit)(self._design, self._family)

    def contributions(self, query: Query, weights: Weights, network: Network, inputs: Inputs, labels: Tensor) -> Rows:
        point = Point.read(weights, self._fit.size)
        columns_of = partial(self._design.matrix, inputs)
        return stay_rows(query, point, self._family, columns_of, labels.numpy(), inputs.patient.numpy())

    def trial_message(self, weights: Weights) -> Weights:
        size = self._fit.size
        return Point(self._fit.coefficients_in(weights), np.eye(size), 1.0).message()

    def start(self, weights: Weights, training: Training, stays: float) -> State:
        return self._fit.start(weights, training, stays)

    def wants(self, state: State, query: Query) -> bool:
        return self._fit.wants(state, query)

    def weights_for(self, state: State, query: Query) -> Weights:
        return self._fit.point(state).message()

    def advance(self, state: State, summed: Summed) -> None:
        self._fit.advance(state, summed)

    def model(self, state: State) -> Weights:
        return self._fit.weights_of(self._fit.fitted(state).coefficients)

    def results(self, state: State) -> dict[str, Any]:
        fitted = self._fit.fitted(state)
        if MIDDLE in self.queries and not state.keys() & {"middle", "middles"}:
            fitted = fitted._replace(covariance=None)
        return {"family": self._family.name, "coefficients": coefficients(self._design, self._family, fitted)}
