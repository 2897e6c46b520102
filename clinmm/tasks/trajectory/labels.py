"""The measurements of one feature between a prediction and its horizon."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from clinmm.data.codes import matches
from clinmm.data.mapping.findings import Finding
from clinmm.data.task_labels import TaskLabels, many_left_out
from clinmm.data.windows import TIME, Windows
from clinmm.study.schema import Study
from clinmm.study.table import duration
from clinmm.tasks.trajectory.config import Config
from clinmm.tasks.trajectory.forecast import MOST_MEASUREMENTS, Forecast


class Labels(TaskLabels):
    """A stay's `label` is whether it expanded, and its `course` the times and then the values of `FollowUp`."""

    task: Config
    keys = "task.observe, task.horizon and task.trajectory.feature"
    columns = ("label", "course")
    may_all_contrast = True

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        course = self.task.trajectory
        self.name, self.feature = course.feature, study.features[course.feature]
        self.forecast = Forecast(course, self.task.horizon, self.feature)
        self.unknown = f"have no follow-up of {self.name}"

    def listed(self) -> pl.Expr:
        """Label files say only when to predict."""
        return pl.lit(False)

    def completed(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
        horizon, now = duration(self.task.horizon), pl.col("prediction_time")
        rows = Windows(stays.with_columns(until=now + horizon), 1).of(self._readings(events), with_history=False)
        rows = rows.group_by("stay", "time", "end", maintain_order=True).agg(pl.col("value").mean())
        ahead = (pl.col("time") - pl.col("end")) / (1e6 * horizon.total_seconds())
        before, after = rows.filter(ahead <= 0).unique("stay", keep="last"), rows.filter(ahead > 0)

        latest, highest = np.full((2, len(stays)), np.nan)
        latest[before["stay"]] = before["value"]
        np.fmax.at(highest, after["stay"].to_numpy(), after["value"].to_numpy())
        expanded = pl.Series(self.forecast.expanded(torch.tensor(latest), torch.tensor(highest)).numpy())

        # Of a long series, the last measurement in each of so many equal parts.
        number, count = pl.int_range(1, pl.len() + 1).over("stay"), pl.len().over("stay")
        place = (number * count.clip(upper_bound=MOST_MEASUREMENTS) - 1) // count
        kept = after.with_columns(ahead=ahead, place=place).unique(["stay", "place"], keep="last")
        course = np.zeros((len(stays), 2, MOST_MEASUREMENTS), np.float32)
        course[kept["stay"], :, kept["place"]] = kept.select("ahead", "value").to_numpy()

        no_start = pl.when(pl.Series(np.isnan(latest))).then(pl.lit(f"have no {self.name} by the prediction time"))
        return stays.with_columns(
            excluded=pl.coalesce("excluded", no_start),
            label=pl.when(pl.col("label").is_not_null(), pl.Series(~np.isnan(highest))).then(expanded),
            course=pl.Series(
                course.reshape(-1, 2 * MOST_MEASUREMENTS), dtype=pl.Array(pl.Float32, 2 * MOST_MEASUREMENTS)
            ),
        )

    def _readings(self, events: pl.DataFrame) -> pl.DataFrame:
        """The feature's possible values, normalised."""
        assert self.feature.range
        low, high = (pl.lit(end, pl.Float32) for end in self.feature.range)
        possible = pl.col("numeric_value").cast(pl.Float32).is_between(low, high)
        rows = events.filter(matches(self.feature.codes), possible)
        values = self.forecast.normalised(torch.tensor(rows["numeric_value"].cast(pl.Float64).to_numpy()))
        return rows.select("subject_id", TIME).with_columns(value=values.numpy())

    def array(self, stays: pl.DataFrame) -> NDArray[np.float32]:
        return np.column_stack([super().array(stays), stays["course"].to_numpy()])

    def counts(self, stays: pl.DataFrame) -> dict[str, int]:
        return {"with expansion": int(stays["label"].sum())}

    def findings(self, stays: pl.DataFrame, excluded: Counter[str], suspect: Counter[str]) -> Iterator[Finding]:
        lost = sum(count for why, count in excluded.items() if self.name in why)
        remedy = "Check its codes, task.observe and task.horizon."
        yield from many_left_out(lost, stays, excluded, f"lack {self.name} before or after the prediction", remedy)
