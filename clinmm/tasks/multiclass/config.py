"""The `[task]` table for one of several classes, and `[task.plan]` for a plan of actions."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from clinmm.study.table import Code, Duration, Table
from clinmm.study.task import KINDS, MOST_CLASSES, Name, TaskConfig


def class_key(name: str) -> str:
    """Return what a class or an action is matched by: its name, without letter case or surrounding spaces."""
    return name.strip().lower()


def _check_distinct(names: list[str]) -> list[str]:
    if len(set(map(class_key, names))) < len(names):
        raise ValueError("names one twice")
    return names


class Interventions(Table):
    """The actions that a plan is made of, and those that may not stand together."""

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


class Config(TaskConfig):
    kind: Literal["multiclass"] = Field(description=KINDS)
    classes: list[Name] = Field(
        min_length=2, max_length=MOST_CLASSES, description="From best to worst. Risk is that of the last."
    )
    plan: Interventions | None = Field(None, description="A [task.plan] table trains a plan too.")

    _classes_differ = field_validator("classes")(_check_distinct)

    @property
    def needs_follow_up(self) -> bool:
        """A class is always an event, and never the lack of one."""
        return False

    @property
    def codes(self) -> list[str]:
        return list(dict.fromkeys([*super().codes, self.plan.code])) if self.plan else super().codes
