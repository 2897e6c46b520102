"""Looking up the resources that others refer to. They may come in any order, so they are read first."""

import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from clinmm.data.importers.encounters import Setting
from clinmm.data.importers.fhir import encounter_codes
from clinmm.data.importers.fhir.codings import as_text, label, mimic_id
from clinmm.data.importers.fhir.files import Entry, Json
from clinmm.data.importers.fhir.modifiers import LeftOut, require_factual, subject_of
from clinmm.data.importers.fhir.patients import People
from clinmm.data.importers.fhir.references import Index, names, target
from clinmm.data.importers.fhir.times import Clock, parse_time, valid_date
from clinmm.data.importers.fhir.versions import Resources

_SHARED = ("Patient", "Organization", "Location", "Medication")
LOOKUP_KINDS = (*_SHARED, "Encounter")
MOST_DEPTH = 10
"""How far a chain of `partOf` is followed. It may be a circle."""


class Location(NamedTuple):
    """What the import needs of a Location resource."""

    name: str | None
    typed_intensive: bool
    is_bedside: bool
    part_of: Json | None


class Place(NamedTuple):
    """Where a patient was during an encounter."""

    name: str | None
    unit: str | None
    """The name of the smallest place around it that is more than a bed or a room."""
    typed_intensive: bool
    named_intensive: bool
    start: str | None
    end: str | None


class Encounter(NamedTuple):
    """What the import needs of an Encounter resource."""

    subject_id: str
    setting: Setting
    kind: str
    service: str | None
    start: str | None
    end: str | None
    died: bool | None
    unknown_disposition: str | None
    intensive: bool
    part_of: str | None
    organization: str | None
    places: tuple[Place, ...]


class Lookups:
    """An export's patients, organizations, locations, medications and encounters, by the names that cite them."""

    def __init__(self, resources: Resources, left_out: Counter[str]) -> None:
        self.people, self.medications = People(resources), Index[Json]()
        self.encounters: list[Encounter] = []
        self._organizations, self._locations = Index[str](), Index[Location]()
        self._encounters: dict[tuple[str, str], Encounter] = {}
        self._read(resources, _SHARED, left_out)
        self.people.link()
        self._read(resources, ["Encounter"], left_out)

    def encounter(self, subject_id: str, name: str | None) -> Encounter | None:
        """The patient's own encounter of this name, if there is one."""
        return self._encounters.get((subject_id, name or ""))

    def organization(self, name: str | None) -> str | None:
        """The Organization's own name, or else the reference. A `display` could let one patient name another's site."""
        return name and (self._organizations.get(name, Path()) or name)

    def clocks(self, zone: str | None) -> dict[str, Clock]:
        """The clock of each `subject_id`. It depends on that patient's record alone, as patient-level privacy needs."""
        offsets: defaultdict[str, set[timedelta]] = defaultdict(set)
        for encounter in self.encounters:
            found = (parse_time(text).utcoffset() for text in (encounter.start, encounter.end) if text)
            offsets[encounter.subject_id].update(offset for offset in found if offset is not None)
        return {subject_id: Clock.of(zone, offsets[subject_id]) for subject_id in self.people.records}

    def _read(self, resources: Resources, kinds: Collection[str], left_out: Counter[str]) -> None:
        for entry in resources.current(kinds):
            try:
                with entry.checked():
                    self._add(entry)
            except LeftOut as reason:
                left_out[f"{entry.kind} resources {reason}"] += 1

    def _add(self, entry: Entry) -> None:
        resource = entry.resource
        require_factual(resource)
        match entry.kind:
            case "Patient":
                self.people.add(entry, self._cited_organization(resource.get("managingOrganization")))
            case "Organization":
                self._organizations.add(entry, as_text(resource.get("name") or resource.get("id")) or "")
            case "Location":
                self._locations.add(entry, _location(resource))
            case "Medication":
                self.medications.add(entry, {key: resource.get(key) for key in ("code", "ingredient")})
            case _:
                self.encounters.append(encounter := self._encounter(entry))
                for name in names(entry):
                    self._encounters.setdefault((encounter.subject_id, name), encounter)

    def _encounter(self, entry: Entry) -> Encounter:
        resource = entry.resource
        setting, kind = encounter_codes.setting(resource)
        whole = target(resource.get("partOf"), "Encounter")
        used = (place for place in resource.get("location", ()) if place.get("status") not in ("planned", "reserved"))
        return Encounter(
            subject_of(resource, self.people),
            setting,
            sys.intern(kind),
            label(resource.get("serviceType")),
            *_period(resource),
            *encounter_codes.discharge_outcome(resource.get("hospitalization", {}).get("dischargeDisposition")),
            encounter_codes.is_intensive_encounter(resource),
            whole and whole.name,
            self._cited_organization(resource.get("serviceProvider")),
            tuple(self._place(place, entry) for place in used),
        )

    def _place(self, place: Json, entry: Entry) -> Place:
        chain = list(self._with_parents(place.get("location"), entry))
        if mimic_id(entry.resource, "encounter-hosp"):  # Its stays in intensive care are Encounters of their own.
            return Place(chain[0].name if chain else None, None, False, False, None, None)
        is_bedside = encounter_codes.is_bedside(place.get("physicalType"))
        units = [location.name for location in chain[is_bedside:] if not location.is_bedside]
        nearest = [*units[:1], *(one.name for one in chain[:1])]
        return Place(
            chain[0].name if chain else None,
            units[0] if units else None,
            any(location.typed_intensive for location in chain),
            any(encounter_codes.is_intensive_name(name or "") for name in nearest),
            *_period(place),
        )

    def _with_parents(self, reference: Json | None, entry: Entry) -> Iterator[Location]:
        """A Location, and then those that it is part of."""
        contained = {f"#{item.get('id')}": item for item in entry.resource.get("contained", ())}
        for _ in range(MOST_DEPTH):
            if not reference:
                return
            name = cited.name if (cited := target(reference, "Location")) else None
            location = _location(contained[name]) if name in contained else self._locations.get(name, entry.file)
            yield (location := location or Location(as_text(reference.get("display") or name), False, False, None))
            reference = location.part_of

    def _cited_organization(self, reference: Json | None) -> str | None:
        cited = target(reference, "Organization")
        name = as_text(cited.name if cited else (reference or {}).get("display"))
        return name and sys.intern(name)


def _location(resource: Json) -> Location:
    return Location(
        as_text(resource.get("name") or resource.get("id")),
        encounter_codes.is_intensive_type(list(resource.get("type", ()))),
        encounter_codes.is_bedside(resource.get("physicalType")),
        resource.get("partOf"),
    )


def _period(holder: Json) -> tuple[str | None, str | None]:
    period = holder.get("period", {})
    return valid_date(period.get("start")), valid_date(period.get("end"))
