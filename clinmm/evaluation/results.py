"""The results that all sites share, as stored in results.json. Every figure in them comes from released values."""

from typing import Literal, NamedTuple, Self

from pydantic import Field, model_validator

from clinmm.evaluation.characteristics import Characteristic
from clinmm.evaluation.flow import Flow
from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.performance import Performance, Pooled, every_estimate
from clinmm.evaluation.records import Record, StoredFile
from clinmm.evaluation.settings import StudySettings
from clinmm.evaluation.table_one import FeatureRow
from clinmm.statistics.estimates import Estimate


class SiteRecord(Record):
    origin: str
    trains: bool
    seen: bool
    """Whether the saved model that the study validates holds data from this site."""
    left: str | None
    """How it left before the end, if it did."""
    classes: list[int] | None
    """Its released count of stays in each of the task's classes."""


class ReleaseRecord(Record):
    text: str
    share: float
    """Of a site's budget."""
    sigma: float
    """The noise multiplier."""


class PrivacyRecord(Record):
    epsilon: float
    delta: float
    spent: dict[str, float]
    """The epsilon that each site was charged."""
    releases: dict[str, ReleaseRecord]
    """By the name of the query."""


class TrainingRecord(Record, extra="allow"):
    """One fold, or the final training, which holds no site out. Its method may add keys of its own."""

    held_out: list[str]
    sites: list[str]
    """Those that were to train."""
    threshold: int
    masked: bool
    noise_sharers: int
    first_round: int = 0
    """Above zero, it went on from the folds' models, and so passed over this many rounds."""
    given_up: str | None
    rounds_completed: int
    rounds_skipped: int
    rounds_missed: dict[str, int]
    updates_at_bound: int
    calibration: dict[str, float | list[float]] | None = None
    """The correction of the trained model's risks, if the method made one."""

    @property
    def summed_sites(self) -> list[str]:
        """The sites whose update was in at least one completed round."""
        return [site for site in self.sites if self.rounds_completed > self.rounds_missed.get(site, 0)]


class Validation(Record):
    """How the models did at the sites that were held out of their training."""

    held_out: dict[str, Performance]
    pooled: Pooled


class ComparatorResults(Validation):
    """How a comparator did on the stays that it could score. Each site also gives the others, as `unscored`."""

    difference: Validation | None
    """The model's measures of ranking less the comparator's, on those same stays. None where there is no model."""


class Coefficient(Record):
    """One term of a regression: on the link's scale, for one of the feature's own units, with its 95% interval."""

    estimate: float | None
    se: float | None
    low: float | None
    high: float | None
    label: str
    step: float | None = None
    """The change that the label names, for which a report gives the ratio. None if the term means nothing alone."""
    not_estimated: str | None = None
    caution: str | None = None


class Reliance(Record):
    """How a logistic model's output moves with one feature of a typical patient."""

    feature: str
    change: str
    effect: float


class Outcome(Record):
    """The outcome's `rate`, with its shares or its curves."""

    overall: Performance
    sites: dict[str, Performance]


class Row(NamedTuple):
    """One estimate with its 95% interval. A pooled one has no site."""

    site: str | None
    measure: str
    estimate: float
    low: float
    high: float


class Results(StoredFile):
    """What the coordinator learned from a study."""

    FORMAT = 2
    clinmm: str
    """The version that ran it."""
    study: StudySettings
    features: dict[str, int]
    """How many there are of each modality."""
    weights: int
    synthetic: bool
    seeded: bool
    stopped: str | None
    """Why it ended early, if it did."""
    sites: dict[str, SiteRecord]
    privacy: PrivacyRecord | None
    held_out: dict[str, Performance]
    pooled: Pooled
    subgroups: dict[str, Validation]
    comparators: dict[str, ComparatorResults] = Field(default_factory=dict)
    flow: Flow | None = None
    outcome: Outcome | None = None
    """Of a study with no model."""
    table_one: dict[str, FeatureRow] = Field(default_factory=dict)
    characteristics: dict[str, Characteristic] = Field(default_factory=dict)
    """Only format 1 has them."""
    trainings: list[TrainingRecord]
    family: Literal["logistic", "linear", "poisson", "hazards"] | None = None
    coefficients: dict[str, Coefficient] = Field(default_factory=dict)
    """Of a glm, by term."""
    baseline_survival: float | None = None
    """At the horizon, where every term is zero and no event competes."""
    reliance: list[Reliance] = Field(default_factory=list)

    def rows(self) -> list[Row]:
        """Return every estimate, one to a row: each held-out site's, and then the pooled ones."""
        found = every_estimate(metrics_of(self.study).measures, self.held_out, self.pooled)
        return [Row(site, measure.key, one.estimate, one.low, one.high) for site, measure, one in found]

    @property
    def trained_sites(self) -> list[str]:
        """The sites whose updates are in the final model."""
        final = self.trainings[-1]
        parts = [each for each in self.trainings if not each.given_up] if final.first_round else [final]
        return [site for site in final.sites if any(site in each.summed_sites for each in parts)]

    @property
    def counted_sites(self) -> list[str]:
        """The sites whose released counts set where the final training began. They include `trained_sites`."""
        return [site for site in self.trainings[-1].sites if self.sites[site].classes is not None]

    @model_validator(mode="after")
    def _has_estimates_for_its_sites(self) -> Self:
        if self.held_out.keys() != self.sites.keys():
            raise ValueError("held_out and sites name different sites")
        for measure in metrics_of(self.study).measures:
            if not all(isinstance(found[measure], Estimate | None) for found in self.held_out.values()):
                raise ValueError(f"a site's {measure.key} is no estimate")
        return self
