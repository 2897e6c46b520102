"""The steps that all formats share: grouping a reader's events by patient, and writing them as MEDS sites."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from zoneinfo import available_timezones

import polars as pl

from clinmm.data.importers.database import Database, Location
from clinmm.data.importers.grouping import by_patient, prefetched
from clinmm.data.importers.header import column_name
from clinmm.data.importers.image_files import ImageFiles
from clinmm.data.importers.job import Job
from clinmm.data.importers.recipe import RECIPE, Recipe
from clinmm.data.importers.site_assignment import MOST_SITES, SiteAssigner, folder_name
from clinmm.data.importers.source import Source
from clinmm.data.importers.table_file import table_name
from clinmm.data.labels import carry_labels
from clinmm.data.mapping.file import carry_mappings
from clinmm.data.numbering import AT_SITE, numbered
from clinmm.data.store import EVENTS, SiteWriter, conform, is_import
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import new_folder
from clinmm.study.roster import Origin

_READ = pl.Schema({**EVENTS, "subject_id": pl.String(), "site": pl.String()})


@dataclass(frozen=True)
class Imported:
    """The summary of an import: its patients, events and outcomes by site, and counts of what was left out."""

    outcome_name: str
    left_out: Counter[str]
    remarks: list[str]
    recipe: Recipe
    patients: Counter[str] = field(default_factory=Counter)
    events: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)

    def notes(self) -> list[str]:
        """Return sentences on what was left out, and on what the reader decided."""
        return [*(f"Left out: {count:,} {reason}." for reason, count in (+self.left_out).items()), *self.remarks]


def run_import(source: Source, paths: Sequence[Location], out: Path, job: Job, *, overwrite: bool) -> Imported:
    """Read `paths` with the source's reader, and write one MEDS folder for each site into `out`."""
    origin = _check_site_options(source, job)
    for path in (path for path in paths if isinstance(path, Path)):
        if not path.exists():
            raise ClinmmError(f"{path}: there is no such folder or file. Check the path.")
        if path.resolve().is_relative_to(out.resolve()):
            raise ClinmmError(f"{path} is inside --out, which an import replaces. Choose another --out.")
    paths = list({path.resolve() if isinstance(path, Path) else path: path for path in paths}.values())
    images = ImageFiles(map(_folder, paths))
    imported, assigner = Imported(source.outcome_name, job.left_out, job.remarks, job.recipe), SiteAssigner(job)
    with new_folder(out, overwrite=overwrite, is_ours=is_import) as draft:
        sites: dict[str, SiteWriter] = {}
        subjects, merged = [], []
        with (
            tempfile.TemporaryDirectory(prefix=".", dir=draft) as scratch,
            closing(prefetched(_read(source, paths, job, assigner))) as batches,
            closing(prefetched(_shards(by_patient(batches, Path(scratch)), source, job, assigner))) as shards,
        ):
            for patients, by_site in shards:
                subjects.append(patients["subject_id"])
                merged.append(_former_ids(patients, job))
                texts = _by_site(patients.drop_nulls("source_id"))
                for name, events in by_site.items():
                    if name not in sites:
                        sites[name] = SiteWriter(draft / name, source.labels)
                    imported.patients[name] += events["subject_id"].n_unique()
                    imported.outcomes[name] += source.count_outcomes(events)
                    imported.events[name] += sites[name].add(images.carry(events, draft / name), texts[name])
        _check(paths, job, len(+imported.events), subjects)
        former = _by_site(pl.concat(merged))
        assigner.conclude(ids_may_be_local=job.site_by == "file" or source.ids_may_be_local)
        source.conclude(job)
        job.remarks += images.remarks()
        job.recipe.close()
        codes, recipe = job.codes(), job.recipe.text()
        ids = job.patient_ids or f"the source's own ids ({source.title})"
        for name, site in sites.items():
            site.add_former_ids(former[name])
            kind = assigner.origin_of(name, origin)
            site.close(kind, source.title, codes, rows_apart=job.rows_apart, patient_ids=ids)
            (draft / name / RECIPE).write_text(recipe, encoding="utf-8")
        carry_mappings(out, draft)
        carry_labels(out, draft)
    on_sites = assigner.remarks(imported.patients, imported.outcomes, origin)
    job.remarks[:] = filter(None, dict.fromkeys([*job.remarks, source.remark, *on_sites]))
    return imported


