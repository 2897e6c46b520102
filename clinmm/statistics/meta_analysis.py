"""Random-effects meta-analysis across sites: REML, the Knapp-Hartung interval, and a prediction interval."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit, stdtrit

from clinmm.statistics.estimates import Estimate, Estimates, Floats, Measure, PooledEstimate, Scale

FEWEST_SITES = 3
"""The prediction interval has two degrees of freedom fewer than there are sites."""


def pooled_metrics(measures: Sequence[Measure], sites: Collection[Estimates]) -> Estimates:
    """Pool each measure over the sites that have an estimate, but for unresolved ones, whose errors do not cancel."""

    def resolved(key: str) -> list[Estimate]:
        return [site[key] for site in sites if site[key] and key not in site.get("unresolved", ())]

    pooled: Estimates = {measure.key: pool(resolved(measure.key), measure.scale) for measure in measures}
    headline = measures[0].key
    if (count := sum(bool(site[headline]) for site in sites)) < FEWEST_SITES:
        had = {0: "none has", 1: "only 1 has"}.get(count, f"only {count} have")
        pooled["not_estimated"] = f"pooling needs {FEWEST_SITES} sites with an estimate, and {had} one"
    elif (left := len(resolved(headline))) < FEWEST_SITES:
        cause = f"at {count - left} of the {count} the model's risks were too alike to be pooled"
        pooled["not_estimated"] = f"pooling needs {FEWEST_SITES} sites, and {cause}"
    return pooled


def pool(estimates: Sequence[Estimate], scale: Scale) -> PooledEstimate | None:
    """Return the random-effects average of the sites' estimates.

    There is none with too few sites, or if one lies at the very end of the scale: leaving it out would bias the rest.
    """
    values = np.array([one.estimate for one in estimates])
    errors = np.array([one.se for one in estimates])
    back: Callable[[Floats], Floats] = np.asarray
    with np.errstate(all="ignore"):
        if scale == "logit":
            values, errors, back = logit(values), errors / (values * (1 - values)), expit
        elif scale == "log":
            values, errors, back = np.log(values), errors / values, lambda value: np.exp(value.clip(max=100))
    if (count := len(values)) < FEWEST_SITES or not (np.isfinite([values, errors]).all() and errors.min() > 1e-9):
        return None
    variances = np.square(errors)
    between = _reml(values, variances)
    weights = 1 / (variances + between)
    mean = np.average(values, weights=weights)
    knapp_hartung = np.average(np.square(values - mean), weights=weights) / (count - 1)
    # A few sites that happen to agree can shrink that variance to nothing. A prediction must not follow it there.
    of_new_site = max(between + knapp_hartung, 1 / weights.sum())
    sides = np.array([-1, 1])
    low, high = back(mean + sides * stdtrit(count - 1, 0.975) * knapp_hartung**0.5).tolist()
    prediction_low, prediction_high = back(mean + sides * stdtrit(count - 2, 0.975) * of_new_site**0.5).tolist()
    precisions = 1 / variances
    typical = (count - 1) * precisions.sum() / (precisions.sum() ** 2 - np.square(precisions).sum())
    i_squared = float(between / (between + typical))
    return PooledEstimate(float(back(mean)), low, high, prediction_low, prediction_high, between**0.5, i_squared, count)


def _reml(values: Floats, variances: Floats) -> float:
    """The variance between sites. The likelihood can have two peaks, so a grid finds the higher one first."""

    def deviance(between: float) -> float:
        weights = 1 / (variances + between)
        misfit = weights @ np.square(values - weights @ values / weights.sum())
        return float(misfit + np.log(weights.sum()) - np.log(weights).sum())

    grid = np.append(0, np.geomspace(1e-6, 1, 40)) * (np.ptp(values) ** 2 + variances.max())
    best = int(np.argmin([deviance(point) for point in grid]))
    bounds = grid[max(0, best - 1)], grid[min(len(grid) - 1, best + 1)]
    found = minimize_scalar(deviance, bounds=bounds, method="bounded", options={"xatol": 1e-8 * bounds[1]})
    return float(found.x) if found.fun < deviance(0) else 0.0
