"""Which stays a task asks about, when, and what then happened."""

from datetime import datetime, timedelta

import meds
import polars as pl

from clinmm.data.classes import named_events
from clinmm.data.codes import matches
from clinmm.study.table import duration
from clinmm.study.task import Task

LONGEST_STAY = timedelta(days=365)
"""An outcome or a discharge later than this belongs to another stay: this one's discharge is missing."""
STAY = ("subject_id", "index_time", "prediction_time", "excluded")


def find_stays(events: pl.DataFrame, task: Task) -> pl.DataFrame:
    """One row per index event, in order of patient and time.

    Columns: `subject_id`, `index_time`, `prediction_time`, `excluded` (the reason, or null), and `label`
    (null where the follow-up is incomplete, and otherwise false for a task that names no outcome).
    """
    return follow_stays(events, task).select(*STAY, "label")


def follow_stays(events: pl.DataFrame, task: Task) -> pl.DataFrame:
    """As `find_stays`, with the times of each stay's `outcome`, `discharge` and `death`, and its horizon's `end`."""
    assert task.index
    timed = events.drop_nulls("time")

    def times(code: str, name: str) -> pl.DataFrame:
        return timed.filter(matches([code])).select("subject_id", pl.col("time").alias(name)).unique().sort(name)

    def with_next(stays: pl.DataFrame, code: str, name: str, *, at_index: bool) -> pl.DataFrame:
        return stays.join_asof(
            times(code, name),
            left_on="index_time",
            right_on=name,
            by="subject_id",
            strategy="forward",
            allow_exact_matches=at_index,
            check_sortedness=False,
        )

    stays = times(task.index, "index_time")
    now = pl.col("index_time") + duration(task.observe)
    if not task.outcome:
        stays = stays.with_columns(outcome=pl.lit(None, stays["index_time"].dtype))
    elif task.classes:
        stays = _with_next_class(stays.with_columns(now=now), named_events(timed, task.outcome, task.classes))
    else:  # A stay is not its own readmission.
        stays = with_next(stays, task.outcome, "outcome", at_index=task.outcome != task.index)
    stays = with_next(stays, task.discharge, "discharge", at_index=True)
    stays = with_next(stays, task.discharge, "later_discharge", at_index=False)
    # A discharge at the very time of the index event ends the stay before, if that one is still open.
    is_transfer = pl.col("discharge").shift().over("subject_id") == pl.col("index_time")
    stays = stays.with_columns(discharge=pl.when(is_transfer).then("later_discharge").otherwise("discharge"))
    deaths = times(meds.death_code, "death").group_by("subject_id").min()
    stays = stays.join(deaths, on="subject_id", how="left")

    outcome, death = pl.col("outcome"), pl.col("death")
    excluded = (
        pl.when(outcome <= now)
        .then(pl.lit("had the outcome by the prediction time"))
        .when(death <= now)
        .then(pl.lit("had died by the prediction time"))
    )
    if task.horizon == "discharge":
        end = pl.min_horizontal("discharge", "death")
        excluded = excluded.when(end < now).then(pl.lit("had left by the prediction time"))
        label = pl.when(pl.min_horizontal(end, outcome) <= pl.col("index_time") + LONGEST_STAY).then(
            (outcome <= end).fill_null(outcome.is_not_null())
        )
    else:
        end = now + duration(task.horizon)
        followed = end <= datetime.fromisoformat(task.data_until) if task.data_until else pl.lit(True)
        label = pl.when(followed).then((outcome <= end).fill_null(False))
    if task.classes:
        label = pl.when(label).then("name")
    stays = stays.with_columns(prediction_time=now, excluded=excluded, label=label, end=end)
    return stays.sort("subject_id", "index_time")


def _with_next_class(stays: pl.DataFrame, classes: pl.DataFrame) -> pl.DataFrame:
    """The time, as `outcome`, and the `name` of the first class after `now`. Of two at one moment, the worse."""
    classes = classes.sort("time", "name").unique(["subject_id", "time"], keep="last", maintain_order=True)
    return stays.join_asof(
        classes.rename({"time": "outcome"}),
        left_on="now",
        right_on="outcome",
        by="subject_id",
        strategy="forward",
        allow_exact_matches=False,
        check_sortedness=False,
    )
