"""The query by which a site judges its own data when it approves a study. Its result never leaves the site."""

from clinmm.evaluation.metrics import metrics_of
from clinmm.privacy.ledger import APPROVAL
from clinmm.privacy.query import Query
from clinmm.study.features import EMBEDDED
from clinmm.study.schema import Study

SHARE = 0.01
FAULTS = {
    "lost": "were lost to follow-up, which biases the rest",
    "labels": "have a doubtful label",
    "uncounted": "with the outcome have stays past task.max_stays, which shifts the outcome's rate",
    "returning": "without the outcome have stays past task.max_stays",  # No fault, but the measure of the last.
    "blank": "have none of the study's features",
    "untimed": "have diagnoses or measurements with no time",
    "numbered": "have numbers where the study reads categories",
    "zero": "have a 0 that the mapping would read as yes",
    "revision": "have diagnoses in a revision of ICD that the study would miss",
    "several": "have three or more faults in their records",
}
"""The words follow "patients"."""


def fault_names(study: Study) -> list[str]:
    """Return the faults that are counted: those of `FAULTS`, and then `feature NAME` for each that can be misread."""
    features = (name for name, feature in study.features.items() if feature.range or feature.modality in EMBEDDED)
    return [*FAULTS, *(f"feature {name}" for name in sorted(features))]


def approval_query(study: Study) -> Query:
    """Return the query for the patients of each outcome, followed by those whom each of `fault_names` touches."""
    text = "how many patients each fault in the data touches, which decides approval and stays at the site"
    outcomes = max(2, len(metrics_of(study).classes))
    return Query(APPROVAL, text, outcomes + len(fault_names(study)), 1.0, SHARE)
