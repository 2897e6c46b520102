"""The events of FHIR's clinical resources, each at the time when the record first held it."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import NamedTuple

from clinmm.data.importers.fhir import attachments
from clinmm.data.importers.fhir.codings import Coded, as_text, code_values, codes, label
from clinmm.data.importers.fhir.files import Entry, Json
from clinmm.data.importers.fhir.lookups import Lookups
from clinmm.data.importers.fhir.modifiers import LeftOut, require_factual, subject_of
from clinmm.data.importers.fhir.references import target
from clinmm.data.importers.fhir.times import Clock
from clinmm.data.importers.standard_codes import ICD

_UCUM = "http://unitsofmeasure.org"
_NUMBER = re.compile(r"[<>]?=? ?(-?\d+(?:\.\d+)?)")
_CULTURES = "FHIR//mimic.mit.edu/fhir/mimic/CodeSystem/mimic-microbiology"
_DISCHARGE_SUMMARY = "18842-5"


class Event(NamedTuple):
    """One event from a clinical resource."""

    code: str
    description: str | None
    time: datetime | None
    numeric_value: float | None = None
    unit: str | None = None
    text_value: str | None = None
    at_discharge: bool = False
    """Whether, if it falls in a hospital stay, it was known only at the stay's end."""
    binary: str | None = None
    """The id of the Binary that has a note's text."""


def events_of(entry: Entry, lookups: Lookups, clocks: Mapping[str, Clock]) -> tuple[str, list[Event]]:
    """The resource's `subject_id` and events. Raises `LeftOut` if it has none."""
    resource = entry.resource
    if entry.kind not in _READERS:
        raise LeftOut("of a type that is not imported")
    require_factual(resource)
    subject_id = subject_of(resource, lookups.people)
    if not (events := list(_READERS[entry.kind](_Reader(lookups, subject_id, clocks[subject_id]), entry))):
        raise LeftOut("with no code")
    if any(event.time is None for event in events):
        raise LeftOut("that do not say when they were known")
    return subject_id, events


def is_unissued_lab(entry: Entry) -> bool:
    """Whether the resource is a laboratory result that does not say when it was issued."""
    if entry.kind != "Observation" or "issued" in entry.resource:
        return False
    return "laboratory" in code_values(*entry.resource.get("category", ()))


