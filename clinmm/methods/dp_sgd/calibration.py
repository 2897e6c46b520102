"""Correcting the risks of a privately trained model, by a few noised Newton steps at its training sites.

Clipping shortens the longest gradients, which belong to the patients who have the outcome, and so lowers risks. The
penalty and the averaging of folds flatten them. With b the bias of a model's last layer and u the rest of that layer's
output, the corrected layer gives

    (b + intercepts) + exp(log_slope) u

Each step releases the gradient of the loss in those few numbers, and its Jacobian. The gradient is bounded whatever
the outcome, so nothing has to be clipped on one side.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clinmm.evaluation.metrics import metrics_of
from clinmm.methods.dp_sgd.queries import CALIBRATION_BOUNDS, CALIBRATION_ROUNDS
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.runtime.compute import device, map_chunks, padded
from clinmm.study.schema import Study

Floats = NDArray[np.float64]
Step = Floats
"""The released sums of one step over all sites, followed by the standard deviation of their noise."""
_REACH = 1.25
_SLOPE_GAIN = 0.8
"""The slope's equation weighs each stay by u, held within this reach, times this gain."""
_JACOBIAN_GAIN = 1.5
_PRIOR_OF_INTERCEPTS = 0.3
_PRIOR_OF_SLOPE = 0.1
"""Standard deviations. Where the noise is large beside them, the model is left nearly as it is."""
_WIDENING = 0.25
"""The most that noise in training adds to the slope's, since the penalty and the short steps then flatten the risks."""
_LONGEST_STEP = 1.5


@dataclass(frozen=True)
class Correction:
    intercepts: list[float]
    slope: float


def calibration_rows(network: Network, inputs: Inputs, labels: Tensor, stays: Tensor) -> Floats:
    """Return, for each of these stays, the negative gradient and then its Jacobian.

    Each stay adds at most the norm of `CALIBRATION_BOUNDS`, from its own inputs alone, and zero if that is not finite.
    """
    head, size = network.head, network.chunk_size
    shifts = _shifts(network).to(device())

    def of_chunk(rows: Tensor) -> Tensor:
        chunk, truth = inputs.chunk(rows, size).to(device()), labels[padded(rows, size)].to(device())
        with torch.no_grad():
            joined = network.joined(network.encoder(chunk), chunk)
            outputs = head(joined, chunk).view(size, -1).double().requires_grad_()
            rest = (head.linear(joined) - head.linear.bias).double()
        constant = shifts.double().expand(size, -1, -1)
        directions = torch.cat([constant, rest[:, None]], 1)  # [B, unknowns, outputs]
        equations = head.calibration_gain * torch.cat([constant, _SLOPE_GAIN * rest.clamp(-_REACH, _REACH)[:, None]], 1)
        losses = head.loss(outputs.squeeze(-1), (truth[:, 0] if network.planner else truth).double())
        if head.steepest:  # A weight that does not look at the label shortens a gradient, and adds no bias.
            losses = losses / head.steepest(outputs.detach().squeeze(-1)).clamp(min=1)
        gradient = (equations * torch.autograd.grad(losses.sum(), outputs, create_graph=True)[0][:, None]).sum(-1)
        bends = [torch.autograd.grad(each.sum(), outputs, retain_graph=True)[0] for each in gradient.unbind(1)]
        jacobian = _JACOBIAN_GAIN * (torch.stack(bends, 1) @ directions.mT).flatten(1)
        parts = map(_clipped, (-gradient.detach(), jacobian), CALIBRATION_BOUNDS)
        return torch.cat(list(parts), 1)[: len(rows)].cpu()

    return torch.cat(list(map_chunks(of_chunk, stays.split(size)))).numpy()


def _shifts(network: Network) -> Tensor:
    """[intercepts, outputs]: how each intercept moves the outputs."""
    intercepts = metrics_of(network.study).calibration_intercepts
    return torch.eye(intercepts) if intercepts > 1 else torch.ones(1, network.head.linear.out_features)


def _clipped(rows: Tensor, bound: float) -> Tensor:
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return torch.where(norms.isfinite(), rows * (bound * (1 - 1e-9) / norms).clamp(max=1), 0.0)


def correction_from(network: Network, steps: Sequence[Step], chance_share: float = 1.0) -> Correction | None:
    """From the steps that were not lost. Each was taken under the correction of those before it.

    This is a Kalman filter, so every step's evidence counts, and little evidence moves little. A model fits its own
    training patients too well, which raises the slope's gradient by up to its number of weights, times the
    `Tuning.chance_share`. That counts as an error which all steps share.
    """
    if not steps:
        return None
    head = network.head
    unknowns = metrics_of(network.study).calibration_intercepts + 1
    optimism = head.calibration_gain * _SLOPE_GAIN * head.linear.weight.numel() * chance_share
    prior_of_slope = _PRIOR_OF_SLOPE + _WIDENING * (1 - chance_share) ** 2
    shared_error = np.diag([*[0] * (unknowns - 1), CALIBRATION_ROUNDS * optimism**2])
    found = np.zeros(unknowns)
    covariance = np.diag(np.square([*[_PRIOR_OF_INTERCEPTS] * (unknowns - 1), prior_of_slope]))
    for *sums, noise in steps:
        gradient, jacobian = np.array(sums[:unknowns]), np.reshape(sums[unknowns:], (unknowns, -1)) / _JACOBIAN_GAIN
        spread = jacobian @ covariance @ jacobian.T + noise**2 * np.eye(unknowns) + shared_error
        gain = covariance @ jacobian.T @ np.linalg.pinv(spread)
        step = gain @ gradient
        step /= max(1.0, abs(step).max() / _LONGEST_STEP)
        found += step
        # A long step trusts a straight line too far, so the next one may undo more of it.
        covariance = covariance - gain @ jacobian @ covariance + np.diag(np.square(step * abs(step).max()))
    return Correction(found[:-1].tolist(), float(np.exp(found[-1])))


def corrected(study: Study, weights: NDArray[np.float32], correction: Correction | None) -> NDArray[np.float32]:
    """The weights of the same network, with the correction in its last layer."""
    if not correction:
        return weights
    network = Network(study)
    network.set_weights(torch.tensor(weights))
    with torch.no_grad():
        network.head.linear.weight.mul_(correction.slope)
        network.head.linear.bias.add_(torch.tensor(correction.intercepts) @ _shifts(network))
    return network.weights().numpy()
