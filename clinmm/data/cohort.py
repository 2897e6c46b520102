"""Which stays a task asks about, when, and what then happened."""

from collections.abc import Callable
from datetime import datetime, timedelta

import polars as pl

from clinmm.data.codes import matches
from clinmm.data.deaths import with_deaths_in_their_stays
from clinmm.data.schedule import at_each_time
from clinmm.data.windows import join_next
from clinmm.study.meds_names import DEATH
from clinmm.study.table import duration
from clinmm.study.task import LONGEST_STAY, TaskConfig

STAY = ("subject_id", "index_time", "prediction_time", "excluded", "lost")
PERIOD_START, PERIOD_END = "OBSERVATION_PERIOD_START", "OBSERVATION_PERIOD_END"
UNTIMED = "TIME_UNKNOWN"
"""A discharge with this after its code says that a stay ended, but not when."""
LEFT_EARLY, NO_END = "left early", "no end"
"""Why a stay is `lost`: its follow-up ended before the horizon, or nothing says when it ended."""
FindOutcome = Callable[[pl.DataFrame, pl.DataFrame], pl.DataFrame]
"""Given stays and events, returns the stays with the time of each one's `outcome`."""


def find_stays(events: pl.DataFrame, task: TaskConfig) -> pl.DataFrame:
    """Return one row for each index event, or for each of its times under `every`, in order of patient and time.

    Columns: `subject_id`, `index_time`, `prediction_time`, `excluded` (the reason, or null), `label`
    (null where the follow-up is incomplete, and otherwise false for a task that names no outcome), and `lost` (why a
    stay has no label although it would have one if the outcome had been recorded, or null).
    """
    return follow_stays(events, task).select(*STAY, "label")


def follow_stays(events: pl.DataFrame, task: TaskConfig, find_outcome: FindOutcome | None = None) -> pl.DataFrame:
    """Return `find_stays` with the times of each stay's `outcome`, `discharge` and `death`, and its horizon's `end`.

    `untimed` is true where the stay ended with a discharge whose time is only nominal. Without `find_outcome`, the
    outcome is the first event with the task's code for it.
    """
    assert task.index
    named = filter(None, (*task.index_codes, *task.outcome_codes, task.discharge, task.followed_until))
    needed = matches([*named, DEATH, "HOSPITAL_DISCHARGE", "ICU_DISCHARGE", PERIOD_START, PERIOD_END])
    timed = with_deaths_in_their_stays(events.drop_nulls("time").filter(needed))

    def times(codes: list[str], name: str) -> pl.DataFrame:
        return (
            timed.filter(matches(codes) if codes else False)
            .select("subject_id", pl.col("time").alias(name))
            .unique()
            .sort(name)
        )

    def with_next(stays: pl.DataFrame, code: str, name: str, *, at_index: bool) -> pl.DataFrame:
        return join_next(stays, "index_time", times([code], name), name, strict=not at_index)

    stays = times(task.index_codes, "index_time")
    now = pl.col("index_time") + duration(task.observe)
    if not task.outcome:
        stays = stays.with_columns(outcome=pl.lit(None, stays["index_time"].dtype))
    elif find_outcome:
        stays = find_outcome(stays.with_columns(prediction_time=now), timed)
    else:  # A stay is not its own readmission.
        for name, is_index in (("outcome", False), ("again", True)):
            codes = [code for code in task.outcome_codes if (code in task.index_codes) == is_index]
            stays = join_next(stays, "index_time", times(codes, name), name, strict=is_index)
        stays = stays.with_columns(outcome=pl.min_horizontal("outcome", "again")).drop("again")
    stays = with_next(stays, task.discharge, "discharge", at_index=True)
    stays = with_next(stays, task.discharge, "later_discharge", at_index=False)
    # A discharge at the very time of the index event ends the stay before, if that one is still open.
    is_transfer = pl.col("discharge").shift().over("subject_id") == pl.col("index_time")
    stays = stays.with_columns(discharge=pl.when(is_transfer).then("later_discharge").otherwise("discharge"))
    stays = with_next(stays, f"{task.discharge}//{UNTIMED}", "untimed", at_index=True)
    stays = stays.with_columns(untimed=(pl.col("untimed") == pl.col("discharge")).fill_null(False))
    stays = stays.join(times([DEATH], "death"), on="subject_id", how="left", maintain_order="left")
    if task.every:
        stays = at_each_time(stays, events, task)
        now = pl.col("prediction_time")

    outcome, death = pl.col("outcome"), pl.col("death")
    excluded = (
        pl.when(outcome <= now)
        .then(pl.lit("had the outcome by the prediction time"))
        .when(death <= now)
        .then(pl.lit("had died by the prediction time"))
    )
    if task.ends_at_discharge:
        end = pl.min_horizontal("discharge", "death")
        excluded = excluded.when(end < now).then(pl.lit("had left by the prediction time"))
        # Labelling an open stay by its outcome alone would add many times, from the stays that have it and no others.
        has_ended = (end if task.every else pl.min_horizontal(end, outcome)) <= pl.col("index_time") + LONGEST_STAY
        if task.horizon != "discharge":
            end = pl.min_horizontal(end, now + duration(task.horizon))
        label = pl.when(has_ended).then((outcome <= end).fill_null(outcome.is_not_null()))
        lost = pl.when(label.is_null()).then(pl.lit(LEFT_EARLY))
    else:
        end = now + duration(task.horizon)
        # The end of the data takes a stay away whatever happened in it, and so biases nothing.
        in_data = end <= datetime.fromisoformat(task.data_until) if task.data_until else pl.lit(True)
        stays, own_end = _with_end_of_follow_up(stays, timed, task), pl.col("followed")
        # A death ends follow-up, unless an observation period had ended before it.
        died_followed = death <= pl.min_horizontal(end, own_end + timedelta(days=1))
        reached = (own_end >= end).fill_null(bool(task.data_until) and not task.followed_until)
        is_known = ((outcome <= end) | died_followed).fill_null(False) | reached | (not task.needs_follow_up)
        label = pl.when(in_data & is_known).then((outcome <= end).fill_null(False))
        lost = pl.when(in_data & ~is_known).then(
            pl.when(own_end.is_null()).then(pl.lit(NO_END)).otherwise(pl.lit(LEFT_EARLY))
        )
    stays = stays.with_columns(prediction_time=now, excluded=excluded, label=label, lost=lost, end=end)
    return stays.sort("subject_id", "index_time", "prediction_time")


