"""A study's model and the comparators that are trained beside it, as one method.

In each training the model's rounds come first, and then each comparator's. A comparator's queries and its part of the
state carry its name, and each method sees only its own model's features.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from clinmm.methods.comparator_queries import as_its_own
from clinmm.methods.method import Method, State, Summed, Weights, state_prefix
from clinmm.models.inputs import Inputs
from clinmm.models.narrowing import narrowed
from clinmm.models.network import Network
from clinmm.privacy.query import Query, Training
from clinmm.privacy.sums import Gradients, Rows
from clinmm.runtime.compute import device
from clinmm.study.registry import METHODS
from clinmm.study.schema import Study


@dataclass
class _Part:
    """One model. The study's own has no name."""

    name: str
    method: Method
    first_round: int

    @cached_property
    def size(self) -> int:
        return len(Network(self.method.study).weights())

    def state(self, whole: State) -> State:
        prefix = state_prefix(self.name)
        return {key.removeprefix(prefix): value for key, value in whole.items() if key.startswith(prefix)}


class Together(Method):
    """Its state is that of the study's own method, with each comparator's added under `state_prefix`."""

    def __init__(self, study: Study, queries: Mapping[str, Query]) -> None:
        super().__init__(study, queries)
        self._parts: dict[str, _Part] = {}
        first_round = 0
        for name, part in {"": study.of_model(), **study.trained_comparators()}.items():
            own = {
                each.name: each
                for each in (as_its_own(query) for query in queries.values() if query.comparator == name)
            }
            self._parts[name] = _Part(name, METHODS.part(part.training.method, "Method")(part, own), first_round)
            first_round += sum(query.rounds for query in own.values())
        self._main = self._parts[""].method
        self._loaded: Inputs | None = None

    def load(self, inputs: Inputs) -> None:
        self._loaded = inputs
        self._inputs = {name: narrowed(inputs, self.study, part.method.study) for name, part in self._parts.items()}

    def contributions(
        self, query: Query, weights: Weights, network: Network, inputs: Inputs, labels: Tensor
    ) -> Rows | Gradients:
        if inputs is not self._loaded:
            self.load(inputs)
        part = self._parts[query.comparator]
        own = network.comparators[part.name].to(device()) if part.name else network
        return part.method.contributions(as_its_own(query), weights, own, self._inputs[part.name], labels)

    def trial_message_of(self, query: Query, weights: Weights) -> Weights:
        part = self._parts[query.comparator]
        return part.method.trial_message(np.resize(weights, part.size))

    def start(self, weights: Weights, training: Training, stays: float) -> State:
        return self._main.start(weights, training, stays)

    def start_comparators(self, weights: Mapping[str, Weights], training: Training, stays: float) -> State:
        return {
            state_prefix(name) + key: value
            for name, own in weights.items()
            for key, value in self._parts[name].method.start(own, replace(training, first_round=0), stays).items()
        }

    def add_fold(self, folds: State, state: State, start: Weights, stays: float) -> State:
        return self._main.add_fold(folds, state, start, stays)

    def start_from_folds(self, folds: State, weights: Weights, training: Training, stays: float) -> State:
        return self._main.start_from_folds(folds, weights, training, stays)

    def wants(self, state: State, query: Query) -> bool:
        part = self._parts[query.comparator]
        return part.method.wants(part.state(state), as_its_own(query))

    def weights_for(self, state: State, query: Query) -> Weights:
        part = self._parts[query.comparator]
        return part.method.weights_for(part.state(state), as_its_own(query))

    def advance(self, state: State, summed: Summed) -> None:
        part = self._parts[summed.query.comparator]
        own = part.state(state)
        for key in own:
            del state[state_prefix(part.name) + key]
        part.method.advance(own, replace(summed, query=as_its_own(summed.query), round=summed.round - part.first_round))
        state.update({state_prefix(part.name) + key: value for key, value in own.items()})

    def model(self, state: State) -> Weights:
        return self._main.model(state)

    def scored(self, state: State) -> Weights:
        return np.concatenate([part.method.model(part.state(state)) for part in self._parts.values()])

    def details(self, state: State) -> dict[str, Any]:
        return self._main.details(state)

    def results(self, state: State) -> dict[str, Any]:
        return self._main.results(state)
