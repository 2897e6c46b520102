"""From a fit on the network's columns to each term's coefficient in its own unit, with words for a reader."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.special import logsumexp, softmax, stdtrit

from clinmm.evaluation.results import Coefficient
from clinmm.methods.glm.fit import Fitted
from clinmm.methods.glm.shape import Mask, Shape
from clinmm.models.glm import Design
from clinmm.models.head import Equation
from clinmm.statistics.estimates import Floats, Z
from clinmm.study.terms import COMPETING, INTERCEPT, Term, categories
from clinmm.study.words import unit_in_words

FAULTS = {
    "empty": "no patient has it, so the model leaves it out",
    "collinear": "it does not vary, or follows from terms before it (collinearity), so the model leaves it out",
    "rare": "too few patients have it to tell them from the privacy noise, so the model leaves it out",
    "separation": "it predicts the outcome perfectly in some patients (separation), so its coefficient has no limit",
    "unsettled": "it had not settled by the last round, as happens under separation",
    "no information": "no patient's data reached the fit",
}
_CAUSES = ("", ""), (COMPETING, " (competing event)")
_NONE: dict[str, Any] = dict.fromkeys(("estimate", "se", "low", "high"))
_NOT_FOLLOWED = "no patient was followed to the last interval, so the model carries the hazard forward to the horizon"
_LOST = "the rounds that its interval needs were lost"
_HIDDEN = (
    "the privacy noise hides what the data say about it, as with a rare level, separation or collinear terms, "
    "so its interval is rough"
)


def coefficients(design: Design, shape: Shape, equation: Equation, fitted: Fitted) -> dict[str, Coefficient]:
    """Return each term's result. A missing indicator that the model leaves out for want of patients has none.

    Of hazards, the intercept is the log of the cumulative hazard at the horizon.
    """
    freedom = fitted.degrees_of_freedom
    width = Z if math.isinf(freedom) else float(stdtrit(max(1, freedom), 0.975))
    found = {}
    for cause, (prefix, suffix) in enumerate(_CAUSES[: shape.causes]):
        block = slice(cause * shape.block, (cause + 1) * shape.block)
        intercepts, slopes = np.split(fitted.coefficients[block], [shape.intervals])
        shares = softmax(intercepts)
        to_own = equation.unit * design.scaling.T
        estimates = to_own @ np.append(logsumexp(intercepts), slopes)
        estimates[0] += equation.origin
        gradients = to_own @ block_diag(shares * (shares > 1e-6), np.eye(shape.terms))
        for at, (name, words) in enumerate([(INTERCEPT, {"label": "Intercept"}), *_described(design)]):
            words["label"] += suffix
            own = slice(shape.intervals + at - 1, shape.intervals + at) if at else slice(shape.intervals)
            fault = _fault({key: has[block] for key, has in fitted.faults.items()}, own, gradients[at])
            if at and design.terms[at - 1].kind == "missing" and fault in ("empty", "rare"):
                continue
            if fault or fitted.covariance is None:
                reason = _NOT_FOLLOWED if fault == "empty" and not at else FAULTS.get(fault, _LOST)
                found[prefix + name] = Coefficient(**_NONE, not_estimated=reason, **words)
                continue
            estimate = float(estimates[at])
            variance, doubt = (
                gradients[at] @ each[block, block] @ gradients[at] for each in (fitted.covariance, fitted.doubtful)
            )
            se = math.sqrt(max(0, variance))
            words |= {"caution": _HIDDEN} if doubt > variance / 2 else {}
            found[prefix + name] = Coefficient(
                estimate=estimate, se=se, low=estimate - width * se, high=estimate + width * se, **words
            )
    return found


def _fault(faults: Mapping[str, Mask], own: slice, gradient: Floats) -> str:
    """Return a term's first fault. One with no limit passes to each coefficient that takes a part from its column."""
    reached = {key: has[gradient != 0 if key in ("separation", "unsettled") else own] for key, has in faults.items()}
    return next((key for key, has in reached.items() if has.any()), "")


def _described(design: Design) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each term's name, and its `label` with the `step` that the label's ratio is for."""
    references = {
        level: next(each for each in levels if design.features[each].reference)
        for levels in categories(design.features).values()
        for level in levels
    }
    for term, spread in zip(design.terms, design.spreads, strict=True):
        if term.kind == "flag":
            label = term.name
            if term.name in references:
                column = design.features[term.name].codes[0].partition("//")[0]
                label = f"{column}: {_level(design, term.name)}, against {_level(design, references[term.name])}"
            yield term.name, {"label": label, "step": 1.0}
        elif term.kind == "missing":
            yield term.name, {"label": f"{term.name.removesuffix('_missing')} missing", "step": 1.0}
        elif term.factors:
            factors = [design.terms[at] for at in term.factors]
            step = 1.0 if all(each.is_indicator for each in factors) else None
            yield term.name, {"label": " with ".join(each.name for each in factors), "step": step}
        else:
            yield term.name, _of_number(term, spread, unit_in_words(design.features[term.features[0]].unit))


def _level(design: Design, name: str) -> str:
    """Return a level as its code spells it, or its feature's name if it has several codes."""
    first, *others = design.features[name].codes
    return name if others else first.partition("//")[2] or name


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
