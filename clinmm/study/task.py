"""What a study predicts, for whom and when."""

import re
from datetime import date
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from clinmm.study.features import HOURS_IN
from clinmm.study.phenotypes import Phenotypes
from clinmm.study.quantity import Quantity
from clinmm.study.table import Code, Duration, Table, duration
from clinmm.study.trajectory import Course
from clinmm.study.vocabulary import Visits, Vocabulary, vocabulary_of

MOST_CLASSES = 50
MOST_STAYS = 64
COUNTING_KEYS = ("data_until", "followed_until", "max_stays")
"""They say which stays are counted, and not what is predicted. So a saved model may be validated with others."""
Name = Annotated[str, Field(min_length=1, max_length=100)]
_TABLES = {"multilabel": "phenotypes", "regression": "quantity", "trajectory": "trajectory", "next-visit": "visits"}


def class_key(name: str) -> str:
    """Classes and actions match whatever their letter case, and the spaces around them."""
    return name.strip().lower()


def _check_distinct(names: list[str]) -> list[str]:
    if len(set(map(class_key, names))) < len(names):
        raise ValueError("names one twice")
    return names


class Interventions(Table):
    code: Code = Field("ACTION", description="An action is the event CODE//NAME.")
    actions: list[Name] = Field(min_length=1, max_length=200, description="The names of the actions.")
    incompatible: list[Annotated[list[Name], Field(min_length=2, max_length=200)]] = Field(
        [], max_length=20_000, description="Groups of actions. A plan holds at most one of each group."
    )
    within: Duration = Field("7d", description="The real plan is the actions in this time after the prediction.")
    length: int = Field(8, ge=1, le=32, description="The most actions in a plan.")
    weight: float = Field(0.5, gt=0, le=10, description="The plan's loss for each action, beside the class's.")

    _actions_differ = field_validator("actions")(_check_distinct)

    @model_validator(mode="after")
    def _groups_hold_actions(self) -> Self:
        if unknown := [name for group in self.incompatible for name in group if name not in self.actions]:
            raise ValueError(f"incompatible names {unknown[0]!r}, which is not one of the actions")
        return self


