"""How far each stay's forecast was from its measurements. Every figure is a mean over the stay's own."""

from typing import NamedTuple

import torch
from torch import Tensor

from clinmm.evaluation.metrics import Scored
from clinmm.statistics.estimates import Floats, Z
from clinmm.tasks.trajectory import process
from clinmm.tasks.trajectory.forecast import FollowUp, Forecast


class Errors(NamedTuple):
    """In the feature's unit, or in natural logarithms of it."""

    by_measure: dict[str, Floats]
    by_time: list[tuple[Floats, dict[str, Floats]]]
    """For each of the study's times: the share of the stay's measurements that lie nearest to it, and at those the
    change that was `forecast` and the `error` in it."""


def errors_of(forecast: Forecast, scored: Scored) -> Errors:
    outputs, (_, times, values) = torch.tensor(scored.outputs), FollowUp.of(torch.tensor(scored.labels).double())
    mean, covariance = forecast.moments(outputs, times)
    reach = forecast.scale * Z * process.variances(covariance).sqrt()
    change, error = forecast.scale * (mean - outputs[:, :1]), forecast.scale * (values - mean)
    each = {
        "mse": error.square(),
        "mse_saved": (change + error).square() - error.square(),
        "mae": error.abs(),
        "coverage": error.abs() <= reach,
        "width": 2 * reach,
        "variance_calibration": (Z * error / reach).square(),
    }
    if scored.disturbed is not None:
        moved = forecast.scale * (forecast.moments(torch.tensor(scored.disturbed), times)[0] - mean)
        each["rnh"] = (moved.abs() / error.abs().clamp(min=1e-12)).clamp(max=1)

    def over(chosen: Tensor, values: dict[str, Tensor]) -> dict[str, Floats]:
        count = chosen.sum(1).clamp(min=1)
        return {key: (torch.where(chosen, x.double(), 0).sum(1) / count).numpy() for key, x in values.items()}

    real, nearest = times > 0, (times[..., None] - forecast.times).abs().argmin(-1)
    by_time = [
        (over(real, {"share": near})["share"], over(near, {"forecast": change, "error": error}))
        for near in (real & (nearest == number) for number in range(len(forecast.times)))
    ]
    return Errors(over(real, each), by_time)
