"""How often the released intervals of a survival study hold the truth, at a site and pooled over 4 and 16 sites."""

import argparse
from collections import defaultdict

import numpy as np
from known_truth import metrics_for, truth
from scipy.special import logit

from clinmm.evaluation.metrics import Scored, TaskMetrics
from clinmm.planning.plan import make_plan
from clinmm.statistics.meta_analysis import pooled_metrics
from clinmm.study.file import load_study

SIZES = (400, 700, 1200, 2500)


def survival_metrics(competing: bool) -> TaskMetrics:
    return metrics_for(kind="survival", horizon="1826d", competing=["TRANSPLANT"] if competing else None)


def one_cause(random: np.random.Generator, size: int, competing: float = 0) -> Scored:
    """Skewed scores whose risks are too extreme, and whose effect fades. 30% have the outcome, and 40% are censored."""
    known = random.gamma(9, 0.27, size) - 2.43
    times = (random.exponential(size=size) / (0.3 * np.exp(0.85 * known))) ** np.exp(0.2 - 0.1 * known)
    rivals = random.exponential(size=size) / (1e-9 + competing * np.exp(0.3 * known))
    ends = np.stack([random.uniform(0.1, 2, size).clip(max=1), times, rivals])
    return Scored(logit(-np.expm1(-np.exp(known - 1.3).clip(max=30))), np.column_stack([ends.min(0), ends.argmin(0)]))


def two_causes(random: np.random.Generator, size: int) -> Scored:
    return one_cause(random, size, 0.2)


def coverage(
    competing: bool, noise: float, repeats: int, sites: int
) -> dict[tuple[str, str], list[tuple[bool, float]]]:
    """By group and measure: whether each interval held the truth, and its estimate's error."""
    kind, draw = survival_metrics(competing), two_causes if competing else one_cause
    random = np.random.default_rng(1)
    found = defaultdict(list)
    for _ in range(repeats):
        sizes = SIZES * (sites // len(SIZES))
        sums = (kind.contributions(draw(random, size)).sum(0) + random.normal(0, noise, kind.cells) for size in sizes)
        released = [kind.released(each, noise) for each in sums]
        groups = [(f"a site of {size}", own) for size, own in zip(sizes, released, strict=True)]
        groups += [(f"{count} sites", pooled_metrics(kind.measures, released[:count])) for count in sorted({4, sites})]
        for name, own in groups:
            for key, value in truth(kind, draw).items():
                if one := own[key]:
                    found[name, key].append((one.low <= value <= one.high, one.estimate - value))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--sites", type=int, default=16)
    parser.add_argument("--competing", action="store_true")
    options = parser.parse_args()
    noise = make_plan(load_study("time-to-death"), "abcd").queries["evaluation"].noise
    print(f"The noise is {noise:.2f}.\n\n| where | measure | intervals | cover | bias | error |\n{'| --- ' * 6}|")
    for (name, key), rows in coverage(options.competing, noise, options.repeats, options.sites).items():
        held, errors = np.array(rows).T
        print(f"| {name} | {key} | {len(rows)} | {held.mean():.1%} | {errors.mean():+.4f} | {errors.std():.4f} |")


if __name__ == "__main__":
    main()
