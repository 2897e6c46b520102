"""What a report shows of a binary task."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from clinmm.evaluation.performance import BySite, Performance, Pooled
from clinmm.report.blocks import forest, measures_table
from clinmm.report.figures import ACCENT, GREY, INK, panels
from clinmm.report.page import Block, Section, Text
from clinmm.report.statements import point_text
from clinmm.tasks.binary.measures import AUROC, OE_RATIO, OVERALL, at_threshold
from clinmm.tasks.binary.metrics import Metrics


def sections(metrics: Metrics, by_site: BySite, pooled: Pooled | None) -> list[Section]:
    thresholds = metrics.thresholds
    drawn = {site: result for site, result in by_site.items() if result[AUROC]}
    performance: list[Block] = [
        *forest(AUROC, by_site, pooled, 0.5, "The AUROC at each site. Guessing gives 0.5, the dotted line."),
        measures_table("performance", "Performance, with 95% intervals.", OVERALL, by_site, pooled),
        Text(
            "O:E is the number of outcomes observed over the number that the model expected; it and the calibration "
            "slope should be 1. The calibration intercept is what the log-odds lack on average, and should be 0. "
            "AUPRC is the area under the precision-recall curve, where guessing gives the outcome rate. "
            "The Brier score is the mean squared error of the risks, so lower is better.",
            "small",
        ),
    ]
    if not drawn:
        return [Section("Performance", performance)]
    calibration: list[Block] = [
        Text(
            "Do the predicted risks come true? An O:E ratio above 1 means that they are too low on average. A slope "
            "below 1 means that they are too extreme, and above 1 that they are too cautious."
        ),
        *forest(OE_RATIO, by_site, pooled, 1, "Observed over expected outcomes at each site, on a log scale."),
        *calibration_panels(drawn),
    ]
    decisions: list[Block] = [
        Text(
            "Suppose that patients at or above a threshold of risk are flagged. Sensitivity is the share of outcomes "
            "flagged, and specificity the share of other patients left alone. PPV and NPV are how often a flag, and "
            "its absence, are right. Net benefit is true flags for each patient, less false ones at the threshold's "
            "odds."
        ),
        *panels(
            "roc",
            f"ROC curves. Dots mark the thresholds, from right to left: {', '.join(map(_percent, thresholds))}.",
            drawn,
            partial(_roc, thresholds=thresholds),
            "1 - specificity",
            "Sensitivity",
        ),
        *panels(
            "decision-curve",
            "Decision curves. The model (solid) is of use where it lies above both flagging everyone (dashed) and "
            "flagging nobody (dotted). Bars are 95% intervals at the study's thresholds.",
            drawn,
            partial(_decision_curve, thresholds=thresholds),
            "Threshold",
            "Net benefit",
        ),
        *(
            measures_table(
                f"threshold-{risk}",
                f"Flagging at a risk of {_percent(risk)} or more.",
                at_threshold(risk),
                drawn,
                pooled,
            )
            for risk in thresholds
        ),
    ]
    return [Section("Performance", performance), Section("Calibration", calibration), Section("Decisions", decisions)]


def calibration_panels(by_site: BySite) -> list[Block]:
    """Return a plot of each site's `calibration` points."""
    points = [point for result in by_site.values() for point in result.details["calibration"]]
    top = min(1.0, 1.05 * max((max(point["predicted"], point["high"]) for point in points), default=1))
    caption = "Observed against predicted risk, with 95% intervals. Above the dotted line the model underestimated."
    return panels("calibration", caption, by_site, partial(_calibration, top=top), "Predicted risk", "Observed rate")


def _percent(risk: float) -> str:
    return f"{100 * risk:g}%"


def _calibration(axes: Axes, result: Performance, top: float) -> None:
    predicted, observed, low, high = (
        [point[key] for point in result.details["calibration"]] for key in ("predicted", "observed", "low", "high")
    )
    axes.plot([0, top], [0, top], color=GREY, linestyle=":")
    axes.vlines(predicted, low, high, color=INK, linewidth=1)
    axes.plot(predicted, observed, "o-", color=INK, markersize=3, linewidth=0.8, clip_on=False)
    axes.set(xlim=(0, top), ylim=(0, top))


def _roc(axes: Axes, result: Performance, thresholds: Sequence[float]) -> None:
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":")
    axes.plot(
        result.details["roc"]["false_positive_rate"], result.details["roc"]["sensitivity"], color=INK, clip_on=False
    )
    for risk in thresholds:
        sensitivity, specificity = (result[measure] for measure in at_threshold(risk)[:2])
        if sensitivity and specificity:
            axes.plot(1 - specificity.estimate, sensitivity.estimate, "o", color=ACCENT, ms=4, clip_on=False)
    axes.text(0.97, 0.05, f"AUROC {point_text(result[AUROC], 2)}", ha="right", fontsize=9)
    axes.set(xlim=(0, 1), ylim=(0, 1), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])


def _decision_curve(axes: Axes, result: Performance, thresholds: Sequence[float]) -> None:
    curve = result.details["decision_curve"]
    rate, risks = curve["outcome_rate"], np.array(curve["threshold"])
    axes.axhline(0, color=GREY, linestyle=":")
    axes.plot(risks, (rate - risks) / (1 - risks), color=ACCENT, linestyle="--", linewidth=1.2)
    axes.plot(risks, curve["net_benefit"], color=INK)
    for risk in thresholds:
        if benefit := result[at_threshold(risk)[-1]]:
            axes.vlines(risk, benefit.low, benefit.high, color=INK, linewidth=1)
    axes.set(xlim=(0, min(1, max(1.2 * max(thresholds), 1.5 * rate))), ylim=(-0.25 * rate, 1.1 * rate))
