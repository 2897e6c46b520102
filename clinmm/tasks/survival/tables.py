"""The tables that a site releases, and the estimates that their noised sums give.

A risk set adds up many cells, and would add up their noise. So a stay adds to its own cell and, less and less, to its
neighbours, as in `clinmm.tasks.binary.histogram`. The noise of the recovered cells then largely cancels in a sum.
Each measure is taken on a positive fit to a table, and corrected to first order by what the fit misses.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag

from clinmm.statistics.estimates import (
    FEWEST_PER_CLASS,
    Estimate,
    Estimates,
    Floats,
    NoisedRatio,
    Scale,
    Statistic,
    stretch,
)
from clinmm.tasks.binary.histogram import smoothed
from clinmm.tasks.survival.config import CENSORED, COMPETING, OUTCOME, Config
from clinmm.tasks.survival.measures import of_curves
from clinmm.tasks.survival.risk_sets import RiskSets, from_top

SPACING = 0.3
KNOTS: Floats = SPACING * np.arange(-25, 8, dtype=np.float64)
"""The scores of a table's rows: risks from 0.06% to 99.97%."""
_MISFIT = 3.0
"""The prior standard deviation of a row's misfit, over its count. Only rows with next to nobody lose theirs."""
_TRUSTED = 200
"""With so many outcomes for each unit of noise, a measure is taken halfway between the fit and the table."""


@dataclass(frozen=True)
class Fit:
    """Positive counts by cell, with what they miss of a recovered table."""

    sets: RiskSets
    misfit: Floats
    noise_of: Callable[[Floats], Floats]
    """From weights [sums, cells] on the misfit to the covariance of those sums' noise."""

    def ratio(self, one: Statistic, scale: Scale) -> NoisedRatio:
        """Return a statistic of `sets` with its correction, and with its variances by the delta method."""
        of_bottom = np.broadcast_to(one.bottom_slopes, one.slopes.shape)
        bottom = 1 + of_bottom @ self.misfit
        noise = self.noise_of(np.stack([one.slopes + one.value * of_bottom, of_bottom]))
        sampling = max(0.0, float(np.square(one.slopes) @ self.sets.counts))
        dispersion = 1 / one.out_of if one.out_of else sampling / max(1e-9, float(stretch(one.value, scale)))
        top = one.value * bottom + one.slopes @ self.misfit
        return NoisedRatio(*map(float, (top, bottom, noise[0, 0], noise[0, 1], noise[1, 1], dispersion)))

    def estimate(self, one: Statistic) -> Estimate | None:
        """Return a risk with its interval."""
        return self.ratio(one, "logit").estimate("logit")


