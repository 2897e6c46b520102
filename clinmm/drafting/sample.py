"""A sample of each site's patients, with what was on record at their prediction time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import meds
import polars as pl

from clinmm.data.mapping.mapper import read_codes
from clinmm.data.stays import Stays
from clinmm.data.store import SiteFolder
from clinmm.data.table_rows import COLUMN, IS_ROW, with_rows
from clinmm.study.features import HOURS_IN
from clinmm.study.schema import Study
from clinmm.study.task import TaskConfig

MOST_PATIENTS = 20_000
LEAST_PATIENTS = 5
"""A category that fewer patients have is never written into a study."""
_LEAST_AT_A_SITE = 200


@dataclass(frozen=True)
class Sample:
    """The data that a study is drafted from. A "fact" is the summary of one code in one stay."""

    stays: pl.DataFrame
    """One for each patient: `stay`, `site` and `label`. In a table of visits, how many hours before the prediction
    the patient's `first_row` and `previous_row` were.
    """
    facts: pl.DataFrame
    """For each `stay`, `code` and `unit`: the latest `value`, whether it `has_changed`, and how many hours before the
    prediction it was `first` and `last` recorded (null if it has no time). The value of a birth is the age in years.
    Also the code's `column`, whether it `is_cell` of a table of visits, and whether it `is_current`.
    """
    codes: pl.DataFrame
    """As `store.CODES`."""
    columns: set[str]
    """Those of a table of visits, with any that are filled only after the prediction."""
    units: pl.DataFrame
    """The `count` of the values of each `site`, `code` and `unit`, whenever they were recorded."""
    labels: list[pl.DataFrame]
    """For each site, the `subject_id` and `label` of all its labelled stays."""
    is_quantity: bool
    """Whether a label only says on which side of a number's centre a stay is."""

    def min_patients(self, share: float = 0) -> int:
        """The number of patients that is this share of the sample, and at least enough to reveal no one's value."""
        return max(1, min(LEAST_PATIENTS, len(self.stays) // 4), math.ceil(share * len(self.stays)))


def take_sample(sites: Sequence[SiteFolder], task: TaskConfig) -> Sample:
    """Sample up to about `MOST_PATIENTS` patients evenly from the sites, with one labelled stay of each."""
    stays, facts, units, labels, columns, taken = [], [], [], [], set[str](), 0
    for site in sites:
        finder, room = Stays(site, Study(name="draft", task=task)), max(MOST_PATIENTS // len(sites), _LEAST_AT_A_SITE)
        own = []
        for events in site.shards():
            found = finder.of(events).filter(pl.col("excluded").is_null(), pl.col("label").is_not_null())
            found = found.with_columns(label=finder.target.contrast())
            own.append(found.select("subject_id", "label"))
            if not room:
                continue
            found = found.sample(fraction=1, shuffle=True, seed=0)
            found = found.unique("subject_id", keep="first", maintain_order=True).head(room)
            found = found.with_row_index("stay", taken)
            known = _known(with_rows(events), found)
            stays.append(_with_row_times(found.select("stay", "label", site=pl.lit(site.name)), known))
            facts.append(_facts(known))
            measured = events.drop_nulls(["numeric_value", "unit"])
            units.append(measured.group_by("code", "unit").len("count").with_columns(site=pl.lit(site.name)))
            taken, room = taken + len(found), room - len(found)
            if events.select(IS_ROW.any()).item():
                columns.update(events.filter(~IS_ROW).select("code").unique().select(COLUMN).to_series().drop_nulls())
        labels += [pl.concat(own)] if own else []
    codes = pl.concat(read_codes(site.path) for site in sites).unique("code", keep="first")
    everyone, all_facts, all_units = (pl.concat(parts or [pl.DataFrame()]) for parts in (stays, facts, units))
    return Sample(everyone, all_facts, codes, columns, all_units, labels, finder.target.is_number)


def _known(events: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Each stay's events up to its prediction, and how many `hours` before it they were."""
    time, now = pl.col("time"), pl.col("prediction_time")
    is_known = (time <= now) & (time >= pl.col("since") if "since" in stays else True)
    rows = events.drop_nulls("code").join(stays, on="subject_id").filter(is_known.fill_null(True))
    return rows.with_columns(hours=(now - time).dt.total_seconds() / 3600)


def _with_row_times(stays: pl.DataFrame, known: pl.DataFrame) -> pl.DataFrame:
    earlier, hours = known.filter(IS_ROW, pl.col("hours") > 0).group_by("stay"), pl.col("hours")
    return stays.join(earlier.agg(first_row=hours.max(), previous_row=hours.min()), on="stay", how="left")


def _facts(known: pl.DataFrame) -> pl.DataFrame:
    value, hours = pl.col("value"), pl.col("hours")
    number = pl.when(code=meds.birth_code).then(hours / HOURS_IN["a"]).otherwise(pl.col("numeric_value"))
    is_current = pl.col("expires") > pl.col("prediction_time").dt.epoch("us")
    rows = known.filter(~IS_ROW).with_columns(value=pl.when(number.is_finite()).then(number), is_current=is_current)
    facts = rows.sort("time", "value").group_by("stay", "code", "unit")
    return facts.agg(
        value.drop_nulls().last(),
        pl.col("is_cell", "is_current").any(),
        has_changed=value.min().ne_missing(value.max()),
        first=hours.max(),
        last=hours.min(),
    ).with_columns(column=COLUMN)
