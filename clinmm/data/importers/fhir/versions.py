"""The current version of each resource, where the files hold several exports of one server."""

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clinmm.data.importers.export import SEVERAL_EXPORTS, find_files
from clinmm.data.importers.fhir.files import SUFFIXES, Entry, Json, entries
from clinmm.data.importers.fhir.references import server, target
from clinmm.data.importers.fhir.times import parse_time
from clinmm.data.importers.job import Job
from clinmm.runtime.errors import ClinmmError

_Place = tuple[Path, int, int]
_CITED = ("Patient", "Encounter", "Organization", "Location", "Medication", "Binary")
_PATIENT = {"birthDate", "gender", "deceasedDateTime", "deceasedBoolean", "link"}


class _Copy(NamedTuple):
    place: _Place
    url: str | None
    order: tuple[datetime | None, int | None, datetime | None, int]
    """Its `lastUpdated`, its `versionId`, the time of its export, and which of the user's sources has it."""
    content: int | None
    """A hash, or null for a deletion."""
    subject: str | None
    person: tuple[str | None, frozenset[str]] | None
    """A Patient's birth and identifiers."""


class Resources:
    """The resources of some files, without those that are repeated, changed later or deleted.

    A first pass finds the ids that recur, in 8 bytes a resource. Only their copies are then compared.
    """

    def __init__(self, paths: Sequence[Path], job: Job) -> None:
        self._kinds = {file: set[str]() for file in find_files(paths, SUFFIXES, job)}
        self.servers: set[str] = set()
        """Those that the exports' manifests name."""
        self.cited_at: defaultdict[str, set[str | None]] = defaultdict(set)
        """For each Patient's name, the servers at which references put it. Null stands for a relative reference."""
        self._exported: dict[Path, datetime] = {}
        self._sources = [path.resolve() for path in paths]
        self._outdated: set[_Place] = set()
        self._copies: defaultdict[_Place, set[tuple[Path, str | None]]] = defaultdict(set)
        keys = array("q")
        for entry in (entry for file in self._kinds for entry in entries(file, job.left_out)):
            self._kinds[entry.file].add(entry.kind)
            with entry.checked():
                self._note(entry)
                if key := _key(entry):
                    keys.append(hash(key))
        ordered = np.sort(np.frombuffer(keys, np.int64))
        if recurring := set(ordered[1:][ordered[1:] == ordered[:-1]].tolist()):
            self._find_outdated(recurring, job.left_out)

    def current(self, kinds: Collection[str] = ()) -> Iterator[Entry]:
        """Yield the current resources of these `kinds`, or of all."""
        for file in (file for file, found in self._kinds.items() if not kinds or found.intersection(kinds)):
            for entry in entries(file, Counter(), kinds):
                if not entry.is_deletion and entry.kind and (place := entry.place) not in self._outdated:
                    yield replace(entry, copies=frozenset(self._copies[place])) if place in self._copies else entry

    def _note(self, entry: Entry) -> None:
        resource = entry.resource
        if not entry.kind:  # A bulk export's manifest, or a line of its log.
            about = resource.get("eventDetail") or resource
            if request := about.get("request") or about.get("exportUrl"):
                root = request.partition("$export")[0].partition("/Group/")[0].rstrip("/").removesuffix("/Patient")
                self.servers.add(server(root))
            if moment := about.get("transactionTime"):
                self._exported[entry.file.parent] = _instant(moment)
        elif found := target(resource.get("subject") or resource.get("patient"), "Patient"):
            self.cited_at[found.name].add(found.server)

    def _find_outdated(self, recurring: set[int], left_out: Counter[str]) -> None:
        copies = defaultdict(list)
        for entry in (entry for file in self._kinds for entry in entries(file, Counter())):
            if (key := _key(entry)) and hash(key) in recurring:
                with entry.checked():
                    copies[key].append(self._copy(entry))
        for (kind, name), found in copies.items():
            for copy, successor in _successors(kind, name, found):
                self._outdated.add(copy.place)
                if successor.content is None:
                    left_out[f"{kind} resources that were deleted"] += 1
                    continue
                is_same = copy.content == successor.content
                left_out[f"repeated {kind} resources" if is_same else f"{kind} resources changed later"] += 1
                if kind in _CITED and copy.subject == successor.subject:
                    self._copies[successor.place].add((copy.place[0], copy.url))

    def _copy(self, entry: Entry) -> _Copy:
        resource, meta = entry.resource, entry.resource.get("meta", {})
        exported = next(filter(None, map(self._exported.get, entry.file.parents)), None)
        updated = _instant(meta["lastUpdated"]) if meta.get("lastUpdated") else exported if entry.is_deletion else None
        version = int(text) if (text := str(meta.get("versionId"))).isdecimal() else None
        file = entry.file.resolve()
        source = next((number for number, path in enumerate(self._sources) if file.is_relative_to(path)), 0)
        # Of a Patient, only what is read: one Bundle may have a fuller address than another.
        read = _PATIENT if entry.kind == "Patient" else resource.keys() - {"meta"}
        content = hash(json.dumps({key: resource.get(key) for key in read}, sort_keys=True))
        subject = target(resource.get("subject") or resource.get("patient"), "Patient")
        return _Copy(
            entry.place,
            entry.url,
            (updated, version, exported, source),
            None if entry.is_deletion else content,
            subject.name if subject else None,
            _person(resource) if entry.kind == "Patient" and not entry.is_deletion else None,
        )


