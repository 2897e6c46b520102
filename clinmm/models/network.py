"""An encoder and a task head, as the study describes them."""

from functools import cached_property
from itertools import takewhile
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from clinmm.models.encoder import ALONE, Encoder, Mode
from clinmm.models.glm import Design
from clinmm.models.head import TaskHead
from clinmm.models.inputs import Inputs, Layout
from clinmm.models.layers import Shared, align
from clinmm.models.logistic import Summaries
from clinmm.models.plugins import installed_encoder
from clinmm.study.encoders import ENCODERS
from clinmm.study.registry import TASKS
from clinmm.study.schema import Study

_BALANCE_PENALTY = 0.02
"""On its own training patients an encoder always looks the better path. This asks it to be better by a margin."""


class SparseWeights(NamedTuple):
    overlapping: NDArray[np.int64] = np.arange(0)
    """The indices in `Network.weights` of those on the encoder, and on the several summaries of each number."""
    plain: NDArray[np.int64] = np.arange(0)
    """Likewise of those on codes and static features, which are pulled only as far as there is noise."""
    alike: NDArray[np.int64] = np.arange(0)
    """The places in `overlapping` of the abnormalities. They tend to point one way, so are pulled to their mean."""

    @property
    def all(self) -> NDArray[np.int64]:
        return np.concatenate([self.overlapping, self.plain])


