"""The words of a stay's notes, and the regions of its images, that moved its log-odds.

An embedding is a sum over words or regions. So the slope that gives its attribution also divides that between them.
"""

from base64 import b64encode
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from PIL import Image

from clinmm.data.embedded import Embedded
from clinmm.pretrained.embedding import content_of, embed, embedder_of
from clinmm.pretrained.images import Regions, decode
from clinmm.pretrained.notes import Words
from clinmm.runtime.compute import deterministic
from clinmm.study.features import names
from clinmm.study.pretrained import Images, Notes
from clinmm.study.schema import Study

MOST_MARKED = 3
"""Of a stay's notes, and of its images."""
MOST_CHARACTERS_SHOWN = 5000
_PIXELS = 224
_RAISES = np.array([230, 120, 0]) / 255
_LOWERS = np.array([20, 110, 220]) / 255
_CUT = "\N{HORIZONTAL ELLIPSIS}"


@dataclass(frozen=True)
class Marked:
    """One note's or image's part in a stay's log-odds."""

    name: str
    """Its feature's."""
    time: datetime
    log_odds: float


@dataclass(frozen=True)
class MarkedNote(Marked):
    pieces: list[tuple[str, float]]
    """The text, cut into words and what lies between, each with its part. Of a long note, that around the strongest."""


@dataclass(frozen=True)
class MarkedImage(Marked):
    regions: Regions = field(compare=False)
    plain: str = field(repr=False)
    """A small copy, as a data URL."""
    marked: str = field(repr=False)
    """The same, with each region tinted by its part."""


def marked_notes(study: Study, records: pl.DataFrame, slopes: NDArray[np.float32], folder: Path) -> list[MarkedNote]:
    """Return the strongest notes among a stay's `records`, given its `Attributions.notes`."""
    found = _strongest(study, study.notes, records, slopes, folder)
    return [MarkedNote(**vars(about), pieces=_pieces(content.decode(), words)) for about, content, words in found]


def marked_images(study: Study, records: pl.DataFrame, slopes: NDArray[np.float32], folder: Path) -> list[MarkedImage]:
    """Return the strongest images among a stay's `records`, given its `Attributions.images`."""
    images = []
    for about, content, regions in _strongest(study, study.images, records, slopes, folder):
        picture = decode(content, _PIXELS).transpose(1, 2, 0)
        marked = _url(_tinted(picture, regions))
        images.append(MarkedImage(**vars(about), regions=regions, plain=_url(picture), marked=marked))
    return images


def _strongest(
    study: Study, table: Notes | Images | None, records: pl.DataFrame, slopes: NDArray[np.float32], folder: Path
) -> Iterator[tuple[Marked, bytes, Any]]:
    """Yield each with its content and its embedder's shares. Those of one step and feature were averaged."""
    if table is None or records.is_empty():
        return
    modality: Embedded = "notes" if isinstance(table, Notes) else "images"
    rows = records.filter(modality=modality).select("value", pl.from_epoch("time", "us"), "step", "column").rows()
    vectors = embed(table, [row[0] for row in rows], folder, quiet=True)
    readable = [(row, vector) for row, vector in zip(rows, vectors, strict=True) if vector is not None]
    together = Counter((step, column) for (_, _, step, column), _ in readable)
    found = []
    for (item, time, step, column), vector in readable:
        slope = slopes[step, column] / together[step, column]
        if log_odds := float(slope @ vector):
            found.append((Marked(names(study.features, modality)[column], time, log_odds), item, slope))
    for about, item, slope in sorted(found, key=lambda each: -abs(each[0].log_odds))[:MOST_MARKED]:
        content = content_of(table, item, folder)
        with deterministic():
            shares = embedder_of(table).shares(content, slope)
        yield about, content, shares


def _pieces(text: str, words: Words) -> list[tuple[str, float]]:
    strongest, _ = max(words, key=lambda span: abs(words[span]), default=(0, 0))
    done = max(0, min(strongest - MOST_CHARACTERS_SHOWN // 2, len(text) - MOST_CHARACTERS_SHOWN))
    last = done + MOST_CHARACTERS_SHOWN
    pieces = [(_CUT * (done > 0), 0.0)]
    for (start, end), share in words.items():
        if end > done and start < last:
            pieces += [(text[done:start], 0.0), (text[max(start, done) : min(end, last)], share)]
            done = end
    pieces.append((text[done:last] + _CUT * (last < len(text)), 0.0))
    return [piece for piece in pieces if piece[0]]


def _tinted(picture: NDArray[np.float32], regions: Regions) -> NDArray[np.floating]:
    relative = Image.fromarray((regions / (abs(regions).max() or 1)).astype(np.float32))
    heat = np.asarray(relative.resize((_PIXELS, _PIXELS), Image.Resampling.BILINEAR))[..., None]
    tinted: NDArray[np.floating] = picture + 0.7 * abs(heat) * (np.where(heat > 0, _RAISES, _LOWERS) - picture)
    return tinted


def _url(picture: NDArray[np.floating]) -> str:
    content = BytesIO()
    Image.fromarray((255 * picture).round().astype(np.uint8)).save(content, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{b64encode(content.getvalue()).decode()}"
