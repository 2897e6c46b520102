"""The terms of a regression: what `model.terms` asks for, and the whole list that follows from the features."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from types import ModuleType
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from clinmm.study.features import EMBEDDED, MEASURED, Feature
from clinmm.study.table import Table

INTERCEPT = "intercept"
COMPETING = "competing/"
"""It begins the name of a term of the competing event's hazard."""
MOST_TERMS = 250
"""Each stay adds a number for each pair of them to the information."""
_Number = Annotated[float, Field(ge=-1e15, le=1e15)]


class TermOptions(Table):
    """One entry of `model.terms`: how a feature enters the regression, or else an interaction."""

    feature: str | None = None
    summary: Literal["last", "first", "mean", "lowest", "highest"] = "last"
    """Which of the readings in the window stands for a vital sign, a laboratory test or a scale."""
    min: _Number | None = None
    max: _Number | None = None
    log: bool = False
    knots: list[_Number] = Field([], max_length=10)
    spline: Literal["cubic", "linear"] = "cubic"
    missing: bool | None = None
    """Whether a missing value gets an indicator. By default a number's does, and a flag's does not."""
    interaction: Annotated[list[str], Field(min_length=2, max_length=2)] | None = None

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if self.interaction and self.model_dump(exclude_defaults=True, exclude={"interaction"}):
            raise ValueError("an interaction takes no other key. Give its features entries of their own")
        if not (self.interaction or self.feature):
            raise ValueError('needs feature = "NAME", or interaction = ["NAME", "NAME"]')
        if any(low >= high for low, high in pairwise(self.knots)):
            raise ValueError("knots should rise from first to last")
        if self.spline == "cubic" and 0 < len(self.knots) < 3:
            raise ValueError('a cubic spline needs three knots or more. Add some, or set spline = "linear"')
        if self.min is not None and self.max is not None and self.min >= self.max:
            raise ValueError("min should be below max")
        return self

    @property
    def names(self) -> list[str]:
        """The features, or the columns of categories, that it names."""
        return self.interaction or [str(self.feature)]

    def transformed(self, value: Any, library: ModuleType) -> Any:
        """Return an array of values, capped and perhaps as logarithms. `library` is numpy or torch."""
        capped = value if self.min is None and self.max is None else value.clip(self.min, self.max)
        return library.log(capped) if self.log else capped

    @property
    def formula(self) -> str:
        """`transformed`, written out for a value x."""
        text = "x" if self.min is None else f"max(x, {self.min!r})"
        text = text if self.max is None else f"min({text}, {self.max!r})"
        return f"ln({text})" if self.log else text


@dataclass(frozen=True)
class Term:
    """One column of the regression, in its features' own units."""

    name: str
    kind: Literal["flag", "missing", "linear", "hinge", "cubic", "product"]
    features: tuple[str, ...]
    """The one that it reads. A category's missing indicator reads each level, and a product reads none."""
    options: TermOptions
    knot: int = 0
    factors: tuple[int, ...] = ()
    """A product's two terms, by their places in the list."""

    @property
    def is_indicator(self) -> bool:
        return self.kind in ("flag", "missing")

    def of_number(self, value: Any, library: ModuleType) -> Any:
        """Return the term for an array of a number's values."""
        x = self.options.transformed(value, library)
        if self.kind == "linear":
            return x
        parts = (((x - knot).clip(min=0), weight) for knot, weight in self._pieces)
        return sum(weight * (part * part * part if self.kind == "cubic" else part) for part, weight in parts)

    @property
    def formula(self) -> str:
        """`of_number`, written out for a value x."""
        x = self.options.formula
        if self.kind == "linear":
            return x
        if self.kind == "hinge":
            return f"max({x} - {self._pieces[0][0]!r}, 0)"
        return " + ".join(f"max({x} - {knot!r}, 0)^3 * {weight!r}" for knot, weight in self._pieces)

    @property
    def _pieces(self) -> list[tuple[float, float]]:
        """The knot and the weight of each truncated power. A cubic term is that of Harrell's restricted spline."""
        knots = [math.log(knot) if self.options.log else knot for knot in self.options.knots]
        own = knots[self.knot]
        if self.kind == "hinge":
            return [(own, 1.0)]
        before, last = knots[-2:]
        weights = 1, (own - last) / (last - before), (before - own) / (last - before)
        return [
            (knot, weight / (last - knots[0]) ** 2) for knot, weight in zip((own, before, last), weights, strict=True)
        ]


def categories(features: Mapping[str, Feature]) -> dict[str, list[str]]:
    """Return, by its column, the levels of each category that has a reference level. That one is among them."""
    found: dict[str, list[str]] = {}
    for name, feature in sorted(features.items()):
        if feature.modality == "static" and not feature.range and ("//" in feature.codes[0] or feature.reference):
            found.setdefault(feature.codes[0].partition("//")[0], []).append(name)
    return {column: levels for column, levels in found.items() if any(features[each].reference for each in levels)}


