"""The head of a trajectory: a Gaussian process for each stay, which goes on from its latest measurement."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models.head import TaskHead
from clinmm.models.inputs import Inputs
from clinmm.models.layers import Shared
from clinmm.study.features import MEASURED, names
from clinmm.study.schema import Study
from clinmm.tasks.trajectory import process
from clinmm.tasks.trajectory.config import Config
from clinmm.tasks.trajectory.forecast import CALIBRATION, PROCESS, FollowUp, Forecast, calibrated, cross_entropy

# A column for each of the process's parameters: rise, offset, bend, size, growth, length, lengthening and noise.
# The last two are for the risk's intercept and log slope.
_START = (0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0)
_SHARED_GAIN = (0.7, 0.3, 0.5, 1.5, 1.5, 1.5, 1.5, 1.5, 3.0, 1.5)
_HISTORY_GAIN = (0.5, 0.5, 0.2, 0.3, 0.1, 0.1, 0.1, 0.3, 0.5, 0.0)
_OWN_GAIN = (0.2, 0.03, 0.05, 0.1, 0.03, 0.03, 0.03, 0.05, 0.1, 0.0)
"""The optimiser moves all weights alike. With these, the few that all stays share and those on the measurement's own
history settle before the many on everything else can overfit."""
_STATIONARY = (1.0, 1.0, 1.0, 1.0, 0.0, 1.0, 0.0, 1.0, 1.0, 1.0)
_RISK_SCALE = 0.4
"""The weight of the risk's cross-entropy in the loss."""
LOSS_SCALE = 0.5
"""It leaves all but the largest errors unclipped by the default clip. Clipping errors makes intervals too narrow."""


class Head(TaskHead):
    """Outputs [B, 1 + PARAMETERS + CALIBRATION], as `Forecast` reads them."""

    is_sparse = True

    def __init__(self, width: int, study: Study) -> None:
        assert isinstance(study.task, Config)
        course = study.task.trajectory
        size = process.PARAMETERS + CALIBRATION * course.calibrated
        super().__init__(width, size, bias=False)
        self.shared = Shared(size)
        self.history = nn.Linear(3, size, bias=False)
        self.column = names(study.features, *MEASURED).index(course.feature)
        self.forecast = Forecast(course, study.task.horizon, study.features[course.feature])
        used = _STATIONARY if "non_stationary" in study.model.without else (1.0,) * size
        self.clip = study.gradient_clip if study.privacy.enabled else None
        self.constants = [row[:size] for row in (_START, _SHARED_GAIN, _HISTORY_GAIN, _OWN_GAIN, used)]

    def forward(self, encoded: Tensor, inputs: Inputs) -> Tensor:
        mean, first, latest, *_ = inputs.summaries[:, self.column].unbind(-1)
        past = self.history(torch.stack([latest / 2, 3 * (mean - latest), 2 * (first - mean)], 1))
        start, shared, history, own, used = encoded.new_tensor(self.constants)
        parameters = start + shared * self.shared(len(encoded)) + history * past + own * self.linear(encoded)
        return torch.column_stack([latest, used * parameters])

    def shift(self, change: Tensor) -> Tensor:
        *_, own, used = change.new_tensor(self.constants)
        return F.pad(used * own * super().shift(change), (1, 0))

    def start_from(self, rates: None) -> None:
        nn.init.zeros_(self.history.weight)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the process's negative log-likelihood, plus the calibrated risk's cross-entropy.

        The process learns from the measurements alone, so that missed ones cannot bend the forecasts.
        """
        expanded, times, values = FollowUp.of(labels)
        loss = LOSS_SCALE * process.negative_log_likelihood(outputs[:, PROCESS], times, values - outputs[:, :1])
        if self.forecast.course.calibrated:
            risk = calibrated(self.forecast.scheduled_risk(outputs.detach()), outputs[:, PROCESS.stop :])
            loss = loss + _RISK_SCALE * self._shrinkage(loss, outputs) * cross_entropy(risk, expanded)
        return loss.to(outputs.dtype)

    def _shrinkage(self, loss: Tensor, outputs: Tensor) -> Tensor | float:
        """Return about how many times clipping will shrink each stay's gradient [B], from its largest part.

        Stays that expand have the largest errors. Unless the risk's loss makes up for it, they count for too little.
        """
        if not (self.clip and loss.requires_grad):
            return 1.0
        (slopes,) = torch.autograd.grad(loss.sum(), outputs, retain_graph=True)
        _, shared, history, _, used = outputs.new_tensor(self.constants)
        squares = slopes[:, 1:].double().square() * used * (shared.square() + history.square())
        return (squares.sum(1).sqrt() / self.clip).clamp(min=1)

    def explained(self, outputs: Tensor, real: Tensor) -> Tensor:
        return self.forecast.risk(outputs).logit().to(outputs.dtype)
