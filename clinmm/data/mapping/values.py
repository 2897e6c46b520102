"""Values that a study would misread: codes such as 999, impossible ones, numbered levels, and those with no time."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from clinmm.data.codes import Patterns
from clinmm.data.mapping.file import IGNORE, NAME, Rule
from clinmm.data.mapping.findings import MOST_WRONG, Finding, values_of, with_rules
from clinmm.data.mapping.mapper import Mapper, RouteUsage
from clinmm.data.mapping.mismatch import LEAST_VALUES, is_possible
from clinmm.data.mapping.routes import Route
from clinmm.data.missing_codes import SUSPECTS, MissingCode, missing_codes
from clinmm.study.features import Feature
from clinmm.study.schema import Study
from clinmm.study.words import counted, listed

MOST_IMPLAUSIBLE = 0.05
_LEAST_SHARE = 0.01


def value_findings(mapper: Mapper, known: Collection[Finding]) -> list[Finding]:
    """The problems with the values that the mapper has seen, apart from those that `known` findings explain."""
    found = [*_missing_codes(mapper), *_untimed(mapper), *_numbered_levels(mapper)]
    explained = {each.feature for each in (*known, *found)}
    refused = {each.feature for each in (*known, *found) if each.is_error}
    return found + [
        each for each in _implausible(mapper) if each.feature not in (refused if each.is_error else explained)
    ]


def _missing_codes(mapper: Mapper) -> Iterator[Finding]:
    """Yield the likely codes for a missing value. One that is certain and within the range is an error."""
    study, seen = mapper.router.study, set()
    for usage in (each for each in mapper.usage if each.numbers and not each.route.refusal):
        route = usage.route
        if not (name := route.number or _yes_or_no(mapper, usage)) or study.features[name].elapsed:
            continue
        for code in missing_codes(*_histogram(mapper, route.code)):
            took_this_route = np.isclose(usage.values, code.value, rtol=0.006).any()
            is_decided = isinstance(route.band, tuple) and route.band[0] == code.value
            if took_this_route and not is_decided and (name, route.code, code.value) not in seen:
                seen.add((name, route.code, code.value))
                yield from _missing_code(mapper, usage, name, code)


def _yes_or_no(mapper: Mapper, usage: RouteUsage) -> str | None:
    """The flag that takes a column of mostly 0 and 1, if there is one."""
    features = mapper.router.study.features
    flags = (name for name in usage.route.features if not (features[name].any_value or features[name].reference))
    return next(flags, None) if usage.counts[np.isin(usage.values, [0, 1])].sum() > usage.numbers / 2 else None


def _missing_code(mapper: Mapper, usage: RouteUsage, name: str, code: MissingCode) -> Iterator[Finding]:
    route, feature = usage.route, mapper.router.study.features[name]
    events = counted(code.count, "event")
    text = f"{name}: {route.code} is {code.value:g} in {events}, which looks like a code for no value."
    if is_possible(feature, route.convert(code.value)):
        rule = Rule(to=[IGNORE], if_at_least=code.value, if_below=code.value + max(0.005, 1e-6 * abs(code.value)))
        remedy = (
            f'Leave it out with this line in {NAME}, in place of any that the code has. If it is real, write "{name}" '
            f'there for "{IGNORE}":'
        )
        line = with_rules(mapper, route.code, rule)
        yield Finding("missing values", f"{text} The study takes it for real.", remedy, line, code.is_certain, name)
    elif code.count >= max(3, _LEAST_SHARE * usage.numbers):
        text += " It is outside the range, and counts as missing."
        yield Finding("missing values", text, "If it is real, widen the range in the study.", feature=name)


def _histogram(mapper: Mapper, code: str) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """A code's values as recorded, in order, and their counts. An event that takes several routes counts once."""
    parts = {
        (each.route.recorded, each.route.band): each
        for each in mapper.usage
        if each.route.code == code and len(each.values)
    }.values()
    values, places = np.unique(np.concatenate([each.values for each in parts]), return_inverse=True)
    return values, np.bincount(places, np.concatenate([each.counts for each in parts])).astype(np.int64)