def _key(entry: Entry) -> tuple[str, str] | None:
    name = entry.resource.get("id") or entry.url
    return (entry.kind, str(name)) if entry.kind and name else None


def _instant(text: str) -> datetime:
    moment = parse_time(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _person(patient: Json) -> tuple[str | None, frozenset[str]]:
    names = frozenset(f"{item.get('system')}|{item.get('value')}" for item in patient.get("identifier", ()))
    return patient.get("birthDate"), names


def _is_before(one: _Copy, other: _Copy) -> bool:
    """Whether `one` is older, by the first part of their `order` that both have and that differs."""
    known = [pair for pair in zip(one.order, other.order, strict=True) if None not in pair]
    return [first for first, _ in known] < [second for _, second in known]


def _latest(copies: Iterable[_Copy]) -> _Copy:
    return reduce(lambda one, other: other if _is_before(one, other) else one, copies)


def _successors(kind: str, name: str, copies: list[_Copy]) -> Iterator[tuple[_Copy, _Copy]]:
    """Yield each outdated copy, with the copy or the deletion that replaces it.

    Where each Bundle numbers its own resources, one id names several. So only a higher `versionId` moves a resource to
    another patient, or replaces a shared one that is in the same folder.
    """
    deletions = [copy for copy in copies if copy.content is None]
    deletion = _latest(deletions) if deletions else None
    by_subject, by_content = defaultdict(list), defaultdict(list)
    for copy in (copy for copy in copies if copy.content is not None):
        if deletion and not _is_before(deletion, copy):
            yield copy, deletion
        else:
            by_subject[copy.subject].append(copy)
            by_content[copy.content].append(copy)
    latest = {subject: _latest(group) for subject, group in by_subject.items()}
    highest = max(latest.values(), key=lambda copy: copy.order[1] or 0, default=None)
    for group in by_content.values():
        own, last = _latest(group), latest[group[0].subject]
        is_near = own.place[0].parent == last.place[0].parent
        if own.content == last.content:
            own = last
        elif own.person and last.person:
            _require_one_patient(name, own, last)
            own = last
        elif _is_before(own, last):
            own = last if own.subject or not is_near or _is_revised(own, last) else own
        elif own.subject and not is_near:
            raise ClinmmError(
                f"{own.place[0]}, line {own.place[1]}: the {kind} {name!r} differs from that in {last.place[0]}, and "
                "nothing says which is later. Name each export's folder, the oldest first."
            )
        if highest and own.subject != highest.subject and _is_revised(own, highest):
            own = highest
        yield from ((copy, own) for copy in group if copy is not own)


def _is_revised(one: _Copy, other: _Copy) -> bool:
    return one.order[1] is not None and one.order[1] < (other.order[1] or 0)


def _require_one_patient(name: str, earlier: _Copy, later: _Copy) -> None:
    """Raise unless two Patients with one id are versions of one person. Two hospitals may use the same ids."""
    assert earlier.person
    assert later.person
    (born, identifiers), (born_later, identifiers_later) = earlier.person, later.person
    if identifiers and identifiers_later:
        is_one = bool(identifiers & identifiers_later)
    else:
        is_one = born == born_later or not (born and born_later) or _is_revised(earlier, later)
    if not (is_one and _is_before(earlier, later)):
        raise ClinmmError(
            f"{earlier.place[0]}, line {earlier.place[1]}: another Patient has the id {name!r}, but other details, in "
            f"{later.place[0]}. If one is newer, name each export's folder, the oldest first. {SEVERAL_EXPORTS}"
        )
