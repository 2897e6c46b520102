"""From a network and a cohort's tensors to what every kind of task evaluates."""

from torch import Tensor

from clinmm.evaluation.kind import Scored
from clinmm.evaluation.kinds import kind_of
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.models.scoring import among, run


def scored(network: Network, inputs: Inputs, labels: Tensor, *, alone: bool = False) -> Scored:
    """With `alone`, as for every release, no stay's result depends on another patient."""
    outputs, plans, _ = run(network, inputs, None if alone else among(network, inputs))
    truth = kind_of(network.study).truth(labels.numpy())
    if not (planner := network.planner):
        return Scored(outputs, truth)
    agreement = planner.agreement(plans, labels[:, 1:].long())
    return Scored(outputs, truth, planner.is_valid(plans).numpy(), agreement.double().numpy())
