"""How long each stay was followed, and what ended its follow-up."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clinmm.data.codes import matches
from clinmm.data.cohort import NO_END, STAY, follow_stays
from clinmm.data.mapping.findings import Finding
from clinmm.data.task_labels import TaskLabels, many_left_out
from clinmm.data.windows import join_next
from clinmm.study.meds_names import DEATH
from clinmm.tasks.survival.config import CENSORED, COMPETING, OUTCOME, Config

_UNNAMED = 3
"""The ending of a label with a competing event that the task does not name."""


class Labels(TaskLabels):
    """`days` end at the horizon at the latest, with an `ending`. `label` says whether that is the outcome.

    A label file has the days in `float_value`, the ending in `integer_value`, and a competing event's name in
    `categorical_value`.
    """

    task: Config
    unknown = "have no follow-up, or no known end to it"
    keys = "task.observe, and what says when follow-up ends"
    columns = ("label", "days", "ending")
    wants = "times of follow-up, as a survival task needs. Import the table with --follow-up."
    most_doubtful = 0.02

    def found(self, events: pl.DataFrame) -> pl.DataFrame:
        task = self.task
        stays = self._with_rival(follow_stays(events, task), events)
        now, outcome, rival, own_end = map(pl.col, ("prediction_time", "outcome", "rival", "followed"))
        if task.followed_until:
            own_end = pl.max_horizontal(own_end, rival)
        else:  # A death may be dated the day after an observation period.
            just_after = pl.col("death").is_between(own_end, own_end + timedelta(days=1))
            own_end = pl.when(just_after).then("death").otherwise(own_end)
        has_end = own_end.is_not_null() | bool(task.data_until and not task.followed_until)
        data_end = pl.lit(task.data_until and datetime.fromisoformat(task.data_until), pl.Datetime("us"))
        end = pl.min_horizontal(own_end, data_end, outcome, rival, "death")
        ending = pl.when(outcome == end).then(OUTCOME).when(rival == end).then(COMPETING).otherwise(CENSORED)
        days = (end - now).dt.total_microseconds() / (timedelta(days=1) / timedelta(microseconds=1))
        too_soon = pl.when(rival <= now).then(pl.lit("had a competing event by the prediction time"))
        return stays.with_columns(
            excluded=pl.coalesce("excluded", too_soon),
            lost=pl.when(~has_end).then(pl.lit(NO_END)),
            label=pl.when(has_end & (end >= now)).then(pl.struct(days=days, ending=ending.cast(pl.Int8))),
        ).select(*STAY, "label")

    def _with_rival(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
        """Add `rival`, the time of the first competing event."""
        named = self.task.competing_events
        codes = [code for code in named if code != DEATH]
        rivals = events.filter(matches(codes) if codes else False).select("subject_id", rival="time").drop_nulls()
        is_index = any(code in codes for code in self.task.index_codes)
        stays = join_next(stays, "index_time", rivals.sort("rival"), "rival", strict=is_index)
        return stays.with_columns(rival=pl.min_horizontal("rival", "death")) if DEATH in named else stays

    def listed(self) -> pl.Expr:
        days, ending = pl.col("float_value"), pl.col("integer_value")
        named = [name.strip().upper() for name in self.task.competing_events]
        is_named = pl.col("categorical_value").str.to_uppercase().is_in(named).fill_null(bool(named))
        is_valid = days.is_finite() & (days >= 0) & ending.is_between(CENSORED, COMPETING)
        ending = pl.when((ending == COMPETING) & ~is_named).then(_UNNAMED).otherwise(ending)
        return pl.when(is_valid).then(pl.struct(days=days, ending=ending.cast(pl.Int8, strict=False)))

    def completed(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
        days, ending = (pl.col("label").struct.field(name) for name in ("days", "ending"))
        horizon = self.task.days
        # A table's days are stored as float32, and one that rounds to the horizon is on it.
        ending = pl.when(days > horizon * (1 + 1e-7)).then(CENSORED).otherwise(ending)
        days = pl.when(days > horizon * (1 - 1e-7)).then(horizon).otherwise(days)
        return stays.with_columns(label=ending == OUTCOME, days=days, ending=ending.cast(pl.Int8))

    def array(self, stays: pl.DataFrame) -> NDArray[np.float32]:
        """Return [B, 2]: the time in horizons, and the ending."""
        rows = stays.select(pl.col("days") / self.task.days, pl.col("ending").replace(_UNNAMED, CENSORED))
        return rows.to_numpy().astype(np.float32).reshape(-1, 2)

    def counts(self, stays: pl.DataFrame) -> dict[str, int]:
        ending = stays["ending"]
        found = {"with the outcome": ending == OUTCOME}
        found |= {"with a competing event": ending == COMPETING} if self.task.causes > 1 else {}
        found["censored before the horizon"] = (ending == CENSORED) & (stays["days"] < self.task.days)
        return {name: int(rows.sum()) for name, rows in found.items()}

    def problem(self, stays: pl.DataFrame) -> str | None:
        if unnamed := (stays["ending"] == _UNNAMED).sum():
            return (
                f"{unnamed:,} stays end in a competing event that task.competing does not name. List there each value "
                "that was given to --competing. To censor those stays instead, import the table without that option."
            )
        if not stays["label"].any():
            return (
                f"none of its {len(stays):,} stays have {self.task.labels or self.task.outcome!r} within "
                f"{self.task.horizon}. Check the task's outcome and horizon, or move the folder out."
            )
        return None

    def doubtful(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.Series:
        return stays.filter(ending=_UNNAMED)["subject_id"]

    def findings(self, stays: pl.DataFrame, excluded: Counter[str], suspect: Counter[str]) -> Iterator[Finding]:
        remedy = "Check why their follow-up or their outcome is blank, or ends before the prediction."
        yield from many_left_out(excluded[self.unknown], stays, excluded, "have no usable follow-up", remedy)
        last = stays.filter(days=pl.col("days").max())
        if len(last) and last["days"][0] < self.task.days and (last["ending"] == CENSORED).any():
            text = f"Nobody was followed for {self.task.horizon}, so the risk at that time cannot be checked here."
            yield Finding("outcome", text, f"The longest follow-up is {last['days'][0]:.4g}d. Shorten task.horizon.")
