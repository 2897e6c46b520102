"""What is wrong with a site's units and its mapping, each with the line of mapping.toml that would put it right."""

import difflib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from clinmm.data.codes import is_standard
from clinmm.data.mapping.concepts import concepts, name_key
from clinmm.data.mapping.file import IGNORE, NAME, Rule, entry_line
from clinmm.data.mapping.mapper import Mapper, RouteUsage
from clinmm.data.mapping.mismatch import Mismatch, find_mismatches
from clinmm.data.mapping.routes import ICD_TARGETS, Route, written_unit
from clinmm.data.mapping.suggest import likely_unit
from clinmm.data.mapping.units import Conversion, find_conversion, is_unit
from clinmm.study.schema import Study
from clinmm.study.words import listed

MOST_REFUSED = 0.01
"""Up to this share of a code's values may be left out for their unit without stopping a study."""
MOST_ABSENT = 0.5
MOST_WRONG = 0.5
"""A fault in a larger share of a feature's values stops a study."""
_MOST_RESPELLED = 200


@dataclass(frozen=True)
class Finding:
    """A problem in a site's data, with its remedy. An error stops a study at the site, and a warning does not."""

    topic: str
    text: str
    remedy: str
    line: str | None = None
    is_error: bool = False
    feature: str | None = None

    def __str__(self) -> str:
        return " ".join(filter(None, (self.text, self.remedy, self.line)))


def mapping_findings(mapper: Mapper) -> list[Finding]:
    """The problems with the units and the mapping of the events that the mapper has seen."""
    by_code = defaultdict(list)
    for usage in mapper.usage:
        if usage.route.number and usage.numbers:
            by_code[usage.route.code, usage.route.number].append(usage)
    found = [
        replace(finding, text=f"{name}: {finding.text}", feature=name)
        for (_, name), group in by_code.items()
        for test in (_refused_units, _values_without_unit, _mismatches)
        for finding in test(mapper, name, group)
    ]
    return [*found, *_mixed_units(mapper), *_zeros_as_presence(mapper), *_unknown_targets(mapper), *_absent(mapper)]


def with_rules(mapper: Mapper, code: str, *rules: Rule) -> str:
    """The code's line with these rules ahead of those that it has, since TOML allows a key only once."""
    return entry_line(code, *rules, *mapper.router.mapping.entries.get(code, ()))


def values_of(mapper: Mapper, name: str) -> int:
    """How many values a feature gets, from all of its codes."""
    return sum(each.numbers for each in mapper.usage if each.route.number == name and not each.route.refusal)


def _how_to_edit(mapper: Mapper, code: str) -> str:
    return f"replace its line in {NAME} with:" if code in mapper.router.mapping.entries else f"add to {NAME}:"


def _label(mapper: Mapper, code: str) -> str:
    return f"{code} ({name})" if (name := mapper.name_of(code)) else code


def _refused_units(mapper: Mapper, name: str, group: list[RouteUsage]) -> Iterator[Finding]:
    if not (refused := [each for each in group if each.route.refusal]):
        return
    code, feature = refused[0].route.code, mapper.router.study.features[name]
    count, total = (sum(each.numbers for each in part) for part in (refused, group))
    reasons = "; ".join(dict.fromkeys(str(each.route.refusal) for each in refused))
    units = [f"{each.route.unit!r}" for each in refused if each.route.unit]
    text = (
        f"{count:,} of {total:,} values of {_label(mapper, code)}"
        f"{' in ' + ', '.join(dict.fromkeys(units)) if units else ''} are left out: {reasons}."
    )
    is_error = count > MOST_REFUSED * total
    if any(each.route.stated for each in refused):
        remedy = (
            f"Correct the unit in {NAME}. To convert it yourself, give factor = NUMBER and unit = {feature.unit!r}."
        )
        yield Finding("unit refused", text, remedy, None, is_error)
        return
    rules = []
    for each in refused:
        unit = likely_unit(each, name, feature)
        if not each.route.unit:
            rules.append(Rule(default_unit=unit))
        else:
            is_known = is_unit(each.route.unit) or not unit
            rules.append(Rule(if_unit=each.route.unit, **{"to": IGNORE} if is_known else {"unit": unit}))
    remedy = f'Find out their unit. Then state it with unit, or leave them out with to = "{IGNORE}". For example, '
    yield Finding("unit refused", text, remedy + _how_to_edit(mapper, code), with_rules(mapper, code, *rules), is_error)


def _values_without_unit(mapper: Mapper, name: str, group: list[RouteUsage]) -> Iterator[Finding]:
    """Yield an error if some of a code's values have no unit, and others are in another unit than the study's."""
    code, wanted = group[0].route.code, mapper.router.study.features[name].unit
    taken = [each for each in group if not each.route.refusal]
    bare = sum(each.numbers for each in taken if not each.route.unit)
    other = next((each.route.unit for each in taken if each.route.convert != Conversion()), None)
    if bare and other and wanted:
        text = f"{bare:,} values of {_label(mapper, code)} have no unit, and others are in {other}, not {wanted}."
        line = with_rules(mapper, code, Rule(default_unit=other))
        yield Finding("no unit", text, f"State their unit. If it is {other}, {_how_to_edit(mapper, code)}", line, True)


def _mixed_units(mapper: Mapper) -> Iterator[Finding]:
    units: dict[str, dict[str, None]] = defaultdict(dict)
    for route in (each.route for each in mapper.usage if each.numbers):
        if route.number and route.unit and not mapper.router.study.features[route.number].unit:
            units[route.number][route.unit] = None
    for name, (first, *rest) in units.items():
        if other := next((unit for unit in rest if find_conversion(unit, first) != Conversion()), None):
            text = f"{name}: its values come in both {first} and {other}, and the study gives it no unit."
            yield Finding("mixed units", text, f"Give features.{name} a unit in the study.", None, True, name)


