"""OMOP's observation periods: the spans in which the lack of a record means that nothing happened."""

from datetime import date, timedelta

import polars as pl

from clinmm.data.importers.export import Export, key, time
from clinmm.data.importers.omop.times import latest_time
from clinmm.data.importers.stays import STAYS, merged
from clinmm.data.store import conform

_SECOND = timedelta(seconds=1)


def period_events(export: Export, listed: pl.Expr) -> pl.DataFrame:
    """The start and the end of each period. Those that touch are merged, since follow-up stops at an end."""
    table, start, end = "observation_period", "observation_period_start_date", "observation_period_end_date"
    periods = export.read_all(table, person_id=key, **{start: time, end: latest_time})
    # These dates stand for "still observed", and do not say how long anyone was followed.
    is_open = (pl.col(end).dt.date() == date(2099, 12, 31)) | (pl.col(end).dt.year() >= 2999)
    periods = periods.select(subject_id="person_id", start=start, end=pl.when(~is_open).then(pl.col(end) + _SECOND))
    periods = export.job.keep(periods, listed, f"rows of {table} of an unlisted patient")
    periods = merged(conform(periods, STAYS), export.job, "observation periods", touching=True)
    starts = periods.select("subject_id", time="start", code=pl.lit("OBSERVATION_PERIOD_START"))
    ends = periods.select("subject_id", time=pl.col("end") - _SECOND, code=pl.lit("OBSERVATION_PERIOD_END"))
    return pl.concat([starts, ends.drop_nulls("time")])
