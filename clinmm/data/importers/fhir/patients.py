"""Patient resources as people. Records that are linked are one person."""

from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

from clinmm.data.importers.fhir.codings import as_text, mimic_id
from clinmm.data.importers.fhir.files import Entry
from clinmm.data.importers.fhir.references import Target, names, target
from clinmm.data.importers.fhir.times import birth, valid_date
from clinmm.data.importers.fhir.versions import Resources


class Patient(NamedTuple):
    """What the import needs of a Patient resource."""

    id: str
    born: datetime | None
    gender: str | None
    death: str | bool
    server: str | None
    """That of its `fullUrl`."""
    links: tuple[tuple[str, Target], ...]
    organization: str | None


class People:
    """The people of an export. `add` every Patient, and then `link` them."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._patients: list[Patient] = []
        self._by_name: defaultdict[str, list[Patient]] = defaultdict(list)
        self.records: dict[str, list[Patient]] = {}
        """By `subject_id`, which is the id of the first."""
        self.present: dict[str, str] = {}
        """The `subject_id` for each id, even of a linked record that the export lacks."""

    def add(self, entry: Entry, organization: str | None) -> None:
        resource, url = entry.resource, target({"reference": entry.url}, "Patient")
        if not (own := as_text(mimic_id(resource, "patient") or resource.get("id") or (url and url.name))):
            raise ValueError("it has no id")
        links = ((link.get("type"), target(link.get("other"), "Patient")) for link in resource.get("link", ()))
        patient = Patient(
            own,
            birth(resource["birthDate"]) if resource.get("birthDate") else None,
            as_text(resource.get("gender")),
            valid_date(resource.get("deceasedDateTime")) or resource.get("deceasedBoolean") is True,
            url.server if url else None,
            tuple((kind, other) for kind, other in links if other),
            organization,
        )
        self._patients.append(patient)
        for name in dict.fromkeys(names(entry)):
            self._by_name[name].append(patient)

    def link(self) -> None:
        """Merge the records that have a link of any type. The record that is still in use gives the person's id."""
        groups = {patient.id: {patient.id} for patient in self._patients}
        retired = set()
        for patient in self._patients:
            for kind, other in patient.links:
                found = [record.id for record in self._found(other) if record.id != patient.id]
                absent = f"{other.server}/{other.name}" if other.server else other.name
                for name in found or [absent]:
                    whole = groups[patient.id] | groups.get(name, {name})
                    groups |= dict.fromkeys(whole, whole)
                    retired |= {name} if kind == "replaces" else {patient.id} if kind != "seealso" else set()
        for patient in sorted(self._patients, key=lambda patient: (patient.id in retired, patient.id)):
            if patient.id not in self.present:
                self.present |= dict.fromkeys(groups[patient.id], patient.id)
            self.records.setdefault(self.present[patient.id], []).append(patient)

    def subject_id(self, cited: Target | None) -> str | None:
        """The person that a reference cites, or None if that is unlisted, ambiguous or at another server."""
        if not cited:
            return None
        if cited.name not in self._by_name:
            return self.present.get(cited.name) if self._is_ours(cited, None) else None
        found = {self.present[patient.id] for patient in self._found(cited)}
        return found.pop() if len(found) == 1 else None

    def is_elsewhere(self, cited: Target | None) -> bool:
        """Whether the reference has a listed patient's name, but another server."""
        return bool(cited and cited.name in self._by_name and not self._found(cited))

    def _found(self, cited: Target) -> list[Patient]:
        return [patient for patient in self._by_name.get(cited.name, ()) if self._is_ours(cited, patient.server)]

    def _is_ours(self, cited: Target, home: str | None) -> bool:
        """Whether the reference is to the patient's server: `home`, or else the one that all their records cite."""
        if cited.server in (None, home) or cited.server in self._resources.servers:
            return True
        return not (home or self._resources.servers) and self._resources.cited_at.get(cited.name) == {cited.server}
