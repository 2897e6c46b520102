"""The head of a trajectory: a Gaussian process for each stay, which goes on from its latest measurement."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models.head import TaskHead
from clinmm.models.inputs import SUMMARIES, Inputs
from clinmm.models.layers import Shared
from clinmm.study.features import MEASURED, names
from clinmm.study.schema import Study
from clinmm.study.table import duration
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
_TRENDS_GAIN = 0.2
_STATIONARY = (1.0, 1.0, 1.0, 1.0, 0.0, 1.0, 0.0, 1.0, 1.0, 1.0)
_RISK_SCALE = 0.4
"""The weight of the risk's cross-entropy in the loss."""
_UNSEEN_ERRORS = 1.1
"""A model errs about this much more at a new site than on its training stays. Its intervals allow for that."""
LOSS_SCALE = 0.5
"""It leaves all but the largest errors unclipped by the default clip. Clipping errors makes intervals too narrow."""


class Head(TaskHead):
    """Outputs [B, 1 + PARAMETERS + CALIBRATION], as `Forecast` reads them."""

    is_sparse = True
    averages_paths = True

    def __init__(self, width: int, study: Study) -> None:
        assert isinstance(study.task, Config)
        course = study.task.trajectory
        size = process.PARAMETERS + CALIBRATION * course.calibrated
        super().__init__(width, size, bias=False)
        self.shared = Shared(size)
        self.history = nn.Linear(3, size, bias=False)
        measured = names(study.features, *MEASURED)
        self.trends = nn.Linear(len(measured), 1, bias=False)
        """The rise that each feature's change over the last third of the window foretells."""
        self.lag = Shared(1)
        """How far the rise runs from the latest measurement, and not from the prediction. It starts at 1."""
        nn.init.ones_(self.lag.weight)
        self.window = duration(study.task.observe) / duration(study.task.horizon)
        self.column = measured.index(course.feature)
        self.forecast = Forecast(course, study.task.horizon, study.features[course.feature])
        used = _STATIONARY if "non_stationary" in study.model.without else (1.0,) * size
        self.clip = study.gradient_clip if study.privacy.enabled else None
        self.constants = [row[:size] for row in (_START, _SHARED_GAIN, _HISTORY_GAIN, _OWN_GAIN, used)]

    def forward(self, encoded: Tensor, inputs: Inputs) -> Tensor:
        mean, first, latest, *_ = inputs.summaries[:, self.column].unbind(-1)
        past = self.history(torch.stack([latest / 2, 3 * (mean - latest), 2 * (first - mean)], 1))
        start, shared, history, own, used = encoded.new_tensor(self.constants)
        parameters = start + shared * self.shared(len(encoded)) + history * past + own * self.linear(encoded)
        trend = _TRENDS_GAIN * self.trends(inputs.values[:, -1] - inputs.values[:, -1 - inputs.values.shape[1] // 3])
        parameters = used * parameters + F.pad(trend, (0, len(start) - 1))
        return torch.column_stack([latest, self._from_latest(parameters[:, None], inputs)[:, 0]])

    def reported(self, outputs: Tensor, inputs: Inputs, change: Tensor) -> tuple[Tensor, Tensor]:
        *_, own, used = change.new_tensor(self.constants)
        return outputs, outputs[:, None] + F.pad(self._from_latest(used * own * self.shift(change), inputs), (1, 0))

    def _from_latest(self, parameters: Tensor, inputs: Inputs) -> Tensor:
        """Return parameters [B, N, P] whose rise began at the latest measurement, a time `lag` before the prediction.

        The mean's sqrt(t) becomes sqrt(lag) + (sqrt(1 + lag) - sqrt(lag)) sqrt(t), which is sqrt(lag + t) at both ends.
        """
        taken = inputs.summaries[:, self.column, SUMMARIES.index("latest"), None].detach()
        lag = self.window * (1 - taken.clamp(0, 1))
        moved = self.lag(len(lag)) * torch.cat([(1 + lag).sqrt() - lag.sqrt() - 1, lag.sqrt()], 1)
        return parameters + parameters[..., :1] * F.pad(moved, (0, parameters.shape[-1] - 2))[:, None]

    def start_from(self, rates: None) -> None:
        nn.init.zeros_(self.history.weight)
        nn.init.zeros_(self.trends.weight)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the process's negative log-likelihood, plus the calibrated risk's cross-entropy.

        The process learns from the measurements alone, so that missed ones cannot bend the forecasts.
        """
        expanded, times, values = FollowUp.of(labels)
        changes = values - outputs[:, :1]
        loss = LOSS_SCALE * process.negative_log_likelihood(outputs[:, PROCESS], times, changes, _UNSEEN_ERRORS)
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
