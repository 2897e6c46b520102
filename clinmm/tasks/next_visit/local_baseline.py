"""What a site could do alone: rank codes by their rates among its patients who have had them, and who have not."""

import numpy as np
from numpy.typing import NDArray

from clinmm.evaluation.metrics import Outcomes
from clinmm.statistics.ridge import folds_of
from clinmm.study.vocabulary import MOST_NEXT, RANKS

_STRENGTHS = (3.0, 10.0, 30.0, 100.0)
"""A code's rate of return is drawn towards that of all codes, as if by so many visits."""
_AT_ONCE = 2048


def cross_validated(labels: Outcomes, patients: NDArray[np.int64], codes: int) -> NDArray[np.int64]:
    """Each stay's likeliest codes, [B, R], from the visits of the other folds' patients."""
    fold, ranked = folds_of(patients), np.zeros((len(labels), RANKS[-1]), np.int64)
    for own in np.unique(fold):
        again, fresh = _rates(labels[fold != own], codes)
        for rows in np.array_split(np.flatnonzero(fold == own), len(labels) // _AT_ONCE + 1):
            earlier, chances = labels[rows, MOST_NEXT:], np.tile(fresh, (len(rows), 1))
            np.put_along_axis(chances, earlier, again[earlier], 1)
            best = np.argpartition(-chances[:, 1:], RANKS[-1], 1)[:, : RANKS[-1]] + 1
            ranked[rows] = np.take_along_axis(best, np.argsort(-np.take_along_axis(chances, best, 1), 1), 1)
    return ranked


def _rates(labels: Outcomes, codes: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """By its number, each code's chance where the patient has had it, and where not."""
    coming, earlier = labels[:, :MOST_NEXT], labels[:, MOST_NEXT:]
    had, back, new = (np.bincount(each[each > 0], minlength=codes + 1) for each in (earlier, coming, -coming))
    usual, gone = (back.sum() + 1) / (max(had.sum(), back.sum()) + 2), (had - back).clip(min=0)

    def left_out_likelihood(strength: float) -> float:
        """Return the log-likelihood of the visits, each under the rates of all the others."""
        others = (had - 1).clip(min=0) + strength
        came = ((back - 1).clip(min=0) + strength * usual) / others
        return float(back @ np.log(came) + gone @ np.log(((gone - 1).clip(min=0) + strength * (1 - usual)) / others))

    strength = max(_STRENGTHS, key=left_out_likelihood)
    again, fresh = (back + strength * usual) / (had + strength), new / (len(labels) - had + 1)
    return again.astype(np.float32), fresh.astype(np.float32)
