"""What a site releases about the comparators, and the estimates that follow. A stay with no score is only counted."""

import math
from collections.abc import Mapping

import numpy as np

from clinmm.evaluation.clusters import released_by_patient
from clinmm.evaluation.metrics import Scored, TaskMetrics, metrics_of
from clinmm.evaluation.settings import AnyStudy
from clinmm.privacy.query import Query
from clinmm.statistics.estimates import Estimates, Floats, Measure, whole_numbers
from clinmm.statistics.meta_analysis import pool, pooled_metrics
from clinmm.study.comparators import Comparator
from clinmm.study.words import listed

QUERY = "comparators"
SHARES = (0.2, 0.28, 0.34, 0.38, 0.4, 0.42)
"""Of the budget, by the number of comparators."""
_PAIRED = ("auroc", "c_index")
_ABOUT_RANKS = {*_PAIRED, "auprc", "roc", "patients", "stays", "events", "classes", "not_estimated", "caution"}


def paired_measures(metrics: TaskMetrics) -> list[Measure]:
    return [measure for measure in metrics.measures if measure.key in _PAIRED]


def comparators_query(study: AnyStudy) -> Query:
    """Return the query that holds, for each comparator, its table and then the count of stays that it cannot score."""
    metrics = metrics_of(study)
    count = len(study.comparators)
    cap = study.task.most_rows
    cells = math.prod(metrics.factors().shape) if study.has_model else metrics.cells
    both = " and the model's" * study.has_model
    text = (
        f"for each comparator ({listed(study.comparators)}), how many patients it cannot score, and overlapping sums "
        f"of a table of the others by outcome and by its score{both}, in fixed bins"
    )
    return Query(QUERY, text, count * (cells + 1), cap * metrics.sensitivity * count**0.5, SHARES[count - 1], cap)


def comparator_rows(metrics: TaskMetrics, model: Scored | None, others: Mapping[str, Scored]) -> Floats:
    """Return what each stay adds to `comparators_query`."""
    parts = []
    for other in others.values():
        is_missing = np.isnan(other.outputs)[:, None]
        if model is None:
            rows = metrics.contributions(other) * ~is_missing
        else:
            inner = metrics.score_sums(other.outputs)[:, :, None] * metrics.outcome_sums(other.labels)[:, None]
            outer = metrics.score_sums(model.outputs) * ~is_missing
            rows = (outer[:, :, None, None] * inner[:, None]).reshape(len(outer), -1)
        parts += [rows, is_missing]
    return np.hstack(parts)


def released_at_site(
    study: AnyStudy, comparator: Comparator, sums: Floats, noise: float, clusters: Floats | None
) -> tuple[Estimates, Estimates]:
    """Return a comparator's measures from its part of a release, and the model's less its own on the same stays."""
    metrics = metrics_of(study)
    cap = study.task.most_rows

    def measured(summary: Floats, noise: float) -> Estimates:
        if clusters is None:
            return metrics.released(summary, noise)
        return released_by_patient(metrics, summary, noise, clusters, cap, is_subgroup=True)

    table = sums[:-1]
    unscored = {"unscored": whole_numbers(sums[-1:])[0]}
    if not study.has_model:
        return meaningful(comparator, measured(table, noise)) | unscored, {}
    factors = metrics.factors()
    *summaries, of_margin = factors.margins(table, noise)
    model, own = (measured(summary, of_margin) for summary in summaries)
    differences: Estimates = dict.fromkeys(measure.key for measure in paired_measures(metrics))
    doubtful = {*model.get("unresolved", ()), *own.get("unresolved", ())}
    if keys := [key for key in differences if model[key] and own[key] and key not in doubtful]:
        first, second = (metrics.rank_slopes(summary, of_margin) for summary in summaries)
        stays, pairs = np.ones((2, 1)) * [[1], [0]] if clusters is None else clusters[1:].reshape(2, -1)
        effect = float((1 + (cap - 1) * pairs / stays.clip(min=1 / cap)).clip(1, cap).max())
        for key in keys:
            value = model[key].estimate - own[key].estimate
            differences[key] = factors.difference(table, noise, value, (first[key], second[key]), effect)
    return meaningful(comparator, own) | unscored, differences


def meaningful(comparator: Comparator, found: Estimates) -> Estimates:
    """Return the estimates without those that take a score for a risk."""
    if not comparator.only_ranks:
        return found
    kept = {key: value for key, value in found.items() if key in _ABOUT_RANKS or key == "unresolved"}
    ratios = {key: one for key, one in found.get("ratios", {}).items() if key in _ABOUT_RANKS}
    return kept | ({"ratios": ratios} if ratios else {})


def over_sites(
    study: AnyStudy, comparator: Comparator, by_site: Mapping[str, tuple[Estimates, Estimates]]
) -> Estimates:
    """Return the keys of a `ComparatorResults`, given what `released_at_site` found at each site."""
    metrics = metrics_of(study)
    measures = [measure for measure in metrics.measures if measure.key in _ABOUT_RANKS or not comparator.only_ranks]
    held_out = {site: found[0] for site, found in by_site.items()}
    differences = {site: found[1] for site, found in by_site.items()}
    pooled = {
        measure.key: pool([one for found in differences.values() if (one := found.get(measure.key))], "plain")
        for measure in paired_measures(metrics)
    }
    return {
        "held_out": held_out,
        "pooled": pooled_metrics(measures, held_out.values()),
        "difference": {"held_out": differences, "pooled": pooled} if study.has_model else None,
    }
