"""The released AUROC and O:E at small sites and epsilons: their shift, their intervals, and the forecast of `plan`.

python benchmarks/small_sites.py [--repeats N] [--seed N]
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import polars as pl
from measure import header, row
from scipy.special import expit, logit
from scipy.stats import skewnorm
from threadpoolctl import threadpool_limits

from clinmm.evaluation.metrics import metrics_of
from clinmm.planning.forecast import forecast
from clinmm.planning.plan import make_plan
from clinmm.planning.sizes import given_sizes
from clinmm.statistics.estimates import Floats
from clinmm.statistics.meta_analysis import pooled_metrics
from clinmm.study.file import load_study
from clinmm.tasks.binary.measures import AUROC, OE_RATIO, auroc

EPSILONS = (1, 3, 8)
EVENTS = (50, 180, 1000)
SITES = (4, 10, 30)
SPREADS = (0, 0.2)
"""Between sites, of the calibration curve's intercept and of the log of its slope."""
MEASURES = (AUROC, OE_RATIO)
SCORES = np.arange(-11, 7, 0.02) + 0.01
STUDY = load_study("icu-mortality")
METRICS = metrics_of(STUDY)


@dataclass(frozen=True)
class Truth:
    """A model's log-odds at a kind of site, and the real risk behind them."""

    name: str
    centre: float
    spread: float
    skew: float
    intercept: float
    slope: float
    floor: float = 0.0
    """The risk that the lowest scores still carry."""

    def table(self, intercept: float = 0, slope: float = 0) -> Floats:
        """Return the stays by outcome and score for each event, at a site whose curve differs by so much."""
        density = skewnorm.pdf(SCORES, self.skew, self.centre, self.spread)
        mean = np.average(SCORES, weights=density)
        line = mean + self.intercept + intercept + self.slope * np.exp(slope) * (SCORES - mean)
        risk = self.floor + (1 - self.floor) * expit(line)
        return density * np.stack([1 - risk, risk]) / (density @ risk)


TRUTHS = (
    Truth("rare, risks too high", -5.0, 1.7, 2, -0.2, 1.0),
    Truth("weak, too cautious", -2.0, 0.6, 0, 0.0, 1.3),
    Truth("strong, with a floor", -2.6, 1.9, 0, 0.0, 1.1, 0.01),
    Truth("common, too extreme", -0.2, 1.9, -2, 0.3, 0.75),
)


def values_of(table: Floats) -> dict[str, float]:
    return {AUROC.key: auroc(table).value, OE_RATIO.key: 1 / (table.sum(0) @ expit(SCORES))}


@cache
def forecasts(truth: Truth, events: int) -> dict[tuple[int, float, str | None, str], float | None]:
    """Return the widths by number of sites, epsilon, site and measure. `plan` is told the size, rate and AUROC."""
    usual = truth.table()
    widths = {}
    for sites in SITES:
        sizes = given_sizes(STUDY, [str(site) for site in range(sites)], [events * usual.sum()], 1 / usual.sum())
        for each in forecast(STUDY, sizes, values_of(usual)[AUROC.key])["widths"]:
            widths[sites, each["epsilon"], each["site"], each["measure"]] = each["width"]
    return widths


