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
from threadpoolctl import threadpool_limits

from clinmm.evaluation.metrics import TaskMetrics, metrics_of
from clinmm.planning.plan import make_plan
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


if __name__ == "__main__":
    main()