def _mismatches(mapper: Mapper, name: str, group: list[RouteUsage]) -> Iterator[Finding]:
    feature = mapper.router.study.features[name]
    for usage in group:
        if not (parts := find_mismatches(usage, name, feature)):
            continue
        route = usage.route
        read_as = f"is read in {route.unit}" if route.unit else "has no unit"
        typical = f"{feature.centre:g} {feature.unit or ''}".strip()
        opening = f"{_label(mapper, route.code)} {read_as}, and the study expects about {typical}."
        text = " ".join([opening, *(_describe(part, usage.numbers) for part in parts)])
        remedy = "Ask where they come from. Then give their true unit, or leave them out. For example, "
        line = with_rules(mapper, route.code, *_rules_for(parts, usage))
        is_guess = bool(feature.unit and not route.unit and any(part.unit or part.is_whole for part in parts))
        is_most = sum(part.count for part in parts if part.unit) > MOST_WRONG * values_of(mapper, name)
        if is_most and not (is_guess or route.stated):
            remedy = f"If they are right, confirm it with unit = {route.unit!r}. Or give their true unit. For example, "
        is_error = is_guess or (is_most and not route.stated)
        yield Finding("likely unit mismatch", text, remedy + _how_to_edit(mapper, route.code), line, is_error)


def _describe(part: Mismatch, total: int) -> str:
    cause = f"they may be in {part.unit}, or" if part.unit else "they may be in another unit, or"
    if part.is_whole:
        return f"Its {part.count:,} values lie around {part.median:g}: {cause} be another test."
    return (
        f"{part.count:,} values ({part.count / total:.0%}) lie apart, around {part.median:g}: {cause} be another test."
    )


def _rules_for(parts: list[Mismatch], usage: RouteUsage) -> list[Rule]:
    """The rules to suggest. An outlying group may as well be another test, so its rule leaves it out."""
    written, first = written_unit(usage.route.code, usage.route.recorded), parts[0]
    if first.is_whole and first.unit:
        return [Rule(if_unit=written, unit=first.unit) if written else Rule(default_unit=first.unit)]
    if first.is_whole:
        return [Rule(to=[IGNORE], if_unit=written or "none")]
    below, above = ([part.edge for part in parts if part.side == side] for side in (-1, 1))
    rules = [Rule(to=[IGNORE], if_unit=written or "none", if_below=max(below))] if below else []
    return rules + ([Rule(to=[IGNORE], if_unit=written or "none", if_at_least=min(above))] if above else [])


def counts_a_zero(study: Study, route: Route) -> bool:
    """Whether the mapping sends these events to something that counts whenever it occurs, whatever its value."""
    flags = [study.features[name].any_value for name in route.features]
    return route.by == "mapping" and not route.number and (route.in_task or (bool(flags) and all(flags)))


def _zeros_as_presence(mapper: Mapper) -> Iterator[Finding]:
    for usage in mapper.usage:
        route, zeros = usage.route, usage.counts[usage.values == 0].sum()
        if zeros and counts_a_zero(mapper.router.study, route) and set(usage.values) <= {0, 1}:
            text = (
                f"{route.code} is mapped to {route.to}, which counts whenever it occurs, but {zeros:,} of them are 0."
            )
            line = with_rules(mapper, route.code, Rule(to=[IGNORE], if_below=1))
            yield Finding("mapping", text, f"If 0 means no, {_how_to_edit(mapper, route.code)}", line, True)


def _unknown_targets(mapper: Mapper) -> Iterator[Finding]:
    """Yield a warning for targets that this study does not read. They may be right for another study."""
    router = mapper.router
    known = [*router.study.features, *router.study.codes, IGNORE]
    targets = {to: code for code, rules in router.mapping.entries.items() for rule in rules for to in rule.to or ()}
    unknown = [
        target
        for target in targets
        if target.casefold() not in (IGNORE, *ICD_TARGETS)
        and not (router.reads(router.code_for(target)) or is_standard(target))
        and not (name_key(target) in concepts() or target in concepts())
    ]
    others = []
    for number, target in enumerate(unknown):
        spellings = (name_key(target), target) if number < _MOST_RESPELLED else ()
        if close := [name for text in spellings for name in difflib.get_close_matches(text, known, 1, 0.75)]:
            text = f"{NAME} takes {targets[target]} to {target!r}, which this study does not read."
            yield Finding("mapping", text, f"Did you mean {close[0]}?")
        else:
            others.append(target)
    if others:
        text = f"{NAME} takes codes to {listed(others)}, which this study does not read."
        yield Finding("mapping", text, "Correct them, unless they are for another study.")


def _absent(mapper: Mapper) -> Iterator[Finding]:
    features = mapper.router.study.features
    absent = set(features).difference(*(each.route.features for each in mapper.usage))
    unmapped = mapper.unmapped()
    measured = sum(any(each.numbers for each in group) for group in unmapped.values())
    if len(absent) > MOST_ABSENT * len(features) and measured > len(features) - len(absent):
        text = (
            f"{len(absent):,} of the study's {len(features):,} features are not found, "
            f"and {len(unmapped):,} of the site's codes are unmapped."
        )
        remedy = f"If the site has them under its own codes, map those in {NAME}. A check with --unmapped lists them."
        yield Finding("coverage", text, remedy)
