"""The last layer and the loss for the time until an outcome: hazards that are constant within public intervals."""

import torch
from torch import Tensor

from clinmm.models.head import Equation, TaskHead
from clinmm.models.inputs import Inputs
from clinmm.privacy.layers import Shared
from clinmm.statistics.estimates import Floats
from clinmm.study.schema import Study
from clinmm.tasks.survival.config import Config

PACE = 4.0
"""The baseline's weights count so many times, with no longer a gradient, so that few rounds can take them far."""
COMPETING_WEIGHT = 0.4
"""That of the competing cause's likelihood. Its hazard matters less to the risk, so it gets less of the clip norm."""
_LARGEST_LOG_HAZARD = 20.0


class Head(TaskHead):
    """One linear predictor for each cause: [B], or [B, 2] with competing events. It reports the risk's log-odds.

        log hazard[cause, interval] = linear(encoding)[cause] + PACE * baseline[cause, interval]

    Time is in horizons. A stay's loss is its own Poisson likelihood, so no risk set ties it to other patients.
    """

    encoder_gain = 0.25
    is_sparse = True
    calibration_gain = 0.8

    def __init__(self, width: int, study: Study) -> None:
        task = study.task
        assert isinstance(task, Config)
        super().__init__(width, task.causes)
        self.baseline = Shared(task.causes, task.intervals)
        self.edges: Tensor
        self.register_buffer("edges", torch.tensor(task.edges, dtype=torch.float32), persistent=False)

    @property
    def equation(self) -> Equation:
        """A cause's `sum` is the log of its cumulative hazard at the horizon, of which each interval has a share."""
        if self.linear.out_features == 1:
            return Equation("1 - exp(-exp(sum))")
        steps = [("event-free 0", "1"), ("incidence 0", "0")]
        shares = self.coefficients()[:, : len(self.edges) - 1].softmax(1).T.tolist()
        for at, (own, other) in enumerate(shares, 1):
            free, outcome, either = f"[event-free {at - 1}]", f"[hazard {at}]", f"[any hazard {at}]"
            steps += [
                (f"hazard {at}", f"{own!r} * exp(sum)"),
                (f"any hazard {at}", f"{outcome} + {other!r} * exp(competing_sum)"),
                (f"incidence {at}", f"[incidence {at - 1}] + {free} * (1 - exp(-{either})) * {outcome} / {either}"),
                (f"event-free {at}", f"{free} * exp(-{either})"),
            ]
        return Equation(f"[incidence {len(shares)}]", steps=tuple(steps[:-1]))

    def coefficients(self) -> Tensor:
        """An interval's intercept is the log of the hazard that it adds up to."""
        intercepts = self.linear.bias[:, None] + PACE * self.baseline.weight + self.edges.diff().log()
        return torch.cat([intercepts, self.linear.weight], 1).detach().double()

    def set_coefficients(self, coefficients: Tensor) -> None:
        intercepts, slopes = coefficients.tensor_split([len(self.edges) - 1], 1)
        self.linear.load_state_dict({"bias": torch.zeros(len(slopes)), "weight": slopes})
        self.baseline.load_state_dict({"weight": (intercepts - self.edges.diff().log()) / PACE})

    def start_from(self, rates: Floats) -> None:
        with torch.no_grad():
            self.linear.bias.copy_(torch.tensor(rates).log())

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """`labels` [B, 2] hold the time, in horizons, and how follow-up ended."""
        time, ending = labels[:, :1], labels[:, 1:]
        baseline = self.baseline(len(outputs))
        log_hazards = self._log_hazards(outputs, baseline + (PACE - 1) * baseline.detach())
        exposure = (time - self.edges[:-1]).clamp(min=0).minimum(self.edges.diff())
        interval = (time > self.edges[1:-1]).sum(1, keepdim=True)
        causes, intervals = (torch.arange(size, device=outputs.device) for size in baseline.shape[1:])
        happened = (ending == causes + 1)[:, :, None] & (interval == intervals)[:, None]
        return self._weighted((log_hazards.exp() * exposure[:, None] - log_hazards * happened).sum(-1)).sum(-1)

    def steepest(self, outputs: Tensor) -> Tensor:
        """A stay's slope is its cumulative hazard less its events. The margin is for the baseline's gradient."""
        return 1.1 * self._weighted(self._hazards(outputs).sum(-1)).norm(dim=-1).clamp(min=1)

    def reported(self, outputs: Tensor, inputs: Inputs, change: Tensor) -> tuple[Tensor, Tensor]:
        outputs, varied = super().reported(outputs, inputs, change)
        return self._log_odds(outputs), self._log_odds(varied)

    def explained(self, outputs: Tensor, real: Tensor) -> Tensor:
        return self._log_odds(outputs)

    def _weighted(self, by_cause: Tensor) -> Tensor:
        return torch.cat([by_cause[:, :1], COMPETING_WEIGHT * by_cause[:, 1:]], 1)

    def _log_hazards(self, outputs: Tensor, baseline: Tensor) -> Tensor:
        by_cause = outputs[..., None] if self.linear.out_features == 1 else outputs
        return (by_cause[..., None] + baseline).clamp(-_LARGEST_LOG_HAZARD, _LARGEST_LOG_HAZARD)

    def _hazards(self, outputs: Tensor) -> Tensor:
        """Return the hazard that each interval adds up to, [..., causes, intervals]."""
        return self._log_hazards(outputs, PACE * self.baseline.weight.detach()).exp() * self.edges.diff()

    def _log_odds(self, outputs: Tensor) -> Tensor:
        """Return the log-odds of the outcome's cumulative incidence at the horizon."""
        hazards = self._hazards(outputs).double()
        total = hazards.sum(-2, keepdim=True)
        summed = total.cumsum(-1)
        incidence = (hazards / total * -(-total).expm1() * (total - summed).exp()).sum(-1)
        rest = incidence[..., 1:].sum(-1) + (-summed[..., 0, -1]).exp()
        return (incidence[..., 0] / rest.clamp(min=1e-12)).log().float()
