"""What a list of Gaussian releases costs, and how much noise fits a budget."""

import math
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from clinmm.privacy.accountants import Entry, accountant_of

ERROR = 0.01
"""The accountant's bound lies at most twice this above the true epsilon, and never below it."""
_MOST_POINTS = 2**20
"""In the accountant's grid. Where it would need more, as for many steps at a large epsilon, its error grows."""


@dataclass(frozen=True)
class Mechanism:
    """`steps` sums over Poisson samples of patients, each with noise of sigma times the sensitivity."""

    sigma: float
    sensitivity: float
    sampling_rate: float = 1.0
    steps: int = 1

    @property
    def noise(self) -> float:
        """The standard deviation of the noise."""
        return self.sigma * self.sensitivity


def epsilon_of(mechanisms: Iterable[Mechanism], delta: float) -> float:
    """An upper bound on the epsilon of all the mechanisms together, for adding or removing one patient."""
    history = _merged(mechanisms)
    return _prv_epsilon(history, delta) if history else 0.0


def quick_epsilon_of(mechanisms: Iterable[Mechanism], delta: float) -> float:
    """A looser upper bound, by Renyi DP. Unlike `epsilon_of`, it stays quick however large epsilon is."""
    return _renyi_epsilon(_merged(mechanisms), delta)


def _renyi_epsilon(history: tuple[Entry, ...], delta: float) -> float:
    with warnings.catch_warnings(action="ignore"):  # Opacus warns about its own choice of orders.
        return float(accountant_of("RDP", history).get_epsilon(delta))


def _merged(mechanisms: Iterable[Mechanism]) -> tuple[Entry, ...]:
    """Each entry costs the accountant time. Unsampled releases are exactly one, whose precision is their sum."""
    steps: Counter[tuple[float, float]] = Counter()
    for mechanism in mechanisms:
        steps[mechanism.sigma, mechanism.sampling_rate] += mechanism.steps
    history = sorted((sigma, rate, count) for (sigma, rate), count in steps.items() if count)
    precision = math.fsum(count / sigma**2 for sigma, rate, count in history if rate == 1)
    return (*(entry for entry in history if entry[1] < 1), *([(precision**-0.5, 1.0, 1)] if precision else []))


@lru_cache(maxsize=256)
def _prv_epsilon(history: tuple[Entry, ...], delta: float) -> float:
    # The width of Opacus's grid, and its points at the usual error (Gopi et al., 2021).
    reach = _renyi_epsilon(history, delta / 4000) + 3
    points = 2 * reach / ERROR * math.sqrt(sum(steps for _, _, steps in history) * math.log(12_000 / delta) / 2)
    error = ERROR * 2 ** max(0, math.ceil(math.log2(points / _MOST_POINTS)))
    if error > 1 or reach > 600:  # Its bound does not hold for such an error, and exp(reach) would overflow.
        return _renyi_epsilon(history, delta)
    accountant = accountant_of("PRV", history)
    usual_domain = accountant._get_domain
    accountant._get_domain = lambda **settings: _widened(usual_domain(**settings))
    # Opacus takes log(1 - q) at q = 1, and warns about its own choice of RDP orders. Neither harms the bound.
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return float(accountant.get_epsilon(delta, eps_error=error))


def _widened(domain: Any) -> Any:
    """Return the grid with a few more points at each end, for a size whose Fourier transform is many times quicker."""
    from scipy.fft import next_fast_len

    reach = (next_fast_len(domain.size // 2, real=True) - 1.5) * domain.dt
    return domain.create_aligned(-reach, reach, domain.dt)


def sigma_for(precision: float, sampling_rate: float = 1.0, steps: int = 1) -> float:
    """The sigma at which these steps have about this total precision (1 / sigma^2 of one unsampled release).

    It only shares a budget out; the accountant decides what the result costs. It is rounded up to four
    digits, so that every machine derives the same plan.
    """
    each = precision / steps
    sigma = each**-0.5 if sampling_rate == 1 else math.log1p(each / sampling_rate**2) ** -0.5
    scale = 10 ** (3 - math.floor(math.log10(sigma)))
    return float(math.ceil(sigma * scale) / scale)


def fit_precision(mechanisms_at: Callable[[float], Sequence[Mechanism]], epsilon: float, delta: float) -> float | None:
    """The most precision, to within 0.2%, whose mechanisms cost at most epsilon. None if none can be shown to."""
    if epsilon < 5 * ERROR:
        return None

    def excess(step: int) -> float:
        return epsilon_of(mechanisms_at(math.exp(step / 500)), delta) - epsilon

    # Start from one Gaussian release of the same cost, and walk a fixed grid, so that rounding cannot move the answer.
    step = round(500 * math.log(gaussian_precision(epsilon, delta)))
    try:
        fits, exceeds = None, None
        for _ in range(40):
            over = excess(step)
            fits, exceeds = (step, exceeds) if over <= 0 else (fits, step)
            if fits is not None and exceeds is not None and exceeds - fits <= 1:
                return math.exp(fits / 500)
            step += round(850 * math.log(epsilon / max(epsilon + over, ERROR))) or (1 if over <= 0 else -1)
            step = max(step, fits + 1) if fits is not None else step
            step = min(step, exceeds - 1) if exceeds is not None else step
    except (ValueError, RuntimeError, OverflowError):
        return None
    return None if fits is None else math.exp(fits / 500)


def gaussian_precision(epsilon: float, delta: float) -> float:
    """Return 1 / sigma^2 of the single Gaussian release that costs exactly (epsilon, delta)."""
    return _root(lambda mu: _gaussian_delta(mu, epsilon) - delta, 100) ** 2


def gaussian_epsilon(precision: float, delta: float) -> float:
    """Return the epsilon of a single Gaussian release with this 1 / sigma^2, up to 500."""
    return _root(lambda epsilon: delta - _gaussian_delta(precision**0.5, epsilon), 500) if precision > 0 else 0.0


def _gaussian_delta(mu: float, epsilon: float) -> float:
    """Return the exact delta of a Gaussian release with sigma = 1 / mu (Balle and Wang, 2018)."""
    above, below = (math.erfc((epsilon / mu + side * mu / 2) / math.sqrt(2)) / 2 for side in (-1, 1))
    return above - math.exp(epsilon) * below


def _root(rising: Callable[[float], float], most: int) -> float:
    """Return where a rising function crosses zero, between 1e-12 and `most`. SciPy would slow `status` down."""
    return bisect_left(range(most * 10**12), True, lo=1, key=lambda point: rising(point / 1e12) >= 0) / 1e12