class Task(Table):
    kind: Literal["binary", "multiclass", "multilabel", "regression", "next-visit", "trajectory"] = Field(
        "binary", description="binary, multiclass, multilabel, regression, next-visit or trajectory."
    )
    labels: str | None = Field(
        None, description="The name of each site's label files, in place of index, outcome and horizon."
    )
    index: Code | None = Field(
        None, description="The event that starts a stay. For next-visit, the one that ends a visit."
    )
    observe: Duration = Field(description="The window that ends at the prediction. It begins at a stay's start.")
    outcome: Code | None = Field(None, description="The event to predict. A class is the event OUTCOME//CLASS.")
    classes: list[Name] | None = Field(
        None,
        min_length=2,
        max_length=MOST_CLASSES,
        description="For multiclass, from best to worst. Risk is that of the last.",
    )
    horizon: str = Field(
        "discharge",
        description='How long after the prediction the outcome counts: "discharge", or such as "30d".',
    )
    discharge: Code = Field("HOSPITAL_DISCHARGE", description='The event that horizon = "discharge" means.')

    data_until: str | None = Field(
        None, description='The date when follow-up ends, such as "2024-12-31". A horizon past it gives no label.'
    )
    followed_until: Code | None = Field(
        None, description="The event that shows that a patient was still followed. Their last one ends follow-up."
    )
    max_stays: int = Field(
        1, ge=1, le=MOST_STAYS, description="The most stays of one patient that count. The noise grows with it."
    )
    plan: Interventions | None = Field(None, description="For multiclass: a [task.plan] table trains a plan too.")
    visits: Visits | None = Field(None, description="For next-visit: a [task.visits] table lists the codes.")
    phenotypes: Phenotypes | None = Field(None, description="For multilabel: a [task.phenotypes] table names them.")
    quantity: Quantity | None = Field(None, description="For regression: a [task.quantity] table describes it.")
    trajectory: Course | None = Field(None, description="For trajectory: a [task.trajectory] table describes it.")

    @model_validator(mode="after")
    def _has_its_table(self) -> Self:
        for kind, key in _TABLES.items():
            if (self.kind == kind) != bool(getattr(self, key)):
                raise ValueError(f'kind = "{kind}" and a [task.{key}] table go together. Add one or remove the other')
        if self.phenotypes and (self.outcome or not self.index):
            raise ValueError("phenotypes come from the codes after an index event, so give index, and no outcome")
        if self.quantity and not self.labels and self.quantity.unit not in HOURS_IN:
            raise ValueError('the time until an event needs a quantity.unit of "h", "d" or "a" (years)')
        return self

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.kind == "multiclass" and not self.classes:
            raise ValueError('kind = "multiclass" needs classes, such as classes = ["low", "high"]')
        if self.kind != "multiclass" and (self.classes or self.plan):
            raise ValueError('classes and plan need kind = "multiclass"')
        return self

    @property
    def needs_follow_up(self) -> bool:
        """Whether a label says that nothing happened for a fixed time, which only someone's follow-up can show."""
        return self.horizon != "discharge" and not (self.classes or self.trajectory)

    @model_validator(mode="after")
    def _is_followed_for_a_time(self) -> Self:
        if self.followed_until and not self.needs_follow_up:
            raise ValueError(
                'followed_until needs a horizon such as "30d", and is not for classes or a trajectory. Remove it'
            )
        return self

    @property
    def vocabulary(self) -> Vocabulary:
        """Empty, but for a next-visit task."""
        return vocabulary_of(self.visits.codes if self.visits else ())

    @model_validator(mode="after")
    def _visits_have_only_an_index(self) -> Self:
        unwanted = self.labels or self.outcome or self.data_until or self.horizon != "discharge"
        if self.visits and (unwanted or not self.index):
            raise ValueError(
                "next-visit needs index, the event that ends a visit, and no labels, outcome, horizon or data_until"
            )
        return self

    @field_validator("classes")
    @classmethod
    def _classes_differ(cls, classes: list[str] | None) -> list[str] | None:
        return classes and _check_distinct(classes)

    @model_validator(mode="after")
    def _has_one_cohort(self) -> Self:
        if self.trajectory:
            self.trajectory.check_horizon(self.horizon)
            if self.outcome or bool(self.index) == bool(self.labels) or (self.labels and self.data_until):
                raise ValueError("a trajectory takes no outcome, and either index or labels. data_until needs index")
            return self
        if self.labels is None and not (
            self.index and (self.outcome or self.visits or self.phenotypes or self.quantity)
        ):
            raise ValueError("needs index and outcome, or else labels")
        if self.labels and (self.index or self.outcome or self.data_until or self.horizon != "discharge"):
            raise ValueError(
                "labels give the stays and their outcomes, so remove index, outcome, horizon and data_until"
            )
        return self

    @field_validator("labels")
    @classmethod
    def _is_a_name(cls, name: str | None) -> str | None:
        """A study comes from outside, and may not name a path."""
        if name is not None and not re.fullmatch(r"[^\W_][^/\\:\x00-\x1f]{0,199}", name):
            raise ValueError("should be the name of a folder in each site's labels/, and no path")
        return name

    @field_validator("data_until", mode="before")
    @classmethod
    def _is_date(cls, day: object) -> str | None:
        try:
            return None if day is None else date.fromisoformat(str(day)).isoformat()
        except ValueError:
            raise ValueError('should be a date such as "2024-12-31"') from None

    @field_validator("horizon")
    @classmethod
    def _is_discharge_or_duration(cls, horizon: str) -> str:
        if horizon != "discharge":
            try:
                duration(horizon)
            except ValueError as error:
                raise ValueError(f'{error}, or "discharge"') from None
        return horizon
