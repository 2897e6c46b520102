"""An ontology as it is read from a file, before it is embedded."""

from dataclasses import dataclass, field

from clinmm.runtime.errors import ClinmmError

IS_A = "is_a"
NAME, SYNONYM, LOOSE = 1.0, 0.9, 0.6
"""The confidence of a link by a concept's name or code, by an exact synonym or a cross-reference, and by any other."""
MOST_CONCEPTS = 1_000_000

_SYSTEMS = {"SNOMEDCT_US": "SNOMED", "SNOMEDCT": "SNOMED", "SCTID": "SNOMED", "ICD-10": "ICD10CM", "ICD-9": "ICD9CM"}
_SYSTEMS |= {"LNC": "LOINC", "UMLS_CUI": "UMLS"}


def code_key(code: str) -> str:
    """The code in one spelling, the same for `ICD10CM/I50.9`, `ICD10CM:I50.9` and `ICD10CM//I509//primary`."""
    system, _, value = code.strip().upper().replace(":", "/").partition("/")
    system = _SYSTEMS.get(system, system)
    return f"{system}/{value.lstrip('/').partition('//')[0].replace('.', '')}"


@dataclass
class Ontology:
    """Concepts with their names, synonyms, codes and relations. A concept's id is the `code_key` of its code."""

    title: str
    names: dict[str, str] = field(default_factory=dict)
    terms: list[tuple[str, str, float]] = field(default_factory=list)
    """Concept, a way to say it, and the confidence."""
    codes: list[tuple[str, str, float]] = field(default_factory=list)
    """Concept, another code for it, and the confidence."""
    edges: list[tuple[str, str, str]] = field(default_factory=list)
    """Concept, relation, concept."""

    def add(self, concept: str, name: str) -> None:
        self.names[concept] = name
        if len(self.names) > MOST_CONCEPTS:
            raise ClinmmError(f"{self.title}: more than the limit of {MOST_CONCEPTS:,} concepts. Use a subset.")

    def keep_under(self, root: str) -> None:
        """Drop every concept that does not descend from this one."""
        children: dict[str, list[str]] = {}
        for child, relation, parent in self.edges:
            if relation == IS_A:
                children.setdefault(parent, []).append(child)
        kept, waiting = set(), [root]
        while waiting:
            kept.add(concept := waiting.pop())
            waiting += children.pop(concept, [])
        self.names = {concept: name for concept, name in self.names.items() if concept in kept}
