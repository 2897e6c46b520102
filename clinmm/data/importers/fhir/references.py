"""Resolving FHIR references."""

import re
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import unquote

from clinmm.data.importers.fhir.files import Entry, Json

_Value = TypeVar("_Value")


class Target(NamedTuple):
    """The name of the resource that a reference points to."""

    name: str
    server: str | None = None
    """Of an absolute reference."""


def target(reference: Json | None, kind: str) -> Target | None:
    """The target of a relative, absolute, `urn:`, conditional or logical reference. None if it is of another type."""
    if not isinstance(reference, dict) or not reference.get("type", kind).endswith(kind):
        return None
    if not (url := reference.get("reference")):
        return Target(_identifier(reference["identifier"])) if "identifier" in reference else None
    if url.startswith("urn:"):
        return Target(url.rpartition(":")[2])
    path, is_search, name = url.partition("?identifier=")
    if not is_search:
        path, _, name = url.partition("/_history/")[0].rpartition("/")
    root, _, named_kind = path.rpartition("/")
    return Target(unquote(name), server(root) if root else None) if named_kind in ("", kind) else None


def server(url: str) -> str:
    """A server's URL in one spelling."""
    return re.sub(r"^https?://|/+$", "", url.lower())


def names(entry: Entry) -> list[str]:
    """Every name that a reference can give the resource, its id first."""
    urls = (target({"reference": url}, entry.kind) for url in (entry.url, *(url for _, url in entry.copies)))
    identifiers = [_identifier(item) for item in entry.resource.get("identifier", ()) if item.get("value")]
    return list(filter(None, [entry.resource.get("id"), *(url.name for url in urls if url), *identifiers]))


def _identifier(identifier: Json) -> str:
    return f"{identifier.get('system', '')}|{identifier.get('value')}"


class Index(Generic[_Value]):
    """Shared resources by name. A lookup tries the same file first, since each Bundle may number its own."""

    def __init__(self) -> None:
        self._by_name: dict[tuple[Path | None, str], _Value] = {}

    def add(self, entry: Entry, value: _Value) -> None:
        for name in names(entry):
            self._by_name.setdefault((None, name), value)
            self._by_name.setdefault((entry.file, name), value)
        for file, _ in entry.copies:
            self._by_name.setdefault((file, str(entry.resource.get("id"))), value)

    def get(self, name: str | None, file: Path) -> _Value | None:
        return self._by_name.get((file, name or "")) or self._by_name.get((None, name or ""))
