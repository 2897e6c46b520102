"""What a report shows of a regression's coefficients, or of what a logistic model relies on."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from clinmm.evaluation.results import Coefficient, Results
from clinmm.models.equation import EQUATION
from clinmm.report.figures import MOST_ROWS, forest_plot
from clinmm.report.page import Block, Figure, Section, Table, Text
from clinmm.statistics.estimates import Estimate, Measure
from clinmm.study.terms import COMPETING, INTERCEPT
from clinmm.study.words import counted, listed

_LARGEST_LOG_RATIO = 20.0


class _Wording(NamedTuple):
    model: str
    effect: str
    of: str
    scale: str
    is_ratio: bool = True


_WORDINGS = {
    "logistic": _Wording("logistic regression", "Odds ratio", "odds of the outcome", "log-odds"),
    "linear": _Wording("linear regression", "Difference", "values of the outcome", "the outcome's unit", False),
    "poisson": _Wording("Poisson regression", "Rate ratio", "counts", "the log of the mean"),
    "hazards": _Wording("proportional hazards regression", "Hazard ratio", "hazards", "the log of the hazard"),
}


def coefficient_findings(results: Results) -> list[str]:
    """Return the opening paragraph on a regression's terms, if the study fitted one."""
    if not (results.family and results.coefficients):
        return []
    wording = _WORDINGS[results.family]
    terms = {name: each for name, each in results.coefficients.items() if not name.startswith(COMPETING)}
    del terms[INTERCEPT]
    text = f"One {wording.model} with {counted(len(terms), 'term')} was fitted to the patients of "
    text += f"{counted(len(results.trained_sites), 'site')}."
    effects = {each.label: (each, effect) for each in terms.values() if (effect := _effect(each, wording))}
    clear = [label for label, (each, _) in effects.items() if (each.low or 0) * (each.high or 0) > 0]
    clear.sort(key=lambda label: -abs(effects[label][0].estimate or 0) / (effects[label][0].se or math.inf))
    if clear:
        named = [f"{label} ({wording.effect.lower()} {_in_a_sentence(effects[label][1])})" for label in clear[:3]]
        which = "association was" if len(named) == 1 else "associations were"
        text += f" With the other terms held fixed, the clearest {which} with {'; '.join(named)}."
    elif effects:
        text += f" No term was clearly associated with higher or lower {wording.of}."
    if marked := [each.label for each in terms.values() if each.not_estimated or each.caution]:
        text += f" The data gave no sound estimate for {listed((f'“{label}”' for label in marked), 4)}."
    return [text]


def coefficient_sections(results: Results) -> list[Section]:
    """Return the section on the final model's terms, where those follow from its weights."""
    if results.family and results.coefficients:
        return [Section("Coefficients", _coefficients(results.coefficients, _WORDINGS[results.family], results))]
    return [Section("What the model relies on", _reliance(results))] if results.reliance else []


def _coefficients(coefficients: Mapping[str, Coefficient], wording: _Wording, results: Results) -> list[Block]:
    effects = {name: _effect(each, wording) for name, each in coefficients.items()}
    noise = " They hold the privacy noise as well as the sampling error." * bool(results.privacy)
    rows = [
        [
            each.label,
            _text(effect) if (effect := effects[name]) else "not estimated" * bool(each.not_estimated or each.caution),
            name,
            *("" if value is None else f"{value:z.4g}" for value in (each.estimate, each.se)),
        ]
        for name, each in coefficients.items()
    ]
    caption = (
        f"The fit at all sites, with 95% intervals.{noise} Each term is adjusted for the others. A coefficient is in "
        f"{wording.scale}, for one of the feature's own units."
    )
    keys = ["estimate", "se", "low", "high", "not_estimated", "caution"]
    exact = [[name, *(getattr(each, key) for key in keys)] for name, each in coefficients.items()]
    blocks: list[Block] = [
        *_plots({coefficients[name].label: effect for name, effect in effects.items() if effect}, wording),
        Table("terms", caption, ["Term", wording.effect, "Name", "Coefficient", "Standard error"], rows),
        Table("coefficients", "", ["term", *keys], exact, style="file"),
    ]
    reasons = {name: each.not_estimated or each.caution for name, each in coefficients.items()}
    for reason in dict.fromkeys(filter(None, reasons.values())):
        named = [name for name in reasons if reasons[name] == reason]
        blocks.append(
            Text(f"{'For each, ' + reason if len(named) > 1 else reason.capitalize()}.", lead=listed(named, 20))
        )
    if results.family == "hazards":
        blocks.append(Text(_baseline(results)))
    closing = (
        "These are associations, and need not be causes. The parts of a cubic spline or of an interaction with a "
        "number mean something only together. A missing number counts as the study's typical value and has an "
        "indicator, which is not listed if too few patients lack the value. The saved model's "
        f"{EQUATION} gives every prediction."
    )
    return [*blocks, Text(closing, "small")]


