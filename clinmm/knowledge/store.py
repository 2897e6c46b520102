"""Knowledge bases on this machine, each filed under the hash by which a study names it."""

import hashlib
import json
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import safetensors.numpy
from filelock import FileLock

from clinmm.knowledge.base import KnowledgeBase, build
from clinmm.knowledge.readers import UMLS_VOCABULARIES, read_ontology
from clinmm.runtime.cache import cache_folder
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import FORMAT, new_file, parse_json
from clinmm.runtime.terminal import progress_bar
from clinmm.study.pretrained import OPEN_ONTOLOGIES, Knowledge

OPEN_SOURCES = ("hpo", "icd10cm")
SUFFIX = ".safetensors"


def install(sources: Sequence[str], vocabularies: Collection[str] = UMLS_VOCABULARIES) -> Path:
    """Build a knowledge base from ontologies, or take in one that was built elsewhere. The file's stem is its hash."""
    if len(sources) == 1 and sources[0].endswith(SUFFIX):
        return _save(_read(Path(sources[0]))[0])
    with progress_bar() as progress:
        progress("Reading the ontologies", 0, 0)
        ontologies = [read_ontology(source, vocabularies) for source in sources]
        return _save(build(ontologies, lambda done, total: progress("Embedding the ontologies", done, total)))


def load_knowledge(table: Knowledge) -> KnowledgeBase:
    """The knowledge base that a study names. The open ontologies are embedded on first use, with no download."""
    return _load(_path(table.sha256))


@lru_cache(2)
def _load(path: Path) -> KnowledgeBase:
    remedy = "Run `clinmm knowledge` on the study's ontologies, or on the file that it wrote at another site."
    with FileLock(path.with_suffix(".lock")):
        if not path.exists() and path.stem == OPEN_ONTOLOGIES and install(OPEN_SOURCES) != path:
            raise ClinmmError(f"The open ontologies here give other embeddings than the study's, {path.stem}. {remedy}")
    if not path.exists():
        raise ClinmmError(f"The study's concept embeddings, {path.stem}, are not in {path.parent}. {remedy}")
    base, digest = _read(path)
    if digest != path.stem:
        raise ClinmmError(f"{path}: altered since it was built. Delete it. {remedy}")
    return base


def _path(digest: str) -> Path:
    return cache_folder("knowledge") / f"{digest}{SUFFIX}"


def _save(base: KnowledgeBase) -> Path:
    content = {"format": FORMAT, **{name: getattr(base, name) for name in ("concepts", "names", "codes", "terms")}}
    lexicon = json.dumps(content, sort_keys=True).encode()
    path = _path(_digest(lexicon, base))
    with new_file(path, overwrite=True) as draft:
        safetensors.numpy.save_file({"lexicon": np.frombuffer(lexicon, np.uint8), "embeddings": base.embeddings}, draft)
    return path


def _read(path: Path) -> tuple[KnowledgeBase, str]:
    try:
        stored = safetensors.numpy.load(path.read_bytes())
        lexicon = stored["lexicon"].tobytes()
        content = parse_json(lexicon, path)
        codes, terms = ({key: tuple(link) for key, link in content[name].items()} for name in ("codes", "terms"))
        base = KnowledgeBase(content["concepts"], content["names"], codes, terms, stored["embeddings"])
    except (safetensors.SafetensorError, KeyError, TypeError, AttributeError):
        raise ClinmmError(f"{path}: cut short, or not from `clinmm knowledge`. Delete it, or copy it again.") from None
    return base, _digest(lexicon, base)


def _digest(lexicon: bytes, base: KnowledgeBase) -> str:
    return hashlib.sha256(lexicon + base.embeddings.tobytes()).hexdigest()
