"""Models' outputs with a known truth behind them, and how often the released intervals hold it."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from scipy.special import expit

from clinmm.evaluation.metrics import Scored, TaskMetrics, metrics_of
from clinmm.study.file import load_study
from clinmm.study.registry import TASKS
from clinmm.study.schema import Evaluation

Draw = Callable[[np.random.Generator, int], Scored]


def metrics_for(thresholds: Sequence[float] = (0.1, 0.2, 0.5), **keys: object) -> TaskMetrics:
    """Return the metrics of the demo study, with these keys in its task."""
    demo = load_study("demo")
    task = TASKS.config(demo.task.model_dump() | keys)
    return metrics_of(demo.model_copy(update={"task": task, "evaluation": Evaluation(thresholds=list(thresholds))}))


def multiclass_metrics(plans: bool = False, classes: str = "abcd") -> TaskMetrics:
    return metrics_for(kind="multiclass", classes=list(classes), plan={"actions": ["walk"]} if plans else None)


def multilabel_metrics() -> TaskMetrics:
    return metrics_for(kind="multilabel", outcome=None, phenotypes={"groups": {name: [name] for name in "abcdef"}})


def binary(random: np.random.Generator, size: int) -> Scored:
    """Skewed scores, with risks that are too extreme and bent: 16% have the outcome, and the AUROC is 0.80."""
    scores = random.gamma(9, 0.5, size) - 6.7
    return Scored(scores, (random.random(size) < expit(-0.1 + 0.75 * scores - 0.03 * scores**2)).astype(np.int64))


def multiclass(random: np.random.Generator, size: int) -> Scored:
    labels = random.choice(4, size, p=[0.45, 0.3, 0.15, 0.1])
    return Scored(random.normal(size=(size, 4)) + 1.5 * np.eye(4)[labels], labels)


def regression(random: np.random.Generator, size: int) -> Scored:
    """Whole days with a long tail, for `length-of-stay`. The predictions are a little too high and too cautious."""
    known = random.normal(0, 0.45, size)
    days = np.ceil(6 * np.exp(known + random.normal(0, 0.75, size))).clip(max=60)
    return Scored(1.5 * known + 0.1, days)


def multilabel(random: np.random.Generator, size: int) -> Scored:
    """Six phenotypes that 10 to 35% have. A hidden and a visible cause are common to all."""
    scores = np.linspace(-2.5, -0.8, 6) + 0.6 * (random.normal(size=(size, 6)) + random.normal(size=(size, 1)))
    has = random.random((size, 6)) < expit(scores + random.normal(size=(size, 1)))
    return Scored(scores, has.astype(np.int64))


@cache
def truth(kind: TaskMetrics, draw: Draw) -> dict[str, float]:
    return {key: one.value for key, one in kind.statistics(draw(np.random.default_rng(0), 1_000_000)).items() if one}


def coverage(kind: TaskMetrics, draw: Draw, size: int, noise: float, repeats: int) -> dict[str, list[bool]]:
    """For each measure, and each simulated site that gave an interval, whether it held the truth."""
    random, held = np.random.default_rng(1), {measure.key: list[bool]() for measure in kind.measures}
    for _ in range(repeats):
        found = kind.released(
            kind.contributions(draw(random, size)).sum(0) + random.normal(0, noise, kind.cells), noise
        )
        for key, value in truth(kind, draw).items():
            if one := found[key]:
                held[key].append(one.low <= value <= one.high)
    return held
