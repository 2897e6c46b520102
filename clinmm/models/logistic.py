"""Per-feature summaries. Under the binary head they make the logistic baseline."""

import torch
from torch import Tensor

from clinmm.models.encoder import ALONE, Encoder, Mode
from clinmm.models.inputs import Inputs, Layout
from clinmm.models.modalities import FLAG, over_window
from clinmm.study.model import Model
from clinmm.study.pretrained import CONCEPT_WIDTH

WIDTH = 5
_ABNORMALITY = 3
"""Its place among the summaries of a feature."""
_SIZE = 0.7  # With the default clip, this leaves most patients' gradients unclipped, and so risks unbiased.
_TYPICAL_DISTANCE = 0.7


def summarise(inputs: Inputs) -> Tensor:
    """Return each feature's mean, last value, fall, abnormality, and whether it was measured, as [B, F, WIDTH].

    Abnormality is the distance from typical in either direction, which a linear head cannot form by itself.
    Each summary is about zero for a typical patient, so that the clip norm is spent on what tells patients apart.
    """
    mean, first, last, *_, measured = inputs.summaries.unbind(-1)
    abnormality = _abnormality((mean.abs() + last.abs()) / 2, measured)
    return _SIZE * torch.stack([mean, last, (first - mean) / 2, abnormality, FLAG * (2 * measured - 1)], -1)


def _abnormality(distance: Tensor, known: Tensor) -> Tensor:
    return (distance / _TYPICAL_DISTANCE - 1) * known


def variation(inputs: Inputs, vitals: int) -> Tensor:
    """Return each feature's fall below its mean, rise above it, and how often and lately it was taken, as [B, F, 4].

    Vital signs are taken far more often than the rest, and so swing further.
    """
    mean, _, _, lowest, highest, often, latest, measured = inputs.summaries.unbind(-1)
    is_vital = torch.arange(mean.shape[1], device=mean.device) < vitals
    swing, usual = torch.where(is_vital, 1.2, 0.4) * measured, torch.where(is_vital, 2.5, 0.7)
    parts = [0.4 * (lowest - mean + swing), 0.4 * (highest - mean - swing), 0.3 * (often - usual), 0.5 * (latest - 0.5)]
    return torch.stack(parts, -1)


class Summaries(Encoder):
    """An encoder with no weights, which is also the direct path of every other one.

        x = [summaries of each measured feature, |static numbers|, any code, static, mean embeddings, concepts]

    The output is [B, width]. Under the binary head, the risk is sigmoid(w . x + b).
    """

    def __init__(self, layout: Layout, options: Model) -> None:
        super().__init__()
        embedded = layout.notes * layout.note_width + layout.images * layout.image_width
        self.layout, self.has_variation, self.has_concepts = layout, layout.steps > 1, layout.concepts > 0
        self.overlapping = (WIDTH + 4 * self.has_variation) * layout.measured + len(layout.static_numbers)
        """The first columns: several summaries of each number, of which few will matter."""
        self.abnormalities = range(_ABNORMALITY, WIDTH * layout.measured, WIDTH)
        """The columns that hold each measured feature's distance from typical."""
        self.width = self.overlapping + layout.coded + layout.static + embedded + CONCEPT_WIDTH * self.has_concepts

    def trunk(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        numbers = list(self.layout.static_numbers)
        parts = [summarise(inputs).flatten(1)]
        if self.has_variation:
            parts.append(variation(inputs, self.layout.vitals).flatten(1))
        parts.append(_SIZE * _abnormality(inputs.static[:, numbers].abs(), inputs.known[:, numbers]))
        parts += [inputs.codes.amax(1), inputs.static]
        parts += [over_window(inputs.notes), over_window(inputs.images)]
        if self.has_concepts:
            parts.append(inputs.concepts.sum(1) / inputs.concepts.any(-1).sum(1, keepdim=True).clamp(min=1).sqrt())
        return torch.cat(parts, -1)
