"""Assigning each patient of an import to exactly one site."""

import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import polars as pl

from clinmm.data.ids import hashed_id
from clinmm.data.importers.job import Job
from clinmm.data.importers.pools import make_pools, offer_of_pools, pool_of, pooled
from clinmm.runtime.errors import ClinmmError
from clinmm.study.roster import Origin

NO_SITE = "_no-site"
"""Studies pass over a folder whose name begins so."""
MOST_SITES = 1000
_MOST_POOLED = 20_000


def folder_name(text: str) -> str:
    """The text as letters, digits and hyphens, so that no value can name a path or a hidden folder."""
    text = unicodedata.normalize("NFKC", text).replace("'", "").replace("\u2019", "")
    kept = "".join(c if c == "_" or unicodedata.category(c)[0] in "LNM" else " " for c in re.sub(r"\.0$", "", text))
    name = "-".join(kept.split()).lstrip("_-").encode()[:200].decode(errors="ignore")
    try:
        name.encode(sys.getfilesystemencoding())
    except UnicodeEncodeError:
        raise ClinmmError(f"In this locale no folder can be called {name}. Set PYTHONUTF8=1, and run again.") from None
    return name


class SiteAssigner:
    """Assigns patients to sites. Names that differ only in letter case or punctuation are one site."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._moved = 0
        self._names = {name.casefold(): folder_name(name) for name in job.recipe.sites}
        self._visits: list[pl.DataFrame] = []

    def observe(self, events: pl.DataFrame) -> None:
        """Count the spellings of the sites' names. Every event must pass here before any patient is assigned."""
        if self._job.deal:
            return
        for text, count in events["site"].drop_nulls().value_counts().iter_rows():
            if name := folder_name(text):
                self._spellings[name.casefold()][text] += count
            if len(self._spellings) > (most := _MOST_POOLED if self._job.pool_below else MOST_SITES):
                remedy = "" if self._job.pool_below else " Or, to join small sites, add such as: --pool-below 500"
                raise ClinmmError(
                    f"--site-by {self._job.site_by} gives over {most:,} sites. Name another column.{remedy}"
                )
        if self._job.pool_below:
            self._visits.append(_visits(events))
            if len(self._visits) > 20:
                self._visits = [_visits(pl.concat(self._visits))]

    def key(self) -> pl.Expr:
        """An expression that gives all spellings of a `site` the same value."""
        keys = {text: key for key, spellings in self._spellings.items() for text in spellings}
        return pl.col("site").cast(pl.String).replace_strict(keys | {"": None}, default=None, return_dtype=pl.String)

    def assign(self, events: pl.DataFrame) -> pl.DataFrame:
        """Each patient's `subject_id` and `site`, which is that of their earliest event that has one."""
        if self._job.deal:
            given = events.group_by("subject_id").agg(pl.col("site").drop_nulls().first().cast(pl.String))
            return given.with_columns(pl.col("site").fill_null(random_sites(given["subject_id"], self._job.deal)))
        visits = _visits(_visits(events).with_columns(self.key()))
        known = visits.drop_nulls("site")
        repeated = known.filter(pl.col("subject_id").is_duplicated())
        self._moved += repeated["subject_id"].n_unique()
        return self._first_sites(visits).with_columns(pl.col("site").replace(self._pool_of))

    def _first_sites(self, visits: pl.DataFrame) -> pl.DataFrame:
        visits = visits.sort(pl.col("site").is_null(), "time", "site", nulls_last=True)
        names = {key: self._name(key) for key in self._spellings}
        site = pl.col("site").replace(names).fill_null(NO_SITE)
        return visits.unique("subject_id", keep="first").select("subject_id", site)

    @cached_property
    def _pool_of(self) -> dict[str, str]:
        """The pool of each pooled site. Sites that the recipe has not settled are pooled here, and added to it."""
        job = self._job
        recipe = job.recipe
        if not job.pool_below:
            return {}
        visits = pl.concat(self._visits).with_columns(self.key())
        if job.ids == "per-site":
            visits = visits.with_columns(subject_id=pl.struct("subject_id", "site").rank("dense"))
        patients = dict(self._first_sites(visits).filter(pl.col("site") != NO_SITE)["site"].value_counts().rows())
        is_new = recipe.pools is None
        recipe.pools = make_pools(patients, job.pool_below, recipe.pools or {}, () if is_new else set(recipe.sites))
        if is_new and len(pooled(patients, recipe.pools)) == 1 < len(patients):
            raise ClinmmError(
                f"--pool-below {job.pool_below} would join all {sum(patients.values()):,} patients into one site, and "
                "a study needs two. Give a smaller number."
            )
        return pool_of(recipe.pools)

    def origin_of(self, site: str, origin: Origin) -> Origin:
        """Return what kind of site this is, given the kind that --site-by makes."""
        if site not in (self._job.recipe.pools or {}):
            return origin
        return "pool of units" if origin == "unit" else "pool"

    def remarks(self, patients: Counter[str], outcomes: Counter[str], origin: Origin) -> Iterator[str]:
        """Yield sentences on the sites that were written, given the `patients` and `outcomes` of each."""
        if NO_SITE in patients:
            yield (
                f"{patients[NO_SITE]:,} patients have no site. They are in {NO_SITE}, which studies pass over; "
                "rename that folder to use it as a site."
            )
        if origin == "unit":
            yield "These sites are units, not separate hospitals."
        if origin == "artificial":
            yield (
                "These sites are artificial: patients were dealt at random, so the sites do not differ as hospitals do."
            )
        if self._job.recipe.pools:
            yield "The pools were chosen by the sites' sizes, and no epsilon covers that choice."
        if self._job.site_by:
            sizes = {site: count for site, count in patients.items() if site != NO_SITE}
            yield offer_of_pools(sizes, {site: outcomes[site] for site in sizes}, self._job.pool_below)

    def conclude(self, *, ids_may_be_local: bool) -> None:
        """Raise if the sites are unclear. Otherwise record their names in the recipe, and remark on them."""
        job = self._job
        if job.site_by and not self._spellings:
            raise ClinmmError(f"--site-by {job.site_by}: no patient has a value there. Name another column, or --deal.")
        if ids_may_be_local and not job.ids and self._moved > 1:
            raise ClinmmError(
                f"{self._moved:,} patient ids are at more than one site. "
                "If each site numbers its own, add --ids per-site; if these are the same people, --ids shared."
            )
        if self._moved:
            job.remarks.append(
                f"Patients at more than one site: {self._moved:,}. Each is at their first, with all their events."
                + (" If they only share an id, add --ids per-site." if ids_may_be_local and not job.ids else "")
            )
        if job.site_by not in (None, "file") or job.pool_below:
            job.recipe.sites = sorted({*self._names.values(), *map(self._name, self._spellings)})
        for key, spellings in self._spellings.items():
            if len(spellings) > 1:
                job.remarks.append(f"{' and '.join(map(repr, sorted(spellings)))} are one site, {self._name(key)}.")

    def _name(self, key: str) -> str:
        spellings = self._spellings[key]
        return self._names.get(key) or folder_name(max(sorted(spellings), key=spellings.__getitem__))


