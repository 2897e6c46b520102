"""What the reader of a format provides.

A reader is a generator `read(paths, job)`. It yields tables of events, of any size that fits in memory and in any
order: the engine brings each patient's events together on disk, and makes the sites.

    subject_id      the source's own id of the person (not of the stay), as text or an integer
    time            a timestamp with no zone. Null means "true at all times", and every prediction sees it: it is for
                    such as GENDER//F. Leave out any other event that has no time, with `job.keep`
    code            text
    numeric_value, text_value, unit     optional
    site            optional: the value of the column `job.site_by`, on any of a patient's events. A patient goes to the
                    site of their earliest event that has one. It is ignored when `job.site_by` is None
    dealt           optional, under `job.deal`: the site from a `RowDealer`, where the id is not the patient's own

Other columns are ignored. The engine counts events with no id or no code as left out. A reader counts whatever else it
drops with `job.keep` or `job.left_out`, and names its codes with `job.describe`. How one patient is read must not
depend on another, except through `job.recipe`. A `TableFile` reads each of its files:

    def read(paths: Sequence[Path], job: Job) -> Iterator[pl.DataFrame]:
        for rows in TableFile(paths[0], job).batches(["person", "taken", "test", "result"], optional=["ward"]):
            events = rows.table.select(
                subject_id=rows.text("person"), time=rows.time("taken"), code="LAB//" + pl.col("test"),
                numeric_value=rows.number("result"), site=rows.text("ward"),
            )
            yield job.keep(events, pl.col("time").is_not_null(), "results with no time")

    SOURCE = Source("A laboratory's export", read, site_columns={"ward": "unit"})

A line in `clinmm.data.importers.FORMATS` then names the module.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import meds
import polars as pl

from clinmm.data.importers.database import Database, Location
from clinmm.data.importers.job import Job
from clinmm.runtime.errors import ClinmmError
from clinmm.study.roster import Origin

ADMISSION = datetime(2000, 1, 1)
"""The nominal start of a stay whose source gives only offsets."""


def count_deaths(events: pl.DataFrame) -> int:
    return events.filter(code=meds.death_code)["subject_id"].n_unique()


@dataclass(frozen=True)
class Source:
    """A format that can be imported: its reader, and what the import engine needs to know about it."""

    title: str
    read: Callable[[Sequence[Path], Job], Iterator[pl.DataFrame]]
    """With `--site-by file` it is called once for each path."""
    read_database: Callable[[Database, Job], Iterator[pl.DataFrame]] | None = field(default=None, kw_only=True)
    site_columns: Mapping[str, Origin] = field(default_factory=dict)
    """What `--site-by` may name, in lower case, and whether such sites are hospitals or units."""
    usual_site_by: str | None = None
    """Without it, `--site-by` and `--deal`, the source is one site."""
    ids_may_be_local: bool = False
    """Whether each site in one source might number its own patients."""
    remark: str = ""
    outcome_name: str = "deaths"
    count_outcomes: Callable[[pl.DataFrame], int] = count_deaths
    """Of the stored events of whole patients. The counts are added up by site, and printed."""
    finish: Callable[[pl.DataFrame, Job], pl.DataFrame] = lambda events, job: events
    """A last change to the events of whole patients, in no order, such as dropping a death that two tables give."""
    conclude: Callable[[Job], None] = lambda job: None
    """Called when all is read. It may still refuse the import."""
    labels: str | None = None
    """The name of the label files that events with the code `store.LABEL_CODE` go to."""

    def events(self, locations: Sequence[Location], job: Job) -> Iterator[pl.DataFrame]:
        """The events of some files and folders, or of one database."""
        first, paths = locations[0], [path for path in locations if isinstance(path, Path)]
        if len(paths) == len(locations):
            return self.read(paths, job)
        if not (self.read_database and isinstance(first, Database)) or len(locations) > 1:
            raise ClinmmError("A database is a whole source. Give it alone, or add --site-by file for a site of each.")
        return self.read_database(first, job)
