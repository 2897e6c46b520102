"""A saved model: its weights, its study, and a card. It holds no patient, and needs nothing else to run."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from clinmm.models.migration import added_weights, migrated_tensors
from clinmm.models.network import Network
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import json_text, parse_json
from clinmm.study.file import parse_study, study_text
from clinmm.study.schema import Study

WEIGHTS, STUDY, MANIFEST, CARD = "model.safetensors", "study.toml", "model.json", "card.txt"
FILES = (MANIFEST, STUDY, WEIGHTS, CARD)
_VERSION = 3


@dataclass(frozen=True)
class SavedModel:
    study: Study
    network: Network
    synthetic: bool
    trained_at: list[str]
    """The sites whose updates are in the weights."""
    seen_at: list[str]
    """Those, and the sites whose counts alone set where training began. None of them is external to the model."""

    @property
    def hash(self) -> str:
        return model_hash(self.network, self.network.weights().cpu().numpy())


def weights_hash(weights: NDArray[np.float32]) -> str:
    return hashlib.sha256(weights.astype("<f4").tobytes()).hexdigest()


def model_hash(network: Network, weights: NDArray[np.float32]) -> str:
    """Return the SHA-256 of the weights, by which a later study names the model. Migration leaves it as it was."""
    added = np.flatnonzero(added_weights(network))
    return weights_hash(weights if weights[added].any() else np.delete(weights, added))


def write_model(
    folder: Path, study: Study, weights: NDArray[np.float32], facts: dict[str, Any], card: Sequence[str]
) -> None:
    title = f"Model card: {study.name}{' (synthetic data)' if facts['synthetic'] else ''}"
    network = Network(study)
    network.set_weights(torch.tensor(weights))
    files = {
        WEIGHTS: safetensors.torch.save({name: tensor.clone() for name, tensor in network.state_dict().items()}),
        STUDY: study_text(study).encode(),
        CARD: "\n\n".join([title, *card, f"Model hash: {model_hash(network, weights)}\n"]).encode(),
    }
    manifest = {"sha256": {name: _digest(name, files[name]) for name in (WEIGHTS, STUDY)}, **facts}
    for name, content in (files | {MANIFEST: json_text(manifest, _VERSION).encode()}).items():
        (folder / name).write_bytes(content)


def load_model(folder: Path, settings: Sequence[str] = ()) -> SavedModel:
    """Read a saved model from its folder, or from that of its run."""
    return model_from_files(model_files(folder), folder, settings)


def model_files(folder: Path) -> dict[str, bytes]:
    if (folder / "model" / MANIFEST).is_file():
        folder = folder / "model"
    for name in FILES:
        if not (folder / name).is_file():
            raise ClinmmError(f"{folder}: not a saved model, since it has no {name}. Give the model folder of a run.")
    return {name: (folder / name).read_bytes() for name in FILES}


def model_from_files(
    files: Mapping[str, bytes], folder: Path = Path("model"), settings: Sequence[str] = ()
) -> SavedModel:
    def damaged(name: str) -> ClinmmError:
        return ClinmmError(f"{folder / name}: cut short or altered since training. Copy the model folder again.")

    try:
        manifest = parse_json(files[MANIFEST], folder / MANIFEST, _VERSION)
        for name in (WEIGHTS, STUDY):
            if _digest(name, files[name]) != manifest["sha256"][name]:
                raise damaged(name)
        study = parse_study(files[STUDY].decode(), str(folder / STUDY), settings).as_saved()
        network = Network(study)
        stored = safetensors.torch.load(files[WEIGHTS])
        network.load_state_dict(migrated_tensors(network, stored) if manifest["format"] < _VERSION else stored)
        trained_at = list(manifest["trained_at"])
        seen_at = list(manifest.get("seen_at", trained_at))
        return SavedModel(study, network, bool(manifest["synthetic"]), trained_at, seen_at)
    except (KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError):
        raise damaged(MANIFEST) from None


def _digest(name: str, content: bytes) -> str:
    """Text whose line endings changed on the way is still the same text."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n") if name == STUDY else content).hexdigest()
