"""What the codes of an Encounter or a Location say about a stay. A code counts only in its own system."""

import re
from collections.abc import Iterable, Iterator

from clinmm.data.importers.encounters import DEATH, INTENSIVE_CARE, NOT_DEATH, NOT_INTENSIVE_CARE, Setting
from clinmm.data.importers.fhir.codings import as_text, label, mimic_id, system_key
from clinmm.data.importers.fhir.files import Json

_Codes = dict[str, str]
"""For a pattern of code systems, a pattern of codes. `^$` is for a coding that names no system."""
_SNOMED, _HL7 = r"snomed\.info|113883\.6\.96$", r"^$|(?<!v2)[-/]Act(Encounter)?Code$|113883\.5\.4$"
_PATIENT_CLASS, _UB04 = r"v2[-/]0004$|113883\.1[28]\.[45]$", r"nubc|113883\.6\.301\.5$|v2[-/]0112$|113883\.12\.112$"
_DISPOSITIONS, _CONTACT = r"^$|hl7\.org.*/discharge-disposition$", "kontaktart-de$"
_SETTINGS: dict[Setting, _Codes] = {
    Setting.HOSPITAL: {_HL7: "IMP|ACUTE|NONAC|OBSENC|SS", _PATIENT_CLASS: "I"},
    Setting.EMERGENCY: {_HL7: "EMER", _PATIENT_CLASS: "E"},
    Setting.OUTPATIENT: {_HL7: "AMB|HH|VR|FLD|PRENC", _PATIENT_CLASS: "O|P|R"},
}
_NOT_A_STAY: _Codes = {_CONTACT: "begleitperson|(vor|nach|teil)stationaer|(tages|nacht)klinik|stationsaequivalent"}
"""German profiles give the class of an inpatient to a companion, and to care by day or at home."""
_WARD: _Codes = {_CONTACT: "normalstationaer"}
_INTENSIVE: _Codes = {
    r"^$|RoleCode$|RoleType$|113883\.5\.111$": "ICU|PEDICU|PEDNICU|CCU",
    # Admission to intensive care, the unit, and its adult, cardiac, neurological, paediatric, respiratory, neonatal,
    # surgical, burns and medical kinds.
    _SNOMED: "305351004|3099(04001|05000|07008|09006|10001|11002)|405269005|418433008|426439001|441994008",
    r"hsloc|113883\.6\.259$": r"10(2[5-9]|3[0-59]|4[02-7])-\d",  # The CDC's critical care locations.
    _CONTACT: "intensivstationaer",
    "Fachabteilungsschluessel": r"36\d\d|\d\d36",
}
_DIED: _Codes = {
    _DISPOSITIONS: "exp",
    _UB04: "20|4[012]",
    _SNOMED: "371828006|419099009|183676005|397709008",
    "Entlassungsgrund(ErsteUndZweiteStelle)?$": r"07\d?",
}
_LEFT_ALIVE: _Codes = {
    _DISPOSITIONS: "home|alt-home|other-hcf|hosp|long|aadvice|psy|rehab|snf",
    _UB04: r"0?[1-7]|[56]\d",
    "EntlassungsgrundErsteUndZweiteStelle$": "0[1-689]|1[01]",
    "mimic-discharge-disposition$": ".*",
}
_RECOGNISED: _Codes = dict.fromkeys((_DISPOSITIONS.removeprefix("^$|"), _UB04, "Entlassungsgrund", "NullFlavor"), ".*")
_BEDSIDE: _Codes = {"^$|location-physical-type$": "bd|ro"}


def setting(encounter: Json) -> tuple[Setting, str]:
    """Where the encounter took place, and the source's own code for its kind."""
    coding = encounter.get("class", {})
    kind, system = (as_text(coding.get("code")) or "unknown").upper(), system_key(as_text(coding.get("system")) or "")
    if mimic_id(encounter, "encounter-hosp"):  # MIMIC-IV on FHIR uses the class for how urgent an admission was.
        return Setting.HOSPITAL, kind
    found = next((name for name, codes in _SETTINGS.items() if _matching(codes, [{"coding": [coding]}])), None)
    if found == Setting.HOSPITAL and (contact := _matching(_NOT_A_STAY, encounter.get("type", ()))):
        return Setting.UNKNOWN, f"{kind}//{contact}"
    return (found, kind) if found else (Setting.UNKNOWN, f"{kind}//{system}" if system else kind)


def is_intensive_encounter(encounter: Json) -> bool:
    """Whether the encounter's own service, type or class shows intensive care."""
    concepts = [encounter.get("serviceType"), *encounter.get("type", ())]
    own = {"coding": [encounter.get("class", {})]}
    return bool(mimic_id(encounter, "encounter-icu")) or (
        not _matching(_WARD, concepts) and (is_intensive_type(concepts) or any(map(is_intensive_name, _texts([own]))))
    )


def is_intensive_type(concepts: list[Json | None]) -> bool:
    """Whether a code or a text of these concepts means intensive care."""
    return bool(_matching(_INTENSIVE, concepts)) or any(map(is_intensive_name, _texts(concepts)))


def is_intensive_name(name: str) -> bool:
    return bool(re.search(INTENSIVE_CARE, name)) and not re.search(NOT_INTENSIVE_CARE, name)


def is_bedside(physical_type: Json | None) -> bool:
    """Whether a physical type is a bed or a room, and so smaller than a unit."""
    return bool(_matching(_BEDSIDE, [physical_type]))


def discharge_outcome(disposition: Json | None) -> tuple[bool | None, str | None]:
    """Whether a discharge disposition means that the patient died, or else its code if that is not recognised."""
    concepts = [disposition]
    texts = [*_texts(concepts), *(code for _, code, _ in _codings(concepts))]
    if _matching(_DIED, concepts) or any(re.search(DEATH, text) and not re.search(NOT_DEATH, text) for text in texts):
        return True, None
    if _matching(_LEFT_ALIVE, concepts):
        return False, None
    if _matching(_RECOGNISED, concepts):
        return None, None
    own = ("//".join(filter(None, (code, system))) for system, code, _ in _codings(concepts) if code)
    return None, next(own, label(disposition))


def _codings(concepts: Iterable[Json | None]) -> Iterator[tuple[str, str, str]]:
    """Each system, code and display. German profiles put the reason for a discharge in nested extensions."""
    for concept in filter(None, concepts):
        for coding in filter(None, [*concept.get("coding", ()), concept.get("valueCoding")]):
            system, code, display = (as_text(coding.get(key)) or "" for key in ("system", "code", "display"))
            yield system_key(system), code, display
        yield from _codings([concept.get("valueCodeableConcept"), *concept.get("extension", ())])


def _texts(concepts: list[Json | None]) -> list[str]:
    texts = [as_text(concept.get("text")) for concept in concepts if concept]
    return list(filter(None, [*texts, *(display for _, _, display in _codings(concepts))]))


def _matching(known: _Codes, concepts: Iterable[Json | None]) -> str | None:
    """The first of the concepts' codes that is `known`."""
    for system, code, _ in _codings(concepts):
        for systems, codes in known.items():
            if re.search(systems, system, re.IGNORECASE) and re.fullmatch(codes, code, re.IGNORECASE):
                return code
    return None
