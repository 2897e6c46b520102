"""What a trajectory model's outputs say of a measurement, and how its labels are laid out.

Outputs [B, 1 + PARAMETERS + CALIBRATION] are the latest value, the process that goes on from it and, in a calibrated
study, the intercept and the log slope of the risk. Labels [B, 1 + 2 M] are whether the stay expanded, the times of M
later measurements, and their values. Values are normalised by the dictionary, times are fractions of the horizon, and a
time of zero marks an empty place.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from clinmm.study.features import Feature
from clinmm.study.table import duration
from clinmm.tasks.trajectory import process
from clinmm.tasks.trajectory.config import Course

MOST_MEASUREMENTS = 12
CALIBRATION = 2
PROCESS = slice(1, 1 + process.PARAMETERS)
"""The process's columns of the outputs."""
_ROUNDING = 1e-5
"""A value that was recorded as exactly the threshold reaches it, although both are stored in float32."""


class FollowUp(NamedTuple):
    expanded: Tensor  # [B]
    times: Tensor  # [B, M]
    values: Tensor  # [B, M]

    @classmethod
    def of(cls, labels: Tensor) -> "FollowUp":
        return cls(labels[:, 0], *labels[:, 1:].chunk(2, 1))


class Forecast:
    def __init__(self, course: Course, horizon: str, feature: Feature) -> None:
        assert feature.scale
        self.course = course
        self.feature = feature
        self.scale = feature.scale
        self.times = torch.tensor([duration(time) / duration(horizon) for time in course.at], dtype=torch.float64)

    def normalised(self, value: Tensor) -> Tensor:
        return self.feature.scaled(value, torch)

    def value(self, normalised: Tensor) -> Tensor:
        """Return normalised values in the feature's unit."""
        return self.feature.unscaled(normalised, torch)

    def threshold(self, latest: Tensor) -> Tensor:
        """Either rise is an expansion, so it is the smaller of the two. Both values are normalised."""
        value, rise, relative = self.value(latest.double()), self.course.rise, self.course.relative_rise
        ends = [*([value + rise] if rise else []), *([value * (1 + relative)] if relative else [])]
        return self.normalised(torch.stack(ends).amin(0))

    def expanded(self, latest: Tensor, highest: Tensor) -> Tensor:
        return highest >= self.threshold(latest) - _ROUNDING

    def moments(self, outputs: Tensor, times: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The mean [B, K] and covariance [B, K, K] of measurements at these times, or else at the study's."""
        times = self.times.to(outputs.device).expand(len(outputs), -1) if times is None else times
        change, covariance = process.moments(outputs[:, PROCESS], times)
        return outputs[:, :1] + change, covariance

    def scheduled_risk(self, outputs: Tensor) -> Tensor:
        """[B]: the probability of an expansion, if a measurement were taken at each of the study's times."""
        parts = [process.crossing(*self.moments(part), self.threshold(part[:, 0])) for part in outputs.split(256)]
        return torch.cat(parts).clamp(1e-9, 1 - 1e-9)

    def risk(self, outputs: Tensor) -> Tensor:
        """[B]: the probability that a measurement within the horizon shows an expansion, given that one is taken."""
        return calibrated(self.scheduled_risk(outputs), outputs[:, PROCESS.stop :])


def calibrated(scheduled: Tensor, calibration: Tensor) -> Tensor:
    """The risk [B] of a measured expansion. A calibration with no columns leaves the scheduled risk as it is.

    Patients are measured more or less often than the schedule says, and their changes are seldom Gaussian.
    """
    if not calibration.shape[-1]:
        return scheduled
    intercept, log_slope = calibration.double().unbind(-1)
    log_odds = intercept + torch.exp(3 * torch.tanh(log_slope / 3)) * (scheduled / (1 - scheduled)).log()
    return 1 / (1 + torch.exp(-log_odds.clamp(-20, 20)))  # torch's sigmoid rounds a stay by its place in the batch.


def cross_entropy(risk: Tensor, expanded: Tensor) -> Tensor:
    return -torch.where(expanded > 0, risk, 1 - risk).log()
