"""The OMOP Common Data Model, 5.3, 5.4 and 6.0."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import meds
import polars as pl

from clinmm.data.importers.database import Database
from clinmm.data.importers.export import Export, key, number, optional, text, time
from clinmm.data.importers.job import Job
from clinmm.data.importers.omop.clinical import TABLES, Clinical
from clinmm.data.importers.omop.cohorts import cohort_events
from clinmm.data.importers.omop.concepts import CONCEPT, Concepts, concept_id
from clinmm.data.importers.omop.race import race_and_ethnicity
from clinmm.data.importers.omop.times import is_open, latest_time, span
from clinmm.data.importers.omop.visits import Visits
from clinmm.data.importers.source import Source
from clinmm.data.importers.standard_codes import icd_category, with_code_info
from clinmm.data.importers.stays import DEATHS, STAYS, merged
from clinmm.data.store import conform
from clinmm.runtime.errors import ClinmmError

_VOCABULARY = ["concept", "concept_ancestor"]
_CDM = ["person", "death", "observation_period", "visit_occurrence", "visit_detail", "care_site", "location", *TABLES]
_OFTEN_DENIED = ["note", "image_occurrence", "location", "cohort_definition"]
"""Tables that a database's user may be kept from, and whose absence gives no wrong result."""
_SEXES = {8507: "M", 8532: "F"}
_SPELLED = {"m": "M", "male": "M", "f": "F", "female": "F"}
_SECOND = timedelta(seconds=1)


def read(paths: Sequence[Path], job: Job) -> Iterator[pl.DataFrame]:
    names = [*_CDM, *_VOCABULARY, "cohort", "cohort_definition"]
    export = Export(paths, job, names, unquoted=["concept"])  # As Athena gives the vocabulary.
    with TemporaryFile() as spool:
        yield from _events(export, spool, "put the vocabulary's {}.csv with the export")


def read_database(database: Database, job: Job) -> Iterator[pl.DataFrame]:
    from clinmm.data.importers.database_export import opened  # SQLAlchemy is slow to import.

    cohort_schema, cohort_table = job.cohort_schema or job.cdm_schema, job.cohort_table or "cohort"
    places = {name: (job.cdm_schema, name) for name in _CDM}
    places |= {name: (job.vocabulary_schema or job.cdm_schema, name) for name in _VOCABULARY}
    places |= {"cohort": (cohort_schema, cohort_table), "cohort_definition": (cohort_schema, "cohort_definition")}
    with opened(database, job, places, _OFTEN_DENIED) as export, TemporaryFile() as spool:
        if job.vocabulary_schema and "concept" not in export:
            raise ClinmmError(
                f"{database}: has no table concept in {job.vocabulary_schema}. Check --vocabulary-schema."
            )
        if (job.cohort_schema or job.cohort_table) and "cohort" not in export:
            raise ClinmmError(
                f"{database}: has no table {cohort_table} in {cohort_schema or 'the default schema'}. "
                "Check --cohort-schema and --cohort-table."
            )
        yield from _events(export, spool, "name the schema that holds {} with --vocabulary-schema")


def _events(export: Export, spool: IO[bytes], remedy: str) -> Iterator[pl.DataFrame]:
    """`remedy` says how to give the import a table of the vocabulary."""
    job = export.job
    export.require("person", "OMOP")
    people = _people(export)
    deaths = [] if people["death_datetime"].struct.field("time").count() else ["death"]  # CDM 6 has no such table.
    export.expect("observation_period", "visit_occurrence", *deaths, "condition_occurrence", "measurement")
    if "concept_ancestor" not in export:
        job.remarks.append(f"For a concept to match its descendants, {remedy.format('CONCEPT_ANCESTOR')}.")
    listed, concepts = pl.col("subject_id").is_in(people["subject_id"].implode()), Concepts(export, spool)
    visits = Visits(export, concepts, listed)
    yield from _demographics(visits.with_sites(people), job)
    yield from race_and_ethnicity(people, concepts)
    yield from visits.read(_deaths(export, people, listed))
    yield _period_events(export, listed)
    yield from cohort_events(export, listed)
    unknown = 0
    for events in Clinical(export, concepts, visits, listed).read():
        unknown += int(events["code"].str.contains(r"^OMOP/\d").sum())
        yield with_code_info(events, job, icd_category)
    if unknown:
        job.remarks.append(
            f"{unknown:,} events have a concept that no table `concept` here lists, and so codes like OMOP/123. "
            f"Studies ask for standard codes: {remedy.format('CONCEPT')}, and import it again."
        )


