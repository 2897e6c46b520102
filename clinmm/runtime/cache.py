"""The folder on this machine for encoders, concept embeddings, and the embeddings of notes and images."""

import os
from pathlib import Path

from platformdirs import user_cache_path

from clinmm.runtime.errors import ClinmmError


def cache_folder(name: str) -> Path:
    """The cache's folder of this name. Only its owner can read it, since embeddings of notes are patient data."""
    folder = Path(os.environ.get("CLINMM_CACHE") or user_cache_path("clinmm")).expanduser() / name
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ClinmmError(f"{folder}: {error.strerror}. Set CLINMM_CACHE to a folder that you can write to.") from None
    return folder