def _implausible(mapper: Mapper) -> Iterator[Finding]:
    """Yield the features with many values outside their range. Losing most real values is an error."""
    for usage in mapper.usage:
        route = usage.route
        if not route.number or route.refusal:
            continue
        feature = mapper.router.study.features[route.number]
        outside = ~is_possible(feature, route.convert(usage.values))
        count = usage.counts[outside].sum()
        if feature.range and not feature.elapsed and count >= max(LEAST_VALUES, MOST_IMPLAUSIBLE * usage.numbers):
            commonest = usage.values[outside][usage.counts[outside].argmax()]
            text = (
                f"{route.number}: {count:,} values of {route.code} ({count / usage.numbers:.0%}) are outside "
                f"{feature.range[0]:g} to {feature.range[1]:g}, and count as missing. The commonest is {commonest:g}."
            )
            blanks = usage.counts[outside & np.isin(usage.values.astype(np.float32), [0, *SUSPECTS])].sum()
            is_error = count - blanks >= LEAST_VALUES and (
                count - blanks > MOST_WRONG * (values_of(mapper, route.number) - blanks)
            )
            remedy = (
                f'Give their true unit in {NAME}, or map the code to "{IGNORE}" if it is another test.'
                if is_error
                else "Nothing is needed if they stand for no reading."
            )
            remedy += " If they are real, widen the range in the study."
            yield Finding("implausible values", text, remedy, None, bool(is_error), route.number)


def needs_a_time(study: Study, route: Route) -> bool:
    """Whether the study would misread one of these events if it had no time."""
    return _is_diagnosis(study, route) or any(_is_timed(study.features[name]) for name in route.features)


def _is_diagnosis(study: Study, route: Route) -> bool:
    modalities = {study.features[name].modality for name in route.features}
    is_visit_code = study.task.visit_history and route.in_task
    is_linked = study.knowledge and Patterns((code, code) for code in study.knowledge.codes).find(route.to or "")
    return bool("codes" in modalities or is_visit_code or is_linked) and "static" not in modalities


def _is_timed(feature: Feature) -> bool:
    return feature.modality not in ("static", "codes") or feature.elapsed


def _untimed(mapper: Mapper) -> Iterator[Finding]:
    """Yield the events with no time. Every prediction would see such a diagnosis, and none such a measurement."""
    study, events, untimed = mapper.router.study, Counter[str](), defaultdict[str, Counter[str]](Counter)
    always = Counter[str]()
    for each in mapper.usage:
        route = each.route
        if each.untimed and _is_diagnosis(study, route):
            always[route.code] += each.untimed
        for name in route.features:
            events[name] += each.events
            if each.untimed and _is_timed(study.features[name]):
                untimed[name][route.code] += each.untimed
    remedy = f'Import them with their times, or map them to "{IGNORE}" in {NAME}. '
    remedy += 'If they are true at all times, give the feature modality = "static".'
    if always:
        text = (
            f"{counted(always.total(), 'event')} of {listed(always)} {'has' if always.total() == 1 else 'have'} no "
            "time. Every prediction would see them, though they may have been recorded after it."
        )
        yield Finding("no time", text, remedy, is_error=True)
    for name, codes in untimed.items():
        text = f"{name}: {codes.total():,} of its {events[name]:,} events have no time, so they are not used."
        yield Finding("no time", text, remedy, None, codes.total() > MOST_WRONG * events[name], name)


def numbered_columns(study: Study) -> set[str]:
    """The columns that the study reads as categories, some of which look like numbers."""
    levels = (code.rpartition("//") for each in study.features.values() for code in each.codes)
    return {column for column, _, level in levels if column and level.replace(".", "", 1).isdigit()}


def _numbered_levels(mapper: Mapper) -> Iterator[Finding]:
    """Yield the categories that were imported as numbers, as when a table has only `3` and `4` of `1/2, 3, 4`."""
    columns = numbered_columns(mapper.router.study)
    read = {each.route.code.rpartition("//")[0] or each.route.code for each in mapper.usage if each.route.features}
    for column, group in mapper.unmapped().items() if columns else ():
        if column in columns - read and any(each.numbers for each in group):
            text = f"The column {column} was imported as numbers, but the study reads it as categories."
            remedy = "Import the table again with --recipe and a site of the first import, or with: "
            yield Finding("categories", text, remedy + f"--category {shlex.quote(column)}", is_error=True)
