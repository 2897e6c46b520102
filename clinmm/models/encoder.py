"""The one interface behind which every model stands."""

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
    """The randomness of training."""
    linked: bool = False
    """Patients of the batch may be each other's neighbours."""
    buckets: Tensor | None = None
    """[buckets, length] bool: the batch is cut into these, no link leaves one, and only the rows marked are real."""
    neighbours: Mapping[str, Tensor] | None = None
    """From `Encoder.neighbours`: the patients to draw neighbours from, in place of the batch."""


ALONE = Mode()


class Attended(NamedTuple):
    """Where an encoder's attention went. Each row sums to 1, or is zero where the stay has nothing to attend to."""

    modalities: tuple[str, ...]
    by_modality: Tensor  # [B, M]
    by_step: Tensor  # [B, T]
    by_step_and_modality: Tensor | None  # [B, T, M] `by_modality` as it stood at each step, if there is such a thing


class Encoder(nn.Module):
    """Turns B stays into [B, width]. It copes with any modality that a patient, a site or the study lacks.

    All dropout is in `top`, so that many dropout passes can share one run of `trunk`.
    """

    width: int
    is_causal = False
    links_patients = False
    """Whether it reads other patients when the mode allows. Its gradients are then clipped by bucket."""

    def forward(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        return self.top(self.trunk(inputs, mode), mode.keep)

    def trunk(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        """[B, any width]."""
        raise NotImplementedError

    def top(self, trunk: Tensor, keep: DropoutMask | None = None) -> Tensor:
        """[B, ..., the trunk's width] to [B, ..., width]. Passes of dropout may lie along an axis in between."""
        return trunk

    def each_step(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        """[B, T, width], each step from the inputs up to it. The last is `forward`'s. Only where `is_causal`."""
        raise NotImplementedError

    def attention(self, inputs: Inputs, mode: Mode = ALONE) -> Attended | None:
        """None if the encoder has no attention."""
        return None

    def neighbours(self, inputs: Inputs) -> Mapping[str, Tensor] | None:
        """What these patients offer to those who link to them."""
        return None
