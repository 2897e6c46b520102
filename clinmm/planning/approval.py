"""The query by which a site judges its own data when it approves a study. Its result never leaves the site."""

from clinmm.privacy.ledger import APPROVAL
from clinmm.privacy.query import Query
from clinmm.study.schema import Study

SHARE = 0.01


def approval_query(study: Study) -> Query:
    """Return the query for how many of the cohort's patients each kind of fault in the data touches."""
    text = "how many patients each fault in the data touches, which decides approval and stays at the site"
    return Query(APPROVAL, text, 1 + len(study.features), 1.0, SHARE)