def _people(export: Export) -> pl.DataFrame:
    people = export.read_all(
        "person",
        person_id=key,
        gender_concept_id=concept_id,
        year_of_birth=number,
        **dict.fromkeys(("month_of_birth", "day_of_birth"), optional(number)),
        birth_datetime=optional(time),
        death_datetime=optional(span),
        **dict.fromkeys(("race_concept_id", "ethnicity_concept_id"), CONCEPT),
        **dict.fromkeys(("gender_source_value", "race_source_value", "ethnicity_source_value"), optional(text)),
        care_site_id=optional(key),
    )
    return export.deduplicated("person", people, "person_id").rename({"person_id": "subject_id"})


def _demographics(people: pl.DataFrame, job: Job) -> Iterator[pl.DataFrame]:
    def date(month: pl.Expr, day: pl.Expr) -> pl.Expr:
        parts = [part.cast(pl.Int64).cast(pl.String) for part in (pl.col("year_of_birth").replace(0, None), month, day)]
        return pl.concat_str(parts, separator="-").str.to_datetime("%Y-%m-%d", time_unit="us", strict=False)

    month = pl.col("month_of_birth")
    dates = (date(month, pl.col("day_of_birth")), date(month, pl.lit(15)), date(pl.lit(7), pl.lit(1)))
    births = people.select("subject_id", time=pl.coalesce("birth_datetime", *dates), code=pl.lit(meds.birth_code))
    yield job.keep(births, pl.col("time").is_not_null(), "births with no year")
    sex = pl.coalesce(
        pl.col("gender_concept_id").replace_strict(_SEXES, default=None),
        pl.col("gender_source_value").str.to_lowercase().replace_strict(_SPELLED, default="UNKNOWN"),
    )
    # An event with no time is the last to name a site, so a person's own care site counts only if no visit has one.
    yield people.select("subject_id", "site", code="GENDER//" + sex)


def _deaths(export: Export, people: pl.DataFrame, listed: pl.Expr) -> pl.DataFrame:
    deaths = export.read_all("death", person_id=key, death_date=span, death_datetime=optional(span))
    timed = pl.col("death_datetime").struct.field("time").is_not_null()
    when = pl.when(timed).then("death_datetime").otherwise("death_date").struct.unnest()
    deaths = deaths.select(when, subject_id="person_id", code=pl.lit(meds.death_code))
    of_people = people.select("subject_id", pl.col("death_datetime").struct.unnest()).drop_nulls("time")
    return pl.concat([export.valid_events("death", deaths, listed).select(DEATHS.names()), of_people])


def _period_events(export: Export, listed: pl.Expr) -> pl.DataFrame:
    """The start and the end of each observation period. Those that touch are merged, as an end stops follow-up."""
    table, start, end = "observation_period", "observation_period_start_date", "observation_period_end_date"
    periods = export.read_all(table, person_id=key, **{start: time, end: latest_time})
    closed = pl.when(~is_open(pl.col(end))).then(pl.col(end) + _SECOND)
    periods = periods.select(subject_id="person_id", start=start, end=closed)
    periods = export.job.keep(periods, listed, f"rows of {table} of an unlisted patient")
    periods = merged(conform(periods, STAYS), export.job, "observation periods", touching=True)
    starts = periods.select("subject_id", time="start", code=pl.lit("OBSERVATION_PERIOD_START"))
    ends = periods.select("subject_id", time=pl.col("end") - _SECOND, code=pl.lit("OBSERVATION_PERIOD_END"))
    return pl.concat([starts, ends.drop_nulls("time")])


SOURCE = Source(
    "OMOP CDM",
    read,
    read_database=read_database,
    site_columns=dict.fromkeys(("care_site", "care_site_id", "state"), "hospital"),
)
