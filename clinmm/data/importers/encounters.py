"""The rules, shared by OMOP and FHIR, for which visits are stays in hospital or in intensive care."""

from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from enum import StrEnum, auto

import polars as pl

from clinmm.data.codes import UNIT, VISIT, end_code
from clinmm.data.importers.job import Job
from clinmm.data.importers.stays import DAY, DEATHS, REST_OF_DAY, STAYS, merged, start_and_end_events, stay_events
from clinmm.data.store import conform
from clinmm.data.windows import join_next


class Setting(StrEnum):
    """Where a visit took place."""

    HOSPITAL = auto()
    ICU = auto()
    EMERGENCY = auto()
    DAY_SURGERY = auto()
    OUTPATIENT = auto()
    UNKNOWN = auto()
    UNIT = auto()
    """A part of a stay, in a place that is not known to be intensive care."""


VISITS = pl.Schema(
    {**STAYS, **dict.fromkeys(("setting", "kind", "description"), pl.String()), "admitted": pl.Boolean()}
)
"""`kind` is the source's own code for the visit. It is `admitted` if a part of it was spent as an inpatient."""
INTENSIVE_CARE = (
    r"(?i:(intensive|critical|coronary) care|intensive therapy|intensiv(stat|medizin|pfle)|soins intensifs"
    r"|r[ée]animation|terapia intensiva|(cuidados|cures) intensi)|\b(([MSCNPT]|CV|CT|TS)?ICU|ITU)\b"
)
NOT_INTENSIVE_CARE = (
    r"(?i)\b(non|not|post|after|from|step.?down|intermediate|outreach|follow.?up|clinic|outpatient|emergency|waiting)\b"
)
"""A name means intensive care if it matches the first pattern, and not this one."""
DEATH = (
    r"(?i)\b(expired|died|deceased|dead|death|tod|verstorben|d[ée]c[èe]s|d[ée]c[ée]d[ée]e?|overleden|fallecid[oa]"
    r"|exitus|[óo]bito|decedut[oa])\b"
)
NOT_DEATH = r"(?i)^(not?|non|nicht|kein)\b|\balive\b"
"""The same, for the words of a discharge disposition."""
_LONGEST_TRANSFER = timedelta(hours=6)
_start, _end, _setting = pl.col("start"), pl.col("end"), pl.col("setting")
# An end that had only a date is at the last second of its day, which another zone puts at another hour.
_earliest_end = pl.when(_end.dt.minute() % 30 == 29, _end.dt.second() == 59).then(_end - REST_OF_DAY).otherwise(_end)
_is_long = (_earliest_end - _start >= DAY).fill_null(False)
OVERNIGHT = _end.dt.date() > _start.dt.date()


