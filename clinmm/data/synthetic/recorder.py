"""Writing what a synthetic hospital records about its patients' hidden states."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from PIL import Image

from clinmm.data.importers.offsets import demographics, events

_SIDE = 64
_STATED = ("{}.", "Reports {}.", "Has {}.", "Presents with {}.", "Ongoing {}.")
_DENIED = ("No {}.", "Denies {}.", "{}: absent.", "Without {}.")


@dataclass(frozen=True)
class Hospital:
    """A synthetic hospital: its relative size, mean age, mean severity, baseline log-odds and what it records."""

    kind: str
    size: float
    age: float
    severity: float
    log_odds: float
    hours_between_vitals: float
    lacks: tuple[str, ...] = ()
    """Features, or whole modalities."""


@dataclass(frozen=True)
class Recorder:
    """Makes events for some patients of one hospital. Arrays have a row each; times are hours since admission."""

    patients: pl.DataFrame
    hospital: Hospital
    random: np.random.Generator
    folder: Path

    def __len__(self) -> int:
        return len(self.patients)

    def people(self) -> Generator[pl.DataFrame, None, np.ndarray]:
        """Yield the events of birth and sex, and return the ages."""
        age = self.random.normal(self.hospital.age, 14, len(self)).clip(18, 99).round()
        gender = self.random.binomial(1, 0.55, len(self)).astype(float)
        yield from demographics(self.patients.with_columns(age=age, gender=gender))
        return age

    def codes(self, modality: str, has: np.ndarray, code: str | np.ndarray, hour: float) -> Iterator[pl.DataFrame]:
        """Yield a code at this hour for the patients who have it, unless the hospital lacks the modality."""
        if modality not in self.hospital.lacks:
            rows = self.patients.with_columns(code=pl.Series(np.broadcast_to(code, len(self)))).filter(has)
            yield events(rows, pl.col("code"), hour)

    def measurements(
        self,
        dictionary: Mapping[str, Any],
        loadings: Mapping[str, Sequence[float]],
        state: np.ndarray,
        drift: np.ndarray,
        window: tuple[float, float],
        hours_between: Mapping[str, float],
    ) -> Iterator[pl.DataFrame]:
        """Yield noisy readings at random times. `drift` is a day's change in the state; `window` a start and length."""
        random, (start, hours) = self.random, window
        for name, loading in loadings.items():
            feature = dictionary[name]
            if {name, feature["modality"]} & set(self.hospital.lacks):
                continue
            gap = hours_between.get(feature["modality"], self.hospital.hours_between_vitals)
            row = np.repeat(np.arange(len(self)), random.poisson(hours / gap, len(self)))
            hour = random.uniform(0, hours, len(row))
            own = random.normal(0, 0.5, len(self))[row] + random.normal(0, 0.5, len(row))
            distance = feature["scale"] * ((state[row] + drift[row] * hour[:, None] / 24) @ np.array(loading) + own)
            value = feature["centre"] * np.exp(distance) if feature.get("log") else feature["centre"] + distance
            rows = self.patients[row].with_columns(hour=start + hour, value=value.clip(*feature["range"]).round(2))
            yield events(rows, feature["codes"][0], pl.col("hour"), pl.col("value"), pl.lit(feature["unit"]))

    def notes(self, code: str, hour: float, findings: Mapping[tuple[str, ...], np.ndarray]) -> Iterator[pl.DataFrame]:
        """Yield a note that names each finding that a patient has, by one of its synonyms, and denies many others."""
        if "notes" in self.hospital.lacks:
            return
        random, sentences = self.random, []
        for synonyms, has in findings.items():
            said = ([form.format(w).capitalize() for w in synonyms for form in forms] for forms in (_DENIED, _STATED))
            denied, stated = (random.choice(choices, len(self)) for choices in said)
            sentences.append(np.where(has, stated, np.where(random.random(len(self)) < 0.5, denied, "")))
        texts = [" ".join(["Seen on the ward.", *filter(None, own)]) for own in zip(*sentences, strict=True)]
        yield events(self.patients, code, hour).with_columns(text_value=pl.Series(texts))

    def images(self, code: str, hour: float, taken: np.ndarray, shadow: np.ndarray) -> Iterator[pl.DataFrame]:
        """Write a PNG of two dark lungs with a pale patch as strong as `shadow` (0 to about 1), and yield its event."""
        if "images" in self.hospital.lacks:
            return
        (self.folder / "images").mkdir(parents=True, exist_ok=True)
        random, rows = self.random, self.patients.filter(taken)
        paths = [f"images/{subject}-{hour:g}.png" for subject in rows["subject_id"]]
        for path, strength in zip(paths, shadow[taken], strict=True):
            y, x = np.mgrid[-1 : 1 : _SIDE * 1j, -1 : 1 : _SIDE * 1j] + random.normal(0, 0.04, (2, 1, 1))
            lungs = np.exp(-((((np.abs(x) - 0.42) / 0.3) ** 2 + (y / 0.7) ** 2) ** 2))
            across, down = random.choice([-0.42, 0.42]), random.uniform(0.1, 0.45)
            patch = np.exp(-((x - across) ** 2 + (y - down) ** 2) / 0.1)
            grey = random.uniform(0.65, 0.85) - 0.5 * lungs * (1 - strength * patch) + 0.04 * np.sin(18 * y)
            grey += random.normal(0, 0.04, grey.shape)
            Image.fromarray((255 * grey.clip(0, 1)).astype(np.uint8)).save(self.folder / path)
        yield events(rows, code, hour).with_columns(text_value=pl.Series(paths, dtype=pl.String))
