"""What a site releases when it scores a model: the same list for the plan, the site, the coordinator and the docs."""

from dataclasses import dataclass
from typing import Literal

from clinmm.evaluation.characteristics import described
from clinmm.evaluation.clusters import cluster_bound, cluster_cells
from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.subgroups import subgroups_of
from clinmm.runtime.errors import ClinmmError
from clinmm.study.schema import Study

Name = Literal["evaluation", "characteristics", "clusters", "subgroups"]
CHARACTERISTICS_PART, CLUSTERS_PART = 0.1, 0.1
"""Of the evaluation's share."""
SUBGROUPS_SHARE = 0.15


@dataclass(frozen=True)
class Release:
    """A vector of counts. The characteristics take one stay of each patient, and the rest up to `task.max_stays`."""

    cells: int
    sensitivity: float
    share: float
    """Of a training site's budget, by noise precision."""
    text: str


def evaluation_releases(study: Study) -> dict[Name, Release]:
    kind, share = metrics_of(study), study.privacy.evaluation_share
    features = len(described(study)) if study.evaluation.characteristics else 0
    cap = study.task.max_stays
    bound, rest = cap * kind.sensitivity, 1 - CHARACTERISTICS_PART * bool(features) - CLUSTERS_PART * (cap > 1)
    found: dict[Name, Release] = {"evaluation": Release(kind.cells, bound, share * rest, kind.summary_text)}
    if cap > 1:
        text = "how many patients, stays, and pairs of stays of one patient those results hold"
        found["clusters"] = Release(cluster_cells(kind), cluster_bound(kind), share * CLUSTERS_PART, text)
    if features:
        text = f"how many patients have each of {features} features recorded, and above its typical value"
        found["characteristics"] = Release(3 * features, features**0.5, share * CHARACTERISTICS_PART, text)
    if study.evaluation.subgroups:
        if not (groups := subgroups_of(study)):
            raise ClinmmError(
                f"Study {study.name!r}: evaluation.subgroups needs a static feature called age, male or female. "
                "Add one, or turn the subgroups off."
            )
        splits = len({group.column for group in groups})
        text = f"{kind.summary_text}, for each of these subgroups: {'; '.join(group.title.lower() for group in groups)}"
        found["subgroups"] = Release(len(groups) * kind.cells, bound * splits**0.5, SUBGROUPS_SHARE, text)
    return found
