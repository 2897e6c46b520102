"""Stored results that are exact, and so not private: a site's metrics.json, and a simulation's comparison.json."""

from pydantic import Field

from clinmm.evaluation.flow import Flow
from clinmm.evaluation.performance import Performance
from clinmm.evaluation.records import Record, StoredFile
from clinmm.evaluation.settings import StudySettings
from clinmm.evaluation.table_one import FeatureRow


class ExactPerformance(Performance):
    """A model's measures on all of a site's labelled stays, with what the cohort left out."""

    patients: int
    stays: int
    classes: list[int]
    subgroups: dict[str, Performance]
    excluded: dict[str, int]
    impossible_values: dict[str, int]
    warnings: list[str]


class Joining(Record):
    """The study's model against one that the site could build alone."""

    folds: int
    alone: Performance
    difference: Performance


class AgainstComparator(Record):
    """A comparator's measures on the stays that it could score, and the model's less its own on those."""

    own: Performance
    difference: Performance | None


class SavedModelPerformance(Performance):
    trained_here: bool


class Correction(Record):
    slope: float
    intercepts: list[float]


class SiteResults(StoredFile, ExactPerformance):
    """A site's own results. The measures are those of the model that it scored for the study."""

    study: StudySettings
    site: str
    seen: bool
    """Whether that model holds data from this site."""
    private: bool
    synthetic: bool
    joining: Joining | None
    comparators: dict[str, AgainstComparator] = Field(default_factory=dict)
    final_model: SavedModelPerformance | None
    """None where the study stopped before it had one."""
    recalibration: Correction | None
    flow: Flow | None = None
    table_one: dict[str, FeatureRow] | None = None
    outcome: Performance | None = None
    """Of a study with no model."""


class SavedModelResults(Record):
    """What `clinmm evaluate` found."""

    study: StudySettings
    synthetic: bool
    sites: dict[str, SavedModelPerformance]


class AcrossSites(Record):
    sites: dict[str, Performance]
    mean: Performance


class ComparedModel(AcrossSites):
    title: str
    difference: AcrossSites | None = None
    """Its measures less those of the study's model, which itself has none."""


class Comparison(StoredFile):
    """The study's model beside others that were trained on the same folds."""

    study: StudySettings
    private: bool
    synthetic: bool
    models: dict[str, ComparedModel]
