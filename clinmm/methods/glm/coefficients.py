"""From a fit on the network's columns to each term's coefficient in its own unit, with words for a reader."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import stdtrit

from clinmm.evaluation.results import Coefficient
from clinmm.methods.glm.families import Family
from clinmm.methods.glm.fit import Fitted
from clinmm.models.glm import Design
from clinmm.statistics.estimates import Z
from clinmm.study.terms import INTERCEPT, Term, categories
from clinmm.study.words import unit_in_words

FAULTS = {
    "empty": "no patient has it, so the model leaves it out",
    "collinear": "it does not vary, or follows from terms before it (collinearity), so the model leaves it out",
    "rare": "too few patients have it to tell them from the privacy noise, so the model leaves it out",
    "separation": "it predicts the outcome perfectly in some patients (separation), so its coefficient has no limit",
    "unsettled": "it had not settled by the last round, as happens under separation",
    "no information": "no patient's data reached the fit",
}
_LOST = "the rounds that its interval needs were lost"
_HIDDEN = (
    "the privacy noise hides what the data say about it, as with a rare level, separation or collinear terms, "
    "so its interval is rough"
)


def coefficients(design: Design, family: Family, fitted: Fitted) -> dict[str, Coefficient]:
    """Return each term's result. A missing indicator that the model leaves out for want of patients has none."""
    to_own = family.unit * design.scaling.T
    estimates = to_own @ fitted.coefficients + family.origin * (np.arange(len(to_own)) == 0)
    variances, doubts = (
        None if matrix is None else np.diag(to_own @ matrix @ to_own.T)
        for matrix in (fitted.covariance, fitted.doubtful)
    )
    width = Z if math.isinf(fitted.degrees_of_freedom) else float(stdtrit(max(1, fitted.degrees_of_freedom), 0.975))
    found = {}
    for at, (name, words) in enumerate([(INTERCEPT, {"label": "Intercept"}), *_described(design)]):
        # A coefficient in its own unit takes a part from the columns that are centred with it.
        fault = next((key for key, has in fitted.faults.items() if has[at] or _spreads(key, has, to_own[at])), None)
        if at and design.terms[at - 1].kind == "missing" and fault in ("empty", "rare"):
            continue
        if fault or variances is None or doubts is None:
            found[name] = Coefficient(**_NONE, not_estimated=FAULTS[fault] if fault else _LOST, **words)
            continue
        estimate = float(estimates[at])
        se = math.sqrt(max(0, variances[at]))
        caution = {"caution": _HIDDEN} if doubts[at] > variances[at] / 2 else {}
        interval = {"low": estimate - width * se, "high": estimate + width * se}
        found[name] = Coefficient(estimate=estimate, se=se, **interval, **caution, **words)
    return found


_NONE: dict[str, Any] = dict.fromkeys(("estimate", "se", "low", "high"))


def _spreads(fault: str, has: Any, parts: Any) -> bool:
    return fault in ("separation", "unsettled") and bool(parts[has].any())


def _described(design: Design) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each term's name, and its `label` with the `step` that the label's ratio is for."""
    references = {
        level: next(each for each in levels if design.features[each].reference)
        for levels in categories(design.features).values()
        for level in levels
    }
    for term, spread in zip(design.terms, design.spreads, strict=True):
        if term.kind == "flag":
            against = f", against {references[term.name]}" if term.name in references else ""
            yield term.name, {"label": term.name + against, "step": 1.0}
        elif term.kind == "missing":
            yield term.name, {"label": f"{term.name.removesuffix('_missing')} missing", "step": 1.0}
        elif term.factors:
            factors = [design.terms[at] for at in term.factors]
            step = 1.0 if all(each.is_indicator for each in factors) else None
            yield term.name, {"label": " with ".join(each.name for each in factors), "step": step}
        else:
            yield term.name, _of_number(term, spread, unit_in_words(design.features[term.features[0]].unit))


def _of_number(term: Term, spread: float, unit: str) -> dict[str, Any]:
    options = term.options
    name = term.features[0] + f" ({options.summary})" * (options.summary != "last")
    step = math.log(2) if options.log else 10.0 ** math.floor(math.log10(1.5 * spread))
    per = "per doubling" if options.log else f"per {step:g} {unit}".strip()
    if term.kind == "hinge":
        return {"label": f"{name}, change in slope above {options.knots[term.knot]:g}, {per}", "step": step}
    if options.knots and options.spline == "cubic":
        part = "linear part" if term.kind == "linear" else f"cubic part {term.knot + 1}"
        return {"label": f"{name}, spline at {', '.join(f'{k:g}' for k in options.knots)}: {part}", "step": None}
    high = options.knots[0] if options.knots else options.max
    span = "".join(f" {word} {end:g}" for word, end in (("from", options.min), ("up to", high)) if end is not None)
    return {"label": f"{name}{span}, {per}", "step": step}