def named_features(features: Mapping[str, Feature], listed: Sequence[str]) -> set[str]:
    """Return the features that a list names. A category's column stands for all of its levels."""
    found = set()
    for name in listed:
        if not (own := [name] if name in features else levels_of(features, name)):
            raise ValueError(f"{name} is no feature of the study. Use its name in [features], or a category's column")
        found.update(own)
    return found


def levels_of(features: Mapping[str, Feature], column: str) -> list[str]:
    """Return the static flags that are levels of a column, whose name may be in either case."""
    flags = ((name, each) for name, each in sorted(features.items()) if each.modality == "static" and not each.range)
    return [name for name, each in flags if each.codes[0].partition("//")[0].lower() == column.lower()]


def terms_of(features: Mapping[str, Feature], entries: Sequence[TermOptions]) -> list[Term]:
    """Return every term but the intercept: the features' own by name, the interactions, and the missing indicators.

    Raises `ValueError` if the entries do not fit the features.
    """
    if twice := [name for name, n in Counter(each.feature for each in entries).items() if name and n > 1]:
        raise ValueError(f"model.terms names {twice[0]} twice. Join its entries")
    given = {each.feature: each for each in entries if each.feature}
    for name in sorted(given.keys() - features.keys()):
        raise ValueError(f"model.terms names {name}, which is no feature of the study. Use its name in [features]")
    options = {name: given.get(name) or TermOptions(feature=name) for name in sorted(features)}
    terms = [term for name in options for term in _own_terms(name, features[name], options[name])]
    terms += [term for each in entries if each.interaction for term in _products(each, terms, features)]
    for name, each in options.items():
        if bool(features[name].range) if each.missing is None else each.missing:
            terms.append(Term(f"{name}_missing", "missing", (name,), each))
    for column, levels in categories(features).items():
        if all(options[level].missing is None for level in levels):
            terms.append(Term(f"{column.lower()}_missing", "missing", tuple(levels), options[levels[0]]))
    if twice := [name for name, n in Counter([INTERCEPT, *(term.name for term in terms)]).items() if n > 1]:
        raise ValueError(f"two terms would be called {twice[0]}. Rename a feature, or remove the repeated entry")
    if not 0 < len(terms) <= MOST_TERMS:
        raise ValueError(
            f"a glm takes from 1 to {MOST_TERMS} terms, and these features give {len(terms):,} with their missing "
            'indicators. Change the features, or use model.name = "logistic"'
        )
    return terms


def _own_terms(name: str, feature: Feature, options: TermOptions) -> Iterator[Term]:
    if feature.modality in EMBEDDED:
        raise ValueError(f'a glm cannot read {feature.modality}. Set model.without = ["{feature.modality}"]')
    if options.summary != "last" and feature.modality not in MEASURED:
        raise ValueError(f"model.terms: {name} is not measured over the window, so it takes no summary")
    if not feature.range:
        if options.knots or options.formula != "x":
            raise ValueError(f"model.terms: {name} is a flag, so it takes no min, max, log or knots")
        if options.missing and feature.modality != "static":
            raise ValueError(f"model.terms: {name} is a code, which is never missing. Remove missing")
        yield from [] if feature.reference else [Term(name, "flag", (name,), options)]
        return
    lowest = feature.range[0] if options.min is None else max(feature.range[0], options.min)
    if options.log and min([lowest, *options.knots, *([] if options.max is None else [options.max])]) <= 0:
        raise ValueError(f"model.terms: the log of {name} needs values and knots above zero. Give it a min")
    yield Term(f"{name}_log" if options.log else name, "linear", (name,), options)
    if options.spline == "linear":
        for at, knot in enumerate(options.knots):
            yield Term(f"{name}_above_{knot:g}", "hinge", (name,), options, at)
    else:
        for at in range(count := len(options.knots) - 2):
            yield Term(f"{name}_cubic" + f"_{at + 1}" * (count > 1), "cubic", (name,), options, at)


def _products(entry: TermOptions, terms: Sequence[Term], features: Mapping[str, Feature]) -> Iterator[Term]:
    """Yield each term of one feature times each of the other. A category's column stands for all of its levels."""
    sides = []
    for name in entry.interaction or ():
        named = [name] if name in features else categories(features).get(name, [])
        sides.append([at for at, term in enumerate(terms) if term.features[0] in named])
        if not sides[-1]:
            raise ValueError(
                f"model.terms: {name} cannot be in an interaction. Name a feature that is no reference level, "
                "or the column of a category"
            )
    for one, other in product(*sides):
        yield Term(f"{terms[one].name}:{terms[other].name}", "product", (), entry, factors=(one, other))
