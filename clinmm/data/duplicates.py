"""Finding one person under two ids. Privacy is counted by id, so their epsilon would be larger than the stated one."""

import polars as pl

LEAST_VALUES = 20
"""Two patients with so many different measured values, all the same, are one patient."""
RECORDS = pl.Schema({"subject_id": pl.Int64(), "record": pl.UInt64()})


def record_hashes(events: pl.DataFrame) -> pl.DataFrame:
    """Return `subject_id` and a hash of the whole `record`, for each patient whose record is long enough to tell."""
    value = pl.col("numeric_value")
    rows = events.select("subject_id", value, row=pl.struct("time", "code", value).hash())
    found = rows.group_by("subject_id").agg(
        record=pl.col("row").unique().bitwise_xor(), values=value.drop_nulls().n_unique()
    )
    return found.filter(pl.col("values") >= LEAST_VALUES).drop("values")


def duplicate_patients(records: pl.DataFrame) -> pl.DataFrame:
    """Each `subject_id` whose record is that of an earlier one, which is its `first`."""
    earliest = records.with_columns(first=pl.col("subject_id").min().over("record"))
    return earliest.filter(pl.col("subject_id") != pl.col("first")).sort("first", "subject_id").drop("record")
