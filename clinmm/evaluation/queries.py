"""The queries of every study, whatever its method: a count of the stays, and the results of a held-out model."""

from dataclasses import replace

from clinmm.evaluation.clusters import cluster_bound, cluster_cells
from clinmm.evaluation.comparators import comparators_query
from clinmm.evaluation.flow import FLOW, flow_query
from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.subgroups import subgroups_of
from clinmm.evaluation.table_one_sums import TableOneLayout
from clinmm.privacy.query import Query
from clinmm.runtime.errors import ClinmmError
from clinmm.study.schema import Study
from clinmm.study.words import counted

COUNT_SHARE = 0.03
"""With less, the noise would often hide that a study is hopeless, or make a sound one seem so."""
TALLIES_SHARE = 0.05
"""On top of that, where the count has tallies. There are thousands, and the largest noise must stay below the real."""
CHARACTERISTICS_PART, CLUSTERS_PART = 0.1, 0.1
"""Of the evaluation's share."""
SUBGROUPS_SHARE = 0.15
FLOW_SHARE = 0.01
WITHOUT_MODEL = {FLOW: 0.05, "outcome": 0.2, "characteristics": 0.75}
"""The queries that read no model, each with its part of the budget where they have all of it."""
COMPARATORS_WITHOUT_MODEL = 1.0


def count_query(study: Study) -> Query:
    """Return the query for the stays in each class, followed by the task's tallies."""
    metrics = metrics_of(study)
    cap = study.task.most_rows
    size = len(metrics.classes) + metrics.tallies
    if metrics.tallies:
        return Query("count", metrics.count_text, size, cap * 2**0.5, COUNT_SHARE + TALLIES_SHARE, cap)
    return Query("count", metrics.count_text, size, float(cap), COUNT_SHARE, cap)


def table_one_query(study: Study, share: float) -> Query:
    layout = TableOneLayout(study)
    text = (
        f"for Table 1, how many patients have or lack each of {counted(len(layout.names), 'feature')}, and each "
        f"number's sum, sum of squares and histogram{', by outcome' * bool(layout.classes)}"
    )
    return Query("characteristics", text, layout.size, layout.bound, share)


def clusters_query(study: Study, share: float) -> Query:
    metrics = metrics_of(study)
    text = "how many patients, stays, and pairs of stays of one patient those results hold"
    return Query("clusters", text, cluster_cells(metrics), cluster_bound(metrics), share, study.task.most_rows)


def description_queries(study: Study) -> list[Query]:
    """Return what a site releases in a study with no model. The plan scales the shares to fill the budget."""
    found = [flow_query(study, WITHOUT_MODEL[FLOW]), table_one_query(study, WITHOUT_MODEL["characteristics"])]
    if cells := metrics_of(study).outcome_cells:
        text = "how many patients had each outcome" + ", and when" * (cells > len(metrics_of(study).classes))
        found.append(Query("outcome", text, cells, 1.0, WITHOUT_MODEL["outcome"]))
    if study.comparators:
        found.append(replace(comparators_query(study), share=COMPARATORS_WITHOUT_MODEL))
        found += [clusters_query(study, CLUSTERS_PART)] * (study.task.most_rows > 1)
    return found


def evaluation_queries(study: Study) -> list[Query]:
    """Return what a site releases when it scores a model that never saw it."""
    if not study.has_model:
        return description_queries(study)
    metrics = metrics_of(study)
    share = study.privacy.evaluation_share
    cap = study.task.most_rows
    bound = cap * metrics.sensitivity
    rest = 1 - CHARACTERISTICS_PART * study.evaluation.characteristics - CLUSTERS_PART * (cap > 1)
    found = [Query("evaluation", metrics.summary_text, metrics.cells, bound, share * rest, cap)]
    if cap > 1:
        found.append(clusters_query(study, share * CLUSTERS_PART))
    if study.evaluation.characteristics:
        found.append(table_one_query(study, share * CHARACTERISTICS_PART))
    if study.comparators:
        found.append(comparators_query(study))
    if study.flow_reasons:
        found.append(flow_query(study, FLOW_SHARE))
    if study.evaluation.subgroups:
        if not (groups := subgroups_of(study)):
            raise ClinmmError(
                f"Study {study.name!r}: evaluation.subgroups needs a static feature called age, male or female. "
                "Add one, or turn the subgroups off."
            )
        splits = len({group.column for group in groups})
        text = f"{metrics.summary_text}, for each of these subgroups: {'; '.join(g.title.lower() for g in groups)}"
        found.append(Query("subgroups", text, len(groups) * metrics.cells, bound * splits**0.5, SUBGROUPS_SHARE, cap))
    return found
