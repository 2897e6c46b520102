"""Giving each stay the events that it may see, and the time step of each."""

from collections.abc import Sequence
from datetime import timedelta

import numpy as np
import polars as pl

from clinmm.study.table import duration

_ALWAYS = np.iinfo(np.int64).min // 2  # The time of an event that has none.
TIME = pl.col("time").dt.epoch("us").fill_null(_ALWAYS)


def join_next(
    rows: pl.DataFrame, at: str, later: pl.DataFrame, time: str, *, strict: bool = False, by: Sequence[str] = ()
) -> pl.DataFrame:
    """Join to each row the patient's first `later` row whose `time` is from `at` on, or if `strict` after it.

    Both tables must be in order of their time. The two rows also agree in the columns `by`.
    """
    return rows.join_asof(
        later,
        left_on=at,
        right_on=time,
        by=["subject_id", *by],
        strategy="forward",
        allow_exact_matches=not strict,
        check_sortedness=False,
    )


def is_recent(length: str | None) -> pl.Expr:
    """Return whether a row of `Windows.of` lies within this time of the prediction. With None, every row does."""
    if length is None:
        return pl.lit(True)
    return pl.col("time") >= pl.col("end") - duration(length) // timedelta(microseconds=1)


class Windows:
    """The observation window of each stay, cut into steps."""

    def __init__(self, stays: pl.DataFrame, steps: int) -> None:
        """A window begins at any `window_start`, or else at `index_time`. It holds nothing after any `until`."""
        self.steps = steps
        self._stays = stays.select(
            "subject_id",
            start=pl.col("window_start" if "window_start" in stays else "index_time").dt.epoch("us"),
            end=pl.col("prediction_time").dt.epoch("us"),
            since=pl.col("since").dt.epoch("us") if "since" in stays else _ALWAYS,
            until=pl.col("until" if "until" in stays else "prediction_time").dt.epoch("us"),
        )

    def __len__(self) -> int:
        return len(self._stays)

    def of(self, events: pl.DataFrame, *, with_history: bool) -> pl.DataFrame:
        """Each stay's events up to the prediction time: from the window's start, or all of its patient's.

        Events have `subject_id`, a `time` from `TIME`, and `value`. They come back in order of stay, time and
        value, with the `stay`'s row, its `start`, `end` and `until`, and their `step`.
        """
        events, stays = events.sort("subject_id", "time", "value"), self._stays
        subjects, times = events["subject_id"].to_numpy(), events["time"].to_numpy()
        first = np.searchsorted(subjects, stays["subject_id"].to_numpy(), "left")
        last = np.searchsorted(subjects, stays["subject_id"].to_numpy(), "right")
        having = stays.select("start", "until", "since").with_row_index().filter(last > first)
        for stay, start, until, since in having.iter_rows():
            own = times[first[stay] : last[stay]]
            last[stay] = first[stay] + own.searchsorted(until, "right")
            first[stay] += own.searchsorted(since if with_history else max(since, start), "left")
        counts = last - first
        stay_of = np.repeat(np.arange(len(stays)), counts)
        picked = np.arange(counts.sum()) + np.repeat(last - counts.cumsum(), counts)
        # Steps are closed on the right, so that hourly records fill them evenly.
        start, length = pl.col("start"), (pl.col("end") - pl.col("start")).clip(1)
        position = (pl.col("time") - start).cast(pl.Float64) * self.steps / length
        step = (position.ceil() - 1).clip(0, self.steps - 1).cast(pl.Int64)
        rows = events[picked].hstack(stays.select("start", "end", "until")[stay_of])
        return rows.with_columns(stay=pl.Series(stay_of), step=step)
