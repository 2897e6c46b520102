"""The `[task.trajectory]` table: which measurement is forecast, for when, and what counts as its expansion."""

import math
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from clinmm.study.features import BOUND, MEASURED, Feature
from clinmm.study.table import Duration, Table, duration

MOST_TIMES = 16


class Course(Table):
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

    def check_horizon(self, horizon: str) -> None:
        if horizon == "discharge" or duration(horizon) < duration(self.at[-1]):
            raise ValueError(f'a trajectory needs a horizon that reaches its last time, such as "{self.at[-1]}"')

    def with_room(self, features: dict[str, Feature]) -> dict[str, Feature]:
        """A forecast starts from the latest value, so the feature's scale must leave none of its range clipped."""
        feature = features.get(self.feature)
        if not feature or feature.modality not in MEASURED:
            raise ValueError(
                f"task.trajectory.feature is {self.feature!r}, but should name one of vitals, labs or scales here"
            )
        assert feature.range
        assert feature.centre is not None
        assert feature.scale
        if self.relative_rise and feature.range[0] <= 0:
            raise ValueError(f"task.trajectory.relative_rise needs {self.feature} to have a range above zero")
        centre = feature.centre
        widest = max(abs(math.log(end / centre) if feature.log else end - centre) for end in feature.range)
        scale = max(feature.scale, float(f"{1.01 * widest / BOUND:.3g}"))  # Rounded, so that every site agrees.
        return features | {self.feature: feature.model_copy(update={"scale": scale})}
