"""Which events are the cells of a table of visits, and when a later row of the same patient replaces them."""

import numpy as np
import polars as pl

from clinmm.study.spellings import is_lifelong, is_sex

NEVER = np.iinfo(np.int64).max
COLUMN = pl.col("code").str.split("//").list.first()
_HAS_VALUE = pl.col("numeric_value").is_not_null() | pl.col("text_value").is_not_null()
IS_ROW = pl.col("code").is_in(["VISIT", "visit"]) & ~_HAS_VALUE
"""The event of each row. It comes in lower case if the study reads a column of that name."""


def with_rows(events: pl.DataFrame) -> pl.DataFrame:
    """Add `is_cell`, and when each event `expires`, in microseconds.

    A cell holds until its patient's next row, even if that leaves the column blank. One of a lifelong column, such as
    sex, holds until the next row that fills it.
    """
    rows = events.filter(IS_ROW).select("subject_id", "time").drop_nulls()
    if rows.is_empty():
        return events.with_columns(is_cell=False, expires=pl.lit(NEVER, pl.Int64))
    columns = events.select("code").unique().with_columns(column=COLUMN)
    facts = {name: "sex" if is_sex(name) else name for name in columns["column"].drop_nulls() if is_lifelong(name)}
    lifelong = {code: facts[name] for code, name in columns.iter_rows() if name in facts}
    events = events.with_columns(fact=pl.col("code").replace_strict(lifelong, default="", return_dtype=pl.String))
    keys = ["subject_id", "fact", "time"]
    filled = events.filter(pl.col("fact") != "", _HAS_VALUE).join(rows, ["subject_id", "time"], "semi")
    times = pl.concat([rows.with_columns(fact=pl.lit("")).select(keys), filled.select(keys)]).unique().sort(keys)
    following = pl.col("time").dt.epoch("us").shift(-1, fill_value=NEVER).over("subject_id", "fact")
    events = events.join(times.with_columns(expires=following), keys, "left", maintain_order="left")
    is_cell = pl.col("expires").is_not_null() & _HAS_VALUE
    return events.drop("fact").with_columns(is_cell=is_cell, expires=pl.when(is_cell).then("expires").otherwise(NEVER))