class CurveTable:
    """The stays by how their follow-up ended, and in which interval. It needs no model.

    An event counts in its interval. A censored stay is split between the ends of its interval, so that the table
    holds its time at risk. Those who reached the horizon have the cell `last`.
    """

    def __init__(self, task: Config) -> None:
        self.edges = task.edges
        self.causes = task.causes
        count = task.intervals
        sizes = [count + 2, *[count] * task.causes]
        self.cells = sum(sizes)
        self.last = count + 1
        self.endings = np.repeat(np.arange(len(sizes)), sizes)
        self.steps = np.array([*range(self.last + 1), *[*range(1, self.last)] * task.causes])
        self.overlaps = block_diag(*(_overlaps(size, np.exp(-2 / count)) for size in sizes))
        self.recovery: Floats = np.linalg.inv(self.overlaps).astype(np.float64)

    def counted(self, labels: Floats) -> Floats:
        """Return what each stay adds to each cell, [B, cells]."""
        place = np.interp(np.nan_to_num(labels[:, :1]), self.edges, np.arange(self.last))
        censored = (1 - abs(place + (labels[:, :1] >= 1) - np.arange(self.last + 1))).clip(min=0)
        happened = np.ceil(place).clip(min=1) == np.arange(1, self.last)
        return np.hstack([censored, *[happened] * self.causes]) * (labels[:, 1:] == self.endings)

    def contributions(self, labels: Floats) -> Floats:
        """Return what each stay adds to the released sums, [B, cells], with a norm of at most 1."""
        return _mixed(self.counted(labels), self.overlaps)

    def sets(self, counts: Floats) -> RiskSets:
        """Return the risk sets of a table [..., cells]."""
        rows = counts.size // self.cells
        return RiskSets(np.tile(self.steps, rows), np.tile(self.endings, rows), counts.ravel(), self.last, tied=False)

    def positive(self, counts: Floats, noise: float) -> Floats:
        """Return counts that are not negative, and whose running totals follow these."""
        parts = []
        for ending in range(self.causes + 1):
            running = counts[self.endings == ending].cumsum()
            rising = (np.maximum.accumulate(running) + np.minimum.accumulate(running[::-1])[::-1]) / 2
            total = max(running[-1], 0)
            parts.append(np.diff(np.append(rising[:-1].clip(0, total), total), prepend=0) + 0.02 * noise)
        found = np.concatenate(parts)
        found[self.last] = max(found[self.last], noise)
        return found

    def fit(self, counts: Floats, noise: float) -> Fit:
        """Fit recovered counts, whose sums had this much noise."""
        positive = self.positive(counts, noise)
        return Fit(self.sets(positive), counts - positive, lambda weights: _gram(noise * weights @ self.recovery.T))

    def followed_steps(self, fit: Fit, noise: float) -> int:
        """Return the number of intervals through which enough patients were followed for an estimate."""
        sets = fit.sets
        at_risk, survival = sets.at_risk[1:], sets.survival[1:]
        fewest = FEWEST_PER_CLASS / 2 + 5 * noise
        # Few are needed where few are left without an event. But noise alone must not make it seem so.
        left = survival.clip(min=survival[at_risk < fewest].max(initial=0)) if noise else survival
        is_enough = at_risk >= fewest * left
        is_enough[-2] &= is_enough[-1] if noise else at_risk[-1] > 1e-9 or survival[-1] < 1e-9
        return int(is_enough[:-1].cumprod().sum())

    def released(self, counts: Floats, noise: float) -> Estimates:
        """Return the observed risks at the horizon with their `ratios`, and the `curves` that lead there."""
        fit = self.fit(counts, noise)
        steps = self.followed_steps(fit, noise)
        points = [of_curves(fit.sets, self.causes, step) for step in range(1, steps + 1)]
        estimates = [{key: fit.estimate(one) for key, one in point.items()} for point in points]
        # Of those censored around an interval's end, about half had left by then. At the horizon all had.
        reached = from_top(self.sets(counts).by_step(counts))[2:] + np.append(counts[1 : self.last - 1] / 2, 0)
        found = {
            "follow_up": {"counts": counts.tolist(), "noise": noise},
            "curves": curves(self.edges[1:], estimates, reached),
        }
        if steps < self.last - 1:
            return found
        return found | estimates[-1] | {"ratios": {key: fit.ratio(one, "logit") for key, one in points[-1].items()}}


def curves(times: Floats, estimates: list[dict[str, Estimate | None]], followed: Floats) -> list[Estimates]:
    """Return a point for each time, in horizons: each risk's estimate and interval, and the stays still followed."""
    return [
        {"time": float(time), "at_risk": max(0, round(float(count)))}
        | {key: one and [one.estimate, one.low, one.high] for key, one in point.items()}
        for time, point, count in zip(times, estimates, followed, strict=False)
    ]


