"""How wide a study's intervals will be, worked out before any privacy is spent.

Each site is taken to release just what a typical model would give on average, and that goes through the very code
that makes the real estimates. It says nothing of how well the model will have learned.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtri

from clinmm.evaluation.clusters import released_by_patient
from clinmm.evaluation.metrics import TaskMetrics, metrics_of
from clinmm.evaluation.queries import evaluation_queries
from clinmm.planning.plan import Plan, validation_queries
from clinmm.privacy.accounting import gaussian_precision
from clinmm.statistics.estimates import FEWEST_PER_CLASS, Estimates, Floats
from clinmm.statistics.meta_analysis import expected_interval
from clinmm.study.schema import Study

EPSILONS = (0.25, 0.5, 1.0, 2.0, 3.0, 5.0, 8.0)
USUAL_AUROC = 0.8
MOST_WIDENING = 2
RULE = "the median site's interval of its {} is at most twice as wide as with no noise"


@dataclass(frozen=True, eq=False)
class SiteSize:
    """A site's stays, as its queries would count them with no noise."""

    counts: Floats
    """The stays in each of the task's classes, and then its tallies."""
    clusters: Floats | None = None
    """The sums of `cluster_contributions`, if patients are known to have several stays."""


def forecast(study: Study, sizes: Mapping[str, SiteSize], auroc: float = USUAL_AUROC) -> dict[str, Any] | None:
    """Return the width of each site's intervals and of the pooled ones at several epsilons, as plain data.

    A width is None where there would be no estimate, and an epsilon where there is no noise. `enough` is the smallest
    epsilon that meets the `rule`. A task that has no `expected` summary gets no forecast. With no folds, the sites are
    taken to be validators.
    """
    metrics = metrics_of(study)
    if not (study.has_model and metrics.typical_text(auroc)):
        return None
    epsilons = sorted({*EPSILONS, study.privacy.epsilon}) if study.privacy.enabled else EPSILONS
    widths = []
    medians = {}
    for epsilon in (*epsilons, None):
        noise = _noise(study, epsilon, validates=study.evaluation.folds == 0)
        by_size = {size: _expected(metrics, size, noise, auroc) for size in set(sizes.values())}
        found = {site: by_size[size] for site, size in sizes.items()}
        for measure in metrics.brief:
            own = {site: (one := each[measure.key]) and one.high - one.low for site, each in found.items()}
            pooled = expected_interval(measure, found.values())
            for site, width in (*own.items(), (None, pooled and pooled[1] - pooled[0])):
                widths.append({"epsilon": epsilon, "site": site, "measure": measure.key, "width": width})
            if measure == metrics.headline:
                medians[epsilon] = sorted(width or np.inf for width in own.values())[len(own) // 2]
    enough = [each for each in epsilons if medians[each] <= MOST_WIDENING * medians[None] < np.inf]
    return {
        "assumes": metrics.typical_text(auroc),
        "rule": RULE.format(metrics.headline.title),
        "enough": min(enough, default=None),
        "stays": {site: round(size.counts[: len(metrics.classes)].sum()) for site, size in sizes.items()},
        "widths": widths,
    }


def too_small(study: Study, size: SiteSize, *, validates: bool = False) -> tuple[str, str] | None:
    """Return why a site is too small to learn anything at the study's epsilon, and the remedy. None if it is not.

    It is for the site's own eyes where the size is exact.
    """
    metrics = metrics_of(study)
    is_evaluated = study.has_model and (validates or study.evaluation.folds != 0)
    if not (study.privacy.enabled and is_evaluated and metrics.typical_text(USUAL_AUROC)):
        return None

    def is_enough(epsilon: float) -> bool:
        return _says_anything(metrics, [size], _noise(study, epsilon, validates=validates))

    own = study.privacy.epsilon
    if is_enough(own):
        return None
    text = (
        f"This site is too small for epsilon {own:g}: its released results would be missing, or have "
        "intervals too wide to say anything. It would spend the whole epsilon, and add little to the study."
    )
    if enough := next((each for each in EPSILONS if each > own and is_enough(each)), None):
        return text, f"It needs more patients, or a privacy.epsilon of {enough:g}. `clinmm plan` shows the widths."
    return text, "It needs more patients: join it with another site, or leave it out. `clinmm plan` shows the widths."


def hopeless(plan: Plan, counts: Mapping[str, Sequence[float]]) -> str | None:
    """Return why a study should stop, if by its released counts it would say nothing even at twice the size.

    `counts` holds each site's classes and then its tallies. A study with no privacy has nothing to save. One with
    validators or with no folds goes on too, since its results do not come from the sites that have counted.
    """
    study = plan.study
    metrics = metrics_of(study)
    if not (plan.private and counts and "evaluation" in plan.queries and metrics.typical_text(USUAL_AUROC)):
        return None
    if plan.validators:
        return None
    sizes = _likely_sizes(np.array([*counts.values()]), len(metrics.classes), plan.queries["count"].noise)
    if _says_anything(metrics, [SiteSize(2 * each) for each in sizes], plan.queries["evaluation"].noise):
        return None
    return (
        "The study was stopped after its counts, and each site keeps the rest of its budget. By those counts, its "
        f"sites are far too small for epsilon {study.privacy.epsilon:g}: no result, of a site or pooled, would say "
        "anything. Give it more patients or a higher privacy.epsilon; `clinmm plan` forecasts which would do."
    )


def _says_anything(metrics: TaskMetrics, sizes: Sequence[SiteSize], noise: float) -> bool:
    """Return whether any main measure of a model's accuracy gets an informative interval, at a site or pooled."""
    found = [_expected(metrics, size, noise, USUAL_AUROC) for size in sizes]
    for measure in metrics.brief:
        if measure.compared and measure.better in ("higher", "lower"):
            intervals = [(one.low, one.high) for each in found if (one := each[measure.key])]
            if any(ends and measure.is_informative(*ends) for ends in (*intervals, expected_interval(measure, found))):
                return True
    return False


def _likely_sizes(counts: Floats, classes: int, noise: float) -> Floats:
    """Return each site's counts with less of their noise, and with the benefit of the doubt.

    The count is far noisier than the evaluation, so some empty site would nearly always seem large enough. Sites are
    therefore drawn towards their mean, unless they differ by more than noise does 99 times in 100.
    """
    sites = len(counts)
    mean = counts.mean(0)
    spread = np.square(counts - mean).sum(0)
    of_noise = noise**2 * chdtri(max(1, sites - 1), 0.01)
    kept = np.where(spread > of_noise, 1 - (sites - 1) * noise**2 / spread.clip(min=of_noise), 0)
    likely = mean + kept * (counts - mean)
    likely[:, :classes] += min(FEWEST_PER_CLASS, 1.5 * noise / sites**0.5)
    return likely.clip(min=0)


def _noise(study: Study, epsilon: float | None, *, validates: bool) -> float:
    """Return the noise on the evaluation's sums, within about 2% of a plan's, and without its slow accountant."""
    if epsilon is None:
        return 0.0
    query = (validation_queries if validates else evaluation_queries)(study)[0]
    return float(query.bound / (query.share * gaussian_precision(epsilon, study.privacy.delta)) ** 0.5)


def _expected(metrics: TaskMetrics, size: SiteSize, noise: float, auroc: float) -> Estimates:
    summary = metrics.expected(size.counts, auroc)
    if size.clusters is None:
        return metrics.released(summary, noise)
    return released_by_patient(metrics, summary, noise, size.clusters, metrics.task.most_rows)
