"""A sparse variational Gaussian process, as a rival for forecasts.

With Gaussian noise the best variational distribution has a closed form (Titsias, 2009). So this is the model that
stochastic SVGP training converges to, and L-BFGS fits its kernel, noise and inducing points on the full bound.
"""

import math

import torch
from torch import Tensor, nn


class SparseGP(nn.Module):
    """The first input is the time ahead, t. The kernel is a constant, an RBF, and (a + b t t') times a linear one.

    With `relevance`, each input has a length scale of its own. Without, time has one and all others share one.
    """

    def __init__(self, inducing: Tensor, *, relevance: bool) -> None:
        super().__init__()
        width = inducing.shape[1]
        self.inducing = nn.Parameter(inducing.clone())
        self.time_scale = nn.Parameter(inducing.new_zeros(1))
        self.scales = nn.Parameter(inducing.new_full((width - 1 if relevance else 1,), math.log(width) / 2))
        self.sizes = nn.Parameter(inducing.new_tensor([-3.0, -2.0, -4.0, -3.0, -2.0]))  # Logs. The last is the noise.

    def kernel(self, first: Tensor, second: Tensor) -> Tensor:
        """[..., N, width] and [..., M, width] to [..., N, M]."""
        scales = torch.cat([self.time_scale, self.scales.expand(first.shape[-1] - 1)]).exp()
        a, b, (constant, smooth, level, slope, _) = first / scales, second / scales, self.sizes.exp()
        squared = a.square().sum(-1)[..., None] + b.square().sum(-1)[..., None, :] - 2 * a @ b.mT
        linear = (level + slope * first[..., :1] @ second[..., :1].mT) * (1 + a[..., 1:] @ b[..., 1:].mT)
        return constant + smooth * torch.exp(-squared / 2) + linear

    def _projected(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The whitened features [M, N] of these inputs, and the variance [N] that the inducing points miss."""
        prior = self.kernel(self.inducing, self.inducing)
        prior = prior + 1e-7 * prior.diag().diag()
        features = torch.linalg.solve_triangular(
            torch.linalg.cholesky(prior), self.kernel(self.inducing, x), upper=False
        )
        return features, self.kernel(x[:, None], x[:, None]).flatten() - features.square().sum(0)

    def bound(self, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """The evidence lower bound, with each row's likelihood to the power of its weight. It sets the posterior."""
        (features, missed), precision = self._projected(x), weights / self.sizes[-1].exp()
        self.factor = torch.linalg.cholesky(torch.eye(len(features)) + (features * precision) @ features.T)
        self.fitted = torch.linalg.solve_triangular(self.factor, features @ (precision * y)[:, None], upper=False)[:, 0]
        misfit = precision @ (y.square() + missed) - self.fitted.square().sum()
        return -(weights.sum() * (math.log(2 * math.pi) + self.sizes[-1]) + misfit) / 2 - self.factor.diag().log().sum()

    def fit(self, x: Tensor, y: Tensor, weights: Tensor, iterations: int = 60) -> "SparseGP":
        """Each log of a size or a length scale has a wide normal prior around its starting value."""
        logs = (self.time_scale, self.scales, self.sizes)
        start = torch.cat(logs).detach()
        optimiser = torch.optim.LBFGS(
            self.parameters(), max_iter=iterations, history_size=20, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimiser.zero_grad()
            value = ((torch.cat(logs) - start).square().sum() / 8 - self.bound(x, y, weights)) / weights.sum()
            value.backward()
            return value

        optimiser.step(loss)
        self.bound(x, y, weights)
        return self

    @torch.no_grad()
    def predict(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of a new measurement."""
        features, missed = self._projected(x)
        through = torch.linalg.solve_triangular(self.factor, features, upper=False)
        return self.fitted @ through, missed + through.square().sum(0) + self.sizes[-1].exp()
