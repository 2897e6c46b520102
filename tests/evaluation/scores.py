"""Both forms of a kind's metrics, for outputs with one stay a patient."""

import numpy as np

THRESHOLDS = (0.1, 0.2, 0.5)


def released(kind, scored, noise=0.0, random=None):
    return kind.released(
        kind.contributions(scored).sum(0) + (random.normal(0, noise, kind.cells) if noise else 0), noise
    )


def exact(kind, scored):
    return kind.exact(scored, np.arange(len(scored.labels)))
