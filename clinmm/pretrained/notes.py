"""Encoders of notes."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby, starmap
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clinmm.knowledge.text import clauses, word_spans
from clinmm.pretrained.embedder import Embedder, Vector, length, require_extra
from clinmm.runtime.compute import device
from clinmm.runtime.errors import ClinmmError

Words = dict[tuple[int, int], float]
"""A number for each word of a note, by the places of its first character and of the one after it."""
FAMILY = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra", "mpnet", "albert")
_LONGEST_WINDOW = 512


def hashed_words(width: int) -> Embedder[Words]:
    """An embedder that gives a note's hashed bag of words. "No fever" and "fever" count as different words."""

    def words(content: bytes) -> list[tuple[str, float]]:
        return [pair for clause in clauses(content.decode()) for pair in zip(*clause, strict=True)]

    def hashed(word: str, certainty: float) -> tuple[int, int]:
        column, sign = divmod(zlib.crc32(f"{word} {certainty}".encode()), 2)
        return column % width, 2 * sign - 1

    def read(content: bytes) -> Vector:
        vector = np.zeros(width, np.float32)
        for column, sign in starmap(hashed, set(words(content))):
            vector[column] += sign
        return vector

    def shares(content: bytes, slope: Vector) -> Words:
        """A word counts once, so its repeats divide its part between them."""
        listed = words(content)
        repeats = Counter(listed)
        slope = slope / length(read(content))
        found: Words = defaultdict(float)
        for span, word in zip(word_spans(content.decode()), listed, strict=True):
            column, sign = hashed(*word)
            found[span] += sign * float(slope[column]) / repeats[word]
        return found

    return Embedder(read, shares)


def bert_width(config: dict[str, Any]) -> int | None:
    """The model's hidden size, or None unless it is of the BERT family and needs no code of its own."""
    is_plain = config.get("model_type") in FAMILY and not {"auto_map", "quantization_config"} & set(config)
    return config.get("hidden_size", config.get("dim")) if is_plain else None


def bert(folder: Path) -> Embedder[Words]:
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
    def states(tokens: list[int]) -> Iterator[torch.Tensor]:
        """Yield each window's last layer [tokens + 2, width], between the marks of its start and its end."""
        for ids in np.array_split(tokens, max(1, math.ceil(len(tokens) / room))):
            yield model(torch.tensor([[first, *ids.tolist(), last]], device=device()))[0][0]

    def read(content: bytes) -> Vector:
        tokens = splitter.encode(content.decode(), add_special_tokens=False).ids
        sums = torch.stack([state.sum(0) for state in states(tokens)])
        return (sums.sum(0) / (len(tokens) + 2 * len(sums))).cpu().numpy()

    def shares(content: bytes, slope: Vector) -> Words:
        """A word has the parts of its tokens, which divide those of their window's two marks between them."""
        encoded = splitter.encode(content.decode(), add_special_tokens=False)
        total = np.zeros_like(slope)
        parts: list[float] = []
        for state in (each.cpu().numpy() for each in states(encoded.ids)):
            start, *own, end = (state @ slope).tolist()
            parts += [part + (start + end) / len(own) for part in own]
            total += state.sum(0)
        found = {}
        for _, tokens in groupby(zip(encoded.word_ids, encoded.offsets, parts, strict=True), itemgetter(0)):
            _, spans, own_parts = zip(*tokens, strict=True)
            found[spans[0][0], spans[-1][1]] = sum(own_parts) / length(total)
        return found

    return Embedder(read, shares)
