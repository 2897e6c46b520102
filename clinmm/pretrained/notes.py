"""Encoders of notes."""

import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from clinmm.knowledge.text import clauses
from clinmm.pretrained.embedder import Embedder, require_extra
from clinmm.runtime.compute import device
from clinmm.runtime.errors import ClinmmError

FAMILY = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra", "mpnet", "albert")
_LONGEST_WINDOW = 512


def hashed_words(width: int) -> Embedder:
    """An embedder that gives a note's hashed bag of words. "No fever" and "fever" count as different words."""

    def read(content: bytes) -> NDArray[np.float32]:
        vector = np.zeros(width, np.float32)
        for word, certainty in {pair for clause in clauses(content.decode()) for pair in zip(*clause, strict=True)}:
            column, sign = divmod(zlib.crc32(f"{word} {certainty}".encode()), 2)
            vector[column % width] += 2 * sign - 1
        return vector

    return read


def bert_width(config: dict[str, Any]) -> int | None:
    """The model's hidden size, or None unless it is of the BERT family and needs no code of its own."""
    is_plain = config.get("model_type") in FAMILY and not {"auto_map", "quantization_config"} & set(config)
    return config.get("hidden_size", config.get("dim")) if is_plain else None


def bert(folder: Path) -> Embedder:
    """An embedder that gives the mean of the last layer over a note's tokens. A long note is read in equal windows."""
    require_extra("notes", "transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    offline: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **offline)
        # A config may name an attention kernel to fetch from the Hub, so the choice is made here.
        model, loading = transformers.AutoModel.from_pretrained(
            folder,
            use_safetensors=True,
            attn_implementation="eager",
            dtype=torch.float32,
            output_loading_info=True,
            **offline,
        )
    except Exception as error:  # transformers and tokenizers raise many kinds.
        raise ClinmmError(f"{folder}: cannot be loaded ({error!s:.200}). Install the encoder again.") from None
    if missing := sorted(name for name in loading["missing_keys"] if "pooler" not in name):
        raise ClinmmError(f"{folder}: the weights lack {missing[0]}. Install the whole encoder.")
    model.to(device()).eval()
    splitter = tokenizer.backend_tokenizer
    splitter.no_truncation()
    splitter.no_padding()
    first, last = splitter.encode("").ids
    room = min(_LONGEST_WINDOW, model.config.max_position_embeddings - 2) - 2

    @torch.inference_mode()
    def read(content: bytes) -> NDArray[np.float32]:
        tokens = splitter.encode(content.decode(), add_special_tokens=False).ids
        windows = np.array_split(tokens, max(1, math.ceil(len(tokens) / room)))
        states = (model(torch.tensor([[first, *ids.tolist(), last]], device=device()))[0][0] for ids in windows)
        total = torch.stack([state.sum(0) for state in states]).sum(0)
        return (total / (len(tokens) + 2 * len(windows))).cpu().numpy()

    return read
