"""FHIR's CodeableConcepts as codes of site data."""

import re
from functools import lru_cache

from clinmm.data.importers.fhir.files import Json
from clinmm.data.importers.standard_codes import ICD

Coded = tuple[str, str | None]
"""A code and its description."""
_HL7, _OID, _MIMIC = "hl7.org/fhir/sid/", "urn:oid:2.16.840.1.113883.6.", "mimic.mit.edu/fhir/mimic/codesystem/mimic-"
_SYSTEMS = {
    "LOINC": ["loinc.org", f"{_OID}1"],
    "SNOMED": ["snomed.info/sct", f"{_OID}96"],
    "RXNORM": ["nlm.nih.gov/research/umls/rxnorm", f"{_OID}88"],
    "ICD9CM": [f"{_HL7}icd-9-cm", f"{_HL7}icd-9-cm/diagnosis", f"{_OID}103", f"{_MIMIC}diagnosis-icd9"],
    "ICD9PROC": [f"{_HL7}icd-9-cm/procedure", f"{_OID}104", f"{_MIMIC}procedure-icd9"],
    "ICD10": [f"{_HL7}icd-10", f"{_OID}3"],
    "ICD10CM": [f"{_HL7}icd-10-cm", f"{_OID}90", f"{_MIMIC}diagnosis-icd10"],
    "ICD10GM": ["fhir.de/codesystem/bfarm/icd-10-gm", "fhir.de/codesystem/dimdi/icd-10-gm"],
    "ICD10PCS": ["cms.gov/medicare/coding/icd10", f"{_OID}4", f"{_MIMIC}procedure-icd10"],
    "CPT4": ["ama-assn.org/go/cpt", f"{_OID}12"],
    "ATC": ["whocc.no/atc", "fhir.de/codesystem/bfarm/atc"],
    "CVX": [f"{_HL7}cvx"],
    "NDC": [f"{_HL7}ndc", f"{_MIMIC}medication-ndc"],
    "MIMIC": [_MIMIC + name for name in ("d-labitems", "d-items", "chartevents-d-items", "medication-icu")],
}
_PREFIXES = {system: prefix for prefix, systems in _SYSTEMS.items() for system in systems}
_NO_CODE = ("NullFlavor", "data-absent-reason")
_OXIMETRY, _ARTERIAL_SATURATION = "LOINC/59408-5", "LOINC/2708-6"


def codes(concept: Json | None, *, of_procedure: bool = False) -> list[Coded]:
    """The code and description of each standard coding or, failing those, of the first local one or of the text."""
    if not concept:
        return []
    standard: dict[str, str | None] = {}
    local: list[Coded] = []
    for coding in concept.get("coding", ()):
        system, own = as_text(coding.get("system")) or "", as_text(coding.get("code"))
        name = as_text(coding.get("display") or concept.get("text"))
        if not own or system.endswith(_NO_CODE):
            continue
        if prefix := _PREFIXES.get(system_key(system).lower()):
            prefix = "ICD9PROC" if of_procedure and prefix == "ICD9CM" else prefix
            standard[f"{prefix}/{own.replace('.', '') if re.match(ICD, prefix) else own}"] = name
        else:
            local.append((f"FHIR//{system_key(system) or 'local'}//{own}", name))
    if _OXIMETRY in standard:
        standard.pop(_ARTERIAL_SATURATION, None)  # The vital signs profile demands it of pulse oximetry too.
    text = as_text(concept.get("text"))
    return list(standard.items()) or local[:1] or ([(f"FHIR//text//{text}", text)] if text else [])


def code_values(*concepts: Json | None) -> set[str]:
    """The concepts' codes without their systems, for a fixed list such as the statuses."""
    return {coding.get("code") for concept in concepts if concept for coding in concept.get("coding", ())} - {None}


def label(concept: Json | None) -> str | None:
    """The concept's text, or else its first display or code."""
    codings = (concept or {}).get("coding", ())
    names = [(concept or {}).get("text"), *(coding.get(key) for key in ("display", "code") for coding in codings)]
    return as_text(next(filter(None, names), None))


def mimic_id(resource: Json, kind: str) -> str | None:
    """The resource's MIMIC-IV identifier of this kind, if it has one."""
    system = f"http://mimic.mit.edu/fhir/mimic/identifier/{kind}"
    return next((item.get("value") for item in resource.get("identifier", ()) if item.get("system") == system), None)


def as_text(value: object) -> str | None:
    """A JSON value as stripped text, or None if it is empty. Half of a surrogate pair is replaced."""
    text = "" if value is None else str(value).strip()
    return (text if text.isascii() else text.encode(errors="replace").decode()) or None


@lru_cache(maxsize=1024)
def system_key(system: str) -> str:
    """A code system's URL without its scheme, `www.` and final slash."""
    return re.sub(r"^https?://(www\.)?|/$", "", system.strip())
