"""What a site could forecast alone: a ridge regression of each stay's rise, and one covariance for all stays."""

import numpy as np
import torch
from numpy.typing import NDArray

from clinmm.evaluation.baseline import Features, cross_validated_under
from clinmm.evaluation.estimates import Floats
from clinmm.evaluation.kind import Scored
from clinmm.evaluation.minimise import minimised
from clinmm.models import process
from clinmm.models.forecast import FollowUp

_MOST_STAYS = 500
"""Enough for the few parameters that all stays share."""


def _squared(outputs: Features, wanted: Features) -> tuple[Features, Features]:
    return np.square(outputs - wanted).sum(0) / 2, outputs - wanted


def own_outputs(features: Features, scored: Scored, patients: NDArray[np.int64]) -> Floats:
    latest, (_, times, values) = torch.tensor(scored.outputs[:, :1]), FollowUp.of(torch.tensor(scored.labels).double())
    changes = (values - latest) * (times > 0)
    rises = (changes.sum(1) / times.sqrt().sum(1)).numpy()[:, None]
    own = torch.nn.functional.pad(
        torch.tensor(cross_validated_under(_squared, features, rises, patients)), (0, process.PARAMETERS - 1)
    )
    some = slice(None, None, -(-len(own) // _MOST_STAYS)), times.any(0)

    def loss(values: Floats) -> tuple[float, Floats]:
        shared = torch.tensor(values, requires_grad=True)
        total = process.surprise(own[some[0]] + shared, times[some], changes[some]).mean() + 1e-4 * shared @ shared
        return total.item(), torch.autograd.grad(total, shared)[0].numpy()

    return np.hstack([latest.numpy(), own.numpy() + minimised(loss, np.zeros(process.PARAMETERS), 1e-5)])
