"""The Common Longitudinal ICU data Format (CLIF) 2.1."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from clinmm.data.importers.clif import items
from clinmm.data.importers.clif.tables import STAY, TABLES
from clinmm.data.importers.clif.timeline import SITE_COLUMNS, Timeline
from clinmm.data.importers.export import Export
from clinmm.data.importers.job import Job
from clinmm.data.importers.source import Source
from clinmm.data.importers.standard_codes import GLASGOW_TOTAL, with_code_info, with_glasgow_totals


def read(paths: Sequence[Path], job: Job) -> Iterator[pl.DataFrame]:
    export = Export(paths, job, ["clif_patient", "clif_hospitalization", "clif_adt", *TABLES])
    for name in ("clif_patient", "clif_hospitalization"):
        export.require(name, "CLIF")
    export.expect("clif_adt", "clif_vitals", "clif_labs", "clif_respiratory_support", "clif_patient_assessments")
    timeline = Timeline(export)
    yield from timeline.events()
    for name, read_events in TABLES.items():
        for events in read_events(export, name):
            if STAY in events:
                events = events.join(timeline.stays.select(STAY, "subject_id", "discharge"), on=STAY, how="left")
            if "time" not in events:
                events = events.rename({"discharge": "time"})
            yield with_code_info(export.valid_events(name, events, timeline.listed), job, items.info_of)


def _finish(events: pl.DataFrame, job: Job) -> pl.DataFrame:
    """Add the Glasgow coma score where only its parts were recorded."""
    parts = events.filter(pl.col("code").is_in(items.GLASGOW_PARTS))
    totals = events.filter(code=items.GLASGOW_RECORDED).drop_nulls("numeric_value")
    summed = with_glasgow_totals(parts.join(totals, on=["subject_id", "time"], how="anti"), job, items.GLASGOW_PARTS)
    return pl.concat([events, summed.filter(code=GLASGOW_TOTAL)])


SOURCE = Source("CLIF", read, site_columns=SITE_COLUMNS, finish=_finish)
