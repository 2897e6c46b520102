"""A binary outcome. A held-out site releases a histogram of its scores, by outcome."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, ndtr, ndtri

from clinmm.evaluation.classifier import Classifier
from clinmm.evaluation.metrics import Outcomes, Scored
from clinmm.evaluation.pairing import Factors
from clinmm.evaluation.performance import BySite, estimates_of
from clinmm.evaluation.settings import AnyStudy
from clinmm.statistics.estimates import (
    FEWEST_PER_CLASS,
    Estimate,
    Estimates,
    Floats,
    Measure,
    Scale,
    Statistic,
    interval,
    one_hot,
    too_few,
    whole_numbers,
)
from clinmm.tasks.binary import measures
from clinmm.tasks.binary.histogram import Bins, Fit, is_crowded

_HIDDEN_ERROR = 0.18
"""A standard error of the AUROC, and of the log of O:E, where two bins hold nearly every risk."""


class Metrics(Classifier):
    classes = ("without the outcome", "with the outcome")
    brief = (measures.AUROC, measures.OE_RATIO, measures.SLOPE)
    cluster_groups = 2
    remedy = "Recalibrate it before relying on them."
    count_text = "how many patients have the outcome and how many do not"

    def __init__(self, study: AnyStudy, thresholds: Sequence[float] | None = None) -> None:
        """`thresholds` take the place of the study's, for a task that holds several binary outcomes."""
        super().__init__(study)
        self.thresholds = tuple(study.evaluation.thresholds if thresholds is None else thresholds)
        self.bins = Bins(self.thresholds)
        at_thresholds = (measure for risk in self.thresholds for measure in measures.at_threshold(risk))
        self.measures = (*measures.OVERALL, *at_thresholds)
        self.cells = 2 * len(self.bins)
        rows, _, outcomes = self.most_in_groups(self.task.most_rows).tolist()
        self.gain = rows / outcomes
        """What a row with the outcome adds. Where few of a patient's rows can have it, each fills more of the bound."""
        self.sensitivity = math.hypot(1, 1 - 1 / self.gain)
        self._gains = np.array([1, self.gain])
        self.summary_text = f"overlapping sums of a histogram of scores by outcome, in {len(self.bins)} fixed bins"

    def class_logits(self, outputs: Floats) -> Floats:
        return np.stack([np.zeros_like(outputs), outputs], 1)

    def outputs_of(self, class_logits: Floats) -> Floats:
        return class_logits[:, 1] - class_logits[:, 0]

    def rates(self, counts: Floats) -> float:
        others, events = counts.clip(min=1)
        return float(events / (others + events))

    def counts_at(self, rate: float | None) -> Floats | None:
        return None if rate is None else np.array([1 - rate, rate])

    def typical_text(self, auroc: float) -> str:
        return f"a calibrated model with an AUROC of {auroc:g}"

    def expected(self, counts: Floats, auroc: float) -> Floats:
        """Each outcome's log-odds are normal, with one spread."""
        gap = 2**0.5 * ndtri(auroc)
        centres = logit(self.rates(counts)) + gap**2 * np.array([[-0.5], [0.5]])
        below = ndtr((np.array([-np.inf, *self.bins.edges, np.inf]) - centres) / gap)
        return ((self._gains * counts)[:, None] * np.diff(below) @ self.bins.overlaps).ravel()

    def contributions(self, scored: Scored) -> Floats:
        added = self.score_sums(scored.outputs)
        is_event = (scored.labels != 0)[:, None]
        return np.hstack([added * ~is_event, added * (self.gain * is_event)])

    def factors(self) -> Factors:
        return Factors(self.bins.recovery.astype(np.float64, copy=False), np.diag(1 / self._gains), outcome_first=True)

    def score_sums(self, outputs: Floats) -> Floats:
        return self.bins.overlaps[self.bins.of(outputs)]

    def outcome_sums(self, labels: Outcomes) -> Floats:
        return one_hot(labels != 0, 2) * self._gains

    def rank_slopes(self, summary: Floats, noise: float) -> dict[str, Floats]:
        fit = Fit.of(self.histogram(summary), self.bins, noise / self.gain, self.gain)
        return {measures.AUROC.key: fit.slopes(measures.auroc(fit.table)).T}

    def histogram(self, summary: Floats) -> Floats:
        """Return the counts by outcome and bin that a summary stands for, [2, bins]."""
        return (summary.reshape(2, -1) / self._gains[:, None] @ self.bins.recovery).round(6)

    def released(self, summary: Floats, noise: float) -> Estimates:
        noised = self.histogram(summary)
        others, events = noised.sum(1)
        classes = whole_numbers(noised.sum(1))
        stored: Estimates = {"patients": sum(classes), "events": classes[1], "classes": classes}
        stored |= {"histogram": noised.tolist(), "noise": noise}
        largest_noise = noise
        if noise:  # From here on, counts and noise are on the outcome's scale.
            noise /= self.gain
            others /= self.gain
        fewest = min(others, events)
        reason = f"too few patients {self.classes[int(events < others)]}, by the released count"
        if not noise and fewest < FEWEST_PER_CLASS:
            return self.unestimated(reason) | stored
        fit, logits = Fit.of(noised, self.bins, noise, self.gain), self.bins.grid.ravel()
        found = measures.statistics(fit.table, logits, self.thresholds, tied=False)
        if fewest < fewest_for_all(noise):
            found |= dict.fromkeys((measures.INTERCEPT.key, measures.SLOPE.key, measures.AUPRC.key))
        if noise:
            stored["ratios"] = {m.key: fit.ratio(one, m.scale) for m in self.measures if (one := found[m.key])}

        def estimate(one: Statistic | None, scale: Scale) -> Estimate | None:
            if one is None or (one.out_of is not None and one.out_of < too_few(noise, 2)):
                return None
            return fit.estimate(one, scale)

        estimates = {measure.key: estimate(found[measure.key], measure.scale) for measure in self.measures}
        if fewest < FEWEST_PER_CLASS + noise or not estimates[self.headline.key]:
            # To withhold O:E for want of events would favour the sites whose noise had raised it.
            has_expected = fit.table.sum(0) @ expit(logits) >= FEWEST_PER_CLASS + noise
            ratio = measures.OE_RATIO.key
            return self.unestimated(reason) | stored | {ratio: estimates[ratio] if has_expected else None}
        groups = np.repeat(self.bins.groups(fit.counts, largest_noise), fit.shapes.shape[-1])
        curves = measures.curves(fit.table, logits, groups, lambda rate: estimate(rate, "logit"))
        metrics = stored | estimates | curves
        return _unresolved(metrics, self.measures) if is_crowded(fit.counts) else metrics

    def design_effect(self, measure: Measure, stays: Floats, effects: Floats) -> float:
        """Weight the two outcomes' design effects. Most of the error of comparing them comes from the rarer."""
        if measure.key.startswith(("specificity", "sensitivity")):
            return float(effects[1 + measure.key.startswith("sensitivity")])
        return float(np.average(effects[1:], weights=stays[:0:-1]))

    def most_in_groups(self, cap: int) -> Floats:
        outcomes = self.task.max_stays * self.task.most_outcomes if self.task.every else cap
        return np.array([cap, cap, outcomes], np.float64)

    def statistics(self, scored: Scored) -> dict[str, Statistic | None]:
        table, logits, level = _tabulated(scored)
        return {
            key: one and replace(one, slopes=one.slopes[scored.labels, level])
            for key, one in measures.statistics(table, logits, self.thresholds).items()
        }

    def details(self, scored: Scored) -> Estimates:
        table, logits, _ = _tabulated(scored)
        stays, parts = table.sum(0), np.clip(table.sum() // (5 * FEWEST_PER_CLASS), 1, 10)
        groups = ((stays.cumsum() - stays / 2) * parts // stays.sum()).astype(np.int64)
        curves = measures.curves(table, logits, groups, lambda rate: interval(rate.value, 0, "logit", rate.out_of))
        return {"events": int(table[1].sum()), **curves}

    def target(self) -> str:
        return self.labels_text() if self.task.labels else f"{self.task.outcome} {self.horizon_text()}"

    def method_text(self, private: bool) -> str:
        return "Within each bin of risk, patients were spread out by interpolation."

    def findings(self, by_site: BySite) -> list[str]:
        ratios = estimates_of(measures.OE_RATIO, by_site)
        if not ratios:
            return []

        def named(sites: list[str]) -> str:
            shown = [f"{site} ({100 * ratios[site].estimate:.0f} outcomes for every 100 predicted)" for site in sites]
            return " and ".join(shown) if len(sites) <= 2 else f"{len(sites)} sites, most of all {shown[0]}"

        ranked = sorted(ratios, key=lambda site: -abs(np.log(max(ratios[site].estimate, 1e-9))))
        low, high = [s for s in ranked if ratios[s].low > 1], [s for s in ranked if ratios[s].high < 1]
        wrong = [f"too {way} at {named(sites)}" for way, sites in (("low", low), ("high", high)) if sites]
        if not wrong:
            return ["There is no clear sign that the model's risks were too high or too low on average."]
        return [f"The study's model gave risks that were {', and '.join(wrong)}. {self.remedy}"]


def fewest_for_all(noise: float) -> float:
    """Return the count of each outcome that the slope and the AUPRC need. They rest on the fit more than ratios do."""
    return too_few(noise, 16)


def _unresolved(metrics: Estimates, of_histogram: Sequence[Measure]) -> Estimates:
    """Widen the intervals by what two bins can hide: the order of their stays, and where in them the risks lie."""
    auroc, ratio = measures.AUROC, measures.OE_RATIO
    found: Estimates = dict.fromkeys((measures.AUPRC.key, measures.INTERCEPT.key, measures.SLOPE.key))
    for measure in (auroc, ratio):
        if one := metrics[measure.key]:
            hidden = _HIDDEN_ERROR * (one.estimate if measure is ratio else 1)
            found[measure.key] = interval(one.estimate, one.se**2 + hidden**2, measure.scale)
    caution = "the model gave nearly everyone about the same risk, so the released histogram says little of its order"
    return metrics | found | {"unresolved": [measure.key for measure in of_histogram], "caution": caution}


def _tabulated(scored: Scored) -> tuple[Floats, Floats, NDArray[np.intp]]:
    """Return the stays by outcome and distinct score, those scores, and each stay's place among them."""
    logits, level = np.unique(np.nan_to_num(scored.outputs, nan=1e3).clip(-1e3, 1e3), return_inverse=True)
    table = np.bincount(scored.labels * len(logits) + level, minlength=2 * len(logits))
    return table.reshape(2, -1).astype(np.float64), logits, level
