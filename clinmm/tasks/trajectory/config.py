"""The `[task]` table for a trajectory: which measurement is forecast, for when, and what counts as its expansion."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from clinmm.study.features import BOUND, MEASURED, Feature, distance_from
from clinmm.study.table import Duration, Table, duration
from clinmm.study.task import KINDS, TaskConfig

MOST_TIMES = 16


class Course(Table):
    """The `[task.trajectory]` table."""

    feature: str = Field(min_length=1, max_length=200, description="The name of the feature to forecast.")
    at: list[Duration] = Field(
        min_length=1,
        max_length=MOST_TIMES,
        description="When, after the prediction, it is usually measured again. Forecasts are for these times.",
    )
    rise: Annotated[float, Field(gt=0)] | None = Field(
        None, description="A rise of this much, in the feature's unit, is an expansion."
    )
    relative_rise: Annotated[float, Field(gt=0, le=100)] | None = Field(
        None, description="So is a rise by this fraction of the latest value, such as 0.33."
    )
    largest_error: float = Field(
        2.0, ge=0.01, le=2 * BOUND, description="Under DP, a released error counts as at most so many of its scale."
    )
    calibrated: bool = Field(
        True, description="Fit the risk to the expansions that were measured, and assume no schedule of measurements."
    )

    @field_validator("at")
    @classmethod
    def _in_order(cls, times: list[str]) -> list[str]:
        if len(set(map(duration, times))) < len(times) or not all(map(duration, times)):
            raise ValueError("should be different times, all later than the prediction")
        return sorted((time.replace(" ", "") for time in times), key=duration)

    @model_validator(mode="after")
    def _defines_expansion(self) -> Self:
        if not (self.rise or self.relative_rise):
            raise ValueError("needs rise, relative_rise or both, to say what an expansion is")
        return self


class Config(TaskConfig):
    head_parts = ("non_stationary",)
    why_not_drafted = "its forecast needs a feature with a public range"

    kind: Literal["trajectory"] = Field(description=KINDS)
    trajectory: Course

    @property
    def needs_follow_up(self) -> bool:
        """A stay counts only if it was measured again."""
        return False

    @property
    def required_features(self) -> list[str]:
        return [self.trajectory.feature]

    def adapt_features(self, features: dict[str, Feature]) -> dict[str, Feature]:
        """Widen the forecast feature's scale until none of its range is clipped: a forecast starts from its value."""
        name = self.trajectory.feature
        feature = features.get(name)
        if not feature or feature.modality not in MEASURED:
            raise ValueError(f"task.trajectory.feature is {name!r}, but should name one of vitals, labs or scales here")
        assert feature.range
        assert feature.centre is not None
        assert feature.scale
        if self.trajectory.relative_rise and feature.range[0] <= 0:
            raise ValueError(f"task.trajectory.relative_rise needs {name} to have a range above zero")
        widest = max(abs(distance_from(feature.centre, end, math, log=feature.log)) for end in feature.range)
        scale = max(feature.scale, float(f"{1.01 * widest / BOUND:.3g}"))  # Rounded, so that every site agrees.
        return features | {name: feature.model_copy(update={"scale": scale})}

    def check_cohort(self) -> None:
        last = self.trajectory.at[-1]
        if self.horizon == "discharge" or duration(self.horizon) < duration(last):
            raise ValueError(f'a trajectory needs a horizon that reaches its last time, such as "{last}"')
        if self.outcome or bool(self.index) == bool(self.labels) or (self.labels and self.data_until):
            raise ValueError("a trajectory takes no outcome, and either index or labels. data_until needs index")

    def as_saved(self) -> Self:
        """A model whose study is silent on calibration was trained with none."""
        if "calibrated" in self.trajectory.model_fields_set:
            return self
        return self.model_copy(update={"trajectory": self.trajectory.model_copy(update={"calibrated": False})})