def _visits(events: pl.DataFrame) -> pl.DataFrame:
    """When each patient was first at each site."""
    return events.group_by("subject_id", "site").agg(pl.col("time").min())


def random_sites(numbers: pl.Series, count: int) -> pl.Series:
    """The name of one of `count` sites for each integer, chosen by a fixed hash (SplitMix64) of it alone."""
    mixed = numbers.to_numpy().view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return "dealt-" + pl.Series(mixed % np.uint64(count) + np.uint64(1)).cast(pl.String).str.zfill(len(str(count)))


class RowDealer:
    """Assigns rows with no id to random sites by a hash of their cells, since row numbers shift on a refresh.

    Identical rows are different patients, so each also goes by how many like it came before.
    """

    def __init__(self, count: int) -> None:
        self._count, self._before = count, pl.Series("row", dtype=pl.Int64)

    def deal(self, contents: pl.Series) -> pl.Series:
        """The site of each row of a batch, given each row's cells as one text."""
        hashes = pl.concat([self._before, pl.Series("row", map(hashed_id, contents), pl.Int64)])
        copies = hashes.to_frame().select(pl.col("row") + pl.int_range(pl.len()).over("row")).to_series()
        sites, self._before = random_sites(copies[len(self._before) :], self._count), hashes
        return sites
