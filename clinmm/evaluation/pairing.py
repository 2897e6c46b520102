"""Two models' summaries in one release, from which their difference gets a paired interval.

What a stay adds to a task's summary is the outer product of a vector for its score and one for its outcome, each of
norm 1 at most. With a second score it adds the product of all three. Summing over either score gives back the other's
summary, with less noise than two releases would have. The whole table tells how the two models' errors go together.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from clinmm.statistics.estimates import Estimate, Floats, interval


@dataclass(frozen=True)
class Factors:
    """How a task's summary is made of scores and outcomes. Each recovery takes sums back to counts, [sums, cells]."""

    score_recovery: Floats
    outcome_recovery: Floats
    outcome_first: bool = False
    """Whether the summary is laid out [outcomes, scores]."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of a joint release: by the model's score, the comparator's, and the outcome."""
        return len(self.score_recovery), len(self.score_recovery), len(self.outcome_recovery)

    def margins(self, joint: Floats, noise: float) -> tuple[Floats, Floats, float]:
        """Return the model's summary, the comparator's, and the noise on each of their cells."""
        total = self.score_recovery.sum(1)
        tables = (np.tensordot(joint.reshape(self.shape), total, (axis, 0)) for axis in (1, 0))
        first, second = ((table.T if self.outcome_first else table).ravel() for table in tables)
        return first, second, noise * float(np.linalg.norm(total))

    def difference(
        self, joint: Floats, noise: float, value: float, slopes: tuple[Floats, Floats], design_effect: float = 1
    ) -> Estimate:
        """Return the difference `value` with its interval, given each model's slopes by score and outcome.

        The sampling variance is DeLong's, on the joint table. Under noise it is the mean of what it may be, given
        that it lies between zero and what two unrelated models would have.
        """
        first, second = slopes
        apart = first[:, None] - second[None]
        parts = (apart, np.square(apart), np.square(first)[:, None] + np.square(second)[None])
        scores, outcomes = self.score_recovery, self.outcome_recovery
        of_value, paired, unpaired = (
            np.einsum("ai,bj,ck,ijk->abc", scores, scores, outcomes, part, optimize=True).ravel() for part in parts
        )
        sampling = float(paired @ joint)
        doubt = noise * float(np.linalg.norm(paired))
        if doubt and (most := max(float(unpaired @ joint), sampling - doubt)) > 0:
            sampling = float(scipy.stats.truncnorm.mean(-sampling / doubt, (most - sampling) / doubt, sampling, doubt))
        return interval(value, design_effect * max(0.0, sampling) + noise**2 * float(of_value @ of_value), "plain")
