"""The head of a trajectory: a Gaussian process for each stay, which goes on from its latest measurement."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models import process
from clinmm.models.forecast import FollowUp, Forecast
from clinmm.models.head import Head
from clinmm.models.inputs import Inputs
from clinmm.models.layers import Shared
from clinmm.study.features import MEASURED, names
from clinmm.study.schema import Study

# A column for each of the process's parameters: rise, offset, bend, size, growth, length, lengthening and noise.
_START = (0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)
_SHARED_GAIN = (0.7, 0.3, 0.5, 1.5, 1.5, 1.5, 1.5, 1.5)
_HISTORY_GAIN = (0.5, 0.5, 0.2, 0.3, 0.1, 0.1, 0.1, 0.3)
_OWN_GAIN = (0.2, 0.03, 0.05, 0.1, 0.03, 0.03, 0.03, 0.05)
"""The optimiser moves all weights alike. With these, the few that all stays share and those on the measurement's own
history settle before the many on everything else can overfit."""
_STATIONARY = (1.0, 1.0, 1.0, 1.0, 0.0, 1.0, 0.0, 1.0)
LOSS_SCALE = 0.5
"""It leaves all but the largest errors unclipped by the default clip. Clipping errors makes intervals too narrow."""


class ProcessHead(Head):
    """Outputs [B, 1 + PARAMETERS], as `Forecast` reads them."""

    is_sparse = True

    def __init__(self, width: int, study: Study) -> None:
        super().__init__(width, process.PARAMETERS, bias=False)
        course = study.task.trajectory
        assert course
        self.shared = Shared(process.PARAMETERS)
        self.history = nn.Linear(3, process.PARAMETERS, bias=False)
        self.column = names(study.features, *MEASURED).index(course.feature)
        self.forecast = Forecast(course, study.task.horizon, study.features[course.feature])
        self.used = _STATIONARY if "non_stationary" in study.model.without else (1.0,) * process.PARAMETERS

    def forward(self, encoded: Tensor, inputs: Inputs) -> Tensor:
        mean, first, latest, *_ = inputs.summaries[:, self.column].unbind(-1)
        past = self.history(torch.stack([latest / 2, 3 * (mean - latest), 2 * (first - mean)], 1))
        start, shared, history, own, used = encoded.new_tensor(
            [_START, _SHARED_GAIN, _HISTORY_GAIN, _OWN_GAIN, self.used]
        )
        parameters = start + shared * self.shared(len(encoded)) + history * past + own * self.linear(encoded)
        return torch.column_stack([latest, used * parameters])

    def shift(self, change: Tensor) -> Tensor:
        own, used = change.new_tensor([_OWN_GAIN, self.used])
        return F.pad(used * own * super().shift(change), (1, 0))

    def start_from(self, rates: None) -> None:
        nn.init.zeros_(self.history.weight)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        _, times, values = FollowUp.of(labels)
        return LOSS_SCALE * process.surprise(outputs[:, 1:], times, values - outputs[:, :1]).to(outputs.dtype)

    def explained(self, outputs: Tensor, real: Tensor) -> Tensor:
        return self.forecast.risk(outputs).logit().to(outputs.dtype)
