"""Random-effects meta-analysis across sites: REML, the Knapp-Hartung interval, and a prediction interval."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import astuple

import numpy as np
import scipy
from scipy.special import chdtri, expit, logit, stdtrit

from clinmm.statistics.estimates import (
    Estimate,
    Estimates,
    Floats,
    Measure,
    NoisedRatio,
    PooledEstimate,
    Scale,
    Z,
    stretch,
)

FEWEST_SITES = 3
"""The prediction interval has two degrees of freedom fewer than there are sites."""


_FORWARD: dict[Scale, Callable[[Floats], Floats]] = {"logit": logit, "log": np.log, "plain": np.asarray}
_BACK: dict[Scale, Callable[[Floats], Floats]] = {
    "logit": expit,
    "log": lambda value: np.exp(np.minimum(value, 100)),
    "plain": np.asarray,
}


def pooled_metrics(measures: Sequence[Measure], sites: Collection[Estimates]) -> Estimates:
    """Pool each measure over all sites that give `ratios`, or else over those that have an estimate.

    A site is left out where it calls the measure `unresolved`, since such errors do not cancel.
    """

    def pooled_over(group: Collection[Estimates], measure: Measure) -> PooledEstimate | None:
        if ratios := [one for site in group if (one := site.get("ratios", {}).get(measure.key))]:
            return pool_ratios(ratios, measure.scale)
        return pool([one for site in group if (one := site[measure.key])], measure.scale)

    def resolved(measure: Measure) -> list[Estimates]:
        return [site for site in sites if measure.key not in site.get("unresolved", ())]

    pooled: Estimates = {measure.key: pooled_over(resolved(measure), measure) for measure in measures}
    headline = measures[0]
    if pooled[headline.key]:
        return pooled
    if (count := sum(bool(site[headline.key]) for site in sites)) < FEWEST_SITES:
        had = {0: "none has", 1: "only 1 has"}.get(count, f"only {count} have")
        pooled["not_estimated"] = f"pooling needs {FEWEST_SITES} sites with an estimate, and {had} one"
    elif (left := sum(bool(site[headline.key]) for site in resolved(headline))) < FEWEST_SITES:
        cause = f"at {count - left} of the {count} the model's risks were too alike to be pooled"
        pooled["not_estimated"] = f"pooling needs {FEWEST_SITES} sites, and {cause}"
    elif any(headline.key in site.get("ratios", {}) for site in sites):
        pooled["not_estimated"] = "the sites are too small for their average to stand clear of the noise"
    return pooled


def pool(estimates: Sequence[Estimate], scale: Scale) -> PooledEstimate | None:
    """Return the random-effects average of the sites' estimates.

    There is none with too few sites, or if one lies at the very end of the scale: leaving it out would bias the rest.
    """
    values = np.array([one.estimate for one in estimates])
    with np.errstate(all="ignore"):
        errors = np.array([one.se for one in estimates]) / stretch(values, scale)
        values = _FORWARD[scale](values)
    if len(values) < FEWEST_SITES or not (np.isfinite([values, errors]).all() and errors.min() > 1e-9):
        return None
    return _random_effects(values, np.square(errors), scale)


def pool_ratios(ratios: Sequence[NoisedRatio], scale: Scale) -> PooledEstimate | None:
    """Return the random-effects average of noised ratios, in which even the smallest site counts.

    A small site's own ratio is biased, and weights made from it would favour the sites whose noise fell one way. So
    each is linearised at its site's value as shrunk towards the average, as in penalised quasi-likelihood (Breslow and
    Clayton, 1993), and weighted by the part of its denominator that its own error does not explain (Kleibergen, 2002).
    """
    if len(ratios) < FEWEST_SITES:
        return None
    top, bottom, top_noise, shared, bottom_noise, dispersion = np.array([astuple(one) for one in ratios]).T
    with np.errstate(all="ignore"):
        if not _stand_clear(bottom / bottom_noise**0.5):
            return None
        weights = 1 / (bottom_noise + top_noise + dispersion)
        start = (weights * bottom) @ top / ((weights * bottom) @ bottom)
        shrunk = _FORWARD[scale](np.full(len(top), start))
        for _ in range(50):
            at = _BACK[scale](shrunk)
            error = top - at * bottom
            variance = top_noise - 2 * at * shared + at**2 * bottom_noise + dispersion * stretch(at, scale)
            covariance = shared - at * bottom_noise
            size = bottom - covariance / variance * error
            values = shrunk + error / (size * stretch(at, scale))
            variances = variance / np.square(size * stretch(at, scale))
            if not (np.isfinite([values, variances]).all() and variances.min() > 1e-18):
                return None
            between = _reml(values, variances)
            weights = 1 / (variances + between)
            # To second order, this undoes the shift from linearising at a point that follows the site's own error.
            bend = stretch(at + 0.5, scale) - stretch(at - 0.5, scale)
            growth = (dispersion * bend - 2 * covariance) / variance * stretch(at, scale)
            values = values - (between * weights * variances * (1.5 * bend - growth)).clip(-0.5, 0.5)
            mean = np.average(values, weights=weights)
            step = mean + between * weights * (values - mean) - shrunk
            if (weights * step**2).max() < 1e-3:
                break
            shrunk = shrunk + (step if scale == "plain" else step.clip(-1, 1))
    # Noise alone makes a denominator's square larger, and so makes the sites look more informative than they are.
    false = np.average((bottom_noise - covariance**2 / variance) / size**2, weights=weights**2 * variances)
    return _random_effects(values, variances, scale, 1 / (1 - min(false, 0.75)))


def expected_interval(measure: Measure, sites: Collection[Estimates]) -> tuple[float, float] | None:
    """Return a pooled interval of the median width, over sites that are alike, given each one's mean release."""
    scale = measure.scale
    if ratios := [one for site in sites if (one := site.get("ratios", {}).get(measure.key)) and one.bottom > 0]:
        bottoms, noises = np.array([(one.bottom, one.bottom_noise) for one in ratios]).T
        with np.errstate(divide="ignore"):
            if not _stand_clear((bottoms**2 / noises + 1) ** 0.5):
                return None
        values = np.array([one.top / one.bottom for one in ratios])
        variances = np.array([np.polyval(one.variance(scale), at) for one, at in zip(ratios, values, strict=True)])
        variances *= (bottoms**2 + noises) / bottoms**4
    else:
        estimates = [one for site in sites if (one := site[measure.key])]
        values, variances = np.reshape([(one.estimate, one.se**2) for one in estimates], (-1, 2)).T
    if (freedom := len(values) - 1) < FEWEST_SITES - 1 or not variances.min() > 0:
        return None
    centre = np.average(values, weights=1 / variances)
    if not stretch(centre, scale) > 0:
        return None
    side = stdtrit(freedom, 0.975) * (chdtri(freedom, 0.5) / freedom / (1 / variances).sum()) ** 0.5
    low, high = _BACK[scale](_FORWARD[scale](centre) + np.array([-side, side]) / stretch(centre, scale)).tolist()
    return low, high


