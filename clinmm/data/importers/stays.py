"""Admissions, discharges and deaths, put in an order from which a cohort can tell who died in hospital."""

from collections.abc import Sequence
from datetime import time, timedelta

import meds
import polars as pl

from clinmm.data.importers.job import Job
from clinmm.data.windows import join_next

DAY = timedelta(days=1)
REST_OF_DAY = DAY - timedelta(seconds=1)
STAYS = pl.Schema(
    {
        "subject_id": pl.String(),
        "start": pl.Datetime("us"),
        "end": pl.Datetime("us"),
        "died": pl.Boolean(),
        "site": pl.String(),
    }
)
"""`end` is null while the stay goes on, and `died` where the source does not say."""
DEATHS = pl.Schema({"subject_id": pl.String(), "since": pl.Datetime("us"), "time": pl.Datetime("us")})
"""The earliest and the latest time that the record allows. They differ if it is a date."""

_start, _end = pl.col("start"), pl.col("end")


def end_of_day(times: pl.Expr) -> pl.Expr:
    """The times with midnight moved to the end of its day, since exports write a date alone as midnight."""
    return pl.when(times.dt.time() == time()).then(times + REST_OF_DAY).otherwise(times)


def merged(stays: pl.DataFrame, job: Job, kind: str, *, touching: bool = False, by: Sequence[str] = ()) -> pl.DataFrame:
    """The stays in order, with those that overlap and agree in `by` merged, so that no discharge ends one early."""
    group = ["subject_id", *by]
    stays = job.keep(stays, _start.is_not_null(), f"{kind} with no start")
    stays = stays.with_columns(
        start=pl.when(_end.is_between(_start - REST_OF_DAY, _start)).then(_end).otherwise(_start),
        end=pl.when(_end < _start - REST_OF_DAY).then(_start).otherwise(_end),
    ).sort(*group, "start", "end", "site", nulls_last=True)
    reached = _end.fill_null(_start).cum_max().shift().over(group)
    goes_on = (_start <= reached if touching else _start < reached) | (_start == _start.shift().over(group))
    numbered = stays.with_columns(stay=(~goes_on.fill_null(False)).cum_sum())
    whole = numbered.group_by("stay", maintain_order=True).agg(
        pl.col(*group, "start").first(),
        end=pl.when(~_end.has_nulls()).then(_end.max()),
        died=pl.col("died").max(),
        site=pl.col("site").drop_nulls().first(),
    )
    job.left_out[f"{kind} that overlap another, and were joined to it"] += len(stays) - len(whole)
    return whole.select(*STAYS, *by)


def stay_events(hospital: pl.DataFrame, icu: pl.DataFrame, deaths: pl.DataFrame) -> pl.DataFrame:
    """The admissions, discharges and deaths of `merged` stays and of `DEATHS`."""
    hospital, deaths = _with_deaths(_from_first_unit(hospital, icu), deaths)
    # Unless a discharge says otherwise, a study takes a death that is dated that day to be in the stay.
    left_alive = ~pl.col("died") & (_end.dt.date() == pl.col("time").dt.date())
    suffix = pl.when(left_alive).then(pl.lit("//ALIVE")).otherwise(pl.lit(""))
    parts = start_and_end_events(hospital.join(deaths, on="subject_id", how="left"), "HOSPITAL", suffix)
    parts += [*start_and_end_events(icu, "ICU"), deaths.with_columns(code=pl.lit(meds.death_code))]
    return pl.concat(parts, how="diagonal")


def start_and_end_events(stays: pl.DataFrame, place: str, suffix: pl.Expr | str = "") -> list[pl.DataFrame]:
    """The stays' admissions, which name the site, and their discharges, whose codes end with `suffix`."""
    return [
        stays.select("subject_id", "site", time=_start, code=pl.lit(f"{place}_ADMISSION")),
        stays.drop_nulls("end").select("subject_id", time=_end, code=pl.lit(f"{place}_DISCHARGE") + suffix),
    ]


def at_discharge(events: pl.DataFrame, hospital: pl.DataFrame, which: pl.Expr) -> pl.DataFrame:
    """Move these events, if they fall in a `merged` stay or on the day before it, to its discharge."""
    moving = events.filter(which.fill_null(False))
    if moving.is_empty():
        return events
    stays = hospital.join(moving, on="subject_id", how="semi").select("subject_id", "start", "end")
    moving = join_next(moving.sort("time"), "time", stays.drop_nulls("end").sort("end"), "end")
    moving = moving.with_columns(time=pl.when(pl.col("time") > _start - DAY).then(_end).otherwise("time"))
    return pl.concat([events.filter(~which.fill_null(False)), moving.drop("start", "end")])


def _from_first_unit(hospital: pl.DataFrame, icu: pl.DataFrame) -> pl.DataFrame:
    """The stays, each starting no later than that day's admission to intensive care. A start may be only a date."""
    free = pl.max_horizontal(_start - REST_OF_DAY, _end.fill_null(_start).shift().over("subject_id"))
    stays = hospital.with_columns(free=free).sort("free")
    units = icu.select("subject_id", unit=_start).sort("unit")
    stays = join_next(stays, "free", units, "unit")
    return stays.with_columns(start=pl.min_horizontal("start", "unit")).select(STAYS.names())


def _with_deaths(hospital: pl.DataFrame, deaths: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The stays and the deaths, adjusted so that a death in hospital is never after its discharge."""
    death, since = pl.col("time"), pl.col("since")
    deaths = deaths.sort(death - since, "time").unique("subject_id", keep="first")
    stays = hospital.join(deaths, on="subject_id", how="left")
    that_day = _end.is_between(since, death) & (death - since < 2 * DAY) & (_end == _end.max().over("subject_id"))
    died = pl.col("died").fill_null(that_day).fill_null(False) & _end.is_not_null()
    just_after = (since == death) & death.is_between(_end, _end + DAY)
    stays = stays.with_columns(in_stay=died, end=pl.when(died & just_after).then(death).otherwise(_end))
    in_hospital = stays.filter("in_stay").select("subject_id", time=_end)
    deaths = pl.concat([deaths.select("subject_id", "time"), in_hospital]).group_by("subject_id").min()
    return stays.select(STAYS.names()), deaths
