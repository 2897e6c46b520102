"""From a network and a cohort's tensors to what every kind of task evaluates."""

from torch import Tensor

from clinmm.evaluation.metrics import Scored, metrics_of
from clinmm.models.disturbance import disturbed
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.models.scoring import among, run


def scored(network: Network, inputs: Inputs, labels: Tensor, *, alone: bool = False) -> Scored:
    """Run a network on some stays. With `alone`, as for every release, no result depends on another patient."""
    metrics, mode = metrics_of(network.study), None if alone else among(network, inputs)
    (outputs, plans, _), truth = run(network, inputs, mode), metrics.truth(labels.numpy())
    if metrics.input_noise:
        return Scored(outputs, truth, disturbed=run(network, disturbed(inputs, metrics.input_noise), mode).outputs)
    if not (planner := network.planner):
        return Scored(outputs, truth)
    agreement = planner.agreement(plans, labels[:, 1:].long())
    return Scored(outputs, truth, planner.is_valid(plans).numpy(), agreement.double().numpy())