def _baseline(results: Results) -> str:
    text = "The intercept is the log of the cumulative hazard at the horizon, for a patient whose every term is zero."
    if COMPETING + INTERCEPT in results.coefficients:
        return f"{text} The hazards are cause-specific, so a patient's risk follows from both sets of terms."
    survival = results.baseline_survival
    return text if survival is None else f"{text} That is a baseline survival of {survival:.4g}."


def _effect(coefficient: Coefficient, wording: _Wording) -> Estimate | None:
    """Return the ratio or the difference for the step that the term's label names, if it has a sound one."""
    ends = [value for value in (coefficient.estimate, coefficient.low, coefficient.high) if value is not None]
    if coefficient.step is None or coefficient.caution or not ends:
        return None
    estimate, low, high = (coefficient.step * value for value in ends)
    if wording.is_ratio:
        estimate, low, high = (math.exp(min(value, _LARGEST_LOG_RATIO)) for value in (estimate, low, high))
    return Estimate(estimate, 0, low, high)


def _digits(*effects: Estimate) -> int:
    """Return the decimals at which the narrowest interval's ends differ."""
    narrowest = min(each.high - each.low for each in effects)
    return min(8, max(2, math.ceil(-math.log10(narrowest or 1) + 0.3)))


def _text(effect: Estimate, form: str = "{} ({} to {})") -> str:
    return form.format(*(f"{value:z,.{_digits(effect)}f}" for value in (effect.estimate, effect.low, effect.high)))


def _in_a_sentence(effect: Estimate) -> str:
    return _text(effect, "{}, 95% interval {} to {}")


def _plots(effects: Mapping[str, Estimate], wording: _Wording) -> list[Block]:
    if not effects:
        return []
    none = float(wording.is_ratio)
    digits = min(3, _digits(*effects.values()))
    measure = Measure("", wording.effect, "log" if wording.is_ratio else "plain", digits, better=none)
    span = [end for each in effects.values() for end in (each.low, each.high)]
    caption = f"{wording.effect}s, adjusted for the other terms. At the dotted line a term makes no difference."
    rows = list(effects.items())
    return [
        Figure(
            f"coefficients-{start // MOST_ROWS + 1}" if start else "coefficients",
            "Continued." if start else caption,
            forest_plot(measure, dict(rows[start : start + MOST_ROWS]), None, none, span, longest_label=44),
        )
        for start in range(0, len(rows), MOST_ROWS)
    ]


def _reliance(results: Results) -> list[Block]:
    rows = [[each.feature, each.change, f"{each.effect:+z.2f}"] for each in results.reliance]
    unit = "the log-odds" if results.study.task.kind != "regression" else "the prediction, in the outcome's scales,"
    caption = (
        f"How {unit} of the final model change{'s' * (results.study.task.kind == 'regression')} when one feature of a "
        "typical patient does, for the features that matter most. The weights were shrunk and have no intervals, so "
        'these describe the model and are no estimates of effects. For those, use model.name = "glm".'
    )
    return [
        Table("reliance", caption, ["Feature", "Change", "Effect"], rows),
        Text(f"The saved model's {EQUATION} gives every prediction.", "small"),
    ]
