"""Embedding a site's notes or images once, with a cache and a progress bar.

Each goes through its encoder alone. In a batch, its rounding would depend on the other patients there.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clinmm.knowledge.text import MOST_CHARACTERS
from clinmm.pretrained import images, notes
from clinmm.pretrained.embedder import Embedder, UnreadableError, length
from clinmm.pretrained.store import installed
from clinmm.runtime.cache import cache_folder
from clinmm.runtime.compute import map_chunks
from clinmm.runtime.database import Database
from clinmm.runtime.terminal import progress_bar, say
from clinmm.study.pretrained import Images, Notes

MOST_IMAGE_BYTES = 500_000_000
_SCHEMA = "CREATE TABLE IF NOT EXISTS embeddings (content BLOB PRIMARY KEY, vector BLOB NOT NULL);"
_OWNERS = "CREATE TABLE IF NOT EXISTS owners (patient INTEGER, content BLOB, PRIMARY KEY (patient, content));"
_SAVED_TOGETHER = 64
_DICOM_READING = b"2"
"""Part of a DICOM file's key in the cache. Change it whenever such a file would be shown differently."""


class _Result(NamedTuple):
    vector: NDArray[np.float32] | None = None
    key: bytes | None = None
    is_new: bool = False
    problem: str | None = None


def embed(
    table: Notes | Images,
    items: Sequence[str],
    folder: Path,
    owners: Mapping[str, Iterable[int]] | None = None,
    *,
    quiet: bool = False,
) -> list[NDArray[np.float32] | None]:
    """A vector of length 1 for each note's text, or each image's path from `folder`. None if it cannot be read.

    `owners` gives the patients who have each item, so that `forget` can find its vector in the cache. With `quiet`,
    nothing is said of what cannot be read.
    """
    read, kind = embedder_of(table), "notes" if isinstance(table, Notes) else "images"
    results: list[_Result] = []
    with closing(_open_cache(table)) as cache, progress_bar() as progress:

        def work(item: str) -> _Result:
            try:
                content = content_of(table, item, folder)
                key = hashlib.sha256(content).digest() + _DICOM_READING * images.is_dicom(content)
                if stored := cache.row("SELECT vector FROM embeddings WHERE content = ?", key):
                    return _Result(np.frombuffer(stored[0], "<f4"), key)
                return _Result(_finite(read(content)), key, is_new=True)
            except UnreadableError as error:
                return _Result(problem=f"{item!r:.200}: {error}" if kind == "images" else str(error))

        waiting = iter(items)
        while some := list((map_chunks if table.has_weights else map)(work, islice(waiting, _SAVED_TOGETHER))):
            if table.has_weights:
                theirs = items[len(results) : len(results) + len(some)]
                _save(cache, some, [(owners or {}).get(item, ()) for item in theirs])
            results += some
            if table.has_weights and any(result.is_new for result in some):
                progress(f"Embedding the {kind} of {folder.name}", len(results), len(items))
    if not quiet and (problems := [result.problem for result in results if result.problem]):
        count = f"{len(problems):,} of {len(items):,} {kind}"
        say(f"{folder}: {count} cannot be read, and count as missing. The first: {problems[0]}.", error=True)
    return [None if vector is None else vector / length(vector) for vector, *_ in results]


def _save(cache: Database, results: list[_Result], owners: list[Iterable[int]]) -> None:
    with cache.transaction():
        for (vector, key, is_new, _), patients in zip(results, owners, strict=True):
            if vector is not None and is_new:
                cache.change("REPLACE INTO embeddings VALUES (?, ?)", key, vector.astype("<f4").tobytes())
            for patient in patients if key else ():
                cache.change("INSERT OR IGNORE INTO owners VALUES (?, ?)", patient, key)


def forget(patients: Iterable[int]) -> None:
    """Erase these patients' embeddings from every cache, and with them any whose owner is not known."""
    listed = json.dumps(list(patients))
    theirs = "SELECT content FROM owners WHERE patient IN (SELECT value FROM json_each(?))"
    for path in cache_folder("embeddings").glob("*.sqlite"):
        with closing(Database(path, _SCHEMA, _OWNERS)) as cache:
            cache.rows("PRAGMA secure_delete = ON")
            with cache.transaction():
                cache.change(f"DELETE FROM owners WHERE content IN ({theirs})", listed)
                cache.change("DELETE FROM embeddings WHERE content NOT IN (SELECT content FROM owners)")
            cache.rows("PRAGMA wal_checkpoint(TRUNCATE)")


def content_of(table: Notes | Images, item: str, folder: Path) -> bytes:
    """Return what the embedder reads, for a note's text or an image's path from `folder`."""
    return _note(item) if isinstance(table, Notes) else _image(folder / item.strip())


def embedder_of(table: Notes | Images) -> Embedder[Any]:
    if table.has_weights:
        return _with_weights(table, cache_folder("encoders"))
    return (notes.hashed_words if isinstance(table, Notes) else images.thumbnail)(table.pinned_width())


@lru_cache(2)
def _with_weights(table: Notes | Images, _store: Path) -> Embedder[Any]:
    folder = installed(table)
    return notes.bert(folder) if isinstance(table, Notes) else images.densenet(folder, table.pixels)


def _open_cache(table: Notes | Images) -> Database:
    if not table.has_weights:
        return Database(Path(":memory:"), _SCHEMA)
    size = f"-{table.pixels}" if isinstance(table, Images) else ""
    return Database(cache_folder("embeddings") / f"{table.sha256}{size}.sqlite", _SCHEMA, _OWNERS)


def _note(text: str) -> bytes:
    if len(text) > MOST_CHARACTERS:
        raise UnreadableError(f"longer than the limit of {MOST_CHARACTERS:,} characters")
    return text.encode()


def _image(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise UnreadableError("there is no such file")
        if path.stat().st_size > MOST_IMAGE_BYTES:
            raise UnreadableError(f"larger than the limit of {MOST_IMAGE_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise UnreadableError(error.strerror) from None


def _finite(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite(vector).all():
        raise UnreadableError("its embedding is not finite")
    return vector
