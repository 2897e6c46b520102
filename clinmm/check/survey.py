"""Counting patients, events and repeated events while a site is read."""

from collections import Counter
from pathlib import Path

import polars as pl

from clinmm.data.mapping.mapper import Mapper
from clinmm.study.schema import Study


class Survey(Mapper):
    """A mapper that also notes what only a check needs."""

    keeps_all_values = True

    def __init__(self, site: Path, study: Study) -> None:
        super().__init__(site, study)
        self.patients = self.events = 0
        self.repeated: Counter[str] = Counter()

    def apply(self, events: pl.DataFrame, *, count: bool = True) -> pl.DataFrame:
        if count:
            self.patients += events["subject_id"].n_unique()
            self.events += len(events)
            rows = events.select("code", is_first=pl.struct(pl.all()).hash().is_first_distinct())
            self.repeated.update(dict(rows.filter(~pl.col("is_first"))["code"].value_counts().iter_rows()))
        return super().apply(events, count=count)
