"""Values that stand in for missing ones: a code such as 999, or a column that a site has filled with zeros."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from clinmm.check.survey import Survey
from clinmm.data.mapping.file import IGNORE, NAME, Rule
from clinmm.data.mapping.findings import Finding, listed, with_rules
from clinmm.data.mapping.mapper import Traffic
from clinmm.data.mapping.mismatch import LEAST_VALUES, is_possible
from clinmm.data.missing_codes import MissingCode, missing_codes
from clinmm.evaluation.words import counted

_LEAST_SHARE = 0.01
_CHANCE = 1e-4
_FAR = 1.5
"""A number's 0 is unusual where it is so many scales from the centre."""
_Summary = Mapping[str, Any]


def missing_code_findings(survey: Survey) -> Iterator[Finding]:
    """A code that the model would take for a value is an error, if there can be no doubt of it."""
    study, seen = survey.router.study, set()
    for traffic in (each for each in survey.traffic if each.numbers and not each.route.refusal):
        route = traffic.route
        if not (name := route.number or _yes_or_no(survey, traffic)) or study.features[name].elapsed:
            continue
        for code in missing_codes(*survey.histogram(route.code)):
            took_this_route = np.isclose(traffic.values, code.value, rtol=0.006).any()
            if took_this_route and (name, route.code, code.value) not in seen:
                seen.add((name, route.code, code.value))
                yield from _missing_code(survey, traffic, name, code)


def _yes_or_no(survey: Survey, traffic: Traffic) -> str | None:
    """The flag that takes a column of mostly 0 and 1, if there is one."""
    features = survey.router.study.features
    flags = (name for name in traffic.route.features if not (features[name].any_value or features[name].reference))
    return next(flags, None) if traffic.counts[np.isin(traffic.values, [0, 1])].sum() > traffic.numbers / 2 else None


def _missing_code(survey: Survey, traffic: Traffic, name: str, code: MissingCode) -> Iterator[Finding]:
    route, feature = traffic.route, survey.router.study.features[name]
    events = counted(code.count, "event")
    text = f"{name}: {route.code} is {code.value:g} in {events}, which looks like a code for no value."
    if is_possible(feature, route.convert(code.value)):
        rule = Rule(to=[IGNORE], if_at_least=code.value, if_below=code.value + max(0.005, 1e-6 * abs(code.value)))
        remedy = f"Unless it is real, leave it out with this line in {NAME}, in place of any that the code has:"
        line = with_rules(survey, route.code, rule)
        yield Finding("missing values", f"{text} The study takes it for real.", remedy, line, code.is_certain, name)
    elif code.count >= max(3, _LEAST_SHARE * traffic.numbers):
        text += " It is outside the range, and counts as missing."
        yield Finding("missing values", text, "If it is real, widen the range in the study.", feature=name)


def zero_findings(survey: Survey, summary: _Summary) -> Iterator[Finding]:
    """Numbers that are all 0 where the study expects otherwise. This needs no other site."""
    for name, found in summary["features"].items():
        feature = survey.router.study.features[name]
        is_all_zero = feature.range and not feature.elapsed and found["zeros"] == found["numbers"] >= LEAST_VALUES
        if is_all_zero and (feature.log or abs(feature.scaled(0)) > _FAR):
            yield _all_zero(name, found, f"the study expects about {feature.centre:g}")


def zeros_between(name: str, features: Mapping[str, _Summary]) -> Iterator[tuple[str, Finding]]:
    """Each site whose values of a feature are all 0, where chance at the other sites' rate would not explain it."""
    others = [each for each in features.values() if each["zeros"] < each["numbers"]]
    if not others:
        return
    share = sum(each["zeros"] for each in others) / sum(each["numbers"] for each in others)
    for site, own in features.items():
        if own["zeros"] == own["numbers"] >= 5 and own["zeros"] * math.log(share or _CHANCE) < math.log(_CHANCE):
            yield site, _all_zero(name, own, f"at the other sites {share:.0%} are")


def _all_zero(name: str, found: _Summary, contrast: str) -> Finding:
    text = f"{name}: all {found['zeros']:,} values of {listed(found['codes'])} are 0 here, and {contrast}."
    remedy = f'If the site does not record it, map it to "{IGNORE}" in {NAME}, so that it counts as missing.'
    return Finding("all zero", text, remedy, feature=name)
