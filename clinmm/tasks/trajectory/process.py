"""A non-stationary Gaussian process over a measurement's change, from the prediction time to the horizon.

Times are fractions of the horizon, and changes are in the feature's `scale`. Each stay has its own process.
"""

import math

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

PARAMETERS = 8
"""Three for the mean, two each for the amplitude and the length scale, and one for the noise of a measurement."""
_DRAWS = 256
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)


def _positive(log: Tensor, typical: float) -> Tensor:
    """Within a factor of 150 of typical, whatever the weights are, so that a covariance can always be factored."""
    return typical * torch.exp(5 * torch.tanh(log / 5))


def moments(parameters: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
    """The mean [B, K] and the covariance [B, K, K] of measurements at times [B, K], in float64.

    The mean is quadratic in the root of time, which suits a change that levels off as well as a steady one.
    The covariance is Gibbs's, with an amplitude a and a length scale l that vary over time, and noise n:

        k(s, t) = a(s) a(t) sqrt(2 l(s) l(t) / (l(s)^2 + l(t)^2)) exp(-(s - t)^2 / (l(s)^2 + l(t)^2)) + n^2 [s is t]
    """
    root = times.double().sqrt()
    rise, offset, bend, size, growth, length, lengthening, noise = parameters.double()[..., None].unbind(-2)
    mean = rise * root + offset + bend * root * (root - 1)
    amplitude = _positive(size + growth * (root - 0.7), 0.4)
    lengths = _positive(length + lengthening * (root - 0.7), 1.0)
    squares = lengths[:, :, None].square() + lengths[:, None].square()
    apart = times.double()[:, :, None] - times.double()[:, None]
    correlation = (2 * lengths[:, :, None] * lengths[:, None] / squares).sqrt() * torch.exp(-apart.square() / squares)
    white = torch.diag_embed(_positive(noise, 0.2).square().expand_as(mean))
    return mean, amplitude[:, :, None] * amplitude[:, None] * correlation + white


def variances(covariance: Tensor) -> Tensor:
    return covariance.diagonal(dim1=-2, dim2=-1)


def negative_log_likelihood(parameters: Tensor, times: Tensor, changes: Tensor, widen: float = 1.0) -> Tensor:
    """[B]: the negative log-likelihood of each measurement, on average. A time of zero marks an empty place.

    Half is joint and half marginal. The joint one alone cares more for the steps between measurements than for
    where they lie, which is what an interval is about. Errors count `widen` times their size.
    """
    mean, covariance = moments(parameters, times)
    real = times > 0
    errors = widen * (changes - mean) * real
    empty = torch.eye(times.shape[1], dtype=mean.dtype, device=mean.device)
    covariance = torch.where(real[:, :, None] & real[:, None], covariance, empty)
    factor = torch.linalg.cholesky_ex(covariance).L
    whitened = torch.linalg.solve_triangular(factor, errors[..., None], upper=False).squeeze(-1)
    joint = whitened.square() / 2 + variances(factor).log()
    marginal = (errors.square() / variances(covariance) + variances(covariance).log()) / 2
    return (joint + marginal).sum(1) / (2 * real.sum(1).clamp(min=1)) + math.log(2 * math.pi) / 2


def crossing(mean: Tensor, covariance: Tensor, threshold: Tensor) -> Tensor:
    """[B]: the probability that any of the measurements reaches the threshold [B].

    By Genz's separation of variables (1992), likeliest crossing first, over one fixed lattice for every stay.
    """
    room = threshold[:, None] - mean
    order = (room / variances(covariance).sqrt()).argsort(dim=1, stable=True)
    covariance = covariance.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    room, factor = room.gather(1, order), torch.linalg.cholesky_ex(covariance).L
    lattice = (torch.arange(_DRAWS) + 0.5).double() * torch.tensor(_PRIMES).double().sqrt()[:, None]
    uniform = (2 * lattice.frac() - 1).abs().to(mean.device)
    below, left = mean.new_ones(len(mean), _DRAWS), room[:, :, None].expand(-1, -1, _DRAWS)
    for time in range(mean.shape[1]):
        chance = ndtr(left[:, 0] / factor[:, time, time, None])
        below = below * chance
        drawn = ndtri((uniform[time] * chance).clamp(1e-300, 1 - 1e-16))
        left = left[:, 1:] - factor[:, time + 1 :, time, None] * drawn[:, None]
    return 1 - below.mean(1)
