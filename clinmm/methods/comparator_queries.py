"""The queries that train a study's comparators. Each is one of a method's own, under the comparator's name."""

from dataclasses import replace

from clinmm.privacy.query import Query
from clinmm.study.registry import METHODS
from clinmm.study.schema import Study

_SEPARATOR = " of "


def comparator_queries(study: Study, share: float) -> list[Query]:
    """Return the queries that train the comparators, which divide this share among them.

    No coefficients of theirs are reported, so they go without the queries of a final model.
    """
    found = []
    for name, own in (studies := study.trained_comparators()).items():
        queries = [each for each in METHODS.part(own.training.method, "queries")(own, share) if not each.final_only]
        scale = share / len(studies) / sum(query.share for query in queries)
        found += [
            replace(
                query,
                name=f"{query.name}{_SEPARATOR}{name}",
                text=f"{query.text}, for the comparator {name}",
                share=query.share * scale,
                comparator=name,
            )
            for query in queries
        ]
    return found


def as_its_own(query: Query) -> Query:
    """Return a query as the method that made it knows it."""
    return replace(query, name=query.name.partition(_SEPARATOR)[0], comparator="") if query.comparator else query
