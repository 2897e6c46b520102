"""The `[task]` table for the time until an outcome."""

from datetime import timedelta
from typing import Literal

import numpy as np
from pydantic import Field

from clinmm.statistics.estimates import Floats
from clinmm.study.meds_names import DEATH
from clinmm.study.table import Code, Duration, duration
from clinmm.study.task import KINDS, TaskConfig

CENSORED, OUTCOME, COMPETING = range(3)
"""How a stay's follow-up ended. One that reaches the horizon is censored there."""


class Config(TaskConfig):
    kind: Literal["survival"] = Field(description=KINDS)
    horizon: Duration = Field(description='The time after the prediction at which the risk is given, such as "1826d".')
    competing: list[Code] | None = Field(
        None,
        max_length=50,
        description="Events after which the outcome cannot happen. Death is one too, unless the list is empty.",
    )
    intervals: int = Field(8, ge=1, le=24, description="The parts of the horizon, in each of which hazards are flat.")

    @property
    def days(self) -> float:
        return duration(self.horizon) / timedelta(days=1)

    @property
    def edges(self) -> Floats:
        """The intervals' ends, from 0 to 1 at the horizon. Hazards change fastest early, so those are shorter."""
        return np.linspace(0, 1, self.intervals + 1) ** 1.5

    @property
    def competing_events(self) -> list[str]:
        """The codes, or the values of a table's label, that compete with the outcome."""
        death_competes = not self.labels and DEATH not in self.outcome_codes and self.competing != []
        return list(dict.fromkeys([*(self.competing or ()), *[DEATH] * death_competes]))

    @property
    def causes(self) -> int:
        """The number of hazards: the outcome's, and one for all competing events together."""
        return 2 if self.competing_events else 1

    @property
    def needs_follow_up(self) -> bool:
        return not self.labels

    @property
    def codes(self) -> list[str]:
        return [] if self.labels else list(dict.fromkeys([*super().codes, *self.competing_events]))

    def check_cohort(self) -> None:
        if self.labels is None and not (self.index and self.outcome):
            raise ValueError("needs index and outcome, or else labels")
        if self.labels and (self.index or self.outcome or self.data_until):
            raise ValueError("labels give the stays and their follow-up, so remove index, outcome and data_until")
        if not self.days:
            raise ValueError('horizon should be above zero, such as "365d"')
        if both := sorted({*self.outcome_codes} & {*(self.competing or ())}):
            raise ValueError(f"{both[0]} cannot compete with itself. Remove it from competing")
