"""Why a model gave a stay its risk, as far as attention and gradients can say."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl
import torch

from clinmm.data.site import Cohort
from clinmm.knowledge.store import load_knowledge
from clinmm.models.inputs import SUMMARIES, Inputs
from clinmm.models.saved import SavedModel
from clinmm.models.scoring import among
from clinmm.predict.attribution import attribute
from clinmm.predict.marks import MarkedImage, MarkedNote, marked_images, marked_notes
from clinmm.runtime.compute import deterministic, device
from clinmm.study.features import BOUND, CODED, EMBEDDED, MEASURED, Feature, names
from clinmm.study.schema import Study


@dataclass(frozen=True)
class Contribution:
    """One feature's or concept's part in a stay's log-odds."""

    name: str
    modality: str
    value: str
    """The latest value, in the feature's unit, where it has one."""
    log_odds: float


@dataclass(frozen=True)
class Explanation:
    """One stay's prediction, with its risk over time, its attributions and the encoder's attention."""

    site: str
    prediction: dict[str, Any]
    """The stay's row of `Predictor.predictions`."""
    trajectory: pl.DataFrame
    features: list[Contribution]
    """Largest first. With `concepts` and `rest`, they add up to the model's log-odds less `reference`."""
    features_by_step: dict[str, list[float]]
    """Each measured feature's part by the step of its measurements, if the encoder reads them one by one."""
    concepts: list[Contribution]
    reference: float
    rest: float
    attention_by_modality: dict[str, float]
    """Empty, as the next two are, for a model that has no such attention."""
    attention_by_step: list[float]
    attention_by_modality_and_step: dict[str, list[float]]
    notes: list[MarkedNote]
    """Those that moved the log-odds most, with each word's part."""
    images: list[MarkedImage]
    """Likewise, with each region's part."""


def explanations(
    model: SavedModel,
    cohort: Cohort,
    rows: Sequence[int],
    predictions: pl.DataFrame,
    trajectories: Sequence[pl.DataFrame],
    records: Sequence[pl.DataFrame],
) -> list[Explanation]:
    """Explain the stays at these rows of the cohort.

    `predictions`, `trajectories` and `records`, which list a stay's notes and images, have one entry for each.
    """
    network = model.network
    study = model.study
    inputs = cohort.inputs[torch.tensor(rows, dtype=torch.int64)]
    mode = among(network, cohort.inputs)
    attributed = attribute(network, inputs, mode)
    knowledge = study.knowledge and load_knowledge(study.knowledge)

    def explanation(at: int) -> Explanation:
        stay = inputs[at : at + 1]
        features = zip(_described(study, stay), attributed.features[at].tolist(), strict=True)
        concepts = zip(stay.concept_rows[0].tolist(), attributed.concepts[at].tolist(), strict=True)
        by_step = zip(names(study.features, *MEASURED), attributed.by_step[at].T.tolist(), strict=True)
        with torch.no_grad(), deterministic():
            attended = network.encoder.attention(stay.to(device()), mode)
        modalities, grid = attended.modalities if attended else (), attended and attended.by_step_and_modality
        return Explanation(
            cohort.folder.name,
            predictions.row(at, named=True),
            trajectories[at],
            _ranked(Contribution(*about, share) for about, share in features),
            {name: shares for name, shares in by_step if any(shares)} if len(stay.measurements) else {},
            _ranked(Contribution(knowledge.describe(row), "concept", "", share) for row, share in concepts if row >= 0)
            if knowledge
            else [],
            attributed.reference[at].item(),
            attributed.rest[at].item(),
            dict(zip(modalities, attended.by_modality[0].tolist(), strict=True)) if attended else {},
            attended.by_step[0].tolist() if attended and attended.by_step.any() else [],
            dict(zip(modalities, grid[0].T.tolist(), strict=True)) if isinstance(grid, torch.Tensor) else {},
            marked_notes(study, records[at], attributed.notes[at].numpy(), cohort.folder.path),
            marked_images(study, records[at], attributed.images[at].numpy(), cohort.folder.path),
        )

    return [explanation(at) for at in range(len(rows))]


def _ranked(contributions: Iterator[Contribution]) -> list[Contribution]:
    return sorted((each for each in contributions if each.log_odds), key=lambda each: -abs(each.log_odds))


def _described(study: Study, stay: Inputs) -> Iterator[tuple[str, str, str]]:
    """Yield each feature's name, modality and value, in the order of `Attributions.features`."""
    latest = dict(zip(names(study.features, *MEASURED), stay.summaries[0, :, SUMMARIES.index("last")], strict=True))
    latest |= dict(zip(names(study.features, "static"), stay.static[0], strict=True))
    for name in names(study.features, *MEASURED, *CODED, "static", *EMBEDDED):
        feature = study.features[name]
        yield name, feature.modality, _value(feature, latest[name].item()) if feature.range else ""


def _value(feature: Feature, normalised: float) -> str:
    assert feature.scale is not None
    value = feature.unscaled(normalised)
    beyond = "" if abs(normalised) != BOUND else "at least " if normalised > 0 else "at most "
    # Float32 would show a true zero as 1e-07.
    rounded = round(value, 4 - math.floor(math.log10(feature.scale))) if not feature.log else value
    return f"{beyond}{rounded:z.4g} {feature.unit or ''}".strip()