def replicates(
    truth: Truth, spread: float, events: int, epsilon: float, noise: float, count: int, random: np.random.Generator
) -> Iterator[dict[str, Any]]:
    """Yield a row for each measure of `count` sites, and of as many studies that are drawn from those sites."""
    place = METRICS.bins.of(SCORES)
    tables = [truth.table(*random.normal(0, spread, 2)) for _ in range(count)]
    true = [values_of(table) for table in tables]
    released = []
    for table in tables:
        counts = random.poisson([np.bincount(place, events * each, len(METRICS.bins)) for each in table])
        released.append(METRICS.released(random.normal(counts @ METRICS.bins.overlaps, noise).ravel(), noise))
    average = {
        AUROC.key: expit(np.mean([logit(each[AUROC.key]) for each in true])),
        OE_RATIO.key: np.exp(np.mean([np.log(each[OE_RATIO.key]) for each in true])),
    }
    foreseen = forecasts(truth, events)

    def result(one: Any, value: float, width: float | None) -> dict[str, Any]:
        if not one:
            return {}
        found = {"error": one.estimate - value, "held": bool(one.low <= value <= one.high)}
        return found | ({"forecast": width / (one.high - one.low)} if width and not spread else {})

    about = {"truth": truth.name, "spread": float(spread), "events": events, "epsilon": epsilon}
    for number, measure in product(range(count), MEASURES):
        key = measure.key
        width = foreseen[SITES[0], epsilon, "0", key]
        yield about | {"measure": key, "sites": 1} | result(released[number][key], true[number][key], width)
        sites = SITES[number % len(SITES)]
        new, *chosen = random.choice(count, sites + 1, replace=False)
        pooled = pooled_metrics([measure], [released[site] for site in chosen])[key]
        ahead = pooled and bool(pooled.prediction_low <= true[new][key] <= pooled.prediction_high)
        found = result(pooled, average[key], foreseen[sites, epsilon, None, key])
        yield about | {"measure": key, "sites": sites, "ahead": ahead} | found


def simulated(
    repeats: int, seed: int, epsilons: Sequence[float] = EPSILONS, events: Sequence[int] = EVENTS
) -> pl.DataFrame:
    """Return `repeats` sites and as many studies for each epsilon and size, shared out over the truths and spreads."""
    random = np.random.default_rng(seed)
    rows = []
    for epsilon in epsilons:
        noise = (
            make_plan(load_study("icu-mortality", [f"privacy.epsilon={epsilon}"]), "abcd").queries["evaluation"].noise
        )
        for size, truth, spread in product(events, TRUTHS, SPREADS):
            rows += replicates(truth, spread, size, epsilon, noise, repeats // len(TRUTHS) // len(SPREADS), random)
    return pl.DataFrame(rows, infer_schema_length=None)


def summary(found: pl.DataFrame, *by: str) -> pl.DataFrame:
    """Return the shares withheld and covered, the mean shift in standard errors, and the forecast over the width."""
    error = pl.col("error")
    scaled = found.with_columns(error / error.std().over("truth", "epsilon", "events", "measure", "sites"))
    return scaled.group_by("measure", *by, maintain_order=True).agg(
        withheld=error.is_null().mean(),
        shift=error.mean(),
        covered=pl.col("held").mean(),
        ahead=pl.col("ahead").mean(),
        forecast=pl.col("forecast").median(),
    )


def show(title: str, found: pl.DataFrame, *by: str) -> None:
    titles = "withheld, %", "shift / SE", "interval covers, %", "prediction covers, %", "forecast / width"
    header(title, "measure", *by, *titles)
    for *keys, withheld, shift, covered, ahead, width in summary(found, *by).sort("measure", *by).iter_rows():
        shares = ("" if share is None else f"{100 * share:.1f}" for share in (covered, ahead))
        row(*keys, f"{100 * withheld:.1f}", f"{shift:+.2f}", *shares, f"{width:.2f}" if width else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    header("The truths", "model", "outcome rate", "AUROC", "O:E")
    for truth in TRUTHS:
        row(truth.name, *(f"{value:.3f}" for value in (1 / truth.table().sum(), *values_of(truth.table()).values())))
    with threadpool_limits(1):
        found = simulated(options.repeats, options.seed)
    alone, pooled = found.filter(sites=1), found.filter(pl.col("sites") > 1)
    show("One site", alone, "epsilon", "events")
    show("One site of 50 events", alone.filter(events=50), "truth", "epsilon")
    show("Pooled over 4, 10 or 30 sites", pooled, "epsilon", "events")
    show("Pooled, by the spread between sites", pooled, "spread", "sites", "events")


if __name__ == "__main__":
    main()
