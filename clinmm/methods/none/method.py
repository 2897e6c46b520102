"""The method with no rounds."""

from torch import Tensor

from clinmm.methods import method
from clinmm.methods.method import State, Summed, Weights
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.privacy.query import Query
from clinmm.privacy.sums import Rows
from clinmm.runtime.codes import Code, RefusalError


class Method(method.Method):
    def contributions(self, query: Query, weights: Weights, network: Network, inputs: Inputs, labels: Tensor) -> Rows:
        raise RefusalError(Code.NOT_IN_PLAN)

    def advance(self, state: State, summed: Summed) -> None:
        raise RefusalError(Code.NOT_IN_PLAN)

    def model(self, state: State) -> Weights:
        """Return zeros. Sites are sent weights when their last releases are asked for, and none of these reads them."""
        return 0 * Network(self.study).weights().abs().numpy()
