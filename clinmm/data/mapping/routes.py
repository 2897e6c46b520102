"""Where the events of one code and unit go in a study.

A route follows from the event's own code, unit and value, the study, the site's list of codes and its mapping. It
never follows from other events, so one patient's rows cannot change another's inputs.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import polars as pl

from clinmm.data.codes import VISIT, Patterns, canonical, diagnoses, is_standard
from clinmm.data.mapping.concepts import concept_of, concepts, name_key
from clinmm.data.mapping.file import MappingFile, Rule
from clinmm.data.mapping.units import Conversion, UnitError, conversion, is_unit, is_unitless, spelling
from clinmm.study.features import HOURS_IN
from clinmm.study.schema import Study

ICD_TARGETS = {"icd": None, "icd9cm": "9", "icd10cm": "10"}
"""Targets that read the last part of a code as a diagnosis, and the revision that each means."""
DIAGNOSES = ("ICD9CM/", "ICD10CM/")


@dataclass(frozen=True)
class Route:
    """What happens to the events of one code and unit: their new code, who reads them, and their conversion."""

    code: str
    recorded: str | None
    """The unit column."""
    band: tuple[float, float] | Literal["any", "no value"] = "any"
    """The values that take this route: from the first number, and below the second."""
    to: str | None = None
    """The code that the study sees. None for events that the mapping ignores."""
    by: Literal["code", "parent", "mapping"] = "code"
    features: tuple[str, ...] = ()
    in_task: bool = False
    number: str | None = None
    """The feature that takes the value."""
    unit: str | None = None
    """What the value is taken to be in. None if nothing says."""
    stated: bool = False
    """Whether that unit comes from the mapping."""
    convert: Conversion = Conversion()  # noqa: RUF009
    refusal: str | None = None
    is_age: bool = False
    """Whether the value, once converted, is the hours since the event that the study wants."""

    @property
    def is_read(self) -> bool:
        """Whether a feature or the task reads these events."""
        return bool(self.features or self.in_task)


class Router:
    """Works out the routes of a site's codes for one study."""

    def __init__(self, study: Study, mapping: MappingFile, codes: pl.DataFrame) -> None:
        """`codes` is the site's list of them, with their `parent_codes`."""
        self.study, self.mapping = study, mapping
        self.features = Patterns((code, name) for name, feature in study.features.items() for code in feature.codes)
        self.task = Patterns((code, code) for code in study.codes)
        hidden = [code for codes in study.task.hidden_codes.values() for code in codes]
        self._hidden = Patterns((code, code) for code in hidden)
        bounds = (*study.task.index_codes, study.task.discharge, "MEDS_DEATH")
        self._labelling = Patterns((code, code) for code in (*hidden, *bounds))
        self._entries = Patterns((code, code) for code in mapping.entries)
        written = [
            *mapping.entries,
            *(code for one in study.features.values() for code in one.codes),
            *study.codes,
        ]
        self._in_any_case = Patterns((code.lower(), code.removesuffix("*")) for code in written)
        self._names = {name_key(name): name for name in study.features} | {name: name for name in study.features}
        self._parents = self._useful_parents(codes)

    def _useful_parents(self, codes: pl.DataFrame) -> dict[str, list[str]]:
        """Each code's parent codes that matter to the study. A concept of OMOP may have hundreds of others."""
        parents = pl.col("parent_codes")
        pairs = codes.lazy().select("code", parents).explode("parent_codes").drop_nulls()
        spelled = {code: canonical(code) for code in pairs.select(parents.unique()).collect().to_series()}
        useful = [
            code
            for code, standard in spelled.items()
            if self.reads(standard) or self._labelling.find(standard) or standard.startswith(DIAGNOSES)
        ]
        pairs = pairs.filter(parents.is_in(useful))
        return dict(pairs.group_by("code").agg(parents.unique().sort()).collect().iter_rows())

    def entries(self, code: str) -> list[str]:
        """The mapping's keys that match a code, the most exact first."""
        code = self._respelled(code)
        return list(dict.fromkeys([*self._entries.find(code), *self._entries.find(canonical(code))]))

    def _respelled(self, code: str) -> str:
        """The code in the letter case of the mapping or the study, unless one of them has this very spelling.

        An import spells a code as most rows do, and one patient must not change what the others' codes mean.
        """
        found = self._in_any_case.find(code.lower())
        exact = (pattern for pattern in found if len(pattern) == len(found[0]) and code.startswith(pattern))
        return code if not found or next(exact, None) is not None else found[0] + code[len(found[0]) :]

    def code_for(self, target: str) -> str:
        """The code that a mapping's `to` stands for: itself, or the first code of the feature that it names."""
        if target not in self.study.features and self.reads(target):
            return canonical(target)
        if name := self._names.get(target) or self._names.get(name_key(target)):
            return canonical(self.study.features[name].codes[0]).removesuffix("*")
        if concept := concepts().get(name_key(target)):
            return next(filter(self.reads, concept.codes), concept.codes[0])
        return canonical(target)

    def reads(self, code: str) -> bool:
        """Whether a feature or the task reads this code."""
        return bool(self.features.find(code) or self.task.find(code))

    def routes(self, code: str, recorded: str | None) -> list[Route]:
        """The routes of the events that have this code and this recorded unit."""
        found = [replace(route, code=code) for route in self._routes(self._respelled(code), recorded)]
        if code == VISIT and not any(str(route.to).upper() == VISIT for route in found):
            found.append(Route(code, recorded, to=VISIT))  # A table's row replaces the cells of the one before.
        return found

    def _routes(self, code: str, recorded: str | None) -> list[Route]:
        rules = [
            rule
            for key in self.entries(code)
            for rule in self.mapping.entries[key]
            if rule.if_unit is None or spelling(rule.if_unit) == spelling(written_unit(code, recorded))
        ]
        start = Route(code, recorded)
        if not (bounds := sorted({bound for rule in rules for bound in rule.bounds})):
            return self._apply_rules(start, rules)
        routes = self._apply_rules(replace(start, band="no value"), [rule for rule in rules if rule.covers(None)])
        for band in pairwise([-math.inf, *bounds, math.inf]):
            routes += self._apply_rules(replace(start, band=band), [rule for rule in rules if rule.covers(band[0])])
        return routes

    def _apply_rules(self, start: Route, rules: list[Rule]) -> list[Route]:
        """The routes under these rules. The first with a `to` gives the target, and the first with a unit the unit."""
        written = written_unit(start.code, start.recorded) if any(rule.default_unit for rule in rules) else None
        where = next((rule for rule in rules if rule.to), None)
        stated = next((rule for rule in rules if rule.unit or (rule.default_unit and not written)), None)
        if where and where.ignores:
            return [replace(start, by="mapping")]
        own = [self._to(start, code, "code") for code in dict.fromkeys((canonical(start.code), start.code))]
        own += [self._to(start, canonical(code), "parent") for code in self._parents.get(start.code, ())]
        candidates = self._redirected(start, own, where) if where else own
        if any(self._hidden.find(route.to or "") for route in candidates):
            # What means a phenotype must not reach the model under another code. It may still begin or end a stay.
            candidates = [route for route in candidates if self._labelling.find(route.to or "")]
        chosen: list[Route] = []
        served: set[str] = set()
        for route in candidates:
            if readers := {*route.features, *(f"task {code}" for code in self.task.find(route.to or ""))} - served:
                chosen.append(route)
                served |= readers
        # Diagnoses that no feature reads still link to concepts.
        diagnosed = {route.to: route for route in candidates if str(route.to).startswith(DIAGNOSES)}
        taken = {canonical(route.to or "") for route in chosen}
        chosen += [route for code, route in diagnosed.items() if code == canonical(str(code)) and code not in taken]
        if len(rivals := sorted({route.number for route in chosen if route.by == "parent" and route.number})) > 1:
            refusal = f"its standard codes name both {rivals[0]} and {rivals[1]}"
            return [replace(route, refusal=refusal) if route.number else route for route in chosen]
        named = {route.number for route in own}
        return [self._converted(route, stated, route.number in named) for route in chosen] or candidates[:1]

    def _redirected(self, start: Route, own: list[Route], rule: Rule) -> list[Route]:
        names = [name for name in rule.to or () if name.casefold() not in ICD_TARGETS]
        revisions = [ICD_TARGETS[name.casefold()] for name in rule.to or () if name not in names]
        codes = [*map(self.code_for, names), *(d for r in revisions for d in diagnoses(start.code.split("/")[-1], r))]
        mapped = [self._to(start, code, "mapping") for code in codes]
        # An entry written for another study must not hide a local code that this one asks for by name.
        for_another = not (any(route.is_read for route in mapped) or rule.bounds or rule.if_unit is not None)
        return mapped + [
            route
            for route in own
            if not names
            or not route.features
            or (for_another and route.by == "code" and not is_standard(canonical(start.code)))
        ]

    def _to(self, start: Route, code: str, by: Literal["code", "parent", "mapping"]) -> Route:
        names = tuple(dict.fromkeys(self.features.find(code)))
        numbers = sorted((name for name in names if self.study.features[name].range), key=self._has_no_unit)
        number = numbers[0] if numbers else None
        return replace(start, to=code, by=by, features=names, in_task=bool(self.task.find(code)), number=number)

    def _has_no_unit(self, name: str) -> bool:
        return not self.study.features[name].unit

    def _converted(self, route: Route, stated: Rule | None, is_named: bool) -> Route:
        """The route with its conversion. Where the study lists the code (`is_named`), no unit means the feature's."""
        if not (name := route.number):
            return route
        feature, factor = self.study.features[name], (stated and stated.factor) or 1.0
        unit = (stated.unit or stated.default_unit) if stated else written_unit(route.code, route.recorded)
        route = replace(route, unit=unit, stated=bool(stated), convert=Conversion(factor))
        if not feature.unit or (feature.elapsed and is_named):
            return route
        sharing = [self.study.features[other] for other in route.features]
        if len({spelling(other.unit) for other in sharing if other.range and other.unit}) > 1:
            return replace(route, refusal=f"the study reads {route.to} in two different units")
        route = replace(route, is_age=feature.elapsed)
        if not unit:
            return route if is_named or is_unitless(feature.unit) else replace(route, refusal="no unit is recorded")
        try:
            found = conversion(unit, feature.unit, concept_of(name, feature))
        except UnitError as error:
            return replace(route, refusal=str(error))
        hours = HOURS_IN[feature.unit] if feature.elapsed else 1.0
        return replace(route, convert=Conversion(factor * found.factor * hours, found.offset))


def written_unit(code: str, recorded: str | None) -> str | None:
    """The unit column, or else the unit that ends a code such as `LAB//50912//mg/dL`, as MEDS tools write it."""
    if spelling(recorded):
        return recorded
    _, nested, last = code.rpartition("//")
    return last if nested and not last.isdigit() and is_unit(last, rare=False) else None
