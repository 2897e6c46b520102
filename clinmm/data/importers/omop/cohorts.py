"""OMOP's table `cohort`, in which ATLAS writes when each person entered and left each cohort."""

from collections.abc import Iterator

import polars as pl

from clinmm.data.importers.export import Export, key, optional, text
from clinmm.data.importers.omop.times import is_open, latest_time


def cohort_events(export: Export, listed: pl.Expr) -> Iterator[pl.DataFrame]:
    """Yield `COHORT//ID` and `COHORT_END//ID`. An entry counts from the end of its day, as every date does."""
    cohort, end = pl.col("cohort_definition_id"), pl.col("cohort_end_date")
    names = export.read_all(
        "cohort_definition", cohort_definition_id=optional(key), cohort_definition_name=optional(text)
    )
    export.job.describe(names.select(code="COHORT//" + cohort, description="cohort_definition_name").drop_nulls())
    dates = {"cohort_start_date": latest_time, "cohort_end_date": optional(latest_time)}
    for rows in export.read("cohort", cohort_definition_id=key, subject_id=key, **dates):
        rows = export.valid_events(
            "cohort", rows.with_columns(time="cohort_start_date", code="COHORT//" + cohort), listed
        )
        yield rows
        yield rows.filter(~is_open(end)).with_columns(time=end, code="COHORT_END//" + cohort)