def _stand_clear(scores: Floats) -> bool:
    """Return whether the sites beyond the two largest hold anyone, given each one's size over its noise."""
    rest = np.sort(scores)[: 1 - FEWEST_SITES].clip(min=0)
    return bool(len(rest) and rest @ rest > len(rest) + 2 * (2 * len(rest)) ** 0.5)


def _random_effects(values: Floats, variances: Floats, scale: Scale, widening: float = 1) -> PooledEstimate:
    """Return the average of values that are on a scale. `widening` multiplies its standard error."""
    count = len(values)
    between = _reml(values, variances)
    weights = 1 / (variances + between)
    mean = np.average(values, weights=weights)
    of_mean = widening**2 * np.average(np.square(values - mean), weights=weights) / (count - 1)
    precisions = 1 / variances
    residual = np.diag(precisions) - np.outer(precisions, precisions) / precisions.sum()
    # Chance can hide a variance between sites of twice the standard error of its estimate, and can make a few sites
    # agree. The usual interval then shrinks to nothing, and covers too seldom. A prediction must not follow it there.
    hidden = 2 * (2 / np.square(residual).sum()) ** 0.5
    usual = stdtrit(count - 2, 0.975) * max(between + of_mean, 1 / weights.sum()) ** 0.5
    ahead = max(usual, Z * widening * (hidden + 1 / (1 / (variances + hidden)).sum()) ** 0.5)
    sides = np.array([-1, 1])
    low, high = _BACK[scale](mean + sides * stdtrit(count - 1, 0.975) * of_mean**0.5).tolist()
    prediction_low, prediction_high = _BACK[scale](mean + sides * ahead).tolist()
    i_squared = float(between / (between + (count - 1) / np.trace(residual)))
    estimate = float(_BACK[scale](np.asarray(mean)))
    return PooledEstimate(estimate, low, high, prediction_low, prediction_high, between**0.5, i_squared, count)


def _reml(values: Floats, variances: Floats) -> float:
    """The variance between sites. The likelihood can have two peaks, so a grid finds the higher one first."""

    def deviance(between: Floats | float) -> Floats:
        weights = 1 / np.add.outer(between, variances)
        total = weights.sum(-1)
        misfit = (weights * np.square(values - (weights @ values / total)[..., None])).sum(-1)
        return misfit + np.log(total) - np.log(weights).sum(-1)

    grid = np.append(0, np.geomspace(1e-3 * variances.min(), np.ptp(values) ** 2 + variances.max(), 60))
    best = int(np.argmin(deviance(grid)))
    bounds = grid[max(0, best - 1)], grid[min(len(grid) - 1, best + 1)]
    found = scipy.optimize.minimize_scalar(
        deviance, bounds=bounds, method="bounded", options={"xatol": 1e-8 * bounds[1]}
    )
    return float(found.x) if found.fun < deviance(0) else 0.0
