"""The eICU Collaborative Research Database 2.0."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from clinmm.data.importers.crosswalk import APACHE_LABS
from clinmm.data.importers.eicu import items
from clinmm.data.importers.eicu.tables import STAY, TABLES, by_column
from clinmm.data.importers.eicu.timeline import BETWEEN_STAYS, OF_HOSPITALS, minutes, stay_events, unit_stays
from clinmm.data.importers.export import Export
from clinmm.data.importers.job import Job
from clinmm.data.importers.source import Source
from clinmm.data.importers.standard_codes import CodeInfo, with_code_info, with_glasgow_totals


def read(paths: Sequence[Path], job: Job) -> Iterator[pl.DataFrame]:
    export = Export(paths, job, ["patient", "hospital", *TABLES])
    export.require("patient", "eICU")
    export.expect("diagnosis", "lab", "vitalperiodic", "nursecharting")
    stays = unit_stays(export)
    yield from stay_events(stays)
    starts, info_of = stays.select(STAY, "subject_id", "start"), _info_of(export)

    def with_times(table: str, events: pl.DataFrame) -> pl.DataFrame:
        events = events.join(starts, on=STAY, how="left")
        events = events.with_columns(time=pl.col("start") + minutes(pl.col("offset")))
        return with_code_info(export.valid_events(table, events, pl.col("subject_id").is_not_null()), job, info_of)

    for offset, columns in ((0, ["admissionheight", "admissionweight"]), ("unitdischargeoffset", ["dischargeweight"])):
        for events in by_column(stays.with_columns(offset=offset), "patient", columns):
            yield with_times("patient", events)
    for table, read_events in TABLES.items():
        for events in read_events(export, table) if table in export else ():
            yield with_times(table, events)


def _info_of(export: Export) -> Callable[[str], CodeInfo]:
    """A function from a code to its standard code and unit.

    APACHE's worst values would pass for the day's last readings, so they get standard codes only if a table is absent.
    """
    worst: dict[str, CodeInfo] = {}
    recipe, part = export.job.recipe, export.job.part
    for table, known in (("vitalperiodic", items.APACHE_VITALS), ("lab", APACHE_LABS)):
        name = f"{part}/{table}" if part else table
        if not recipe.path and table not in export and "apacheapsvar" in export:
            recipe.stand_ins.append(name)
        stands_in = name in recipe.stand_ins
        worst |= {
            f"EICU//apacheapsvar//{item}": of if stands_in else CodeInfo(unit=of.unit) for item, of in known.items()
        }
        if stands_in:
            remedy = " Now that the export has that table, --new-recipe ends this." * (table in export)
            export.job.remarks.append(f"APACHE's worst values stand in for {table}, at hour 24.{remedy}")
    return lambda code: worst.get(code) or items.info_of(code)


SOURCE = Source(
    "eICU Collaborative Research Database",
    read,
    site_columns={
        **dict.fromkeys((*OF_HOSPITALS, "hospital", "hospitalid"), "hospital"),
        **dict.fromkeys(("unittype", "wardid"), "unit"),
    },
    remark=f"eICU has no dates. A person's hospital stays are put {BETWEEN_STAYS.days} days apart, from 2000 on.",
    finish=partial(with_glasgow_totals, parts=items.GLASGOW_PARTS),
)
