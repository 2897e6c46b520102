"""Patients and Encounters as births, sexes, visits, stays and deaths."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime

import meds
import polars as pl

from clinmm.data.codes import DISCHARGED_TO
from clinmm.data.importers.encounters import VISITS, Setting, Timeline
from clinmm.data.importers.fhir.lookups import MOST_DEPTH, Encounter, Lookups, Place
from clinmm.data.importers.fhir.times import Clock
from clinmm.data.importers.job import Job
from clinmm.data.importers.stays import DEATHS

_SEXES = {"male": "M", "female": "F"}
_EVENTS = pl.Schema({"subject_id": pl.String(), "time": pl.Datetime("us"), "code": pl.String(), "site": pl.String()})
_Span = tuple[str | None, str | None]
_Visit = tuple[str, datetime | None, datetime | None, bool | None, str | None, str, str | None, None, bool]


class Encounters:
    """Makes events from Patients and Encounters. After `events` has been read, `timeline.hospital` has the stays."""

    def __init__(self, lookups: Lookups, clocks: Mapping[str, Clock], job: Job) -> None:
        self._lookups, self._clocks, self._job = lookups, clocks, job
        self.timeline = Timeline(job)

    def events(self) -> Iterator[pl.DataFrame]:
        """Yield births, sexes, visits, admissions, discharges and deaths."""
        families = defaultdict(list)
        for encounter in self._lookups.encounters:
            families[self._outermost(encounter)].append(encounter)
        rows = [visit for stay, family in families.items() for visit in self._visits(stay, family)]
        visits = pl.DataFrame(rows, VISITS, orient="row")
        yield pl.DataFrame([*self._people(), *self._unknown_dispositions()], _EVENTS, orient="row")
        yield from self.timeline.add(visits)
        deaths = pl.DataFrame(self._deaths(), DEATHS, orient="row")
        yield from self.timeline.close(deaths)
        yield self._last_seen(visits, deaths)

    def _people(self) -> Iterator[tuple[str, datetime | None, str, str | None]]:
        for subject_id, records in self._lookups.people.records.items():
            self._job.left_out["Patient resources linked to another, to which their events went"] += len(records) - 1
            if born := next(filter(None, (record.born for record in records)), None):
                yield subject_id, born, meds.birth_code, None
            sex = next(filter(None, (_SEXES.get((record.gender or "").lower()) for record in records)), "UNKNOWN")
            organization = next(filter(None, (record.organization for record in records)), None)
            yield subject_id, None, f"GENDER//{sex}", self._organization(organization)

    def _unknown_dispositions(self) -> Iterator[tuple[str, datetime | None, str, None]]:
        for encounter in self._lookups.encounters:
            if encounter.unknown_disposition and encounter.end:
                time = self._clocks[encounter.subject_id].latest(encounter.end)
                yield encounter.subject_id, time, f"{DISCHARGED_TO}//{encounter.unknown_disposition}", None

    def _deaths(self) -> Iterator[tuple[str, datetime, datetime | None]]:
        for subject_id, records in self._lookups.people.records.items():
            for death in (record.death for record in records if isinstance(record.death, str)):
                yield subject_id, self._clocks[subject_id].earliest(death), self._clocks[subject_id].latest(death)

    def _last_seen(self, visits: pl.DataFrame, deaths: pl.DataFrame) -> pl.DataFrame:
        """An end of follow-up at the last encounter of each patient who died at an unknown time."""
        dead = {name for name, records in self._lookups.people.records.items() if any(one.death for one in records)}
        dead -= {*deaths["subject_id"], *visits.filter("died").drop_nulls("end")["subject_id"]}
        self._job.left_out["deaths with no date"] += len(dead)
        last = pl.max_horizontal("start", "end").max()
        seen = visits.filter(pl.col("subject_id").is_in(dead)).group_by("subject_id").agg(time=last)
        return seen.drop_nulls().with_columns(code=pl.lit("OBSERVATION_PERIOD_END"))

    def _outermost(self, encounter: Encounter) -> Encounter:
        """The outermost stay that an encounter is part of, or an emergency that outlasts it, or else itself."""
        stay = outer = encounter
        latest = self._clocks[encounter.subject_id].latest
        for _ in range(MOST_DEPTH):
            if not (found := self._lookups.encounter(outer.subject_id, outer.part_of)):
                break
            outer = found
            outlasts = outer.end and stay.end and latest(outer.end, stay.end) == latest(outer.end)
            if outer.start and (outer.setting == Setting.HOSPITAL or (outer.setting == Setting.EMERGENCY and outlasts)):
                stay = outer
        return stay

    def _visits(self, stay: Encounter, family: list[Encounter]) -> Iterator[_Visit]:
        """Yield the `VISITS` rows of a stay. `family` is the stay and its parts."""
        latest = self._clocks[stay.subject_id].latest
        site = next(filter(None, map(self._site, [stay, *family])), None)

        def visit(span: _Span, setting: Setting, kind: str | None, died: bool | None = None) -> _Visit:
            return stay.subject_id, latest(span[0]), latest(span[1]), died, site, setting.value, kind, None, admitted

        parts = [part for part in family if part is not stay]
        intensive = _intensive_care(stay, parts)
        admitted = bool(intensive) or any(part.setting == Setting.HOSPITAL for part in parts)
        died = any(part.died and part.end for part in parts) or stay.died
        yield visit((stay.start, stay.end), stay.setting, stay.kind, died)
        yield from (visit(span, Setting.ICU, None) for span in intensive)
        for part in parts:
            if part.setting != Setting.HOSPITAL and not (part.intensive and intensive):
                yield (*visit((part.start, part.end), part.setting, part.kind)[:-1], False)
        if admitted or stay.setting == Setting.HOSPITAL:
            yield from (visit(span, Setting.UNIT, name) for name, span in _units(stay, parts) if span not in intensive)

    def _site(self, encounter: Encounter) -> str | None:
        if self._job.site_by != "location":
            return self._organization(encounter.organization)
        return encounter.places[0].name if encounter.places else None

    def _organization(self, name: str | None) -> str | None:
        return self._lookups.organization(name) if self._job.site_by == "organization" else None


def _intensive_care(stay: Encounter, parts: list[Encounter]) -> list[_Span]:
    """The periods in intensive care: by the types of the stay's parts and places, their names, or its own type."""
    family = [stay, *parts]
    if stay.setting == Setting.OUTPATIENT:  # Such as the unit's clinic for those who have left it.
        return _spans(stay, [place for place in stay.places if place.typed_intensive and place.start])
    typed = [span for one in family for span in _spans(one, [place for place in one.places if place.typed_intensive])]
    typed += [(part.start, part.end) for part in parts if part.intensive and part.start]
    named = [span for one in family for span in _spans(one, [place for place in one.places if place.named_intensive])]
    return typed or named or ([(stay.start, stay.end)] if stay.intensive else [])


def _spans(encounter: Encounter, places: list[Place]) -> list[_Span]:
    """The periods spent in these places. With none of their own it is the encounter's, unless that had other units."""
    timed: list[_Span] = [(place.start, place.end or encounter.end) for place in places if place.start]
    only_there = places and all(place in places or not place.unit for place in encounter.places)
    return timed or ([(encounter.start, encounter.end)] if only_there else [])


def _units(stay: Encounter, parts: list[Encounter]) -> Iterator[tuple[str, _Span]]:
    """Where a stay was spent, other than in what is known to be intensive care."""
    for one in (stay, *parts):
        if one is not stay and (one.intensive or one.setting != Setting.HOSPITAL):
            continue
        places = [place for place in one.places if place.unit and (place.start or one is not stay)]
        for place in places:
            if not (place.typed_intensive or place.named_intensive):
                yield from ((str(place.unit), span) for span in _spans(one, [place]))
        if one is not stay and not places and one.service:
            yield one.service, (one.start, one.end)
