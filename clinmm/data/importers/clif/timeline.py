"""CLIF's patients, hospitalizations and locations, as births, stays and deaths."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import time, timedelta

import meds
import polars as pl

from clinmm.data.codes import UNIT, end_code, matches
from clinmm.data.importers.clif.tables import STAY, category, ids, known
from clinmm.data.importers.encounters import DEATH, INTENSIVE_CARE, NOT_DEATH, NOT_INTENSIVE_CARE
from clinmm.data.importers.export import Export, number, optional, text
from clinmm.data.importers.job import Job
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.stays import DAY, REST_OF_DAY, STAYS, merged, start_and_end_events, stay_events
from clinmm.data.store import conform
from clinmm.data.windows import join_next
from clinmm.study.features import HOURS_IN
from clinmm.study.roster import Origin

SITE_COLUMNS: dict[str, Origin] = {"hospital_id": "hospital", "hospital_type": "hospital", "location_type": "unit"}
_TRIPS = ["procedural", "radiology", "dialysis"]
"""Where a patient goes from a bed in intensive care, and keeps it."""
_WARDS = ["ward", "stepdown", "l_d", "l_and_d", "hospice", "psych", "rehab", "other"]
_NO_DISPOSITION = ["missing", "other", "unknown"]
_MIDNIGHTS = [time(hour) for hour in (0, *range(4, 11))]
"""A date as a time in UTC: its midnight there, or in one of the zones of North America."""
_SEXES = {"m": "M", "male": "M", "f": "F", "female": "F"}
_start, _end, _place = pl.col("start"), pl.col("end"), pl.col("place")


class Timeline:
    """The patients of an export with their stays. `stays` has each hospitalization's `subject_id` and `discharge`."""

    def __init__(self, export: Export) -> None:
        job = self._job = export.job
        self._patients = _patients(export)
        self.listed = pl.col("subject_id").is_in(self._patients["subject_id"].implode())
        stays = job.keep(_hospitalizations(export), self.listed, "rows of clif_hospitalization of an unlisted patient")
        moves = _moves(export, stays)
        stays = _with_ends(stays, moves, self._patients)
        hospital = merged(conform(stays, STAYS), job, "hospital stays")
        ends = hospital.drop_nulls("end").select("subject_id", last="end").sort("last")
        stays = join_next(stays.sort("end"), "end", ends, "last")
        self._moves = moves.join(stays.select(STAY, "last"), on=STAY).sort("subject_id", "start", "end", "place")
        self._moves = self._moves.with_columns(end=pl.coalesce(_end, _next(_start), "last"))
        deaths = _deaths(self._patients, hospital, job.time_zone)
        self._stay_events = stay_events(hospital, _spells(self._moves, "icu"), deaths)
        discharges = self._stay_events.filter(matches(["HOSPITAL_DISCHARGE"])).select("subject_id", discharge="time")
        self.stays = join_next(stays, "end", discharges.sort("discharge"), "discharge")

    def events(self) -> Iterator[pl.DataFrame]:
        """Yield the births, sexes, stays, moves and deaths."""
        yield from self._demographics()
        yield self._stay_events
        yield from start_and_end_events(_spells(self._moves, "ed"), "EMERGENCY")
        wards = self._moves.filter(_place.is_in([*_TRIPS, *_WARDS]))
        yield wards.select("subject_id", "site", time=_start, code="CLIF//adt//" + _place)
        others = self._moves.filter(~_place.is_in(["icu", "ed", *_TRIPS, *_WARDS]))
        yield others.select("subject_id", "site", time=_start, code=f"{UNIT}//" + _place)
        yield others.drop_nulls("end").select("subject_id", time=_end, code=f"{end_code(UNIT)}//" + _place)

    def _demographics(self) -> Iterator[pl.DataFrame]:
        age = pl.col("age_at_admission")
        aged = self.stays.filter(age.is_between(0, 150)).drop_nulls("start").sort("start")
        born = _start - pl.duration(hours=(age * HOURS_IN["a"]).ceil().cast(pl.Int64), time_unit="us")
        aged = aged.unique("subject_id", keep="first").select("subject_id", born=born)
        births = self._patients.join(aged, on="subject_id", how="left").select(
            "subject_id", time=pl.coalesce("birth_date", "born"), code=pl.lit(meds.birth_code)
        )
        yield self._job.keep(births, pl.col("time").is_not_null(), "births with no date or age")
        for code in (
            "GENDER//" + pl.col("sex_category").replace_strict(_SEXES, default="UNKNOWN"),
            "RACE//" + _as_in_omop("race_category"),
            "ETHNICITY//" + _as_in_omop("ethnicity_category"),
        ):
            yield self._patients.select("subject_id", code=code).drop_nulls()


def _as_in_omop(column: str) -> pl.Expr:
    """A race or an ethnicity as the import of OMOP spells it, so that one study serves both."""
    names = pl.col(column).replace({"unknown": None, "non_hispanic": "non-hispanic"})
    return names.str.replace_all("_", " ").str.to_uppercase()


def _patients(export: Export) -> pl.DataFrame:
    table = export.read_all(
        "clif_patient",
        patient_id=ids,
        sex_category=category,
        race_category=optional(category),
        ethnicity_category=optional(category),
        birth_date=optional(_date),
        death_dttm=optional(_date),
    )
    return export.deduplicated("clif_patient", table, "patient_id").rename({"patient_id": "subject_id"})


def _date(rows: Rows, column: str) -> pl.Series:
    """The column as times, of which those at midnight are dates, and so need no zone."""
    moments = replace(rows, job=replace(rows.job, zone_examples={})).time(column)
    rows.filter((moments.dt.time() != time()).fill_null(False)).time(column)
    return moments


