"""The queries of a training that never takes place."""

from clinmm.privacy.query import Query
from clinmm.study.schema import Study


def queries(study: Study, share: float) -> list[Query]:
    """Return none, so that the plan gives this share to the flow, Table 1 and the outcome."""
    return []
