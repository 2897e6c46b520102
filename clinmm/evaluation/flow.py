"""The flow of patients into the cohort. Each patient counts once, at the furthest step that any stay of theirs made."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from clinmm.evaluation.records import Record
from clinmm.privacy.query import Query
from clinmm.statistics.estimates import Floats, one_hot
from clinmm.study.schema import Study

if TYPE_CHECKING:
    from clinmm.privacy.sums import Rows

FLOW = "flow"


class Flow(Record):
    reasons: list[str]
    """Why patients left at each step. Each follows "left out as they"."""
    counts: dict[str, list[float]]
    """By site, the patients who left at each step, and then those in the cohort. With noise, one may be negative."""
    noise: dict[str, float]
    """By site, the standard deviation of the noise on each count."""
    rules: list[str]
    """The sentences that say who is in the cohort."""

    @classmethod
    def of(cls, study: Study, released: Mapping[str, tuple[Floats, float]]) -> Self | None:
        """Return the flow from each site's counts and their noise, or None if no site has given any."""
        counts = {site: sums.tolist() for site, (sums, _) in released.items()}
        noise = {site: noise for site, (_, noise) in released.items()}
        rules = study.cohort.sentences(study.features)
        return cls(reasons=study.flow_reasons, counts=counts, noise=noise, rules=rules) if released else None


def flow_query(study: Study, share: float) -> Query:
    text = "how many patients were left out at each of the cohort's rules, and how many remained"
    return Query(FLOW, text, len(study.flow_reasons) + 1, 1.0, share)


def flow_rows(query: Query, steps: NDArray[np.int64]) -> "Rows":
    """Return what patients add to the flow, given the furthest step of each."""
    return lambda patients: one_hot(steps[patients], query.size or 0)
