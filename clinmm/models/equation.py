"""A linear model written out as a table, from which a reader can compute every prediction by hand.

Each row has a value, and the prediction follows from the sum of each coefficient times its row's value. In a formula,
x is the row's feature in its own unit, and [name] is the value of an earlier row.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from clinmm.models.glm import Design
from clinmm.models.inputs import SLOTS
from clinmm.models.modalities import FLAG
from clinmm.models.network import Network
from clinmm.study.features import BOUND, CODED, EMBEDDED, MEASURED, Feature, names
from clinmm.study.schema import Study
from clinmm.study.terms import INTERCEPT

EQUATION = "equation.csv"
_KEY = "sum adds up each coefficient times its row's value. [name] is the value of that row"
_COMPETING_KEY = ". competing_sum does the same with the column competing"
_FLAG = "x is 1 if the patient has it, and otherwise 0"


class Row(NamedTuple):
    term: str
    is_summed: bool
    """Whether it has a coefficient. Otherwise only other rows use it."""
    feature: str
    value: str
    if_missing: float | None = None
    note: str = ""


def equation(network: Network) -> list[list[str | float | None]] | None:
    """Return the table with its header, or None for a model that is not linear in what a reader can look up."""
    study = network.study
    if not (study.model.is_linear and (form := network.head.equation)):
        return None
    if study.knowledge or names(study.features, *EMBEDDED):
        return None
    encoder = network.encoder
    intercepts, slopes = np.split(network.head.coefficients().cpu().numpy(), [-encoder.width], 1)
    weights = np.column_stack([logsumexp(intercepts, 1), slopes])
    weights = form.unit * (weights @ encoder.scaling if isinstance(encoder, Design) else weights)
    weights[:, 0] += form.origin
    rows = [
        Row(INTERCEPT, True, "", "1"),
        *(_terms(encoder) if isinstance(encoder, Design) else _summaries(study)),
        *(Row(name, False, "", formula) for name, formula in form.steps),
        Row("prediction", False, "", form.formula, None, _KEY + _COMPETING_KEY * (len(weights) > 1)),
    ]
    given = iter(weights.T.tolist())
    header: list[str | float | None] = ["term", *("coefficient", "competing")[: len(weights)], *Row._fields[2:]]
    return [header, *([row.term, *(next(given) if row.is_summed else [None] * len(weights)), *row[2:]] for row in rows)]


def _about(feature: Feature) -> str:
    assert feature.range
    unit = f" {feature.unit}" if feature.unit else ""
    return f"a value outside {feature.range[0]!r} to {feature.range[1]!r}{unit} is missing"


def _terms(design: Design) -> Iterator[Row]:
    for term, centre in zip(design.terms, design.centres, strict=True):
        read = " or ".join(term.features)
        if term.factors:
            yield Row(term.name, True, "", " * ".join(f"[{design.terms[at].name}]" for at in term.factors))
        elif term.kind == "missing":
            yield Row(
                term.name, True, read, "0", 1, "missing if the patient has none of them" * (len(term.features) > 1)
            )
        elif term.kind == "flag":
            yield Row(term.name, True, read, "x", 0, _FLAG)
        else:
            feature = design.features[read]
            summary = term.options.summary
            mean = "geometric mean" if feature.log else "mean"
            which = f"x is the {mean if summary == 'mean' else summary} of the window's readings; "
            yield Row(
                term.name, True, read, term.formula, centre, which * (feature.modality in MEASURED) + _about(feature)
            )


def _scaled(feature: Feature) -> str:
    distance = f"ln(x / {feature.centre!r})" if feature.log else f"(x - {feature.centre!r})"
    scaled = f"{distance} / {feature.scale!r}"
    return f"min(max({f'asinh({scaled})' if feature.long_tail else scaled}, -{BOUND:g}), {BOUND:g})"


def _summaries(study: Study) -> Iterator[Row]:
    """Yield a row for each column of `Summaries`, in order, with the rows that they use."""
    features = study.features
    measured = names(features, *MEASURED)
    for name in measured:
        for summary in ("mean", "first", "last", *(("lowest", "highest") if study.model.steps > 1 else ())):
            note = f"x is each of the window's readings; {_about(features[name])}"
            yield Row(f"{name} {summary}", False, name, f"{summary}({_scaled(features[name])})", 0, note)
        mean, first, last = (f"[{name} {summary}]" for summary in ("mean", "first", "last"))
        yield Row(f"{name} level", True, name, f"0.7 * {mean}", 0)
        yield Row(f"{name} last level", True, name, f"0.7 * {last}", 0)
        yield Row(f"{name} fall", True, name, f"0.35 * ({first} - {mean})", 0)
        yield Row(f"{name} abnormality", True, name, f"(abs({mean}) + abs({last})) / 2 - 0.7", 0)
        yield Row(f"{name} measured", True, name, f"0.7 * {FLAG}", -0.7 * FLAG)
    for name in measured if study.model.steps > 1 else ():
        swing, usual = (1.2, 2.5) if features[name].modality == "vitals" else (0.4, 0.7)
        yield Row(f"{name} dip", True, name, f"0.4 * ([{name} lowest] - [{name} mean] + {swing})", 0)
        yield Row(f"{name} peak", True, name, f"0.4 * ([{name} highest] - [{name} mean] - {swing})", 0)
        note = f"parts is how many of {SLOTS} equal parts of the window hold a reading"
        yield Row(f"{name} frequency", True, name, f"0.3 * (ln(1 + parts) - {usual})", -0.3 * usual, note)
        note = "time is that of the last reading, from 0 at the window's start to 1 at its end"
        yield Row(f"{name} recency", True, name, "0.5 * (time - 0.5)", -0.25, note)
    static = names(features, "static")
    for name in filter(lambda name: features[name].range, static):
        yield Row(f"{name} abnormality", True, name, f"abs({_scaled(features[name])}) - 0.7", 0, _about(features[name]))
    for name in (*names(features, *CODED), *static):
        feature = features[name]
        if feature.range:
            yield Row(name, True, name, _scaled(feature), 0, _about(feature))
        elif feature.reference:
            yield Row(name, True, name, "0", 0, "the reference level")
        else:
            yield Row(name, True, name, f"x / {feature.scale!r}" if feature.scale else "x", 0, _FLAG)
