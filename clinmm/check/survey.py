"""Looking for repeated events and unknown classes while a site is read."""

from collections import Counter
from pathlib import Path

import polars as pl

from clinmm.data.classes import named_events
from clinmm.data.codes import matches
from clinmm.data.mapping.mapper import Mapper
from clinmm.study.schema import Study


class Survey(Mapper):
    """A mapper that also notes what only a check needs."""

    keeps_all_values = True

    def __init__(self, site: Path, study: Study) -> None:
        super().__init__(site, study)
        self.patients = self.events = 0
        self.repeated: Counter[str] = Counter()
        self.unnamed: Counter[str] = Counter()
        """Events of the task's outcome or plan that are none of its classes or actions."""

    def apply(self, events: pl.DataFrame, *, count: bool = True) -> pl.DataFrame:
        mapped = super().apply(events, count=count)
        if count:
            self._note(events)
            self.unnamed.update(_unnamed(mapped, self.router.study))
        return mapped

    def _note(self, events: pl.DataFrame) -> None:
        self.patients += events["subject_id"].n_unique()
        self.events += len(events)
        rows = events.select("code", is_first=pl.struct(pl.all()).hash().is_first_distinct())
        self.repeated.update(dict(rows.filter(~pl.col("is_first"))["code"].value_counts().iter_rows()))


def _unnamed(events: pl.DataFrame, study: Study) -> dict[str, int]:
    task, found = study.task, dict[str, int]()
    lists = [(task.outcome, task.classes), *([(task.plan.code, task.plan.actions)] if task.plan else [])]
    for code, names in lists:
        if code and names:
            rows = events.filter(matches([code])).with_columns(subject_id=pl.int_range(pl.len()))
            rows = rows.join(named_events(rows, code, names), "subject_id", "anti")
            value = pl.coalesce(pl.col("text_value").str.head(40), pl.col("numeric_value").cast(pl.String))
            text = pl.concat_str("code", pl.when(code=code).then(value), separator=" ", ignore_nulls=True)
            found |= dict(rows.group_by(text).len().iter_rows())
    return found
