"""A patient's codes, visit by visit: what was known at the end of each, and what the next one brought."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import meds
import numpy as np
import polars as pl
from numpy.typing import NDArray

from clinmm.data.codes import VISIT, Patterns, matches
from clinmm.data.deaths import with_deaths_in_their_stays
from clinmm.data.windows import TIME
from clinmm.study.schema import Study
from clinmm.study.table import duration
from clinmm.study.vocabulary import MOST_EARLIER, MOST_NEXT
from clinmm.tasks.next_visit.config import Config

Numbers = NDArray[np.int64]
_LATEST_CODING = timedelta(days=30)
_STARTS = (VISIT, "HOSPITAL_ADMISSION", "EMERGENCY_ADMISSION", "ICU_ADMISSION")


def find_visits(events: pl.DataFrame, study: Study) -> pl.DataFrame:
    """One row per index event, with the columns of `find_stays`. Codes are their numbers, and 0 fills up.

    `label` has the next visit's codes, negative where the patient never had them. `earlier` has the distinct codes so
    far, the most often recorded first and of those the latest. `visits` has the codes of the latest visits, in order.
    `late` is how long after the visit's end its last code came, where that was after the prediction.
    """
    task, now = study.task, pl.col("prediction_time")
    assert isinstance(task, Config)
    assert task.index
    ends = events.drop_nulls("time").filter(matches(task.index_codes))
    stays = ends.select("subject_id", prediction_time=pl.col("time") + duration(task.visits.coded_within))
    stays = stays.unique().sort("subject_id", now).with_row_index("stay")
    records = _records(events, task.visits.vocabulary.patterns)
    coded = _by_stay(records, stays)
    kept, visit = np.unique(coded["stay"].to_numpy(), return_inverse=True)
    shape = study.model.steps, task.visits.codes_per_visit
    columns = _histories(stays["subject_id"].to_numpy()[kept], visit, coded["number"].to_numpy(), shape)
    found = pl.DataFrame({"stay": kept, **columns}).with_columns(label=pl.when("returns").then("label"))
    fates = events.drop_nulls("time").filter(matches([meds.death_code, "HOSPITAL_DISCHARGE", "ICU_DISCHARGE"]))
    deaths = with_deaths_in_their_stays(fates).filter(matches([meds.death_code]))
    deaths = deaths.group_by("subject_id").agg(death=pl.col("time").min())
    late = _late(records, events, stays, task.index_codes, duration(task.visits.coded_within))
    excluded = (
        pl.when(pl.col("earlier").is_null())
        .then(pl.lit("have none of the task's codes"))
        .when(pl.col("death") <= now)
        .then(pl.lit("had died by the prediction time"))
    )
    stays = stays.join(found, on="stay", how="left").join(late, on="stay", how="left")
    stays = stays.join(deaths, on="subject_id", how="left").sort("stay")
    start = (now - duration(task.observe)).alias("index_time")
    return stays.select("subject_id", start, now, excluded.alias("excluded"), "label", "earlier", "visits", "late")


def _records(events: pl.DataFrame, patterns: Sequence[str]) -> pl.DataFrame:
    """The `number` of each event of the vocabulary, in order of patient and time."""
    numbers = Patterns((pattern, number) for number, pattern in enumerate(patterns, 1))
    known = [(code, found[0]) for code in events["code"].drop_nulls().unique() if (found := numbers.find(code))]
    table = pl.DataFrame(known, {"code": pl.String, "number": pl.Int64}, orient="row")
    return events.join(table, on="code").select("subject_id", "number", TIME).sort("subject_id", "time")


def _late(
    records: pl.DataFrame, events: pl.DataFrame, stays: pl.DataFrame, index: list[str], wait: timedelta
) -> pl.DataFrame:
    """A code is the visit's before it if no other visit has begun, and the next one's end is further away."""
    moment, since = pl.col("time"), pl.duration(microseconds=pl.col("time") - pl.col("end"))
    ends = stays.select("subject_id", "stay", end=(pl.col("prediction_time") - wait).dt.epoch("us"))
    ends = ends.with_columns(next_end=pl.col("end").shift(-1).over("subject_id"))
    admissions = (code.replace("_DISCHARGE", "_ADMISSION") for code in index)
    starts = events.drop_nulls("time").filter(matches([*_STARTS, *admissions]))
    starts = starts.filter(~matches(index)).select("subject_id", start=TIME).sort("start")
    rows = records.drop("number").unique(maintain_order=True)
    for bounds, name in ((ends, "end"), (starts, "start")):
        rows = rows.join_asof(bounds, left_on="time", right_on=name, by="subject_id", check_sortedness=False)
    is_between_visits = (pl.col("start") <= pl.col("end")).fill_null(True)
    is_nearer = (moment - pl.col("end") < pl.col("next_end") - moment).fill_null(True)
    rows = rows.filter(since > wait, since <= _LATEST_CODING, is_between_visits, is_nearer)
    return rows.group_by("stay").agg(late=since.max())


def _by_stay(rows: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Each record under the first `stay` whose prediction can see it."""
    ends = stays.select("subject_id", "stay", time=pl.col("prediction_time").dt.epoch("us"))
    rows = rows.join_asof(ends, on="time", by="subject_id", strategy="forward", check_sortedness=False)
    return rows.drop_nulls("stay").unique(["stay", "number"]).sort("subject_id", "number", "stay")


def _histories(patients: Numbers, visit: Numbers, code: Numbers, shape: tuple[int, int]) -> dict[str, NDArray[Any]]:
    """`patients` has each visit's. `visit` and `code` have a row for each record, by patient, code and visit."""
    size, rows, (steps, slots) = len(patients), np.arange(len(visit)), shape
    first, end = np.searchsorted(patients, patients, "left"), np.searchsorted(patients, patients, "right")
    is_new = (rows == 0) | (code != np.roll(code, 1)) | (first[visit] != np.roll(first[visit], 1))
    times = rows - np.maximum.accumulate(rows * is_new) + 1
    # A record is its code's latest until the code is recorded again, or the patient's visits end.
    lasts = np.where(np.roll(is_new, -1), end[visit], np.roll(visit, -1)) - visit
    record = np.repeat(rows, lasts)
    at = visit[record] + np.arange(len(record)) - np.repeat(lasts.cumsum() - lasts, lasts)
    order = np.lexsort((code[record], -visit[record], -times[record], at))
    earlier = _packed(at[order], code[record][order], size, MOST_EARLIER)

    order = np.lexsort((code, visit))
    signed = _packed(visit[order], np.where(is_new, -code, code)[order], size, MOST_NEXT)
    seen = np.arange(size)[:, None] + np.arange(1 - steps, 1)
    visits = np.abs(signed[:, :slots])[seen.clip(min=0)] * (seen >= first[:, None])[..., None]
    return {
        "returns": np.arange(size) + 1 < end,
        "label": np.roll(signed, -1, 0),
        "earlier": earlier,
        "visits": visits.reshape(size, steps * slots),
    }


def _packed(row: Numbers, values: Numbers, rows: int, width: int) -> NDArray[np.int16]:
    """[rows, width]: the first values of each row. `row` is in order."""
    table, place = np.zeros((rows, width), np.int16), np.arange(len(row)) - np.searchsorted(row, row)
    fits = place < width
    table[row[fits], place[fits]] = values[fits]
    return table
