"""Leaving out resources that record no fact about their patient, such as cancelled ones."""

from clinmm.data.importers.fhir.codings import code_values
from clinmm.data.importers.fhir.files import Json
from clinmm.data.importers.fhir.patients import People
from clinmm.data.importers.fhir.references import target

_VOID = {"entered-in-error", "cancelled", "planned", "draft", "not-done", "not-taken", "intended", "preparation"}
_VOID |= {"declined", "registered", "refuted", "differential"}
"""The statuses of what did not happen, or not yet."""
_PARTS_READ = ["component", "hospitalization", "location", "dosage", "dosageInstruction", "ingredient", "content"]
_PARTS_READ += ["context", "link", "contained"]
_OWN = ("Condition/", "Procedure/", "Encounter/", "Observation/", "Device/")
"""An observation whose focus is one of these is still about the patient."""


class LeftOut(Exception):
    """A resource is not imported. The message gives the reason, and completes "12 Observation resources ..."."""


def require_factual(resource: Json) -> None:
    """Raise `LeftOut` if the resource did not happen, or has a modifier that may change its meaning."""
    statuses = {resource.get("status"), resource.get("docStatus"), *code_values(resource.get("verificationStatus"))}
    if statuses & _VOID or resource.get("doNotPerform") or resource.get("intent") in ("proposal", "option"):
        raise LeftOut("whose status says that they did not happen")
    found = [resource[name] for name in _PARTS_READ if name in resource]
    parts = [part for each in found for part in (each if isinstance(each, list) else [each])]
    if resource.get("implicitRules") or any(part.get("modifierExtension") for part in [resource, *parts]):
        raise LeftOut("with a modifierExtension or implicitRules, which may change their meaning")


def subject_of(resource: Json, people: People) -> str:
    """The `subject_id` of the person whom the resource is about."""
    cited = target(resource.get("subject") or resource.get("patient"), "Patient")
    if not (subject_id := people.subject_id(cited)):
        raise LeftOut("of a patient at another server" if people.is_elsewhere(cited) else "of an unlisted patient")
    for focus in resource.get("focus", ()):
        where = f"/{focus.get('type')}/{focus.get('reference')}"
        if people.subject_id(target(focus, "Patient")) != subject_id and not any(f"/{kind}" in where for kind in _OWN):
            raise LeftOut("whose focus is not the patient, such as a donor or a fetus")
    return subject_id