def _check_site_options(source: Source, job: Job) -> Origin:
    """Check the options that make the sites, fill in `job.site_by`, and return what kind of sites they are."""
    if job.time_zone and job.time_zone not in available_timezones():
        raise ClinmmError(f"--time-zone {job.time_zone}: there is no such zone. Name one such as Europe/Berlin.")
    try:
        "a".encode(job.encoding or "utf-8")
    except (LookupError, ValueError):
        raise ClinmmError(
            f"--encoding {job.encoding}: there is no such encoding. Name one such as windows-1252."
        ) from None
    if job.ids == "per-site" and not (job.site_by == "file" or (job.site_by and source.ids_may_be_local)):
        raise ClinmmError("--ids per-site needs --site-by file, or a table's column of sites.")
    if job.pool_below is not None and job.pool_below < 1:
        raise ClinmmError(f"--pool-below {job.pool_below}: give the fewest patients that a site may have, such as 100.")
    if job.pool_below and (job.deal or not (job.site_by or source.usual_site_by)):
        raise ClinmmError("--pool-below joins the sites that --site-by makes. Give --site-by, or leave it out.")
    if job.deal is not None:
        if job.site_by:
            raise ClinmmError("--site-by and --deal both make the sites. Give one of them.")
        if not 2 <= job.deal <= MOST_SITES:
            raise ClinmmError(f"--deal {job.deal}: give a number of sites from 2 to {MOST_SITES:,}.")
        return "artificial"
    job.site_by = column_name(job.site_by) if job.site_by else source.usual_site_by
    if job.site_by in (None, "file"):
        return "hospital"
    if job.site_by not in source.site_columns:
        choices = ", ".join([*source.site_columns, "file"])
        raise ClinmmError(f"--site-by {job.site_by}: {source.title} can be split by: {choices}.")
    return source.site_columns[job.site_by]


def _read(source: Source, paths: Sequence[Location], job: Job, assigner: SiteAssigner) -> Iterator[pl.DataFrame]:
    if job.site_by == "file":
        named = zip(_names(paths), paths, strict=True)
        parts = [(name, [path], replace(job, site_by=None, part=name)) for name, path in named]
    else:
        parts = [("" if job.site_by else _names(paths)[0] if len(paths) == 1 else "site", list(paths), job)]
    subject, compact = pl.col("subject_id"), pl.Categorical(pl.Categories.random())
    for site, its_paths, its_job in parts:
        for batch in source.events(its_paths, its_job):
            if site:
                batch = batch.with_columns(site=pl.coalesce("^dealt$", pl.lit(None)) if job.deal else pl.lit(site))
            batch = conform(batch, _READ)
            batch = job.keep(batch, subject != "", "events with no patient id")
            batch = job.keep(batch, pl.col("code") != "", "events with no code")
            assigner.observe(batch)
            if job.ids == "per-site":
                batch = batch.with_columns(subject_id=assigner.key().fill_null("") + AT_SITE + subject)
            if len(batch):
                yield batch.cast(dict.fromkeys(("subject_id", "code", "unit", "site"), compact))


def _folder(path: Location) -> Path:
    """Where a source's relative paths start."""
    return Path.cwd() if isinstance(path, Database) else path.resolve() if path.is_dir() else path.resolve().parent


def _names(paths: Sequence[Location]) -> list[str]:
    """A site's name for each path: the file's own name, or its folder's or server's where two have the same."""

    def both(path: Location) -> tuple[str, str]:
        if isinstance(path, Database):
            return path.name, path.host
        return path.resolve().name if path.is_dir() else table_name(path), path.resolve().parent.name

    for texts in zip(*map(both, paths), strict=True):
        names = [folder_name(text) or "site" for text in texts]
        if len({name.casefold() for name in names}) == len(names):
            return names
    raise ClinmmError("--site-by file names each site after its file, but some have the same name. Rename them.")


def _shards(
    tables: Iterable[pl.DataFrame], source: Source, job: Job, assigner: SiteAssigner
) -> Iterator[tuple[pl.DataFrame, dict[str, pl.DataFrame]]]:
    """Yield, for each table, its patients' `subject_id`, `source_id` and `site`, and their events by site."""
    subject = pl.col("subject_id")
    for events in tables:
        keys = events["subject_id"].unique()
        ids = numbered(keys.cast(pl.String))
        events = events.with_columns(
            subject.to_physical().replace_strict(keys.to_physical(), ids["subject_id"]),
            pl.col("code", "unit").cast(pl.String),
        )
        patients = assigner.assign(events).join(ids, on="subject_id")
        events = source.finish(events.drop("site"), job)
        sites = patients.unique("subject_id").select(subject, pl.col("site").cast(pl.Categorical))
        yield patients, _by_site(events.with_columns(site=subject.replace_strict(*sites)))


def _former_ids(patients: pl.DataFrame, job: Job) -> pl.DataFrame:
    ids = pl.DataFrame(list(job.former_ids.items()), {"source_id": pl.String, "present": pl.String}, orient="row")
    present = pl.coalesce("source_id", pl.col("subject_id").cast(pl.String))
    return patients.select("subject_id", "site", present=present).join(ids, on="present").drop("present")


def _by_site(table: pl.DataFrame) -> defaultdict[str, pl.DataFrame]:
    parts = table.rechunk().partition_by("site", as_dict=True, include_key=False)
    return defaultdict(table.drop("site").clear, {name: part for (name,), part in parts.items()})


def _check(paths: Sequence[Location], job: Job, sites: int, subjects: list[pl.Series]) -> None:
    where = ", ".join(map(str, paths))
    if not sites:
        reasons = "".join(f" Left out: {count:,} {reason}." for reason, count in (+job.left_out).items())
        raise ClinmmError(f"{where}: holds no patient's events.{reasons} Check that it is the right export.")
    if pl.concat(subjects).is_duplicated().any():
        raise ClinmmError(f"{where}: two patients' ids give the same number. Put a letter before every id.")
    if job.deal and sites < job.deal:
        raise ClinmmError(
            f"{where}: has too few patients for --deal {job.deal}: a site got none. Give a smaller number."
        )
