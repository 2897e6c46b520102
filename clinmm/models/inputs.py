"""The tensors that an encoder reads, and their widths."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from clinmm.runtime.compute import padded
from clinmm.study.features import CODED, EMBEDDED, MEASURED, names
from clinmm.study.schema import Study
from clinmm.study.vocabulary import families_of

CHARTING = ("often", "latest", "measured")
"""ln(1 + the `SLOTS` that hold a reading), the last reading's time as a share of the window, and whether any did."""
SUMMARIES = ("mean", "first", "last", "lowest", "highest", *CHARTING)
SLOTS = 48
"""Readings are counted by equal parts of the window, so that a monitor's stream counts like a nurse's chart."""
MOST_MEASUREMENTS = 50_000
"""Of one stay, for an encoder that reads them one by one. Past this its most frequent features are thinned."""


@dataclass(frozen=True)
class Layout:
    """The widths of the inputs, which follow from the study alone."""

    steps: int
    vitals: int
    labs: int
    scales: int
    codes: int
    medication: int
    static: int
    notes: int
    images: int
    note_width: int
    image_width: int
    concepts: int
    visit_size: int
    families: tuple[int, ...]
    """Of each code of a next-visit task, or else of each coded feature."""
    static_numbers: tuple[int, ...]
    """The static columns that are numbers, and not flags."""

    @classmethod
    def of(cls, study: Study) -> Self:
        coded = [study.features[name].codes[0] for name in names(study.features, *CODED)]
        visits = study.task.visit_history
        return cls(
            steps=study.model.steps,
            **{modality: len(names(study.features, modality)) for modality in (*MEASURED, *CODED, "static", *EMBEDDED)},
            note_width=study.notes.pinned_width() if study.notes else 0,
            image_width=study.images.pinned_width() if study.images else 0,
            concepts=study.knowledge.concepts if study.knowledge else 0,
            visit_size=visits.codes_per_visit if visits else 0,
            families=visits.vocabulary.families if visits else families_of(coded),
            static_numbers=tuple(
                column for column, name in enumerate(names(study.features, "static")) if study.features[name].range
            ),
        )

    @property
    def measured(self) -> int:
        return self.vitals + self.labs + self.scales

    @property
    def coded(self) -> int:
        return self.codes + self.medication

    @property
    def measurements_in_deadline(self) -> int:
        """The lower limit on a stay's measurements at a site that keeps deadlines, which allow as many for each."""
        return max(2_000, 10 * self.measured)


@dataclass(frozen=True)
class Inputs:
    """B stays over T steps. Zero stands for a typical or a missing value.

    Columns are in the order of `features.names`: F of `MEASURED`, C of `CODED`, S static, N notes and I images.
    Outputs are differentiable in every float tensor.
    """

    patient: Tensor  # [B] whose stay it is: for keeping patients apart, never a feature
    values: Tensor  # [B, T, F] the mean in each step, carried forward
    seen: Tensor  # [B, T, F] bool: measured in this step
    summaries: Tensor  # [B, F, len(SUMMARIES)] over the whole window
    codes: Tensor  # [B, T, C] 1 where recorded in this step, or before the window for step 0
    static: Tensor  # [B, S]
    known: Tensor  # [B, S] bool
    notes: Tensor  # [B, T, N, note_width] the mean of this step's embeddings, each of length 1
    images: Tensor  # [B, T, I, image_width] the same
    concepts: Tensor  # [B, K, CONCEPT_WIDTH] each linked concept's embedding, times the link's confidence
    concept_rows: Tensor  # [B, K] which concepts they are, or -1: for naming them, never a feature
    visits: Tensor  # [B, T, visit_size] the codes of the latest T visits, numbered from 1. Empty but for next-visit
    earlier: Tensor  # [B, MOST_EARLIER] likewise the distinct codes of all visits, the most often recorded first
    measurement_counts: Tensor  # [B] zero unless the encoder's entry in the registry asks for `measurements`
    measurements: Tensor  # [their sum, 3] time (0 to 1 over the window), column of F, and value; by stay, then time
    readings: Tensor  # [B, F + S] each number's last value in its own unit, or 0: for describing, never a feature

    def __len__(self) -> int:
        return len(self.patient)

    def are_blank(self) -> Tensor:
        """Return whether each stay [B] has none of the inputs."""
        given = (self.seen, self.codes, self.known, self.notes, self.images, self.concepts, self.visits)
        return ~torch.stack([part.flatten(1).any(1) for part in given]).any(0)

    def measurement_cells(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each measurement's stay, step and feature. Steps are closed on the right."""
        (time, column, _), steps = self.measurements.T.contiguous(), self.values.shape[1]
        step = torch.bucketize(time, time.new_tensor([end / steps for end in range(1, steps)]))
        return torch.repeat_interleave(self.measurement_counts), step, column.long()

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return self._picked(rows, rows)

    def chunk(self, rows: Tensor, size: int) -> Self:
        """Return these stays, padded to the size. The padding has no measurements, of which a stay may have many."""
        filled = self._picked(padded(rows, size), rows)
        filled.measurement_counts[len(rows) :] = 0
        return filled

    def _picked(self, rows: Tensor | slice, measured: Tensor | slice) -> Self:
        own = self._measurements_of(measured) if len(self.measurements) else slice(None)
        picked = {field.name: own if field.name == "measurements" else rows for field in fields(self)}
        return type(self)(**{name: getattr(self, name)[index] for name, index in picked.items()})

    def _measurements_of(self, rows: Tensor | slice) -> Tensor:
        counts = self.measurement_counts[rows]
        shifts = torch.repeat_interleave(self._ends[rows] - counts.cumsum(0), counts)
        return shifts + torch.arange(len(shifts), device=shifts.device)

    @cached_property
    def _ends(self) -> Tensor:
        return self.measurement_counts.cumsum(0)

    def to(self, device: torch.device) -> Self:
        return type(self)(*(getattr(self, field.name).to(device) for field in fields(self)))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))
