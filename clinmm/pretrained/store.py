"""Encoders on this machine, each filed under the hash by which a study names it.

Only `install` contacts the Hub, and a site's client never calls it: a study can name an encoder, but not fetch one.
"""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from clinmm.pretrained import densenet, notes
from clinmm.pretrained.embedder import require_extra
from clinmm.runtime.cache import cache_folder
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import new_folder
from clinmm.runtime.terminal import say
from clinmm.study.pretrained import KNOWN, Images, Notes, Pretrained
from clinmm.study.schema import Study

WEIGHTS, CONFIG = "model.safetensors", "config.json"
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json")
FILES = (WEIGHTS, CONFIG, *_VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json")
"""Nothing else is downloaded, copied or read: no pickle, and no code."""


def install(source: str, revision: str | None = None, kind: str = "notes") -> Notes | Images:
    """Install an encoder from a folder, or from the Hub by name. Returns the study's table that pins it."""
    folder, name = Path(source).expanduser(), source
    if folder.is_dir():
        name = folder.resolve().name
    elif source.startswith((".", "~")) or folder.is_absolute():
        raise ClinmmError(f"{source}: there is no such folder. Check the path.")
    else:
        folder = _download(source, revision or KNOWN.get(source, {}).get("revision"), kind)
        revision = folder.name
    table, width = _recognise(folder, source)
    digest, known = _digest(folder), {pin.get("sha256"): encoder for encoder, pin in KNOWN.items()}
    pin = {"encoder": known.get(digest, name), "sha256": digest, "width": width}
    pinned = table.model_validate(pin | ({"revision": revision} if revision else {}))
    with new_folder(folder_of(pinned), overwrite=True, is_ours=Path.is_dir) as draft:
        for file in FILES:
            if (folder / file).is_file():
                shutil.copyfile(folder / file, draft / file)
    return pinned


def folder_of(table: Pretrained) -> Path:
    """Where the encoder is, or would be, installed."""
    return cache_folder("encoders") / str(table.sha256)


def installed(table: Pretrained) -> Path:
    """The encoder's folder. Raises unless it holds exactly the files that the study pins."""
    folder = folder_of(table)
    if not folder.is_dir() or _digest(folder) != table.sha256:
        raise ClinmmError(
            f"The study's encoder {table.encoder!r} (revision {table.revision!r}, sha256 {table.sha256}) is not in "
            f"{folder.parent}. If you trust it, run `clinmm encoder NAME --revision REVISION` to download it, or "
            "`clinmm encoder FOLDER` on a copy of its files."
        )
    kind, width = _recognise(folder, table.encoder)
    if (kind, width) != (type(table), table.width):
        raise ClinmmError(
            f"The encoder {table.encoder!r} reads {kind.__name__.lower()}, at the width {width}. Correct the study."
        )
    return folder


def with_encoders(study: Study) -> Study:
    """The study with its encoders pinned, after installing any that are missing. It is for the user's own study."""
    pinned = {}
    for kind, table in (("notes", study.notes), ("images", study.images)):
        if not table or not table.has_weights or folder_of(table).is_dir():
            continue
        found = install(table.encoder, table.revision, kind)
        if type(found) is not type(table):
            raise ClinmmError(f"{kind}.encoder is {table.encoder!r}, which does not read {kind}. Name one that does.")
        if table.sha256 not in (None, found.sha256):
            raise ClinmmError(
                f"{kind}.encoder {table.encoder!r} has the sha256 {found.sha256}, and not the study's. "
                "Check its revision, or copy its files again."
            )
        pinned[kind] = table.model_copy(update=found.model_dump(include=set(Pretrained.model_fields)))
    return study.model_copy(update=pinned)


def _download(name: str, revision: str | None, kind: str) -> Path:
    require_extra(kind, "huggingface_hub")
    from huggingface_hub import snapshot_download

    say(f"Fetching {name} from the Hugging Face Hub.", error=True)
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(FILES)))
    except Exception as error:  # The Hub's client raises many kinds, its HTTP library's among them.
        cause = " ".join(str(error).split())[:200]
        raise ClinmmError(
            f"{name}: neither a folder nor a model that could be downloaded ({cause}). Check the name and the "
            "revision. With no internet, copy the model's files here and run `clinmm encoder FOLDER`."
        ) from None


def _recognise(folder: Path, source: str) -> tuple[type[Notes | Images], int]:
    for file in (WEIGHTS, CONFIG):
        if not (folder / file).is_file():
            raise ClinmmError(
                f"{source}: it has no {file}. Give a whole model with safetensors weights; pickled ones can run code."
            )
    try:
        config: dict[str, Any] = dict(json.loads((folder / CONFIG).read_bytes()))
    except (ValueError, TypeError, RecursionError):
        raise ClinmmError(f"{source}: its {CONFIG} is damaged. Copy the model again.") from None
    if config.get("architecture") == "densenet121":
        return Images, densenet.WIDTH
    width = notes.bert_width(config)
    if not isinstance(width, int) or not 0 < width <= 4096:
        raise ClinmmError(
            f"{source}: neither timm's densenet121 nor a text model that needs no code of its own. "
            f"Name one whose model_type is one of: {', '.join(notes.FAMILY)}."
        )
    if not any((folder / file).is_file() for file in _VOCABULARIES):
        raise ClinmmError(f"{source}: it has no tokenizer.json or vocab.txt. Copy the model's tokenizer too.")
    return Notes, width


def _digest(folder: Path) -> str:
    """The SHA-256 of an encoder's files, which ignores the line endings of those that are text."""
    whole = hashlib.sha256()
    for name in FILES:
        if (folder / name).is_file():
            content = (folder / name).read_bytes()
            part = hashlib.sha256(content if name == WEIGHTS else content.replace(b"\r\n", b"\n"))
            whole.update(f"{name} {part.hexdigest()}\n".encode())
    return whole.hexdigest()
