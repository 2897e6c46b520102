"""The measures of a binary task, from a table [2, levels] of counts by outcome and rising log-odds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy.special import expit, logit

from clinmm.statistics.estimates import Estimate, Floats, Measure, Statistic, ratio

AUROC = Measure(
    "auroc",
    "AUROC",
    "logit",
    meaning="the chance that a patient with the outcome is ranked above one without (0.5 by guessing, 1 at best)",
)
AUPRC = Measure("auprc", "AUPRC", "logit")
BRIER = Measure("brier", "Brier score", "logit", better="lower")
OE_RATIO = Measure("oe_ratio", "O:E ratio", "log", 2, better=1.0)
SLOPE = Measure("calibration_slope", "Calibration slope", "plain", 2, better=1.0)
INTERCEPT = Measure("calibration_intercept", "Calibration intercept", "plain", 2, better=0.0)
OVERALL = (AUROC, OE_RATIO, INTERCEPT, SLOPE, AUPRC, BRIER)
_EVENT = np.array([[0.0], [1.0]])


def at_threshold(risk: float) -> tuple[Measure, ...]:
    titles = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}
    where = f"at {100 * risk:g}%"
    shares = (Measure(f"{key}_at_{risk}", titles[key], "logit", 2, where=where, compared=False) for key in titles)
    return (*shares, Measure(f"net_benefit_at_{risk}", "Net benefit", "plain", where=where))


def statistics(
    table: Floats, logits: Floats, thresholds: Sequence[float], *, tied: bool = True
) -> dict[str, Statistic | None]:
    """Return every measure. The patients of a level are `tied`, or else spread over a narrow range around it."""
    risks, both = expit(logits), bool(table.sum(1).min() > 0)
    found = {
        AUROC.key: auroc(table) if both else None,
        AUPRC.key: average_precision(table, tied) if both else None,
        BRIER.key: ratio(table, np.square(risks - _EVENT), 1),
        OE_RATIO.key: ratio(table, _EVENT, risks) if both else None,
        INTERCEPT.key: calibration_intercept(table, logits) if both else None,
        SLOPE.key: calibration_slope(table, logits),
    }
    for risk in thresholds:
        flagged = logits >= logit(risk)
        hits, passes = _EVENT * flagged, (1 - _EVENT) * ~flagged
        pairs = ((hits, _EVENT), (passes, 1 - _EVENT), (hits, flagged), (passes, ~flagged))
        values = [*(ratio(table, *pair, share=True) for pair in pairs), net_benefit(table, flagged, risk)]
        found |= {measure.key: value for measure, value in zip(at_threshold(risk), values, strict=True)}
    return found


def auroc(table: Floats) -> Statistic:
    """Return the area under the ROC curve, with the slopes that give DeLong's variance."""
    totals = table.sum(1, keepdims=True)
    below = (table.cumsum(1) - table / 2) / totals
    placements = np.stack([1 - below[1], below[0]])
    value = float(table[1] @ placements[1] / table[1].sum())
    return Statistic(value, (placements - value) / np.sqrt(totals * (totals - 1).clip(min=1)), bottom_slopes=1 / totals)


def average_precision(table: Floats, tied: bool) -> Statistic:
    behind = 0 if tied else 0.5  # The share of a patient's own level that ranks below them.
    found, flagged = (_from_top(counts) - behind * counts for counts in (table[1], table.sum(0)))
    flagged = flagged.clip(min=1e-12)
    precision, events = found / flagged, table[1].sum()
    value = float(table[1] @ precision / events)
    # One more patient also changes the precision at every lower score.
    changes = table[1] * (_EVENT - precision) / flagged
    slopes = changes.cumsum(1) - behind * changes + _EVENT * (precision - value)
    return Statistic(value, slopes / events)


def calibration_intercept(table: Floats, logits: Floats) -> Statistic | None:
    """Return what to add to every log-odds so that as many outcomes are expected as were observed."""
    totals = table.sum(0)
    rate = logit(table[1].sum() / totals.sum())
    ends = rate - logits.max() - 1, rate - logits.min() + 1
    value = scipy.optimize.brentq(lambda shift: totals @ expit(logits + shift) - table[1].sum(), *ends, disp=False)
    fitted = expit(logits + value)
    information = totals @ (fitted * (1 - fitted))
    return Statistic(float(value), (_EVENT - fitted) / information) if information > 1e-9 else None


def calibration_slope(table: Floats, logits: Floats) -> Statistic | None:
    """Return the slope of a logistic regression of the outcome on the log-odds, if that has a finite fit."""
    others, events = (logits[row > 0] for row in table)
    if not (len(others) and len(events) and events.min() < others.max() and others.min() < events.max()):
        return None
    totals = table.sum(0)
    design = np.stack([np.ones_like(logits), logits - totals @ logits / totals.sum()])
    line = np.array([logit(table[1].sum() / totals.sum()), 0.0])
    for _ in range(100):
        fitted = expit(line @ design)
        inverse = np.linalg.pinv((design * totals * fitted * (1 - fitted)) @ design.T)
        step = inverse @ design @ (table[1] - totals * fitted)
        change = np.sqrt(totals @ np.square(step @ design) / totals.sum())
        if change < 1e-9:
            return Statistic(float(line[1]), inverse[1] @ design * (_EVENT - fitted))
        line += step / max(1, change)
    return None


def net_benefit(table: Floats, flagged: NDArray[np.bool_], risk: float) -> Statistic | None:
    """Return the true positives for each patient, less the false ones weighted by the threshold's odds."""
    return ratio(table, flagged * (_EVENT - risk) / (1 - risk), 1)


def curves(
    table: Floats, logits: Floats, groups: NDArray[np.int64], estimate: Callable[[Statistic], Estimate | None]
) -> dict[str, Any]:
    """Return what the plots draw. `groups` gives each level's calibration point, and `estimate` a rate's interval."""
    totals, points = table.sum(0), []
    for group in np.unique(groups):
        inside = groups == group
        if (rate := ratio(table, _EVENT * inside, inside, share=True)) and (observed := estimate(rate)):
            predicted = float(np.average(expit(logits), weights=totals * inside))
            ends = {"observed": observed.estimate, "low": observed.low, "high": observed.high}
            points.append({"predicted": predicted, **ends, "patients": round(totals @ inside)})
    false, true = (np.append(_from_top(row), 0) for row in table)
    risks = np.arange(1, 100) / 100
    first = np.searchsorted(logits, logit(risks))
    along = np.unique(np.searchsorted(-(false / max(false[0], 1) + true / max(true[0], 1)), np.linspace(-2, 0, 101)))
    return {
        "calibration": points,
        "roc": {
            "false_positive_rate": (false[along] / max(false[0], 1)).round(4).tolist(),
            "sensitivity": (true[along] / max(true[0], 1)).round(4).tolist(),
        },
        "decision_curve": {
            "outcome_rate": float(true[0] / totals.sum()),
            "threshold": risks.tolist(),
            "net_benefit": ((true[first] - false[first] * risks / (1 - risks)) / totals.sum()).round(5).tolist(),
        },
    }


def _from_top(counts: Floats) -> Floats:
    """How many are at each level or above it."""
    return counts[::-1].cumsum()[::-1]
