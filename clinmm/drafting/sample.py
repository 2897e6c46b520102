"""What some patients of each site had on record when a prediction was due."""

from collections.abc import Sequence
from dataclasses import dataclass

import meds
import polars as pl

from clinmm.data.stays import Stays
from clinmm.data.store import CODES, SiteFolder, read_parquet
from clinmm.study.features import HOURS_IN
from clinmm.study.schema import Study
from clinmm.study.task import Task

MOST_PATIENTS = 20_000
_LEAST_AT_A_SITE = 200


@dataclass(frozen=True)
class Sample:
    stays: pl.DataFrame
    """One for each patient: `stay`, `site`, `label`."""
    facts: pl.DataFrame
    """For each `stay`, `code` and `unit`: the latest `value`, whether it `has_changed`, and how many hours before the
    prediction it was `first` and `last` recorded (null if it has no time). The value of a birth is the age in years.
    """
    codes: pl.DataFrame
    """As `store.CODES`."""


def take_sample(sites: Sequence[SiteFolder], task: Task) -> Sample:
    stays, facts, taken = [], [], 0
    for site in sites:
        finder, room = Stays(site, Study(name="draft", task=task)), max(MOST_PATIENTS // len(sites), _LEAST_AT_A_SITE)
        for events in site.shards():
            found = finder.of(events).filter(pl.col("excluded").is_null(), pl.col("label").is_not_null())
            found = found.sample(fraction=1, shuffle=True, seed=0).unique(
                "subject_id", keep="first", maintain_order=True
            )
            found = found.head(room).with_row_index("stay", taken)
            stays.append(found.select("stay", label=finder.target.contrast(), site=pl.lit(site.name)))
            facts.append(_facts(events, found))
            taken, room = taken + len(found), room - len(found)
            if not room:
                break
    paths = [path for site in sites if (path := site.path / meds.code_metadata_filepath).exists()]
    codes = pl.concat([CODES.to_frame(), *(read_parquet(path, CODES, ["code"], "a list of codes") for path in paths)])
    nothing = pl.DataFrame()
    return Sample(pl.concat(stays or [nothing]), pl.concat(facts or [nothing]), codes.unique("code", keep="first"))


def _facts(events: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    time, value = pl.col("time"), pl.col("value")
    known = (time <= pl.col("prediction_time")) & (time >= pl.col("since") if "since" in stays else True)
    rows = events.drop("text_value").join(stays, on="subject_id").filter(known.fill_null(True))
    hours = (pl.col("prediction_time") - time).dt.total_seconds() / 3600
    number = pl.when(code=meds.birth_code).then(hours / HOURS_IN["a"]).otherwise(pl.col("numeric_value"))
    rows = rows.with_columns(hours=hours, value=pl.when(number.is_finite()).then(number)).sort("time", "value")
    return rows.group_by("stay", "code", "unit").agg(
        value.drop_nulls().last(),
        has_changed=value.min().ne_missing(value.max()),
        first=pl.col("hours").max(),
        last=pl.col("hours").min(),
    )
