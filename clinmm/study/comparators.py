"""What a study's model is compared with: a score in the data, a published equation, or another model."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from clinmm.study.features import EMBEDDED, Feature
from clinmm.study.model import FeatureNames, Model
from clinmm.study.table import Table
from clinmm.study.terms import MOST_TERMS, TermOptions, categories, terms_of
from clinmm.study.words import listed

MOST_COMPARATORS = 6
KINDS = ("binary", "survival")
"""The tasks that predict one risk."""
ComparatorName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_ -]{0,39}$")]
_Number = Annotated[float, Field(ge=-1e15, le=1e15)]
_KEYS = {
    "feature": set(),
    "coefficients": {"intercept", "baseline_survival", "terms"},
    "model": {"features"},
}
"""By the key that makes each kind of comparator, the others that it takes."""


class Comparator(Table):
    """One `[comparators.NAME]` table. It has a `feature`, `coefficients` or a `model`."""

    feature: str | None = None
    """One that holds a risk or a score. The study's model does not read it, unless it names it too."""
    scale: Literal["risk", "percent", "score"] = "risk"
    """A score only ranks patients, the highest being most at risk."""
    coefficients: Annotated[dict[str, _Number], Field(min_length=1, max_length=MOST_TERMS)] | None = None
    intercept: _Number | None = None
    baseline_survival: Annotated[float, Field(gt=0, lt=1)] | None = None
    terms: list[TermOptions] = Field([], max_length=MOST_TERMS)
    model: Model | None = None
    features: FeatureNames | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if len(kinds := [key for key in _KEYS if getattr(self, key) is not None]) != 1:
            raise ValueError("needs one of feature, coefficients and model, and only one")
        given = self.model_dump(exclude_defaults=True).keys()
        if stray := sorted(given - {kinds[0], "scale", *_KEYS[kinds[0]]}):
            raise ValueError(f"a comparator with {kinds[0]} takes no {stray[0]}. Remove it")
        if (self.model and self.scale != "risk") or (self.coefficients and self.scale == "percent"):
            raise ValueError(f"a comparator with {kinds[0]} takes no scale = {self.scale!r}. Remove it")
        if self.model and self.model.package:
            raise ValueError("its model must be built in. Make the installed encoder the study's own model")
        if self.model and self.model.features and self.features:
            raise ValueError("lists features twice. Remove model.features")
        return self

    @property
    def only_ranks(self) -> bool:
        return self.scale == "score"

    @property
    def weights(self) -> dict[str, float]:
        """By term, what a feature or an equation adds up."""
        return {self.feature: 1.0} if self.feature else self.coefficients or {}

    def reads(self, features: Mapping[str, Feature]) -> dict[str, Feature]:
        """Return the features from which the terms of `weights` are made, with the other levels of their categories."""
        parts = [part for term in self.weights for part in term.split(":")]
        named = {name for entry in self.terms for name in entry.names}
        named |= {name for name in features for part in parts if part == name or part.startswith(f"{name}_")}
        for column, levels in categories(features).items():
            if named & {column, *levels} or f"{column.lower()}_missing" in parts:
                named |= set(levels)
        return {name: each for name, each in features.items() if name in named and each.modality not in EMBEDDED}

    def check(self, kind: str, features: Mapping[str, Feature]) -> None:
        """Raise `ValueError` if a feature or an equation does not fit a study of this kind of task."""
        if self.feature:
            self._check_feature(features.get(self.feature))
            return
        read = self.reads(features)
        known = [term.name for term in terms_of(read, self.terms)] if read or self.terms else []
        if unknown := [name for name in self.weights if name not in known]:
            near = f"Those are {listed(known, 20)}" if known else f"The features are {listed(features, 20)}"
            raise ValueError(
                f"{unknown[0]} is no term. Name a feature that is no reference level, or a term that the comparator's "
                f"own terms make. {near}"
            )
        needed = "baseline_survival" if kind == "survival" else "intercept"
        if getattr(self, needed) is None and not self.only_ranks:
            raise ValueError(f'needs {needed} to give a risk. Add it, or set scale = "score" if it only ranks')
        if self.baseline_survival and kind != "survival":
            raise ValueError("baseline_survival is for a survival task. Remove it")

    def _check_feature(self, feature: Feature | None) -> None:
        if feature is None:
            raise ValueError(f"{self.feature} is no feature of the study. Add it to [features], or use its name there")
        if feature.modality in EMBEDDED or feature.reference:
            raise ValueError(f"{self.feature} holds no risk and no score. Name a number")
        if self.only_ranks:
            return
        if not feature.range:
            raise ValueError(f'{self.feature} is a flag, which holds no risk. Set scale = "score"')
        highest = 100 if self.scale == "percent" else 1
        usual = feature.unscaled(0.0), min(feature.unscaled(1.0), feature.range[1])
        if not 0 <= usual[0] <= highest or usual[1] > 1.5 * highest or (feature.unit == "%" and highest == 1):
            raise ValueError(
                f"by its centre, scale and unit, {self.feature} is no risk from 0 to {highest}. "
                'Set scale = "percent" if it is one from 0 to 100, or scale = "score" if it only ranks'
            )

    def in_words(self) -> str:
        """Return what it is, as a phrase for a report or for the person who approves it."""
        if self.model:
            own = self.features or self.model.features
            name = "generalised linear" if self.model.name == "glm" else self.model.name
            read = listed(own, 30) if own else "the same features"
            return f"a {name} model of {read}, trained at the same sites as the study's model"
        if self.feature:
            return f"the {'score' if self.only_ranks else 'risk'} that is recorded as {self.feature}"
        terms = listed((f"{name} {value:g}" for name, value in self.weights.items()), 30)
        start = {"an intercept": self.intercept, "a baseline survival": self.baseline_survival}
        constants = "".join(f"{what} of {value:g} and " for what, value in start.items() if value is not None)
        return f"a fixed {'score' if self.only_ranks else 'equation'}, with {constants}the coefficients {terms}"
