"""Choosing when to predict, in a table of measurements that repeats the label on each of a patient's rows."""

from datetime import timedelta

import meds
import polars as pl

from clinmm.data.importers.job import Job
from clinmm.data.store import LABEL_CODE
from clinmm.runtime.errors import ClinmmError
from clinmm.study.table import duration

LAST_ROW = "last-row"
QUESTION = (
    "when should the prediction be made? The length and the end of a record can give its outcome away.\n"
    "To predict at a fixed time after each patient's first row, add such as: --predict-after 24h\n"
    f"If the table holds only what was known at the time of the prediction, add: --predict-after {LAST_ROW}"
)
_ENDED = "labels of records that end before the prediction"
_VALUE = pl.coalesce(pl.col("numeric_value").cast(pl.String), "text_value")


def wait_of(option: str | None) -> timedelta | None:
    """The time from a patient's first row to the prediction, or None for the last row."""
    try:
        return None if option in (None, LAST_ROW) else duration(str(option))
    except ValueError as error:
        raise ClinmmError(f"--predict-after {option}: {error}, or {LAST_ROW}.") from None


def at_last_rows(labels: pl.DataFrame) -> pl.DataFrame:
    """The labels at the last row of each run of rows with the same label."""
    labels = labels.filter(_VALUE.is_not_null() | (_VALUE.count().over("subject_id") == 0))
    labels = labels.sort("subject_id", "time", _VALUE)
    return labels.filter(
        pl.col("subject_id").ne_missing(pl.col("subject_id").shift(-1)) | _VALUE.ne_missing(_VALUE.shift(-1))
    )


def beside_measurements(
    rows: pl.DataFrame, measurements: pl.DataFrame, after: str | None, job: Job, *, is_timed: bool
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the labels of a table's `rows` at the times of their predictions, and the rows at their own times.

    If the table `is_timed`, `after` counts from each row. Otherwise a row comes just before the first measurement.
    """
    moment, first, last = pl.col("time"), pl.col("first"), pl.col("last")
    records = measurements.group_by("subject_id").agg(first=moment.min(), last=moment.max())
    rows = rows.join(records, on="subject_id", how="left")
    if (not is_timed or after == LAST_ROW) and rows["subject_id"].is_duplicated().any():
        remedy = f"Leave out --predict-after {LAST_ROW}" if is_timed else "Name their column of times with --time"
        raise ClinmmError(f"A patient has several rows to predict for, and each needs a time of its own. {remedy}.")
    if not is_timed and not after and (rows["first"] < rows["last"]).any():
        raise ClinmmError(QUESTION[0].upper() + QUESTION[1:])
    start = moment if is_timed else first.fill_null(moment)
    wait = wait_of(after) or timedelta()
    labels = rows.with_columns(time=pl.max_horizontal(start, last) if after == LAST_ROW else start + wait)
    if wait:
        labels = job.keep(labels, _VALUE.is_null() | (last >= moment), _ENDED)
    own = rows if is_timed else rows.with_columns(time=(first - timedelta(microseconds=1)).fill_null(moment))
    return labels.drop("first", "last"), own


def after_first_rows(labels: pl.DataFrame, rows: pl.DataFrame, wait: timedelta, job: Job) -> pl.DataFrame:
    """One label for each patient, `wait` after their first row, taken from the rows on either side of that time.

    A later change of the label gives no further prediction, since that one would exist only because of its outcome.
    """
    moment, now = pl.col("time"), pl.col("now")
    timed = rows.drop_nulls("time").filter(pl.col("code") != meds.birth_code)
    records = timed.group_by("subject_id").agg(now=moment.min() + wait, last=moment.max())
    known = labels.filter(_VALUE.is_not_null()).join(records, on="subject_id")
    before, after = pl.when(moment <= now).then(moment).max(), pl.when(moment >= now).then(moment).min()
    around = known.filter((moment == before.over("subject_id")) | (moment == after.over("subject_id")))
    found = around.group_by("subject_id").agg(pl.col("numeric_value", "text_value").first(), labels=_VALUE.n_unique())
    stays = records.join(found, on="subject_id", how="left")
    is_unlabelled = pl.col("labels").is_null()  # Their record may still be growing.
    stays = job.keep(stays, is_unlabelled | (pl.col("last") >= now), _ENDED)
    stays = job.keep(stays, is_unlabelled | (pl.col("labels") == 1), "labels that change at the prediction")
    return stays.select("subject_id", "numeric_value", "text_value", time=now, code=pl.lit(LABEL_CODE))