class _Reader:
    """Makes events from one patient's resources, with a method for each type."""

    def __init__(self, lookups: Lookups, subject_id: str, clock: Clock) -> None:
        self._lookups, self._subject_id, self._clock = lookups, subject_id, clock

    def _issued(self, resource: Json) -> datetime | None:
        effective, issued = _when(resource, "effective", "end", "start"), resource.get("issued")
        if not issued:
            return self._clock.latest(effective)
        return max(self._clock.exact(issued), self._clock.earliest(effective or issued))

    def _encounter_end(self, reference: Json | None) -> str | None:
        cited = target(reference, "Encounter")
        encounter = self._lookups.encounter(self._subject_id, cited and cited.name)
        return encounter.end if encounter else None

    def observation(self, entry: Entry) -> Iterator[Event]:
        resource, time = entry.resource, self._issued(entry.resource)
        results = [(part, value) for part in [resource, *resource.get("component", ())] if (value := _value(part))]
        if not results:
            raise LeftOut("with no number, text or coded answer")
        for part, value in results:
            for code, name in codes(part.get("code")):
                if code.startswith(_CULTURES) and "issued" not in resource:
                    raise LeftOut("that date a culture's result to its sampling")
                yield Event(code, name, time, *value)

    def condition(self, entry: Entry) -> Iterator[Event]:
        """Yield a diagnosis at the time when it was recorded. Its onset is earlier, and so is never used alone."""
        resource = entry.resource
        recorded = resource.get("recordedDate")
        is_problem = bool(recorded) and "problem-list-item" in code_values(*resource.get("category", ()))
        ended = None if is_problem else self._encounter_end(resource.get("encounter"))
        time = self._clock.latest(recorded, ended) or self._clock.latest(resource.get("meta", {}).get("lastUpdated"))
        if time and (onset := _when(resource, "onset", "start")):
            time = max(time, self._clock.earliest(onset))
        for code, name in codes(resource.get("code")):
            yield Event(code, name, time, at_discharge=not is_problem)

    def procedure(self, entry: Entry) -> Iterator[Event]:
        resource = entry.resource
        performed, ended = _when(resource, "performed", "start", "end"), self._encounter_end(resource.get("encounter"))
        for code, name in codes(resource.get("code"), of_procedure=True):
            billed = bool(re.match(ICD, code)) or not performed
            yield Event(code, name, self._clock.latest(performed, ended if billed else None), at_discharge=billed)

    def _drugs(self, entry: Entry) -> list[Coded]:
        resource = entry.resource
        if "medicationCodeableConcept" in resource:
            return codes(resource["medicationCodeableConcept"])
        contained = {f"#{item.get('id')}": item for item in resource.get("contained", ())}

        def medication(reference: Json) -> Json:
            name = cited.name if (cited := target(reference, "Medication")) else ""
            found = contained.get(name) or self._lookups.medications.get(name, entry.file)
            return found or {"code": {"text": reference.get("display")}}

        drug = medication(resource.get("medicationReference", {}))
        parts = [
            item.get("itemCodeableConcept") or medication(item.get("itemReference", {})).get("code")
            for item in drug.get("ingredient") or ()
        ]
        return codes(drug.get("code")) or [coded for part in parts for coded in codes(part)]

    def medication(self, entry: Entry) -> Iterator[Event]:
        resource, dose = entry.resource, None
        match entry.kind:
            case "MedicationRequest":
                when = resource.get("authoredOn")
                doses = [dose for step in resource.get("dosageInstruction", ()) for dose in step.get("doseAndRate", ())]
                dose = doses[0].get("doseQuantity") if doses else None
            case "MedicationAdministration":
                # A rate is known from the start, but the dose of an infusion only at its end.
                rate, dose = (resource.get("dosage", {}).get(key) for key in ("rateQuantity", "dose"))
                when = _when(resource, "effective", *(["end", "start"] if dose and not rate else ["start", "end"]))
                dose = rate or dose
            case "MedicationDispense":
                when = resource.get("whenHandedOver") or resource.get("whenPrepared")
            case _:
                when = resource.get("dateAsserted") or self._encounter_end(resource.get("context"))
        drugs = self._drugs(entry)
        amount = _quantity(dose) if dose and len(drugs) == 1 else (None, None)
        for code, name in drugs:
            yield Event(code, name, self._clock.latest(when), *amount)

    def immunization(self, entry: Entry) -> Iterator[Event]:
        time = self._clock.latest(entry.resource.get("occurrenceDateTime"), entry.resource.get("recorded"))
        return (Event(code, name, time) for code, name in codes(entry.resource.get("vaccineCode")))

    def allergy(self, entry: Entry) -> Iterator[Event]:
        resource = entry.resource
        time = self._clock.latest(resource.get("recordedDate") or self._encounter_end(resource.get("encounter")))
        return (Event(f"ALLERGY//{code}", name, time) for code, name in codes(resource.get("code")))

    def document(self, entry: Entry) -> Iterator[Event]:
        resource, context = entry.resource, entry.resource.get("context", {})
        attached = [content.get("attachment", {}) for content in resource.get("content", ())]
        ended = context.get("period", {}).get("end") or self._encounter_end(
            next(iter(context.get("encounter", ())), None)
        )
        time = self._clock.latest(resource.get("date"), *(item.get("creation") for item in attached))
        return self._attached(entry, resource.get("type"), time or self._clock.latest(ended), attached)

    def report(self, entry: Entry) -> Iterator[Event]:
        resource = entry.resource
        attached, conclusion = resource.get("presentedForm", []), as_text(resource.get("conclusion"))
        return self._attached(entry, resource.get("code"), self._issued(resource), attached, conclusion)

    def media(self, entry: Entry) -> Iterator[Event]:
        resource = entry.resource
        time = self._clock.latest(_when(resource, "created", "end", "start"), resource.get("issued"))
        return self._attached(entry, resource.get("modality"), time, [resource.get("content", {})])

    def _attached(
        self,
        entry: Entry,
        kind: Json | None,
        time: datetime | None,
        attached: list[Json],
        conclusion: str | None = None,
    ) -> Iterator[Event]:
        name = label(kind)
        paths = [attachments.local_path(item, entry.file.parent) for item in attached if attachments.is_image(item)]
        images = [Event(f"IMAGE//{name or 'image'}", name, time, text_value=path) for path in paths if path]
        is_summary = _DISCHARGE_SUMMARY in code_values(kind) or "discharge" in (name or "").lower()
        note = Event(f"NOTE//{name or 'note'}", name, time, at_discharge=is_summary)
        best = attachments.best_text(attached) or {}
        if text := attachments.note_text(best) or conclusion:
            return iter([*images, note._replace(text_value=as_text(text))])
        if binary := attachments.binary_id(best):
            return iter([*images, note._replace(binary=binary)])
        if not images:
            raise LeftOut("with no text, and no image that is a local file")
        return iter(images)


def _when(resource: Json, stem: str, *ends: str) -> str | None:
    """The time in a choice element such as effective[x]. For a period, it is the first of `ends` that is there."""
    period = resource.get(f"{stem}Period", {})
    choices = [resource.get(f"{stem}DateTime"), resource.get(f"{stem}Instant"), *map(period.get, ends)]
    return next(filter(None, choices), None)


def _value(result: Json) -> tuple[float | None, str | None, str | None] | None:
    """The number, the unit and the text of value[x]."""
    if "value" in result.get("valueQuantity", ()):
        return *_quantity(result["valueQuantity"]), None
    if (whole := result.get("valueInteger", result.get("valueBoolean"))) is not None:
        return float(whole), None, None
    if number := _NUMBER.fullmatch(as_text(result.get("valueString")) or ""):
        return float(number[1]), None, None
    text = as_text(result.get("valueString") or result.get("valueDateTime"))
    text = text or label(result.get("valueCodeableConcept"))
    return (None, None, text) if text else None


def _quantity(quantity: Json) -> tuple[float | None, str | None]:
    code, spelled, value = quantity.get("code"), quantity.get("unit"), float(quantity.get("value", math.nan))
    unit = code or spelled if quantity.get("system") == _UCUM else spelled or code
    return value if math.isfinite(value) else None, as_text(unit)


_READERS: dict[str, Callable[[_Reader, Entry], Iterator[Event]]] = {
    "Observation": _Reader.observation,
    "Condition": _Reader.condition,
    "Procedure": _Reader.procedure,
    **{f"Medication{kind}": _Reader.medication for kind in ("Request", "Administration", "Dispense", "Statement")},
    "Immunization": _Reader.immunization,
    "AllergyIntolerance": _Reader.allergy,
    "DocumentReference": _Reader.document,
    "DiagnosticReport": _Reader.report,
    "Media": _Reader.media,
}
