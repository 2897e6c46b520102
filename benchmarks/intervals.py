"""How often the released 95% intervals hold a known truth, with and without privacy noise.

python benchmarks/intervals.py [--repeats N]
"""

import argparse

import numpy as np
from known_truth import (
    Draw,
    binary,
    coverage,
    metrics_for,
    multiclass,
    multiclass_metrics,
    multilabel,
    multilabel_metrics,
    regression,
    truth,
)
from measure import header, row
from scipy.special import expit, logit, ndtri
from threadpoolctl import threadpool_limits

from clinmm.evaluation.metrics import Scored, TaskMetrics, metrics_of
from clinmm.planning.plan import make_plan
from clinmm.statistics.meta_analysis import pool
from clinmm.study.file import load_study

SIZES = (500, 5000)


def site_coverage(kind: TaskMetrics, draw: Draw, noise: float, repeats: int) -> None:
    cases = [(size, sigma) for size in SIZES for sigma in (0, noise)]
    found = [coverage(kind, draw, size, sigma, repeats) for size, sigma in cases]
    titles = (f"{size:,}, {'noised' if sigma else 'no noise'}" for size, sigma in cases)
    header(f"{type(kind).__name__}: coverage in % (noise {noise:.2f} a cell)", "measure", "truth", *titles)

    def cell(held: list[bool]) -> str:
        return f"{100 * np.mean(held):.1f}" + f" ({len(held) / repeats:.0%} given)" * (len(held) < 0.995 * repeats)

    for measure in kind.measures:
        row(measure.label, f"{truth(kind, draw)[measure.key]:.3f}", *(cell(each[measure.key]) for each in found))


def pooled_coverage(kind: TaskMetrics, noise: float, repeats: int) -> None:
    """Each site's scores are normal in each outcome, so far apart as to give the AUROC that it drew."""
    random, centre, spread = np.random.default_rng(0), 0.8, 0.2
    header("Pooled AUROC, with noise: coverage in %", "sites", "patients", "average site", "new site")

    def site(size: int) -> dict[str, float]:
        gap = 2**0.5 * ndtri(expit(random.normal(logit(centre), spread)))
        labels = (random.random(size) < 0.16).astype(np.int64)
        scores = logit(0.16) + gap * (random.normal(size=size) + gap * (labels - 0.5))
        return kind.released(
            kind.contributions(Scored(scores, labels)).sum(0) + random.normal(0, noise, kind.cells), noise
        )["auroc"]

    for size in SIZES:
        population = [site(size) for _ in range(repeats)]
        for count in (4, 10):
            runs = [pool(random.choice(population, count, replace=False), "logit") for _ in range(repeats)]
            new = expit(random.normal(logit(centre), spread, repeats))
            average = np.mean([one.low <= centre <= one.high for one in runs])
            ahead = np.mean([one.prediction_low <= x <= one.prediction_high for one, x in zip(runs, new, strict=True)])
            row(count, f"{size:,}", f"{100 * average:.1f}", f"{100 * ahead:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=4000)
    repeats, study = parser.parse_args().repeats, load_study("icu-mortality")
    noise = make_plan(study, "abcd").queries["evaluation"].noise
    kind = metrics_for(study.evaluation.thresholds)
    with threadpool_limits(1):
        site_coverage(kind, binary, noise, repeats)
        site_coverage(multiclass_metrics(), multiclass, noise, repeats)
        site_coverage(metrics_of(load_study("length-of-stay")), regression, noise, repeats)
        site_coverage(multilabel_metrics(), multilabel, noise, repeats // 4)
        pooled_coverage(kind, noise, repeats)


if __name__ == "__main__":
    main()