class Timeline:
    """Turns batches of `VISITS` into events. After `close` has been read to its end, `hospital` has the stays."""

    def __init__(self, job: Job) -> None:
        self._job, self.hospital = job, STAYS.to_frame()
        self._held = [VISITS.to_frame()]
        self._unknown: Counter[str] = Counter()

    def add(self, visits: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield the events of the visits that can be read alone, and keep the other visits for `close`."""
        visits = conform(visits, VISITS)
        waits = _setting.is_in([Setting.HOSPITAL, Setting.ICU, Setting.UNIT]) | _may_be_a_stay() | pl.col("died")
        self._held.append(visits.filter(waits.fill_null(False)))
        yield from self._visit_events(visits.filter(~waits.fill_null(False)))

    def close(self, deaths: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield the events of the visits that `add` kept, and those of the `DEATHS`."""
        job, held = self._job, pl.concat(self._held)
        recorded = held.filter(_setting == Setting.HOSPITAL)
        others = _with_admissions(held.filter(~_setting.is_in([Setting.HOSPITAL, Setting.ICU, Setting.UNIT])), recorded)
        stays = [recorded, others.filter("is_stay").with_columns(end="stay_end")]
        self.hospital = merged(pl.concat(conform(part, STAYS) for part in stays), job, "hospital stays")
        icu = merged(held.filter(_setting == Setting.ICU), job, "ICU stays", touching=True)
        yield stay_events(self.hospital, icu, pl.concat([deaths, self._deaths_elsewhere(others, deaths)]))
        yield from self._visit_events(others.filter(~pl.col("is_stay") | (_setting == Setting.EMERGENCY)))
        yield from self._unit_events(held.filter(_setting == Setting.UNIT))
        if self._unknown:
            kinds = ", ".join(f"{code} ({count:,})" for code, count in self._unknown.most_common(5))
            job.remarks.append(
                f"Visits of a kind that clinmm does not know: {self._unknown.total():,}, most of all {kinds}. They are "
                "events, but not admissions. `clinmm check` gives the lines that map them."
            )

    def _visit_events(self, visits: pl.DataFrame) -> Iterator[pl.DataFrame]:
        visits = self._job.keep(visits, _start.is_not_null(), "visits with no start")
        yield from start_and_end_events(visits.filter(_setting == Setting.EMERGENCY), "EMERGENCY")
        visits = visits.filter(_setting != Setting.EMERGENCY)
        unknown = visits.filter(_setting == Setting.UNKNOWN)
        self._unknown.update(dict((f"{VISIT}//" + unknown["kind"]).value_counts().iter_rows()))
        yield self._events(visits, VISIT, _start)
        yield self._events(unknown, end_code(VISIT), _end).drop("site")

    def _unit_events(self, units: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield the admissions to units and the discharges. A move between two beds of one unit is neither."""
        spells = merged(units, self._job, "stays in one unit", touching=True, by=["kind"])
        spells = spells.join(units.group_by("kind").agg(pl.col("description").min()), on="kind", how="left")
        yield self._events(spells, UNIT, _start).drop("site")
        yield self._events(spells, end_code(UNIT), _end).drop("site")

    def _events(self, visits: pl.DataFrame, family: str, time: pl.Expr) -> pl.DataFrame:
        events = visits.select("subject_id", "site", "description", time=time, code=f"{family}//" + pl.col("kind"))
        self._job.describe(events.select("code", "description"))
        return events.drop_nulls("time")

    def _deaths_elsewhere(self, visits: pl.DataFrame, deaths: pl.DataFrame) -> pl.DataFrame:
        """The deaths that only the end of a visit records, such as one in the emergency department."""
        dead = pl.concat([deaths["subject_id"], self.hospital.filter("died")["subject_id"]]).implode()
        last = visits.filter("died", ~pl.col("subject_id").is_in(dead)).group_by("subject_id").agg(_end.max())
        return last.select("subject_id", since=_earliest_end, time=_end).drop_nulls().cast(DEATHS)


def _may_be_a_stay() -> pl.Expr:
    """Whether a visit of another kind may be a stay, as when a whole admission is filed as an emergency."""
    kept_in = (_setting == Setting.EMERGENCY) & _is_long | (_setting == Setting.DAY_SURGERY) & OVERNIGHT
    return ((pl.col("admitted") | kept_in) & _start.is_not_null()).fill_null(False)


def _with_admissions(visits: pl.DataFrame, recorded: pl.DataFrame) -> pl.DataFrame:
    """Add whether each visit `is_stay`, and its `stay_end`. Waiting for a `recorded` stay is not a second stay."""
    stays = recorded.drop_nulls("start").select(
        "subject_id", next_start=_start, next_end=_end.fill_null(_start), is_open=_end.is_null()
    )
    visits = join_next(visits.sort("start"), "start", stays.sort("next_end"), "next_end", strict=True)
    soon = pl.max_horizontal(_end + _LONGEST_TRANSFER, _end.dt.truncate("1d") + REST_OF_DAY)
    outlasts = (pl.col("next_end") >= _earliest_end) | pl.col("is_open")
    leads_in = ((pl.col("next_start") <= soon) & outlasts).fill_null(False)
    return visits.with_columns(
        is_stay=_may_be_a_stay() & (pl.col("admitted").fill_null(False) | ~leads_in),
        stay_end=pl.when(leads_in & ~_is_long).then(pl.max_horizontal(_end, "next_end")).otherwise(_end),
    )
