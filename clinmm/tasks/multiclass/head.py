"""The last layer and the loss for several classes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from clinmm.models.head import TaskHead
from clinmm.study.schema import Study
from clinmm.tasks.multiclass.config import Config
from clinmm.tasks.multiclass.planner import Planner


class Head(TaskHead):
    """The logits [B, classes], trained by cross-entropy."""

    encoder_gain = 0.25
    is_sparse = True
    averages_paths = True
    calibration_gain = 0.5**0.5

    def __init__(self, width: int, study: Study) -> None:
        assert isinstance(study.task, Config)
        super().__init__(width, len(study.task.classes))
        self.rules = study.task.plan

    def make_planner(self, study: Study, encoder_width: int) -> Planner | None:
        hidden = encoder_width if study.model.size == "paper" and study.model.name != "logistic" else 0
        return Planner(self.linear.in_features, self.linear.out_features, self.rules, hidden) if self.rules else None

    def start_from(self, rates: Sequence[float]) -> None:
        with torch.no_grad():
            self.linear.bias.copy_(torch.tensor(rates).log())

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(outputs, labels.long(), reduction="none")

    def explained(self, outputs: Tensor, real: Tensor) -> Tensor:
        """Return the log-odds of the last class."""
        return outputs[..., -1] - outputs[..., :-1].logsumexp(-1)
