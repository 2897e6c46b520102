"""A study's settings, as stored beside its results."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator

from clinmm.evaluation.records import Record
from clinmm.study.cohort import Criteria
from clinmm.study.comparators import Comparator
from clinmm.study.features import Feature
from clinmm.study.model import Model
from clinmm.study.registry import METHODS, TASKS
from clinmm.study.schema import About, Aggregation, Evaluation, MethodConfig, Privacy, Study
from clinmm.study.task import TaskConfig


class StudySettings(Record, extra="allow"):
    """A `Study` without its dictionary of features. Tables that no report reads are kept as they are."""

    hash: str | None = None
    model_hash: str | None = None
    """Of the saved model, in a study that only validates one."""
    name: str
    drafted: str | None = None
    about: About = About()
    task: Annotated[SerializeAsAny[TaskConfig], BeforeValidator(TASKS.config)]
    cohort: Criteria = Criteria()
    privacy: Privacy
    model: Model
    training: Annotated[SerializeAsAny[MethodConfig], BeforeValidator(METHODS.config)]
    aggregation: Aggregation
    evaluation: Evaluation
    comparators: dict[str, Comparator] = Field(default_factory=dict)
    features: dict[str, Feature] = Field(default_factory=dict)
    """Only those that the task names."""

    @property
    def has_model(self) -> bool:
        return self.model.name != "none"

    @classmethod
    def of(cls, study: Study, **hashes: str | None) -> Self:
        return cls(**hashes, **study.settings())

    @field_validator("task")
    @classmethod
    def _as_saved(cls, task: TaskConfig) -> TaskConfig:
        return task.as_saved()


AnyStudy = Study | StudySettings
