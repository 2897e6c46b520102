"""The `[cohort]` table: which of the task's stays a study keeps."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from clinmm.study.features import EMBEDDED, Feature
from clinmm.study.table import Code, Duration, Table
from clinmm.study.words import duration_in_words, unit_in_words

MOST_RULES = 20
NOT_FIRST = "were not the patient's first"


class Rule(Table):
    """A test of one patient's records up to the prediction time: of a feature's value, or for any of some codes."""

    feature: str | None = None
    min: float | None = None
    max: float | None = None
    """Both ends count. With neither, a flag must be on, and a number recorded."""
    codes: Annotated[list[Code], Field(min_length=1, max_length=1000)] | None = None
    within: Duration | None = None
    """Before the prediction time."""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if (self.feature is None) == (self.codes is None):
            raise ValueError('needs either a feature or codes, as in { feature = "age", min = 18 }')
        if self.codes and (self.min is not None or self.max is not None):
            raise ValueError("min and max go with a feature. Make the codes a feature, and name that")
        if self.within and not self.codes:
            raise ValueError("within goes with codes. A feature has its last value by the prediction time")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min should not be above max")
        return self

    def text(self, features: Mapping[str, Feature]) -> str:
        """Return what a patient who meets the rule has, in words."""
        if self.codes:
            when = f" in the last {duration_in_words(self.within)}" if self.within else ""
            return f"a record of {' or '.join(self.codes)}{when}"
        feature, name = features[str(self.feature)], str(self.feature).replace("_", " ")
        if self.min is None and self.max is None:
            return f"a value of {name}" if feature.range else name
        ends = [
            f"{word} {end:.10g}" for word, end in (("at least", self.min), ("at most", self.max)) if end is not None
        ]
        values = f"{self.min:.10g}" if self.min == self.max else " and ".join(ends)
        return f"{name} of {values} {unit_in_words(feature.unit)}".strip()


class Criteria(Table):
    """The rules apply in the order of these keys."""

    stays: Literal["all", "first"] = Field("all", description="first keeps only each patient's first stay.")
    washout: Duration | None = Field(
        None, description='How long a patient must have been observed before a stay began, such as "365d".'
    )
    lookback: Duration | None = Field(
        None, description='Codes from longer than this before the prediction are not features, such as "730d".'
    )
    include: list[Rule] = Field(
        [], max_length=MOST_RULES, description='A stay must meet all, such as [{ feature = "age", min = 18 }].'
    )
    exclude: list[Rule] = Field(
        [],
        max_length=MOST_RULES,
        description='A stay must meet none, such as [{ codes = ["ICD10CM/C*"], within = "365d" }].',
    )

    @property
    def has_rules(self) -> bool:
        return bool(self.stays == "first" or self.washout or self.rules)

    @property
    def rules(self) -> list[Rule]:
        return [*self.include, *self.exclude]

    @property
    def codes(self) -> list[str]:
        return [code for rule in self.rules for code in rule.codes or ()]

    def reasons(self, features: Mapping[str, Feature]) -> list[str]:
        """Return why the washout and then each rule leaves a patient out. Each follows "left out as they"."""
        washout = [f"were observed for under {duration_in_words(self.washout)} beforehand"] if self.washout else []
        lacked = [f"did not have {rule.text(features)}" for rule in self.include]
        return [*washout, *lacked, *(f"had {rule.text(features)}" for rule in self.exclude)]

    def sentences(self, features: Mapping[str, Feature]) -> list[str]:
        """Return who is in the cohort, in plain words."""
        found = ["Only each patient's first stay counts."] * (self.stays == "first")
        if self.washout:
            found.append(f"Patients must have been observed for {duration_in_words(self.washout)} before the stay.")
        if self.include:
            met = "; and ".join(rule.text(features) for rule in self.include)
            found.append(f"Patients are included if, by the time of prediction, they have {met}.")
        if self.exclude:
            met = "; or ".join(rule.text(features) for rule in self.exclude)
            found.append(f"Patients are excluded if, by the time of prediction, they have {met}.")
        if self.lookback:
            found.append(f"Codes older than {duration_in_words(self.lookback)} are not used as features.")
        return found

    def check(self, features: Mapping[str, Feature]) -> None:
        """Raise `ValueError` unless the study's features can answer every rule."""
        for rule in (rule for rule in self.rules if rule.feature is not None):
            name = f"{rule.feature!r:.80}"
            if not (feature := features.get(str(rule.feature))) or feature.modality in EMBEDDED:
                raise ValueError(f"a rule of [cohort] names {name}, which is no number or flag in [features]. Add it")
            if not feature.range and (rule.min is not None or rule.max is not None):
                raise ValueError(f"a rule of [cohort] gives min or max for {name}, which is a flag. Remove them")