def _with_end_of_follow_up(stays: pl.DataFrame, events: pl.DataFrame, task: TaskConfig) -> pl.DataFrame:
    """Add `followed`: the patient's last `followed_until` event, or else the end of the stay's observation period.

    A later outcome or death counts as a `followed_until` event too. It is null for a patient who has none at all.
    """
    moment, start = pl.col("time"), pl.col("index_time")
    ends = events.filter(matches([task.followed_until or PERIOD_END])).select("subject_id", "time")
    last = ends.group_by("subject_id").agg(followed=moment.max())
    stays = stays.join(last, on="subject_id", how="left", maintain_order="left")
    if task.followed_until:
        return stays.with_columns(followed=pl.max_horizontal("followed", "outcome", "death"))
    stays = stays.with_columns(asked=start + duration(task.observe))
    stays = join_next(stays, "asked", period_bounds(events).drop("start"), "time", strict=True)
    # Where the next bound is a start, or there is none, the prediction lies outside every period.
    followed = pl.when(pl.col("followed").is_not_null()).then(pl.when("ends").then(moment).otherwise(start))
    return stays.with_columns(followed=followed).drop("asked", "time", "ends")


def period_bounds(events: pl.DataFrame) -> pl.DataFrame:
    """Return the `time` of each start and end, in order, whether it `ends`, and its period's `start`.

    Periods that touch or overlap are one.
    """
    ends, moment = pl.col("ends"), pl.col("time")
    bounds = events.filter(matches([PERIOD_START, PERIOD_END])).select("subject_id", "time", ends=matches([PERIOD_END]))
    bounds = bounds.with_columns(time=pl.when(ends).then(moment).otherwise(moment - timedelta(seconds=1)))
    open_periods = pl.when(ends).then(-1).otherwise(1).cum_sum().over("subject_id")
    bounds = bounds.sort("time", "ends").filter(open_periods <= pl.when(ends).then(0).otherwise(1))
    return bounds.with_columns(
        start=pl.when(~ends).then(moment + timedelta(seconds=1)).forward_fill().over("subject_id")
    )
