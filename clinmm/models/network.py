"""An encoder and a task head, as the study describes them."""

from itertools import takewhile
from pkgutil import resolve_name

import torch
from torch import Tensor, nn

from clinmm.models.encoder import ALONE, Encoder, Mode
from clinmm.models.head import TaskHead
from clinmm.models.inputs import Inputs, Layout
from clinmm.models.layers import align
from clinmm.models.logistic import Summaries
from clinmm.models.plugins import installed_encoder
from clinmm.study.encoders import ENCODERS
from clinmm.study.registry import TASKS
from clinmm.study.schema import Study


class Network(nn.Module):
    """A whole model: head([gain * encoder(inputs), direct(inputs)]), where the direct path is `Summaries`."""

    def __init__(self, study: Study) -> None:
        super().__init__()
        self.study, layout = study, Layout.of(study)
        build = installed_encoder if study.model.package else resolve_name(ENCODERS[study.model.name].where)
        self.encoder: Encoder = build(layout, study.model)
        has_direct_path = study.model.direct and not isinstance(self.encoder, Summaries)
        self.direct = Summaries(layout, study.model) if has_direct_path else None
        width = self.encoder.width + (self.direct.width if self.direct else 0)
        self.head: TaskHead = TASKS.part(study.task.kind, "Head")(width, study)
        self.gain = self.head.encoder_gain if self.direct else 1.0
        self.planner = self.head.make_planner(study, self.encoder.width)
        self.chunk_size = 384 if study.model.size == "compact" else 64
        """The stays that one core takes at a time."""
        align(self)

    def forward(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        return self.head(self.joined(self.encoder(inputs, mode), inputs), inputs)

    def joined(self, encoded: Tensor, inputs: Inputs) -> Tensor:
        """Return what the head reads: the encoder's scaled output, and then the direct path."""
        return torch.cat([self.gain * encoded, self.direct(inputs)], -1) if self.direct else encoded

    def losses(self, inputs: Inputs, labels: Tensor, mode: Mode = ALONE) -> Tensor:
        """One loss for each patient, [B]. With plans, each label is followed by the real plan."""
        joined = self.joined(self.encoder(inputs, mode), inputs)
        outputs = self.head(joined, inputs)
        if not self.planner:
            return self.head.loss(outputs, labels)
        return self.head.loss(outputs, labels[:, 0]) + self.planner.loss(joined, outputs, labels[:, 1:].long())

    def weights(self) -> Tensor:
        """A copy of every weight, as one vector."""
        return nn.utils.parameters_to_vector(self.parameters()).detach()

    def sparse_weights(self) -> Tensor:
        """Return the indices in `weights` of those that the L1 penalty pulls towards zero."""
        summaries = self.encoder if isinstance(self.encoder, Summaries) else self.direct
        if not (summaries and self.head.is_sparse):
            return torch.arange(0)
        weight = self.head.linear.weight
        start = sum(each.numel() for each in takewhile(lambda each: each is not weight, self.parameters()))
        columns = weight.shape[1] - summaries.width + summaries.overlapping
        return start + torch.arange(weight.numel()).view_as(weight)[:, :columns].flatten()

    def set_weights(self, weights: Tensor) -> None:
        device = next(self.parameters()).device
        nn.utils.vector_to_parameters(weights.to(device, copy=True), self.parameters())