def _hospitalizations(export: Export) -> pl.DataFrame:
    """Each hospitalization's `subject_id`, `start`, `end`, and whether the patient `died` or it `is_open`."""
    table = export.read_all(
        "clif_hospitalization",
        patient_id=ids,
        hospitalization_id=ids,
        hospitalization_joined_id=optional(ids),
        admission_dttm=known,
        discharge_dttm=known,
        age_at_admission=optional(number),
        discharge_category=category,
        discharge_name=optional(category),
    )
    went_to = pl.col("discharge_category").replace(_NO_DISPOSITION, None)
    named = _says(pl.col("discharge_name"), DEATH, NOT_DEATH)
    died = pl.coalesce(_says(went_to, DEATH, NOT_DEATH), pl.when(named).then(True))
    table = export.deduplicated("clif_hospitalization", table, STAY)
    table = table.rename({"patient_id": "subject_id", "admission_dttm": "start", "discharge_dttm": "end"})
    return table.with_columns(died=died, is_open=went_to.eq_missing("still_admitted"))


def _says(words: pl.Expr, pattern: str, but_not: str) -> pl.Expr:
    words = words.str.replace_all("_", " ").str.to_uppercase()
    return words.str.contains(pattern) & ~words.str.contains(but_not)


def _moves(export: Export, stays: pl.DataFrame) -> pl.DataFrame:
    """The table of admissions, discharges and transfers, with each row's `start`, `end`, `place` and `site`."""
    job = export.job
    if job.site_by:
        export.require("clif_adt", f"--site-by {job.site_by}")
    columns = {"hospital_id": optional(ids)} | ({job.site_by: text} if job.site_by else {})
    moves = export.read_all(
        "clif_adt", hospitalization_id=ids, in_dttm=known, out_dttm=known, location_category=category, **columns
    )
    if not job.site_by and (hospitals := moves["hospital_id"].drop_nulls().n_unique()) > 1:
        job.remarks.append(f"The export has {hospitals:,} hospitals. --site-by hospital_id makes a site of each.")
    place = pl.col("location_category")
    is_icu = _says(place, INTENSIVE_CARE, NOT_INTENSIVE_CARE)
    moves = moves.join(stays.select(STAY, "subject_id"), on=STAY, how="left").select(
        STAY,
        "subject_id",
        start="in_dttm",
        end="out_dttm",
        place=pl.when(is_icu).then(pl.lit("icu")).otherwise(place.fill_null("other")),
        site=pl.when(is_icu | (job.site_by != "location_type")).then(job.site_by or pl.lit(None, pl.String)),
    )
    moves = job.keep(moves, pl.col("subject_id").is_not_null(), "rows of clif_adt of an unlisted patient")
    return job.keep(moves, _start.is_not_null(), "rows of clif_adt with no time")


def _with_ends(stays: pl.DataFrame, moves: pl.DataFrame, patients: pl.DataFrame) -> pl.DataFrame:
    """The stays with missing times taken from the other tables, and each reaching into one that continues it."""
    seen = moves.group_by(STAY).agg(first_seen=_start.min(), last_seen=_end.sort_by("start").last())
    stays = stays.join(seen, on=STAY, how="left").join(patients.select("subject_id", "death_dttm"), on="subject_id")
    ended = pl.when("died").then(pl.coalesce("last_seen", "death_dttm")).when(~pl.col("died")).then("last_seen")
    stays = stays.with_columns(
        start=_start.fill_null(pl.col("first_seen")), end=pl.when(~pl.col("is_open")).then(_end.fill_null(ended))
    ).sort("subject_id", "start", STAY)
    joined, following = pl.col("hospitalization_joined_id"), _start.shift(-1).over("subject_id")
    goes_on = (joined == joined.shift(-1).over("subject_id")) & following.is_between(_end, _end + DAY)
    return stays.with_columns(end=pl.when(goes_on).then(following + timedelta(microseconds=1)).otherwise(_end))


def _next(column: pl.Expr) -> pl.Expr:
    """The value in the next move of the same stay in hospital, which ends at `last`."""
    return column.shift(-1).over("subject_id", "last")


def _spells(moves: pl.DataFrame, place: str) -> pl.DataFrame:
    """The stays in one kind of place. Neither a move within it nor a trip of up to a day ends one."""
    beds = moves.filter(~_place.is_in(_TRIPS))
    goes_on = (_next(_place) == place) & (_next(_start) <= _end + DAY)
    beds = beds.with_columns(end=pl.when(goes_on).then(pl.max_horizontal(_end, _next(_start))).otherwise(_end))
    return merged(conform(beds.filter(place=place), STAYS), Job(), place, touching=True)


def _deaths(patients: pl.DataFrame, hospital: pl.DataFrame, zone: str | None) -> pl.DataFrame:
    """The `DEATHS`. A registry gives only a date, so one at a midnight may be after that day's discharge."""
    since = pl.col("since")
    deaths = patients.select("subject_id", since="death_dttm").drop_nulls().sort("since")
    deaths = join_next(deaths, "since", hospital.drop_nulls("end").sort("end"), "end")
    in_utc = since.dt.replace_time_zone(zone or "UTC", ambiguous="earliest", non_existent="null")
    may_be_date = in_utc.dt.convert_time_zone("UTC").dt.time().is_in(_MIDNIGHTS) & (_end < since + DAY)
    is_date = (since.dt.time() == time()) | may_be_date
    return deaths.select("subject_id", "since", time=pl.when(is_date).then(since + REST_OF_DAY).otherwise(since))
