"""The `[task]` table of a study with no outcome."""

from typing import Literal

from pydantic import Field

from clinmm.study.schema import Study
from clinmm.study.table import Duration, duration
from clinmm.study.task import KINDS, TaskConfig


class Config(TaskConfig):
    kind: Literal["none"] = Field(description=KINDS)
    observe: Duration = Field("0m", description="Patients are described as they were so long after a stay's start.")

    @property
    def needs_follow_up(self) -> bool:
        return False

    @property
    def codes(self) -> list[str]:
        return super().codes if duration(self.observe) else self.index_codes

    def check(self, study: Study) -> None:
        if study.has_model:
            raise ValueError('a model needs an outcome. Give the task one, or set model.name = "none"')

    def check_cohort(self) -> None:
        if self.outcome or self.data_until or self.horizon != "discharge":
            raise ValueError("a task with no outcome takes no outcome, horizon or data_until")
        if bool(self.index) == bool(self.labels):
            raise ValueError("needs either index or labels, to say which stays there are")
