"""One of the study's classes, and perhaps the plan that followed."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import polars as pl
import torch

from clinmm.data.cohort import STAY, follow_stays
from clinmm.data.mapping.file import NAME
from clinmm.data.mapping.findings import Finding
from clinmm.data.task_labels import TaskLabels, many_left_out
from clinmm.study.schema import Study
from clinmm.study.words import listed
from clinmm.tasks.multiclass.config import Config
from clinmm.tasks.multiclass.events import named_events, one_of, unnamed_events, with_plans


class Labels(TaskLabels):
    task: Config
    unknown = "have none of the study's classes"
    keys = "task.observe, task.horizon and task.classes"

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self.columns = ("label", "plan") if self.task.plan else ("label",)

    def found(self, events: pl.DataFrame) -> pl.DataFrame:
        return follow_stays(events, self.task, self._with_next_class).select(*STAY, label=pl.when("label").then("name"))

    def _with_next_class(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
        """Add the time, as `outcome`, and the `name` of the first class after the prediction. Of two, the worse."""
        classes = named_events(events, str(self.task.outcome), self.task.classes)
        classes = classes.sort("time", "name").unique(["subject_id", "time"], keep="last", maintain_order=True)
        return stays.join_asof(
            classes.rename({"time": "outcome"}),
            left_on="prediction_time",
            right_on="outcome",
            by="subject_id",
            strategy="forward",
            allow_exact_matches=False,
            check_sortedness=False,
        )

    def listed(self, labels: pl.DataFrame, site: Path) -> pl.Expr:
        return one_of(self.task.classes, *map(pl.col, ("categorical_value", "integer_value", "boolean_value")))

    def completed(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
        return with_plans(stays, events, self.task.plan) if self.task.plan else stays

    def tensor(self, stays: pl.DataFrame) -> torch.Tensor:
        """Return the classes [B], or with plans [B, 1 + length]."""
        label = super().tensor(stays)
        return torch.column_stack([label, torch.tensor(stays["plan"].to_numpy())]) if self.task.plan else label

    def counts(self, stays: pl.DataFrame) -> dict[str, int]:
        found = Counter(stays["label"])
        return {name: found[name] for name in self.task.classes}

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

    def suspect_events(self, events: pl.DataFrame) -> dict[str, int]:
        """Count the events of the outcome or the plan that are none of the classes or actions."""
        task = self.task
        found = unnamed_events(events, task.outcome, task.classes) if task.outcome else {}
        return found | (unnamed_events(events, task.plan.code, task.plan.actions) if task.plan else {})

    def findings(self, stays: pl.DataFrame, excluded: Counter[str], suspect: Counter[str]) -> Iterator[Finding]:
        if suspect:
            commonest = sorted(suspect, key=lambda text: (-suspect[text], text))
            text = f"{suspect.total():,} events are none of the task's classes or actions: {listed(commonest)}."
            yield Finding("outcome", text, f"If they are other names for them, map each to CODE//NAME in {NAME}.")
        else:
            remedy = "Check task.classes against the site's labels, and task.horizon."
            yield from many_left_out(excluded[self.unknown], stays, excluded, "have none of the classes", remedy)
        if len(stays) and (absent := [name for name, count in self.counts(stays).items() if not count]):
            yield Finding("outcome", f"No stay is of the class {listed(absent)}.", "Check how the site spells it.")
