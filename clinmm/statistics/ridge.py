"""What a site could do alone: a linear model with a ridge penalty on its own patients, judged by cross-validation."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_expit, log_softmax

from clinmm.statistics.estimates import Floats
from clinmm.statistics.minimise import minimised

FOLDS = 5
PENALTIES = (300.0, 60.0, 12.0, 2.0)
Features = NDArray[np.float32]
Loss = Callable[[Features, Features], tuple[Features, Features]]
"""From outputs and what they should be, both [outputs, B], to each stay's loss [B] and its gradient [outputs, B]."""


def one_class(logits: Features, wanted: Features) -> tuple[Features, Features]:
    logs = log_softmax(logits, 0)
    return -(logs * wanted).sum(0), np.exp(logs) - wanted


def yes_or_no(logits: Features, wanted: Features) -> tuple[Features, Features]:
    """Return the binary cross-entropy and its gradient, where each output is the log-odds of its own label."""
    return ((1 - wanted) * logits - log_expit(logits)).sum(0), expit(logits) - wanted


def folds_of(patients: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each stay's fold. A patient's stays share one."""
    unique, patient = np.unique(patients, return_inverse=True)
    return (np.random.default_rng(0).permutation(len(unique)) % FOLDS)[patient]


def distance(outputs: Features, wanted: Features) -> tuple[Features, Features]:
    """Return half the absolute error, rounded off near zero, and its gradient. It is least at the median."""
    smooth = np.hypot(outputs - wanted, np.float32(0.2))
    return smooth.sum(0) / 2, (outputs - wanted) / smooth / 2


def cross_validated(loss: Loss, features: Features, wanted: Floats, patients: NDArray[np.int64]) -> Floats:
    """Return each stay's outputs from a model that saw none of its patient's stays, not even in tuning."""
    fold = folds_of(patients)
    design = np.hstack([features - features.mean(0), np.ones((len(features), 1), np.float32)])
    # A model without two neighbouring folds tunes each of them on the other.
    losses, start = np.zeros((FOLDS, len(PENALTIES))), np.zeros((design.shape[1], wanted.shape[1]))
    for first in range(FOLDS):
        second, weights = (first + 1) % FOLDS, start
        rest = (fold != first) & (fold != second)
        for column, penalty in enumerate(PENALTIES):
            weights = fit(loss, design[rest], wanted[rest], penalty, weights)
            each = loss((design @ weights.astype(np.float32)).T, wanted.T.astype(np.float32))[0]
            losses[[first, second], column] += each[fold == second].sum(), each[fold == first].sum()
    outputs = np.empty(wanted.shape)
    for own in range(FOLDS):
        weights = fit(loss, design[fold != own], wanted[fold != own], PENALTIES[losses[own].argmin()], start)
        outputs[fold == own] = design[fold == own] @ weights
    return outputs


def fit(loss: Loss, design: Features, wanted: Floats, penalty: float, start: Floats) -> Floats:
    """Return the weights [columns, outputs]. The last column is the intercept's, and is all but free."""
    penalties = np.append(np.full(len(start) - 1, penalty), 1e-2)[:, None]
    by_output = np.ascontiguousarray(wanted.T, np.float32)

    def penalised(flat: Floats) -> tuple[float, Floats]:
        weights = flat.reshape(start.shape)
        each, gradient = loss(np.ascontiguousarray((design @ weights.astype(np.float32)).T), by_output)
        value = each.sum(dtype=np.float64) + (penalties * weights**2).sum() / 2
        return value, ((gradient @ design).T + penalties * weights).ravel()

    return minimised(penalised, start.ravel(), 1e-6).reshape(start.shape)
