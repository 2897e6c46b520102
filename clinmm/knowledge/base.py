"""Concepts with their embeddings, and the links to them from codes and from text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from clinmm.knowledge.ontology import IS_A, LOOSE, Ontology, code_key
from clinmm.knowledge.text import MOST_CHARACTERS, clauses, term_key
from clinmm.runtime.errors import ClinmmError

Link = tuple[int, float]
"""A concept's row, and the confidence."""
_PER_CHARACTER_CUT = 0.9
_LONGEST_TERM = 10
_SHORTEST_TERM = 3
_SHORTEST_SAFE_ABBREVIATION = 4


@dataclass(frozen=True, eq=False)
class KnowledgeBase:
    """Concepts with their embeddings. `codes` and `terms` give each one's row, with a confidence."""

    concepts: list[str]
    names: list[str]
    codes: dict[str, Link]
    terms: dict[str, Link]
    embeddings: NDArray[np.int8]

    def vectors(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """The embeddings of these rows, each scaled to length 1."""
        chosen = self.embeddings[rows].astype(np.float32)
        return chosen / np.linalg.norm(chosen, axis=-1, keepdims=True)

    def describe(self, row: int) -> str:
        return f"{self.names[row]} ({self.concepts[row]})"

    def link_code(self, code: str) -> Link | None:
        """The code's concept, if any. An unknown ICD code gets its nearest known ancestor, with less confidence."""
        key = code_key(code)
        shortest = key.index("/") + 4 if key.startswith("ICD") else len(key)
        for length in range(len(key), shortest - 1, -1):
            if link := self.codes.get(key[:length]):
                return link[0], link[1] * _PER_CHARACTER_CUT ** (len(key) - length)
        return None

    def link_text(self, text: str) -> Iterator[Link]:
        """Yield the concepts of the longest terms in a text. A negated one has confidence 0, and a hedged one half."""
        for words, certainty in clauses(text[:MOST_CHARACTERS], described_findings=True):
            at = 0
            while at < len(words):
                end = min(len(words), at + self._longest_from.get(words[at], 0))
                while end > at and " ".join(words[at:end]) not in self.terms:
                    end -= 1
                if end > at:
                    row, confidence = self.terms[" ".join(words[at:end])]
                    yield row, confidence * certainty[at]
                at = max(end, at + 1)

    @cached_property
    def _longest_from(self) -> dict[str, int]:
        """The most words in a term, by its first word."""
        lengths: dict[str, int] = {}
        for first, *rest in map(str.split, self.terms):
            lengths[first] = max(lengths.get(first, 0), 1 + len(rest))
        return lengths


def build(ontologies: Sequence[Ontology], progress: Callable[[int, int], None]) -> KnowledgeBase:
    """Join ontologies where they share a name or a code, and embed them. The first to claim either keeps it."""
    from clinmm.knowledge.transe import train

    names: dict[str, str] = {}
    for ontology in reversed(ontologies):
        names |= ontology.names
    rows = {concept: row for row, concept in enumerate(sorted(names))}
    codes: dict[str, Link] = {concept: (row, 1.0) for concept, row in rows.items()}
    terms: dict[str, Link] = {}
    edges = set()
    for ontology in ontologies:
        edges |= {(rows[a], relation, rows[b]) for a, relation, b in ontology.edges if a in rows and b in rows}
        for known, found in ((codes, ontology.codes), (terms, _with_term_keys(ontology.terms))):
            for key, link in _unambiguous((rows[c], key, score) for c, key, score in found if c in rows).items():
                earlier = known.setdefault(key, link)
                if min(earlier[1], link[1]) > LOOSE:
                    edges.add((link[0], "same_as", earlier[0]))
    edges = {(head, relation, tail) for head, relation, tail in edges if head != tail}
    if not edges:
        titles = ", ".join(ontology.title for ontology in ontologies)
        raise ClinmmError(f"{titles}: no concept is related to another, so there is nothing to learn embeddings from.")
    edges |= _ancestors(edges)
    numbers = {relation: number for number, relation in enumerate(sorted({relation for _, relation, _ in edges}))}
    triples = np.array(sorted((head, numbers[relation], tail) for head, relation, tail in edges), np.int64)
    return KnowledgeBase(list(rows), [names[c] for c in rows], codes, terms, train(triples, len(rows), progress))


def _ancestors(edges: set[tuple[int, str, int]]) -> set[tuple[int, str, int]]:
    """Edges two and three levels up. From parents alone, TransE takes far longer to bring cousins together."""
    parent = {child: above for child, relation, above in sorted(edges) if relation == IS_A}
    grandparent = {child: parent[above] for child, above in parent.items() if above in parent}
    beyond = {child: parent[above] for child, above in grandparent.items() if above in parent}
    return {(child, "descends_from", above) for level in (grandparent, beyond) for child, above in level.items()}


def _with_term_keys(terms: Iterable[tuple[str, str, float]]) -> Iterator[tuple[str, str, float]]:
    for concept, text, confidence in terms:
        if len(text) >= _SHORTEST_TERM and len(text.split()) <= _LONGEST_TERM and (key := term_key(text)):
            is_also_a_word = text.isupper() and len(text) < _SHORTEST_SAFE_ABBREVIATION  # Such as ALL.
            yield concept, key, min(confidence, LOOSE) if is_also_a_word else confidence


def _unambiguous(candidates: Iterable[tuple[int, str, float]]) -> dict[str, Link]:
    """The concept with the highest confidence for each key. Concepts that tie share the confidence."""
    best: dict[str, tuple[float, set[int]]] = {}
    for row, key, confidence in candidates:
        if key not in best or confidence > best[key][0]:
            best[key] = confidence, set()
        if confidence == best[key][0]:
            best[key][1].add(row)
    return {key: (min(tied), confidence / len(tied)) for key, (confidence, tied) in best.items()}
