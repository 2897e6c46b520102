"""One of the study's classes, and perhaps the plan that followed."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clinmm.data.codes import matches
from clinmm.data.cohort import STAY, follow_stays
from clinmm.data.mapping.file import NAME
from clinmm.data.mapping.findings import Finding
from clinmm.data.task_labels import TaskLabels, many_left_out
from clinmm.data.windows import join_next
from clinmm.study.schema import Study
from clinmm.study.table import duration
from clinmm.study.words import listed
from clinmm.tasks.multiclass.config import Config, Interventions, class_key


class Labels(TaskLabels):
    task: Config
    unknown = "have none of the study's classes"
    keys = "task.observe, task.horizon and task.classes"
    most_doubtful = 0.9

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self.columns = ("label", "plan") if self.task.plan else ("label",)

    def found(self, events: pl.DataFrame) -> pl.DataFrame:
        return follow_stays(events, self.task, self._with_next_class).select(*STAY, label=pl.when("label").then("name"))

    def _with_next_class(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
        """Add the time, as `outcome`, and the `name` of the first class after the prediction. Of two, the worse."""
        classes = named_events(events, str(self.task.outcome), self.task.classes)
        classes = classes.sort("time", "name").unique(["subject_id", "time"], keep="last", maintain_order=True)
        return join_next(stays, "prediction_time", classes.rename({"time": "outcome"}), "outcome", strict=True)

    def listed(self) -> pl.Expr:
        return one_of(self.task.classes, *map(pl.col, ("categorical_value", "integer_value", "boolean_value")))

    def completed(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
        return with_plans(stays, events, self.task.plan) if self.task.plan else stays

    def array(self, stays: pl.DataFrame) -> NDArray[np.float32]:
        """Return the classes [B], or with plans [B, 1 + length]."""
        label = super().array(stays)
        return np.column_stack([label, stays["plan"].to_numpy()]).astype(np.float32) if self.task.plan else label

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

    def doubtful(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.Series:
        """Those with no action, where the task has plans."""
        return stays.filter(pl.col("plan").arr.max() == 0 if self.task.plan else False)["subject_id"]

    def suspect_events(self, events: pl.DataFrame) -> dict[str, int]:
        """Count the events of the outcome or the plan that are none of the classes or actions."""
        task = self.task
        found = unnamed_events(events, str(task.outcome), task.classes) if task.outcome else {}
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


def one_of(names: Sequence[str], *texts: pl.Expr) -> pl.Expr:
    """The first of the texts that is one of the names, as an Enum."""
    known, kind = {class_key(name): name for name in names}, pl.Enum(names)
    return pl.coalesce(
        text.cast(pl.String).str.strip_chars().str.to_lowercase().replace_strict(known, default=None, return_dtype=kind)
        for text in texts
    )


def named_events(events: pl.DataFrame, code: str, names: Sequence[str]) -> pl.DataFrame:
    """Return `subject_id`, `time` and `name` of each event CODE//NAME, or CODE with the name as its value."""
    nested = pl.col("code").str.strip_prefix(f"{code}//")
    number = pl.col("numeric_value").cast(pl.String).str.strip_suffix(".0")
    name = one_of(names, nested, nested.str.split("//").list.first(), pl.col("text_value"), number)
    return events.filter(matches([code])).select("subject_id", "time", name=name).drop_nulls()


def unnamed_events(events: pl.DataFrame, code: str, names: Sequence[str]) -> dict[str, int]:
    """Count the events of this code that are none of the names, by how they are spelled."""
    rows = events.filter(matches([code])).with_columns(subject_id=pl.int_range(pl.len()))
    rows = rows.join(named_events(rows, code, names), "subject_id", "anti")
    value = pl.coalesce(pl.col("text_value").str.head(40), pl.col("numeric_value").cast(pl.String))
    text = pl.concat_str("code", pl.when(code=code).then(value), separator=" ", ignore_nulls=True)
    return dict(rows.group_by(text).len().iter_rows())


def with_plans(stays: pl.DataFrame, events: pl.DataFrame, rules: Interventions) -> pl.DataFrame:
    """Add `plan`: the numbers, from 1, of the actions that follow each prediction, and then zeros.

    An action counts once. Those at one moment are in the study's order.
    """
    actions = named_events(events, rules.code, rules.actions)
    now = pl.col("prediction_time")
    followed = (
        stays.select("subject_id", now)
        .with_row_index("stay")
        .join_where(
            actions.rename({"subject_id": "patient"}),
            pl.col("subject_id") == pl.col("patient"),
            pl.col("time") > now,
            pl.col("time") <= now + duration(rules.within),
        )
        .sort("stay", "time", "name")
        .unique(["stay", "name"], keep="first", maintain_order=True)
        .with_columns(place=pl.int_range(pl.len()).over("stay"))
        .filter(pl.col("place") < rules.length)
    )
    plans = np.zeros((len(stays), rules.length), np.int64)
    plans[followed["stay"], followed["place"]] = followed["name"].to_physical().cast(pl.Int64) + 1
    return stays.with_columns(plan=pl.Series(plans, dtype=pl.Array(pl.Int64, rules.length)))
