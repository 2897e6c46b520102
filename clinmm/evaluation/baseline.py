"""What a site could do alone: a ridge logistic regression on its own patients, judged by cross-validation."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from clinmm.evaluation.estimates import Floats
from clinmm.evaluation.minimise import minimised

FOLDS = 5
PENALTIES = (300.0, 60.0, 12.0, 2.0)
Features = NDArray[np.float32]


def cross_validated(features: Features, labels: NDArray[np.int64], patients: NDArray[np.int64], classes: int) -> Floats:
    """Logits [B, classes] of each stay, from a model that saw none of its patient's stays, not even in tuning."""
    unique, patient = np.unique(patients, return_inverse=True)
    fold = (np.random.default_rng(0).permutation(len(unique)) % FOLDS)[patient]
    design = np.hstack([features - features.mean(0), np.ones((len(features), 1), np.float32)])
    # A model without two neighbouring folds tunes each of them on the other.
    losses, start = np.zeros((FOLDS, len(PENALTIES))), np.zeros((design.shape[1], classes))
    for first in range(FOLDS):
        second, weights = (first + 1) % FOLDS, start
        rest = (fold != first) & (fold != second)
        for column, penalty in enumerate(PENALTIES):
            weights = fit(design[rest], labels[rest], penalty, weights)
            loss = -log_softmax(design @ weights.astype(np.float32), 1)[np.arange(len(labels)), labels]
            losses[[first, second], column] += loss[fold == second].sum(), loss[fold == first].sum()
    logits = np.empty((len(labels), classes))
    for own in range(FOLDS):
        weights = fit(design[fold != own], labels[fold != own], PENALTIES[losses[own].argmin()], start)
        logits[fold == own] = design[fold == own] @ weights
    return logits


def fit(design: Features, labels: NDArray[np.int64], penalty: float, start: Floats) -> Floats:
    """Multinomial weights [columns, classes]. The last column is the intercept's, and is all but free."""
    penalties = np.append(np.full(len(start) - 1, penalty), 1e-2)[:, None]
    wanted = np.eye(start.shape[1], dtype=np.float32)[:, labels]

    def loss(flat: Floats) -> tuple[float, Floats]:
        weights = flat.reshape(start.shape)
        logs = log_softmax(np.ascontiguousarray((design @ weights.astype(np.float32)).T), 0)
        value = -(logs * wanted).sum(dtype=np.float64) + (penalties * weights**2).sum() / 2
        return value, (((np.exp(logs) - wanted) @ design).T + penalties * weights).ravel()

    return minimised(loss, start.ravel(), 1e-6).reshape(start.shape)
