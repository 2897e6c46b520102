"""What the coordinator and the sites need to know about a method.

A method's module has three parts: a `Config` for the `[training]` table, a `Method`, and a function
`queries(study, share)`. That returns the queries of one training, in order, and divides this share of the budget
among them. The first runs for `training.rounds` rounds. In each round the coordinator sends weights, each site's gate
uploads the noised sum of its patients' contributions, and the coordinator advances its state by the sum over sites.

The final model is a training of its own at all sites, unless the method's `Config` makes it go on from the folds.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.privacy.query import Query, Training
from clinmm.privacy.sums import Gradients, Rows
from clinmm.study.registry import METHODS
from clinmm.study.schema import Study

Weights = NDArray[np.float32]
"""All the weights of the study's `Network`, as one vector."""
State = dict[str, NDArray[Any]]
"""All that the coordinator keeps of one training, and writes to its checkpoints. It always has `weights`."""


@dataclass(frozen=True)
class Summed:
    """The outcome of one round."""

    query: Query
    round: int
    """Counted from the start of the training."""
    values: NDArray[np.float64]
    """The sum over the sites. For a query with a descent, their mean change of the weights, weighted by count."""
    sites: list[str]
    saturated: int
    """The number of sites whose upload was cut at the fixed-point bound."""
    stays: float
    """The released count of stays at these sites."""
    noise: float
    """For a query with no descent, the standard deviation of each value's error, from noise and from rounding."""


class Method(ABC):
    """How a model is reached. Only `contributions` runs at a site; the rest sees released values alone."""

    def __init__(self, study: Study, queries: Mapping[str, Query]) -> None:
        """`queries` are the plan's, with their noise."""
        self.study = study
        self.queries = queries

    @abstractmethod
    def contributions(
        self, query: Query, weights: Weights, network: Network, inputs: Inputs, labels: Tensor
    ) -> Rows | Gradients:
        """Return how the gate can get each stay's contribution. `network` is the site's own copy, to use freely."""

    def load(self, inputs: Inputs) -> None:  # noqa: B027
        """Do at a site, before any request, whatever takes a time that depends on its patients."""

    def start_comparators(self, weights: Mapping[str, Weights], training: Training, stays: float) -> State:
        """Return what the trained comparators add to a training's first state, given each one's first weights."""
        return {}

    def start(self, weights: Weights, training: Training, stays: float) -> State:
        """Return the state before a training's first round. `stays` is the released count at its sites."""
        return {"weights": weights}

    def add_fold(self, folds: State, state: State, start: Weights, stays: float) -> State:
        """Return what is kept of the folds so far, with one more that began at `start` and has finished in `state`.

        Only a method whose `Config.first_final_round` is above zero needs this and `start_from_folds`. No fold is ever
        given the result, since it holds every site's data.
        """
        raise NotImplementedError

    def start_from_folds(self, folds: State, weights: Weights, training: Training, stays: float) -> State:
        """Return the state in which the final training goes on from the folds. The rest is as for `start`."""
        raise NotImplementedError

    def wants(self, state: State, query: Query) -> bool:
        """Return whether another round of this query is worth asking for."""
        return True

    def trial_message(self, weights: Weights) -> Weights:
        """Return a round's message for these weights, of the length and the cost that `weights_for` gives."""
        return weights

    def trial_message_of(self, query: Query, weights: Weights) -> Weights:
        """Return the `trial_message` of the model that this query trains."""
        return self.trial_message(weights)

    def weights_for(self, state: State, query: Query) -> Weights:
        """Return the weights to send in a round of this query, followed by whatever else its contributions need."""
        return state["weights"]

    @abstractmethod
    def advance(self, state: State, summed: Summed) -> None:
        """Change the state by one round's sum. It is not called for a round that was lost."""

    def model(self, state: State) -> Weights:
        return state["weights"]

    def scored(self, state: State) -> Weights:
        """Return what a held-out site is to score: the `model`, and then any comparators that were trained."""
        return self.model(state)

    def details(self, state: State) -> dict[str, Any]:
        """Return what the results should record of a finished training, beside its rounds."""
        return {}

    def results(self, state: State) -> dict[str, Any]:
        """Return the keys of `Results` that the final training gives."""
        return {}


def state_prefix(comparator: str) -> str:
    """Return what begins the names of a comparator's part of the state. The study's own model has no name."""
    return f"comparators/{comparator}/" if comparator else ""


def method_of(study: Study, queries: Mapping[str, Query]) -> Method:
    from clinmm.methods.together import Together

    if study.of_model() is not study:
        return Together(study, queries)
    return METHODS.part(study.training.method, "Method")(study, queries)
