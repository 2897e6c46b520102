"""The base class of every encoder, built in or installed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from clinmm.models.inputs import Inputs
from clinmm.privacy.layers import DropoutMask


@dataclass(frozen=True)
class Mode:
    """How to run an encoder. By default there is no dropout, and no patient's output depends on another."""

    keep: DropoutMask | None = None
    """The source of dropout masks in training. With None there is no dropout."""
    linked: bool = False
    """Patients of the batch may be each other's neighbours."""
    buckets: Tensor | None = None
    """[buckets, length] bool: the batch is cut into these, no link leaves one, and only the rows marked are real."""
    neighbours: Mapping[str, Tensor] | None = None
    """From `Encoder.neighbours`: the patients to draw neighbours from, in place of the batch."""


ALONE = Mode()


class AttentionShares(NamedTuple):
    """An encoder's attention by modality and by step. Each row sums to 1, or is zero for an empty stay."""

    modalities: tuple[str, ...]
    by_modality: Tensor  # [B, M]
    by_step: Tensor  # [B, T]
    by_step_and_modality: Tensor | None  # [B, T, M] `by_modality` as it stood at each step, if there is such a thing


class Encoder(nn.Module):
    """Turns B stays into [B, width]. It copes with any modality that a patient, a site or the study lacks.

    Passes of Monte Carlo dropout share one run of `trunk`, so only the dropout in `top` varies them.
    """

    width: int
    is_causal = False
    links_patients = False
    """Whether it reads other patients when the mode allows. Its gradients are then clipped by bucket."""

    def forward(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        return self.top(self.trunk(inputs, mode), mode.keep)

    def trunk(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        """Return the part of the encoding that passes of dropout share, [B, any width]."""
        raise NotImplementedError

    def top(self, trunk: Tensor, keep: DropoutMask | None = None) -> Tensor:
        """Return the encoding [B, ..., width] from the trunk. Passes of dropout may lie along an axis in between."""
        return trunk

    def each_step(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        """Return the encoding [B, T, width] at each step, from the steps up to it. Only where `is_causal`.

        Like the direct path, it may also read summaries of all that it is given, so give it nothing later.
        """
        raise NotImplementedError

    def attention(self, inputs: Inputs, mode: Mode = ALONE) -> AttentionShares | None:
        """Return where the attention went, or None if the encoder has none."""
        return None

    def neighbours(self, inputs: Inputs) -> Mapping[str, Tensor] | None:
        """Return these patients' node states, for other patients to link to, or None if the encoder links none."""
        return None
