"""Which sites take part in each of a study's trainings, and on what terms."""

import math
from dataclasses import replace

from clinmm.privacy.query import Training
from clinmm.study.schema import Study

USUAL_FOLDS = 6
FEWER_FOLDS = 3
MOST_EXACT_FOLDS = 30
"""A regression without DP holds out each of so many sites alone, since its folds cost no budget and little time."""
SMALL_EPSILON = 3


def trainings_of(study: Study, sites: tuple[str, ...]) -> tuple[Training, ...]:
    """Return the folds and then the final training. Each site is in every fold but one."""
    if not study.has_model:
        return ()
    folds = _folds_of(study, len(sites))
    groups = [sites[first::folds] for first in range(folds)]
    first_round = study.training.first_final_round(study.privacy) if folds else 0
    final = replace(_training(study, (), sites), first_round=first_round)
    return (*(_training(study, held_out, sites) for held_out in groups), final) if sites else ()


def _folds_of(study: Study, sites: int) -> int:
    """The folds share the budget. So where it is small, and the sites must be grouped anyway, they are fewer."""
    if study.evaluation.folds is not None:
        return min(sites, study.evaluation.folds)
    if sites <= (MOST_EXACT_FOLDS if study.model.name == "glm" and not study.privacy.enabled else USUAL_FOLDS):
        return sites
    return FEWER_FOLDS if study.privacy.enabled and study.privacy.epsilon < SMALL_EPSILON else USUAL_FOLDS


def usual_colluders(sites: int) -> int:
    """Return a third of the other sites, and at least one."""
    return max(1, math.ceil((sites - 1) / 3))


def colluders_of(study: Study, sites: int) -> int:
    """Return how many sites shared noise allows to collude. It is one figure for all trainings and all rounds."""
    return study.aggregation.colluders or usual_colluders(sites)


def _training(study: Study, held_out: tuple[str, ...], sites: tuple[str, ...]) -> Training:
    members = tuple(site for site in sites if site not in held_out)
    count = len(members)
    masked = study.aggregation.secure and count > 1
    shared = masked and study.privacy.enabled and study.privacy.noise == "shared"
    colluders = colluders_of(study, len(sites)) if shared else study.aggregation.colluders
    # Without DP, either site of a sum of two would learn the other's exact update.
    least = max(study.aggregation.min_sites, colluders + 2, 2 if study.privacy.enabled else 3)
    sharers = max(1, count - colluders) if shared else 1
    return Training(held_out, members, min(count, max(count // 2 + 1, least)), masked, sharers)
