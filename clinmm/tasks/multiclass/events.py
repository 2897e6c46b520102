"""Labels that are one of a study's names: the class of a stay, and the actions of its plan."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from clinmm.data.codes import matches
from clinmm.study.table import duration
from clinmm.tasks.multiclass.config import Interventions, class_key


def one_of(names: Sequence[str], *texts: pl.Expr) -> pl.Expr:
    """The first of the texts that is one of the names, as an Enum."""
    known, kind = {class_key(name): name for name in names}, pl.Enum(names)
    return pl.coalesce(
        text.cast(pl.String).str.strip_chars().str.to_lowercase().replace_strict(known, default=None, return_dtype=kind)
        for text in texts
    )


def named_events(events: pl.DataFrame, code: str, names: Sequence[str]) -> pl.DataFrame:
    """Return `subject_id`, `time` and `name` of each event CODE//NAME, or CODE with the name as its value."""
    nested = pl.col("code").str.strip_prefix(f"{code}//")
    number = pl.col("numeric_value").cast(pl.String).str.strip_suffix(".0")
    name = one_of(names, nested, nested.str.split("//").list.first(), pl.col("text_value"), number)
    return events.filter(matches([code])).select("subject_id", "time", name=name).drop_nulls()


def unnamed_events(events: pl.DataFrame, code: str, names: Sequence[str]) -> dict[str, int]:
    """Count the events of this code that are none of the names, by how they are spelled."""
    rows = events.filter(matches([code])).with_columns(subject_id=pl.int_range(pl.len()))
    rows = rows.join(named_events(rows, code, names), "subject_id", "anti")
    value = pl.coalesce(pl.col("text_value").str.head(40), pl.col("numeric_value").cast(pl.String))
    text = pl.concat_str("code", pl.when(code=code).then(value), separator=" ", ignore_nulls=True)
    return dict(rows.group_by(text).len().iter_rows())


def with_plans(stays: pl.DataFrame, events: pl.DataFrame, rules: Interventions) -> pl.DataFrame:
    """Add `plan`: the numbers, from 1, of the actions that follow each prediction, and then zeros.

    An action counts once. Those at one moment are in the study's order.
    """
    actions = named_events(events, rules.code, rules.actions)
    now = pl.col("prediction_time")
    followed = (
        stays.select("subject_id", now)
        .with_row_index("stay")
        .join_where(
            actions.rename({"subject_id": "patient"}),
            pl.col("subject_id") == pl.col("patient"),
            pl.col("time") > now,
            pl.col("time") <= now + duration(rules.within),
        )
        .sort("stay", "time", "name")
        .unique(["stay", "name"], keep="first", maintain_order=True)
        .with_columns(place=pl.int_range(pl.len()).over("stay"))
        .filter(pl.col("place") < rules.length)
    )
    plans = np.zeros((len(stays), rules.length), np.int64)
    plans[followed["stay"], followed["place"]] = followed["name"].to_physical().cast(pl.Int64) + 1
    return stays.with_columns(plan=pl.Series(plans, dtype=pl.Array(pl.Int64, rules.length)))
