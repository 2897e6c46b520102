"""Patients and Encounters as births, sexes, visits, stays and deaths."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime

import meds
import polars as pl

from clinmm.data.codes import DISCHARGED_TO
from clinmm.data.importers.encounters import VISITS, Setting, Timeline
from clinmm.data.importers.fhir.clock import Clock
from clinmm.data.importers.fhir.directory import DEEPEST, Directory, Encounter, Place
from clinmm.data.importers.job import Job
from clinmm.data.importers.stays import DEATHS

_SEXES = {"male": "M", "female": "F"}
_EVENTS = pl.Schema({"subject_id": pl.String(), "time": pl.Datetime("us"), "code": pl.String(), "site": pl.String()})
_Span = tuple[str | None, str | None]
_Visit = tuple[str, datetime | None, datetime | None, bool | None, str | None, str, str | None, None, bool]


class Encounters:
    """Once `events` is spent, `timeline.hospital` has the stays."""

    def __init__(self, directory: Directory, clocks: Mapping[str, Clock], job: Job) -> None:
        self._directory, self._clocks, self._job = directory, clocks, job
        self.timeline = Timeline(job)

    def events(self) -> Iterator[pl.DataFrame]:
        families = defaultdict(list)
        for encounter in self._directory.encounters:
            families[self._whole(encounter)].append(encounter)
        rows = [visit for whole, family in families.items() for visit in self._visits(whole, family)]
        visits = pl.DataFrame(rows, VISITS, orient="row")
        yield pl.DataFrame([*self._people(), *self._unknown_fates()], _EVENTS, orient="row")
        yield from self.timeline.add(visits)
        deaths = pl.DataFrame(self._deaths(), DEATHS, orient="row")
        yield from self.timeline.close(deaths)
        yield self._last_seen(visits, deaths)

    def _people(self) -> Iterator[tuple[str, datetime | None, str, str | None]]:
        for subject_id, records in self._directory.people.records.items():
            self._job.left_out["Patient resources linked to another, to which their events went"] += len(records) - 1
            if born := next(filter(None, (record.born for record in records)), None):
                yield subject_id, born, meds.birth_code, None
            sex = next(filter(None, (_SEXES.get((record.gender or "").lower()) for record in records)), "UNKNOWN")
            organization = next(filter(None, (record.organization for record in records)), None)
            yield subject_id, None, f"GENDER//{sex}", self._organization(organization)

    def _unknown_fates(self) -> Iterator[tuple[str, datetime | None, str, None]]:
        for encounter in self._directory.encounters:
            if encounter.unknown_fate and encounter.end:
                time = self._clocks[encounter.subject_id].latest(encounter.end)
                yield encounter.subject_id, time, f"{DISCHARGED_TO}//{encounter.unknown_fate}", None

    def _deaths(self) -> Iterator[tuple[str, datetime, datetime | None]]:
        for subject_id, records in self._directory.people.records.items():
            for death in (record.death for record in records if isinstance(record.death, str)):
                yield subject_id, self._clocks[subject_id].earliest(death), self._clocks[subject_id].latest(death)

    def _last_seen(self, visits: pl.DataFrame, deaths: pl.DataFrame) -> pl.DataFrame:
        """Someone who died at an unknown time was followed until their last encounter, and is no survivor after it."""
        dead = {name for name, records in self._directory.people.records.items() if any(one.death for one in records)}
        dead -= {*deaths["subject_id"], *visits.filter("died").drop_nulls("end")["subject_id"]}
        self._job.left_out["deaths with no date"] += len(dead)
        last = pl.max_horizontal("start", "end").max()
        seen = visits.filter(pl.col("subject_id").is_in(dead)).group_by("subject_id").agg(time=last)
        return seen.drop_nulls().with_columns(code=pl.lit("OBSERVATION_PERIOD_END"))

    def _whole(self, encounter: Encounter) -> Encounter:
        """The outermost stay that an encounter is part of, or an emergency that outlasts it, or else itself."""
        whole = outer = encounter
        latest = self._clocks[encounter.subject_id].latest
        for _ in range(DEEPEST):
            if not (found := self._directory.encounter(outer.subject_id, outer.part_of)):
                break
            outer = found
            outlasts = outer.end and whole.end and latest(outer.end, whole.end) == latest(outer.end)
            if outer.start and (outer.setting == Setting.HOSPITAL or (outer.setting == Setting.EMERGENCY and outlasts)):
                whole = outer
        return whole

    def _visits(self, whole: Encounter, family: list[Encounter]) -> Iterator[_Visit]:
        """`family` is `whole` and its parts."""
        latest = self._clocks[whole.subject_id].latest
        site = next(filter(None, map(self._site, [whole, *family])), None)

        def visit(span: _Span, setting: Setting, kind: str | None, died: bool | None = None) -> _Visit:
            return whole.subject_id, latest(span[0]), latest(span[1]), died, site, setting.value, kind, None, admitted

        parts = [part for part in family if part is not whole]
        intensive = _intensive_care(whole, parts)
        admitted = bool(intensive) or any(part.setting == Setting.HOSPITAL for part in parts)
        died = any(part.died and part.end for part in parts) or whole.died
        yield visit((whole.start, whole.end), whole.setting, whole.kind, died)
        yield from (visit(span, Setting.ICU, None) for span in intensive)
        for part in parts:
            if part.setting != Setting.HOSPITAL and not (part.intensive and intensive):
                yield (*visit((part.start, part.end), part.setting, part.kind)[:-1], False)
        if admitted or whole.setting == Setting.HOSPITAL:
            yield from (visit(span, Setting.UNIT, name) for name, span in _units(whole, parts) if span not in intensive)

    def _site(self, encounter: Encounter) -> str | None:
        if self._job.site_by != "location":
            return self._organization(encounter.organization)
        return encounter.places[0].name if encounter.places else None

    def _organization(self, name: str | None) -> str | None:
        return self._directory.organization(name) if self._job.site_by == "organization" else None


def _intensive_care(whole: Encounter, parts: list[Encounter]) -> list[_Span]:
    """By the finest and surest record that the stay has: its parts' and places' types, their names, or its own type."""
    family = [whole, *parts]
    if whole.setting == Setting.OUTPATIENT:  # Such as the unit's clinic for those who have left it.
        return _spans(whole, [place for place in whole.places if place.typed_intensive and place.start])
    typed = [span for one in family for span in _spans(one, [place for place in one.places if place.typed_intensive])]
    typed += [(part.start, part.end) for part in parts if part.intensive and part.start]
    named = [span for one in family for span in _spans(one, [place for place in one.places if place.named_intensive])]
    return typed or named or ([(whole.start, whole.end)] if whole.intensive else [])


def _spans(encounter: Encounter, places: list[Place]) -> list[_Span]:
    """Places with no period of their own have the encounter's, unless it was also in another unit."""
    timed: list[_Span] = [(place.start, place.end or encounter.end) for place in places if place.start]
    only_there = places and all(place in places or not place.unit for place in encounter.places)
    return timed or ([(encounter.start, encounter.end)] if only_there else [])


def _units(whole: Encounter, parts: list[Encounter]) -> Iterator[tuple[str, _Span]]:
    """Where a stay was spent, other than in what is known to be intensive care."""
    for one in (whole, *parts):
        if one is not whole and (one.intensive or one.setting != Setting.HOSPITAL):
            continue
        places = [place for place in one.places if place.unit and (place.start or one is not whole)]
        for place in places:
            if not (place.typed_intensive or place.named_intensive):
                yield from ((str(place.unit), span) for span in _spans(one, [place]))
        if one is not whole and not places and one.service:
            yield one.service, (one.start, one.end)
