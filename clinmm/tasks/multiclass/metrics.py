"""One of several classes, and perhaps a plan. A held-out site releases a confusion matrix.

With plans it adds four cells: whether the plan was valid, by the agreement with the real plan and what that lacks of 1.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, softmax

from clinmm.evaluation.classifier import Classifier
from clinmm.evaluation.metrics import Columns, Scored
from clinmm.evaluation.settings import AnyStudy
from clinmm.statistics.estimates import (
    Estimates,
    Floats,
    Measure,
    Statistic,
    interval,
    noised_variance,
    one_hot,
    ratio,
    too_few,
    whole_numbers,
)
from clinmm.tasks.multiclass.config import Config

KAPPA = Measure(
    "kappa", "Cohen's kappa", "plain", meaning="agreement with the real class, where 0 is chance and 1 perfect"
)
MACRO_F1 = Measure("macro_f1", "Macro F1", "logit")
ACCURACY = Measure("accuracy", "Accuracy", "logit")
PLAN_VALIDITY = Measure("plan_validity", "Plan validity", "logit")
PLAN_AGREEMENT = Measure("plan_agreement", "Plan agreement", "logit")


class Metrics(Classifier):
    task: Config
    brief = (KAPPA, MACRO_F1, ACCURACY)
    count_text = "how many patients are in each class"

    def __init__(self, study: AnyStudy) -> None:
        super().__init__(study)
        plans = self.plans = bool(self.task.plan)
        self.classes = tuple(self.task.classes)
        self.calibration_intercepts = len(self.classes)
        self.measures = self.brief + (PLAN_VALIDITY, PLAN_AGREEMENT) * plans
        self.cells = len(self.classes) ** 2 + 4 * plans
        self.sensitivity = (1 + plans) ** 0.5
        self.summary_text = "a table of real against predicted classes" + plans * (
            ", with sums of valid plans and of their agreement with the real ones"
        )

    def columns(self, outputs: Floats) -> Columns:
        chances = softmax(outputs, 1)
        each = {f"probability_{name}": own for name, own in zip(self.classes, chances.T, strict=True)}
        return super().columns(outputs) | {"class": np.array(self.classes)[chances.argmax(1)], **each}

    def rates(self, counts: Floats) -> list[float]:
        return (counts.clip(min=1) / counts.clip(min=1).sum()).tolist()

    def typical_text(self, auroc: float) -> str:
        return f"a model that tells any two classes apart with an AUROC of {auroc:g}"

    def expected(self, counts: Floats, auroc: float) -> Floats:
        gap = ndtri(auroc)
        luck = np.random.default_rng(0).normal(size=(1000, len(counts)))
        valid = np.arange(len(luck)) % 10 > 0
        agreement = np.where(valid, 0.5, 0.0)

        def of_class(label: int) -> Floats:
            outputs = np.log(self.rates(counts)) + gap * (luck + gap * (np.arange(len(counts)) == label))
            return self.contributions(Scored(outputs, np.full(len(luck), label), valid, agreement)).mean(0)

        return counts @ np.array([of_class(label) for label in range(len(counts))])

    def contributions(self, scored: Scored) -> Floats:
        confusion = one_hot(self._cells(scored), len(self.classes) ** 2)
        if not self.plans:
            return confusion
        valid, agreement = _plans(scored)
        plans = [share * part for share in (1 - valid, valid) for part in (1 - agreement, agreement)]
        return np.column_stack([confusion, *plans])

    def released(self, summary: Floats, noise: float) -> Estimates:
        size = len(self.classes)
        confusion, plans = summary[: size**2].reshape(size, size), summary[size**2 :].reshape(-1, 2)
        stored: Estimates = {"patients": round(max(0.0, confusion.sum())), "classes": whole_numbers(confusion.sum(1))}
        stored |= {"confusion": confusion.tolist(), "noise": noise}
        enough = confusion.sum(1) >= too_few(noise, size)
        if enough.sum() < 2 or confusion.sum() < too_few(noise, size**2):
            return self.unestimated("too few patients in all but one class, by the released count") | stored
        found = {key: (one, confusion) for key, one in _statistics(confusion).items()}
        if not enough.all() or (confusion.sum(0) + confusion.sum(1)).min() <= 0:
            found[MACRO_F1.key] = (None, confusion)  # It gives the rarest class the same weight as any.
        if self.plans:
            found[PLAN_VALIDITY.key] = (ratio(plans, [[0], [1]], 1, share=True), plans)
            found[PLAN_AGREEMENT.key] = (ratio(plans, [0, 1], 1, share=True), plans)
        metrics: Estimates = {}
        for measure in self.measures:
            one, table = found[measure.key]
            metrics[measure.key] = one and interval(
                min(one.value, 1), noised_variance(one.slopes, table, noise), measure.scale, one.out_of
            )
        return stored | metrics

    def statistics(self, scored: Scored) -> dict[str, Statistic | None]:
        cells = self._cells(scored)
        found = {
            key: one and replace(one, slopes=one.slopes.ravel()[cells])
            for key, one in _statistics(self._confusion(scored)).items()
        }
        if self.plans and scored.plan_valid is not None:
            (valid, agreement), stays = _plans(scored), np.ones(len(cells))
            found[PLAN_VALIDITY.key] = ratio(stays, valid, 1, share=True)
            found[PLAN_AGREEMENT.key] = ratio(stays, agreement, 1)
        return found

    def details(self, scored: Scored) -> Estimates:
        return {"confusion": self._confusion(scored).tolist()}

    def target(self) -> str:
        return f"the class ({', '.join(self.classes)}){' and a plan' * self.plans}"

    def method_text(self, private: bool) -> str:
        return "A patient's predicted class is the most likely one."

    def _cells(self, scored: Scored) -> NDArray[np.int64]:
        return scored.labels * len(self.classes) + scored.outputs.reshape(-1, len(self.classes)).argmax(1)

    def _confusion(self, scored: Scored) -> Floats:
        """Return the counts [real, predicted]."""
        size = len(self.classes)
        return np.bincount(self._cells(scored), minlength=size**2).reshape(size, size).astype(np.float64)


def _plans(scored: Scored) -> tuple[Floats, Floats]:
    assert scored.plan_valid is not None
    assert scored.plan_agreement is not None
    return (scored.plan_valid != 0).astype(np.float64), np.nan_to_num(scored.plan_agreement).clip(0, 1).astype(float)


def _statistics(confusion: Floats) -> dict[str, Statistic | None]:
    total, real, predicted = confusion.sum(), confusion.sum(1), confusion.sum(0)
    right = np.eye(len(confusion))
    accuracy, kappa = ratio(confusion, right, 1, share=True), None
    if accuracy and (chance := real @ predicted / total**2) < 1:
        value = (accuracy.value - chance) / (1 - chance)
        chance_slopes = ((predicted[:, None] + real) / total - 2 * chance) / total
        kappa = Statistic(float(value), (accuracy.slopes - (1 - value) * chance_slopes) / (1 - chance))
    f1s = [f1 for own in right if (f1 := ratio(confusion, 2 * np.diag(own), own[:, None] + own))]
    macro = Statistic(float(np.mean([f1.value for f1 in f1s])), np.mean([f1.slopes for f1 in f1s], 0)) if f1s else None
    return {KAPPA.key: kappa, MACRO_F1.key: macro, ACCURACY.key: accuracy}