class Network(nn.Module):
    """A whole model: head([(1 + m) gain encoder(inputs), (1 - m) direct(inputs)]). The direct path is `Summaries`."""

    def __init__(self, study: Study) -> None:
        super().__init__()
        self.study = study
        self.own_study = study = study.of_model()
        """That which it was built for. `narrowed` gives its inputs."""
        layout = Layout.of(study)
        build = installed_encoder if study.model.package else resolve_name(ENCODERS[study.model.name].where)
        self.encoder: Encoder = Design(study) if build is Design else build(layout, study.model)
        has_direct_path = study.model.direct and not study.model.is_linear
        self.direct = Summaries(layout, study.model) if has_direct_path else None
        width = self.encoder.width + (self.direct.width if self.direct else 0)
        self.head: TaskHead = TASKS.part(study.task.kind, "Head")(width, study)
        self.gain = self.head.encoder_gain if self.direct else 1.0
        self.planner = self.head.make_planner(study, self.encoder.width)
        self.balance = Shared(1) if self.direct else None
        """m, which only a network that `trains_apart` learns."""
        is_plain = not (self.planner or study.privacy.enabled)
        self.trains_apart = bool(self.direct and self.head.averages_paths and is_plain)
        """Whether each path has a loss of its own, so that the model is their mean, and only m has the joint loss.

        Under one loss the direct path learns first, and leaves the encoder nothing but its errors to fit.
        """
        is_private = study.privacy.enabled and study.model.graph != "patients"
        self.weighs_stays = bool(is_private and self.head.steepest and self._summaries)
        """Whether training scales each stay's loss so that, with the less likely label, its gradient fills the clip.

        Noise follows the clip, so a shorter gradient wastes the budget. Clipping a longer one would bias the risks,
        as it falls on patients with the outcome. A weight that does not look at the label does neither.
        """
        self._usual_clip = study.usual_clip
        self.chunk_size = 384 if study.model.size == "compact" else 64
        """The stays that one core takes at a time."""
        align(self)

    def forward(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        return self.head(self.joined(self.encoder(inputs, mode), inputs), inputs)

    def joined(self, encoded: Tensor, inputs: Inputs) -> Tensor:
        """Return what the head reads: the encoder's scaled output, and then the direct path."""
        if not (self.direct and self.balance):
            return encoded
        return torch.cat([self.scaled(encoded), (1 - self.balance.weight.detach()) * self.direct(inputs)], -1)

    def scaled(self, encoded: Tensor) -> Tensor:
        """Return the encoder's output as the head reads it."""
        return self.gain * (1 + self.balance.weight.detach()) * encoded if self.balance else encoded

    def losses(self, inputs: Inputs, labels: Tensor, mode: Mode = ALONE) -> Tensor:
        """One loss for each stay, [B]. With plans, each label is followed by the real plan."""
        if self.trains_apart:
            return self._losses_apart(inputs, labels, mode)
        joined = self.joined(self.encoder(inputs, mode), inputs)
        outputs = self.head(joined, inputs)
        if self.weighs_stays and self.head.steepest and outputs.requires_grad:
            longest = self.head.steepest(outputs.detach()) * (joined.detach().square().sum(-1) + 1).sqrt()
            return self.head.loss(outputs, labels) * (self._usual_clip / longest)
        if not self.planner:
            return self.head.loss(outputs, labels)
        return self.head.loss(outputs, labels[:, 0]) + self.planner.loss(joined, outputs, labels[:, 1:].long())

    def _losses_apart(self, inputs: Inputs, labels: Tensor, mode: Mode) -> Tensor:
        assert self.direct
        assert self.balance
        encoded, direct = 2 * self.gain * self.encoder(inputs, mode), 2 * self.direct(inputs)
        deep = self.head(F.pad(encoded, (0, direct.shape[1])), inputs)
        linear = self.head(F.pad(direct, (encoded.shape[1], 0)), inputs)
        balance = self.balance(len(inputs))[:, 0]
        joint = torch.lerp(linear.detach(), deep.detach(), (1 + balance.view(-1, *[1] * (deep.dim() - 1))) / 2)
        own = (self.head.loss(deep, labels) + self.head.loss(linear, labels)) / 2
        return own + self.head.loss(joint, labels) + _BALANCE_PENALTY * balance.square()

    def weights(self) -> Tensor:
        """A copy of every weight, as one vector."""
        return nn.utils.parameters_to_vector(self.parameters()).detach()

    @property
    def encoder_size(self) -> int:
        """The number of the encoder's weights, which come first in `weights`."""
        return sum(map(torch.numel, self.encoder.parameters()))

    @cached_property
    def sparse_weights(self) -> SparseWeights:
        """The weights of the head that the L1 penalty pulls towards where they began."""
        summaries = self._summaries
        if not (summaries and self.head.is_sparse):
            return SparseWeights()
        weight = self.head.linear.weight
        start = sum(each.numel() for each in takewhile(lambda each: each is not weight, self.parameters()))
        places = start + np.arange(weight.numel()).reshape(weight.shape)
        first = weight.shape[1] - summaries.width
        end = first + summaries.overlapping
        if not self.weighs_stays:
            return SparseWeights(places[:, (first if self.trains_apart else 0) : end].ravel())
        plain = places[:, end : end + summaries.layout.coded + summaries.layout.static].ravel()
        return SparseWeights(places[:, :end].ravel(), plain, first + np.array(summaries.abnormalities, np.int64))

    @property
    def _summaries(self) -> Summaries | None:
        return self.encoder if isinstance(self.encoder, Summaries) else self.direct

    @cached_property
    def comparators(self) -> dict[str, "Network"]:
        """The study's comparators that are trained. They are no part of this model."""
        return {name: Network(own) for name, own in self.study.trained_comparators().items()}

    @property
    def scored_sizes(self) -> list[int]:
        """The number of its weights, and then that of each of its `comparators`."""
        return [sum(map(torch.numel, each.parameters())) for each in (self, *self.comparators.values())]

    def set_weights(self, weights: Tensor) -> None:
        """Take its weights, and those of its `comparators` if they follow."""
        if self.study.comparators and len(weights) == sum(sizes := self.scored_sizes):
            weights, *others = weights.split(sizes)
            for network, own in zip(self.comparators.values(), others, strict=True):
                network.set_weights(own)
        device = next(self.parameters()).device
        nn.utils.vector_to_parameters(weights.to(device, copy=True), self.parameters())