class RiskTable:
    """A `CurveTable` for each of the `KNOTS`. Their sum is that of all stays, whatever the model.

    A stay is shared among the three nearest knots so that its score and its square are kept. Bins would flatten the
    calibration slope.
    """

    def __init__(self, curve: CurveTable) -> None:
        self.curve = curve
        self.cells = len(KNOTS) * curve.cells
        self.scores = KNOTS.repeat(curve.cells)
        # Between knots, a stay's three shares add up to a norm a little above 1.
        self.overlaps: Floats = _overlaps(len(KNOTS), 0.85)
        near = self._shared(np.linspace(KNOTS[1], KNOTS[2], 201)) @ self.overlaps
        self.overlaps /= (1 + 1e-6) * np.linalg.norm(near, axis=1).max()
        self.recovery: Floats = np.linalg.inv(self.overlaps).astype(np.float64)

    def by_score(self, scores: Floats) -> Floats:
        return _mixed(self._shared(scores), self.overlaps)

    def contributions(self, scores: Floats, labels: Floats) -> Floats:
        by_score = self.by_score(scores)
        return (by_score[:, :, None] * self.curve.contributions(labels)[:, None]).reshape(len(scores), self.cells)

    def summary(self, counts: Floats) -> Floats:
        """Return the sums that a table [knots, cells] would be released as."""
        return (self.overlaps.T @ counts @ self.curve.overlaps).ravel()

    def recovered(self, summary: Floats) -> Floats:
        """Return the table [knots, cells] that released sums stand for."""
        return (self.recovery.T @ summary.reshape(len(KNOTS), -1) @ self.curve.recovery).round(9)

    def noise_of_rows(self, rows: Floats) -> float:
        """Return the noise of the `CurveTable` that is this weighted sum of rows, for a noise of 1 on the release."""
        return float(np.linalg.norm(self.recovery @ rows))

    def fit(self, table: Floats, noise: float) -> Fit:
        """Fit a recovered table. With no noise it stays as it is."""
        curve = self.curve
        if not noise:
            return Fit(curve.sets(table), np.zeros(self.cells), lambda weights: np.zeros((len(weights),) * 2))
        by_outcome = np.stack([curve.endings != OUTCOME, curve.endings == OUTCOME]).astype(float)
        of_outcomes = _gram(noise * by_outcome @ curve.recovery.T)
        of_rows = self.recovery.T @ self.recovery
        covariance = np.kron(of_outcomes, of_rows).astype(np.float64)
        others, cases = smoothed(by_outcome @ table.T, KNOTS, covariance, noise)[0].reshape(2, -1)
        totals = curve.positive(table.sum(0), noise * self.noise_of_rows(np.ones(len(KNOTS))))
        hazards = np.log1p(cases / others.clip(min=1e-100)).clip(1e-6, 10)
        fitted = self.spread(others + cases, hazards, totals)
        shares = cases / cases.sum() + (others + cases) / (others + cases).sum()
        prior = np.square(_MISFIT * max(cases.sum(), 10 * noise) * shares)
        kept = prior[:, None] * np.linalg.inv(np.diag(prior) + of_outcomes[1, 1] * of_rows)
        misfit = kept @ (table - fitted)
        trust = 1 / (1 + (_TRUSTED * noise / cases.sum()) ** 2)
        through = noise * self.recovery @ kept.T

        def noise_of(weights: Floats) -> Floats:
            return _gram((through @ weights.reshape(-1, *table.shape) @ curve.recovery.T).reshape(len(weights), -1))

        return Fit(curve.sets(fitted + trust * misfit), (1 - trust) * misfit.ravel(), noise_of)

    def for_ranks(self, fit: Fit) -> Fit:
        """Return the fit, corrected for ties. Stays at one knot count as tied, which blurs ranks by spacing^2 / 12."""
        counts = fit.sets.counts.reshape(len(KNOTS), -1)
        bend = np.diff(np.pad(counts, ((1, 1), (0, 0)), "edge"), 2, axis=0)
        return replace(fit, misfit=fit.misfit - bend.ravel() / 24)

    def spread(self, stays: Floats, hazards: Floats, totals: Floats) -> Floats:
        """Return the table with about these totals by knot and by cell, if the outcome's hazards are proportional."""
        curve = self.curve
        table = np.zeros((len(KNOTS), curve.cells))
        left = stays * totals.sum() / stays.sum()
        for cell in np.lexsort((np.where(curve.endings == CENSORED, COMPETING + 1, curve.endings), curve.steps))[:-1]:
            share = np.full(len(KNOTS), min(0.99, totals[cell] / left.sum()))
            if curve.endings[cell] == OUTCOME and share[0] > 0:
                scale, wanted = 0.0, share[0] * left.sum()
                for _ in range(3):
                    spared = left * np.exp(-scale * hazards)
                    scale += (wanted - left.sum() + spared.sum()) / (spared @ hazards)
                share = -np.expm1(-scale * hazards)
            table[:, cell] = left * share
            left = left - table[:, cell]
        table[:, curve.last] = left
        return table

    def _shared(self, scores: Floats) -> Floats:
        place = ((scores - KNOTS[0]) / SPACING).clip(1, len(KNOTS) - 1.5)[:, None]
        nearest = place.round().clip(max=len(KNOTS) - 2)
        offset, side = place - nearest, np.arange(len(KNOTS)) - nearest
        return np.where(side == 0, 1 - offset**2, (abs(side) == 1) * offset * (offset + side) / 2)


def _overlaps(size: int, overlap: float) -> Floats:
    """[cells, sums]: rows of norm 1, whose inner product is `overlap` for neighbours."""
    places = np.arange(size)
    return np.linalg.cholesky(overlap ** abs(places[:, None] - places))


def _mixed(shares: Floats, rows: Floats) -> Floats:
    """Return shares @ rows, for at most three neighbouring shares. BLAS would round by a stay's place in the batch."""
    first = (shares != 0).argmax(1).clip(max=len(rows) - 3)
    stays = np.arange(len(shares))
    return np.sum([shares[stays, at, None] * rows[at] for at in (first, first + 1, first + 2)], 0)


def _gram(rows: Floats) -> Floats:
    return rows @ rows.T
