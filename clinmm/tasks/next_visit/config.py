"""The `[task]` table for the codes of a patient's next visit."""

from typing import Literal

from pydantic import Field

from clinmm.study.schema import Study
from clinmm.study.task import KINDS, TaskConfig
from clinmm.study.vocabulary import Visits

MOST_SLOTS = 2048
"""The visits that an encoder reads, times the codes of each."""


class Config(TaskConfig):
    head_parts = ("graph",)
    why_not_drafted = "its codes must be public"

    kind: Literal["next-visit"] = Field(description=KINDS)
    visits: Visits

    @property
    def codes(self) -> list[str]:
        return [*self.index_codes, "MEDS_DEATH", *self.visits.vocabulary.patterns]

    @property
    def visit_history(self) -> Visits:
        return self.visits

    def check(self, study: Study) -> None:
        if study.model.steps * self.visits.codes_per_visit > MOST_SLOTS:
            raise ValueError(f"model.steps times task.visits.codes_per_visit may be at most {MOST_SLOTS:,}. Lower one")

    def check_cohort(self) -> None:
        if self.labels or self.outcome or self.data_until or self.horizon != "discharge" or not self.index:
            raise ValueError(
                "next-visit needs index, the event that ends a visit, and no labels, outcome, horizon or data_until"
            )
