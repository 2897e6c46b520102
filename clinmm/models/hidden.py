"""A hidden layer over a stay's summaries, through which an encoder reads the whole window at once."""

import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models.inputs import Inputs, Layout
from clinmm.models.layers import Shared, dropout, selective
from clinmm.models.logistic import Summaries
from clinmm.privacy.layers import DropoutMask
from clinmm.study.model import Model

_UNITS = {"compact": 64, "paper": 256}
_INPUT_GAIN = 4.5
"""Summaries are small, and GELU is nearly straight around zero. This brings its bend within their reach."""
_OUTPUT_GAIN = 1.5


class HiddenLayer(nn.Module):
    """Joins the summaries x of a stay to what an encoder's own layers gave, y [B, width].

        u = GELU(W dropout(x) + b)    z = (1 + s) y + U dropout(u)

    `forward` gives u, for a trunk, and `top` gives z. The learned s starts at -1/2, since deep layers overfit sooner.
    """

    def __init__(self, layout: Layout, options: Model, width: int) -> None:
        super().__init__()
        self.summaries = Summaries(layout, options)
        self.dropout = options.dropout
        self.units = _UNITS[options.size]
        self.read = selective(nn.Linear(self.summaries.width, self.units), 0.25)
        self.output = nn.Linear(self.units, width, bias=False)
        self.scale = Shared(1)
        self.read.weight.data.mul_(2 / 3)
        nn.init.constant_(self.scale.weight, -0.5)

    def forward(self, inputs: Inputs, keep: DropoutMask | None) -> Tensor:
        return F.gelu(_INPUT_GAIN * self.read(dropout(self.summaries(inputs), self.dropout, keep)))

    def top(self, deep: Tensor, units: Tensor, keep: DropoutMask | None) -> Tensor:
        scale = 1 + self.scale(len(deep)).view(-1, *[1] * (deep.dim() - 1))
        return scale * deep + _OUTPUT_GAIN * self.output(dropout(units, self.dropout, keep))
