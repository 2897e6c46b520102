"""One of the study's classes, and perhaps the plan that followed."""

from collections import Counter
from pathlib import Path

import polars as pl
import torch

from clinmm.data.classes import one_of, with_plans
from clinmm.data.task_labels import TaskLabels
from clinmm.study.schema import Study


class Labels(TaskLabels):
    unknown = "have none of the study's classes"
    keys = "task.observe, task.horizon and task.classes"

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self.classes = self.task.classes or []
        self.columns = ("label", "plan") if self.task.plan else ("label",)

    def listed(self, labels: pl.DataFrame, site: Path) -> pl.Expr:
        return one_of(self.classes, *map(pl.col, ("categorical_value", "integer_value", "boolean_value")))

    def completed(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
        return with_plans(stays, events, self.task.plan) if self.task.plan else stays

    def tensor(self, stays: pl.DataFrame) -> torch.Tensor:
        """[B], or with plans [B, 1 + length]."""
        label = super().tensor(stays)
        return torch.column_stack([label, torch.tensor(stays["plan"].to_numpy())]) if self.task.plan else label

    def counts(self, stays: pl.DataFrame) -> dict[str, int]:
        found = Counter(stays["label"])
        return {name: found[name] for name in self.classes}

    def problem(self, stays: pl.DataFrame) -> str | None:
        if (rules := self.task.plan) and not stays["plan"].to_numpy().any():
            return (
                f"no stay has an action, such as {rules.code}//{rules.actions[0]}, within "
                f"{rules.within} of its prediction. Check task.plan against the site's codes, or remove it."
            )
        if stays["label"].n_unique() > 1:
            return None
        return (
            f"one class only: all of its {len(stays):,} stays are {stays['label'][0]!r}. "
            "Check task.classes against the site's codes, or move the folder out."
        )
