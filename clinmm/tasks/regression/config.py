"""The `[task]` table for a regression, with `[task.quantity]` for the number that it predicts."""

from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, model_validator

from clinmm.study.features import HOURS_IN, distance_from, value_at
from clinmm.study.table import Table
from clinmm.study.task import KINDS, TaskConfig

GAIN = 1.7
"""One `scale` is this far in position. Positions then spread as log-odds do, so the same step sizes suit them."""
_Number = Annotated[float, Field(ge=-1e15, le=1e15)]


class Quantity(Table):
    """The unit, range and spread of the predicted number. They are public, as a feature's are."""

    unit: Annotated[str, Field(min_length=1, max_length=50)] | None = Field(
        None, description='For the time until an event: "h", "d" or "a" (years).'
    )
    range: list[_Number] = Field(
        min_length=2, max_length=2, description="A value beyond it counts as that end. A wide range is noisy under DP."
    )
    centre: _Number = Field(description="A typical value.")
    scale: float = Field(ge=1e-15, le=1e15, description="A typical distance from the centre.")
    log: bool = Field(False, description="For a long tail. The distance is then ln(value / centre).")

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        if not self.range[0] < self.centre < self.range[1]:
            raise ValueError("range should be [lowest, highest], with centre inside it")
        if self.log and self.range[0] <= 0:
            raise ValueError("log = true needs a range above zero")
        return self

    @property
    def spread(self) -> float:
        """About one `scale`, in the number's own unit."""
        return float(np.ptp(self.value([-GAIN, GAIN]))) / 2

    def position(self, values: ArrayLike) -> NDArray[np.float64]:
        """Return the values on the scale that the head learns: clipped to the range, normalised, and times `GAIN`."""
        inside = np.clip(np.asarray(values, np.float64), self.range[0], self.range[1])
        return GAIN * distance_from(self.centre, inside, np, log=self.log) / self.scale

    def value(self, positions: ArrayLike) -> NDArray[np.float64]:
        """Return the values at these positions, within the range. A NaN counts as the highest."""
        lowest, highest = self.position(self.range)
        distance = np.fmin(np.asarray(positions, np.float64), highest).clip(lowest) * self.scale / GAIN
        return np.clip(value_at(self.centre, distance, np, log=self.log), self.range[0], self.range[1])

    def marks(self, scales: ArrayLike) -> NDArray[np.float64]:
        """The range's ends and, between them in order, the values so many scales from the centre.

        One that all but meets an end is left out, so that rounding cannot make two sites count them differently.
        """
        (lowest, highest), positions = self.position(self.range), GAIN * np.sort(np.asarray(scales, np.float64))
        inside = positions[(lowest + 1e-6 < positions) & (positions < highest - 1e-6)]
        return np.concatenate([self.range[:1], self.value(inside), self.range[1:]])


class Config(TaskConfig):
    kind: Literal["regression"] = Field(description=KINDS)
    quantity: Quantity

    def check_cohort(self) -> None:
        """With no outcome, the number is the time until the horizon."""
        if not self.labels and self.quantity.unit not in HOURS_IN:
            raise ValueError('the time until an event needs a quantity.unit of "h", "d" or "a" (years)')
        if self.labels or not self.index:
            super().check_cohort()
