"""Columns that a site has filled with zeros, in place of the values that it lacks."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from clinmm.check.survey import Survey
from clinmm.data.mapping.file import IGNORE, NAME
from clinmm.data.mapping.findings import Finding
from clinmm.data.mapping.mismatch import LEAST_VALUES
from clinmm.study.words import listed

_CHANCE = 1e-4
_FAR = 1.5
"""A number's 0 is unusual where it is so many scales from the centre."""
_Summary = Mapping[str, Any]


def zero_findings(survey: Survey, summary: _Summary) -> Iterator[Finding]:
    """Yield the numbers that are all 0 where the study expects otherwise. This needs no other site."""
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
