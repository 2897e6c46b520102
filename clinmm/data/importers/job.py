"""The options of one import, and its record of what was left out."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from clinmm.data.importers.options import DateOrder, DecimalMark
from clinmm.data.importers.recipe import Recipe
from clinmm.data.store import CODES, conform

DATABASE_OPTIONS = ("cdm_schema", "vocabulary_schema", "cohort_schema", "cohort_table")
OPTIONS = (*DATABASE_OPTIONS, "site_by", "deal", "pool_below", "ids", "dates", "time_zone", "decimal", "encoding")
"""The fields of a job that the user sets."""


@dataclass
class Job:
    """One import: the user's options, and the counts, remarks and descriptions that its reader collects."""

    site_by: str | None = None
    """A reader sees one of its `Source.site_columns` here, or None: the engine itself deals with `file`."""
    deal: int | None = None
    ids: Literal["shared", "per-site"] | None = None
    """Whether an id means the same patient at every site."""
    dates: DateOrder | None = None
    time_zone: str | None = None
    """The zone of times that name none. Times that name one are moved to it, or to UTC."""
    decimal: DecimalMark | None = None
    encoding: str | None = None
    """That of CSV files, if it is not UTF-8."""
    pool_below: int | None = field(default=None, kw_only=True)
    """Sites of fewer patients are joined into pools of at least so many."""
    cdm_schema: str | None = field(default=None, kw_only=True)
    """Where a database has its tables, and by default its vocabulary and its cohorts too."""
    vocabulary_schema: str | None = field(default=None, kw_only=True)
    cohort_schema: str | None = field(default=None, kw_only=True)
    cohort_table: str | None = field(default=None, kw_only=True)

    recipe: Recipe = field(default_factory=Recipe)
    """A reader that chooses anything by looking at several patients records it here, and follows what is here."""
    part: str = ""
    """With `--site-by file`, the name of the source that is being read."""
    left_out: Counter[str] = field(default_factory=Counter)
    """Rows read but not stored. A key completes "Left out: 12 ...", such as "rows of labevents with no time"."""
    remarks: list[str] = field(default_factory=list)
    """Sentences for the user, about what the reader decided."""
    rows_apart: bool = False
    """A patient's rows have no known order, so a prediction for one may see no other."""
    patient_ids: str = ""
    """Where the ids came from, if not from the format's own list of persons."""
    former_ids: dict[str, str] = field(default_factory=dict)
    """The present id of each patient whose record the source has merged into another."""
    descriptions: list[pl.DataFrame] = field(default_factory=list)
    zone_examples: dict[bool, str] = field(default_factory=dict)
    """Where a time of day was first seen with a zone (True), and without."""

    def keep(self, rows: pl.DataFrame, wanted: pl.Expr | pl.Series, otherwise: str) -> pl.DataFrame:
        """Return the rows where `wanted` is true, and count the others in `left_out` under the reason `otherwise`."""
        kept = rows.filter(wanted)
        self.left_out[otherwise] += len(rows) - len(kept)
        return kept

    def describe(self, codes: pl.DataFrame) -> None:
        """Record the `description` or `parent_codes` (a list) of each `code`. The first that is not null counts.

        Rows may repeat, and may name codes that no event has.
        """
        self.descriptions.append(conform(codes, CODES).unique(maintain_order=True))
        if len(self.descriptions) > 50:
            self.descriptions[:] = [self.codes()]

    def codes(self) -> pl.DataFrame:
        """The descriptions recorded so far, with one row for each code."""
        table = pl.concat([CODES.to_frame(), *self.descriptions])
        return table.group_by("code").agg(pl.all().drop_nulls().first())
