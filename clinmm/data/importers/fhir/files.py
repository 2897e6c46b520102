"""FHIR resources from NDJSON files, which may be gzipped, and from Bundles."""

import gzip
import json
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from clinmm.runtime.errors import ClinmmError

Json = dict[str, Any]
SUFFIXES = tuple(f"{suffix}{packing}" for suffix in (".ndjson", ".jsonl", ".json") for packing in ("", ".gz"))
MOST_BYTES = 200_000_000
"""Of one resource or Bundle, which cannot be streamed."""
MOST_VALUES = 5_000_000
"""Of the same, since an empty object takes 3 bytes in a file and over 70 in memory."""
MOST_UNPACKING = 500
"""How many times its own size a gzipped file of under `_SMALL_FILE` bytes may unpack to."""
_SMALL_FILE = 2_000_000
_NAMED = re.compile(r"([A-Z][A-Za-z]+)/([^/?]+)(/_history/[^/]+)?$").search
_SURROGATE = re.compile(rb"\\u[dD][89abAB]").search
_TYPE = re.compile("[A-Za-z]{1,60}").fullmatch


@dataclass(frozen=True)
class Entry:
    """One resource, with its place in a file."""

    resource: Json
    file: Path
    line: int
    url: str | None = None
    """Its `fullUrl` in a Bundle."""
    number: int = 0
    """Which of its line's records it is."""
    is_deletion: bool = False
    """Then `resource` has only the type, the id and the time of what a Bundle deletes."""
    copies: frozenset[tuple[Path, str | None]] = frozenset()
    """The file and the `fullUrl` of each other copy or earlier version, which references there may name."""

    @property
    def kind(self) -> str:
        """The `resourceType`, which is empty for a bulk export's manifest or log."""
        return str(self.resource.get("resourceType", ""))

    @property
    def place(self) -> tuple[Path, int, int]:
        return self.file, self.line, self.number

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Turn the exceptions that reading a malformed resource causes into an error that names it and its line."""
        try:
            yield
        except (AttributeError, TypeError, LookupError, ValueError, OverflowError) as error:
            raise ClinmmError(
                f"{self.file}, line {self.line}: the {self.kind} {str(self.resource.get('id', ''))[:64]!r} is not "
                f"valid FHIR R4 ({str(error)[:100]}). Export it again as R4."
            ) from None


def entries(file: Path, left_out: Counter[str], kinds: Collection[str] = ()) -> Iterator[Entry]:
    """The file's resources, deletions and manifests. With `kinds`, only those, and other lines are not even parsed."""
    names = "|".join([*kinds, "Bundle"])
    mentions = re.compile(rf'"resourceType"\s*:\s*"({names})"'.encode()).search
    for line, text in _documents(file):
        if kinds and not mentions(text):
            continue
        pending: list[tuple[Any, str | None]] = [(_parse_json(text, file, line), None)]
        numbers = count()
        while pending:
            resource, url = pending.pop()
            number = next(numbers)
            if isinstance(resource, list):
                pending += [(item, None) for item in reversed(resource)]
            elif not isinstance(resource, dict) or not _TYPE(str(resource.get("resourceType", ""))):
                left_out["records that are not FHIR resources, such as an export's log"] += 1
                if isinstance(resource, dict) and _is_manifest(resource) and not kinds:
                    yield Entry(resource, file, line)
            elif resource["resourceType"] == "Bundle":
                with Entry(resource, file, line).checked():
                    items = [(item, _deleted(item, resource)) for item in resource.get("entry", [])]
                    pending += [(item.get("resource"), item.get("fullUrl")) for item, gone in items[::-1] if not gone]
                for gone in (gone for _, gone in items if gone):
                    yield Entry(gone, file, line, None, next(numbers), is_deletion=True)
            elif not kinds or str(resource["resourceType"]) in kinds:
                yield Entry(resource, file, line, url, number)


def _is_manifest(record: Json) -> bool:
    return "resourceType" not in record and ("transactionTime" in record or "eventDetail" in record)


def _deleted(item: Json, bundle: Json) -> Json | None:
    request = item.get("request", {})
    if request.get("method") != "DELETE" or not (found := _NAMED(request["url"])):
        return None
    moment = item.get("response", {}).get("lastModified") or bundle.get("meta", {}).get("lastUpdated")
    return {"resourceType": found[1], "id": found[2], "meta": {"lastUpdated": moment}}


def _documents(file: Path) -> Iterator[tuple[int, bytes]]:
    """Yield each line with its number or, if the first is not a whole JSON value, the whole file."""
    try:
        with _open(file) as stream:
            started = False
            for number, text in enumerate(iter(partial(stream.readline, MOST_BYTES + 1), b""), 1):
                if text.isspace():
                    continue
                if not started and not text.rstrip().endswith((b"}", b"]")):
                    text += stream.read(max(MOST_BYTES + 1 - len(text), 0))
                started = True
                if limit := _limit_passed(text):
                    raise ClinmmError(
                        f"{file}, line {number}: a resource or Bundle is larger than {limit}. "
                        "Export it as NDJSON, or as a Bundle for each patient."
                    )
                yield number, text
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ClinmmError(f"{file}: cannot be unpacked, so it may be cut short. Export it again.") from None


def _open(file: Path) -> BinaryIO | gzip.GzipFile:
    """The file's bytes. A small gzipped one is measured first, since its lines could take minutes to read."""
    if file.suffix.lower() != ".gz":
        return file.open("rb")
    if (size := file.stat().st_size) < _SMALL_FILE:
        room = max(MOST_UNPACKING * size, 1_000_000)
        with gzip.open(file) as stream:
            if stream.seek(room + 1) > room:
                raise ClinmmError(
                    f"{file}: unpacks to more than the limit of {MOST_UNPACKING} times its size. "
                    "If it is the right file, unpack it first."
                )
    return gzip.open(file)


def _limit_passed(text: bytes) -> str | None:
    if len(text) > MOST_BYTES:
        return f"{MOST_BYTES:,} bytes"
    if len(text) > MOST_BYTES // 4 and _has_emoji(text):
        return f"{MOST_BYTES // 4:,} bytes, which is the limit for one that holds an emoji"
    if len(text) > MOST_VALUES and sum(map(text.count, (b",", b"{", b"["))) > MOST_VALUES:
        return f"{MOST_VALUES:,} values"
    return None


def _has_emoji(text: bytes) -> bool:
    """Whether the JSON has a character past U+FFFF, for which Python gives every character of a text four bytes."""
    return any(start in text for start in (b"\xf0", b"\xf1", b"\xf2", b"\xf3", b"\xf4")) or bool(_SURROGATE(text))


def _parse_json(text: bytes, file: Path, line: int) -> Any:
    try:
        return json.loads(text.decode("utf-8-sig"))
    except UnicodeError:
        raise ClinmmError(f"{file}, line {line}: not UTF-8 text, as FHIR must be. Export it again.") from None
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1 if b"\n" in text.rstrip() else 0
        raise ClinmmError(f"{file}, line {line}: not JSON, so the file may be cut short. Export it again.") from None
