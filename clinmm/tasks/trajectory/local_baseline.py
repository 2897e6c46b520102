"""What a site could forecast alone: a ridge regression of each stay's rise, with one covariance and calibration."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from clinmm.evaluation.metrics import Scored
from clinmm.statistics.estimates import Floats
from clinmm.statistics.minimise import minimised
from clinmm.statistics.ridge import Features, cross_validated
from clinmm.tasks.trajectory import process
from clinmm.tasks.trajectory.forecast import CALIBRATION, FollowUp, Forecast, calibrated, cross_entropy

_MOST_STAYS = 500
"""Enough for the few parameters that all stays share."""


def _squared(outputs: Features, wanted: Features) -> tuple[Features, Features]:
    return np.square(outputs - wanted).sum(0) / 2, outputs - wanted


def own_outputs(forecast: Forecast, features: Features, scored: Scored, patients: NDArray[np.int64]) -> Floats:
    latest = torch.tensor(scored.outputs[:, :1])
    expanded, times, values = FollowUp.of(torch.tensor(scored.labels).double())
    changes = (values - latest) * (times > 0)
    rises = (changes.sum(1) / times.sqrt().sum(1)).numpy()[:, None]
    own = F.pad(torch.tensor(cross_validated(_squared, features, rises, patients)), (0, process.PARAMETERS - 1))
    some = slice(None, None, -(-len(own) // _MOST_STAYS)), times.any(0)

    def of_process(shared: Tensor) -> Tensor:
        return process.negative_log_likelihood(own[some[0]] + shared, times[some], changes[some]).mean()

    outputs = torch.column_stack([latest, own + _fitted(of_process, process.PARAMETERS)])
    if not forecast.course.calibrated:
        return outputs.numpy()
    scheduled = forecast.scheduled_risk(outputs)

    def of_risk(shared: Tensor) -> Tensor:
        return cross_entropy(calibrated(scheduled, shared), expanded).mean()

    return torch.column_stack([outputs, _fitted(of_risk, CALIBRATION).expand(len(outputs), -1)]).numpy()


def _fitted(loss: Callable[[Tensor], Tensor], size: int) -> Tensor:
    """The parameters, shared by all stays, that minimise a loss under a slight ridge."""

    def with_gradient(values: Floats) -> tuple[float, Floats]:
        shared = torch.tensor(values, requires_grad=True)
        total = loss(shared) + 1e-4 * shared @ shared
        return total.item(), torch.autograd.grad(total, shared)[0].numpy()

    return torch.tensor(minimised(with_gradient, np.zeros(size), 1e-5))
