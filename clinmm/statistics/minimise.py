"""Fitting the small convex models of a site's own report."""

from collections.abc import Callable, Sequence

import scipy.linalg  # It loads the BLAS that is to be limited.
from threadpoolctl import ThreadpoolController

from clinmm.statistics.estimates import Floats

_POOLS = ThreadpoolController()


def minimised(
    loss: Callable[[Floats], tuple[float, Floats]],
    start: Floats,
    tolerance: float,
    bounds: Sequence[tuple[float | None, float | None]] | None = None,
) -> Floats:
    """Return the parameters that minimise `loss`, which gives a value and its gradient."""
    with _POOLS.limit(limits=1, user_api="blas"):  # NumPy's and SciPy's threads would wait on each other.
        return scipy.optimize.minimize(
            loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": tolerance}
        ).x
