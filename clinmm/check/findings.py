"""What looks wrong in a site's data, beyond its units, and between sites."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any

import polars as pl

from clinmm.check.stand_ins import missing_code_findings, zero_findings, zeros_between
from clinmm.check.survey import Survey
from clinmm.data.codes import canonical
from clinmm.data.mapping.file import NAME, PENDING, MappingFile, quoted
from clinmm.data.mapping.findings import Finding, listed
from clinmm.data.mapping.mismatch import LEAST_VALUES, is_possible
from clinmm.data.mapping.routes import task_codes
from clinmm.data.mapping.suggest import Suggestion
from clinmm.study.features import MEASURED

MOST_IMPLAUSIBLE = 0.05
MOST_UNKNOWN = 0.2
MOST_LATE = 0.1
LEAST_SNOMED_CODES = 20
MOST_REPEATED = 0.05
LEAST_OUTCOMES = 10
_ICD = ("ICD9CM/", "ICD10CM/")
_Summary = Mapping[str, Any]


def site_findings(
    survey: Survey, summary: _Summary, suggested: list[Suggestion], known: list[Finding]
) -> list[Finding]:
    """`known` are the findings about units, which explain some implausible values."""
    stand_ins = [*missing_code_findings(survey), *zero_findings(survey, summary)]
    explained = {finding.feature for finding in (*known, *stand_ins) if finding.feature}
    return [
        *_task_events(survey, summary),
        *_outcomes(survey, summary["flow"]),
        *_classes(survey, summary["flow"]),
        *_phenotypes(survey, summary["flow"]),
        *_suggestions(survey.router.mapping, suggested),
        *_unused_entries(survey),
        *_coverage(survey, summary, explained),
        *stand_ins,
        *_implausible(survey, explained),
        *_revisions(survey),
        *_outside_vocabulary(survey),
        *_snomed_only(survey, summary),
        *_duplicates(survey, summary),
    ]


def _task_events(survey: Survey, summary: _Summary) -> Iterator[Finding]:
    router, task = survey.router, survey.router.study.task
    found = {code for each in survey.traffic if each.route.to for code in router.task.find(each.route.to)}
    codes = list(dict.fromkeys(each.route.code for each in survey.traffic if not each.numbers))
    for code in task_codes(router.study):
        if code not in found and code in task.model_dump().values() and summary["events"]:
            close = difflib.get_close_matches(code, codes, 3)
            remedy = f"Map the site's code for it in {NAME}{f' (the nearest: {listed(close)})' if close else ''}:"
            text = f"No event has the code {code}, which the task needs."
            line = f'"LOCAL CODE" = {quoted(code.removesuffix("*"))}'
            yield Finding("task", text, remedy, line, is_error=code == task.index)


def _outcomes(survey: Survey, flow: _Summary) -> Iterator[Finding]:
    task = survey.router.study.task
    if flow["outcomes"] and 0 < (fewer := min(flow["outcomes"], flow["stays"] - flow["outcomes"])) < LEAST_OUTCOMES:
        text = f"Only {fewer} stays {'have' if fewer == flow['outcomes'] else 'lack'} the outcome."
        yield Finding("outcome", text, "Expect very wide intervals here. Add patients, or join small sites.")
    if task.labels and task.kind == "binary" and flow["unlabelled"] > MOST_UNKNOWN * flow["stays_found"]:
        text = f"{flow['unlabelled']:,} of {flow['stays_found']:,} stays have no label, which may bias the rest."
        yield Finding("outcome", text, f"Check why {task.labels} is blank. If a blank means no, fill it in.")
    lost = sum(count for why, count in flow["excluded"].items() if task.trajectory and task.trajectory.feature in why)
    if task.trajectory and lost > MOST_UNKNOWN * flow["stays_found"]:
        name = task.trajectory.feature
        text = f"{lost:,} of {flow['stays_found']:,} stays lack {name} before or after the prediction."
        yield Finding("outcome", text, "That may bias the rest. Check its codes, task.observe and task.horizon.")
    if survey.late_outcomes > max(1, MOST_LATE * (flow["outcomes"] or 0)):
        text = f"{survey.late_outcomes:,} stays have {task.outcome} just after {task.discharge}, and so lack it."
        remedy = f"If it happened in the stay but is dated up to a day late, map an event with its true time in {NAME}."
        yield Finding("outcome", text, remedy)


def _classes(survey: Survey, flow: _Summary) -> Iterator[Finding]:
    if survey.unnamed:
        commonest = sorted(survey.unnamed, key=lambda text: (-survey.unnamed[text], text))
        text = f"{survey.unnamed.total():,} events are none of the task's classes or actions: {listed(commonest)}."
        yield Finding("outcome", text, f"If they are other names for them, map each to CODE//NAME in {NAME}.")
    elif (lost := flow["excluded"].get("have none of the study's classes", 0)) > MOST_UNKNOWN * flow["stays_found"]:
        text = f"{lost:,} of {flow['stays_found']:,} stays have none of the classes, which may bias the rest."
        yield Finding("outcome", text, "Check task.classes against the site's labels, and task.horizon.")
    if flow["stays"] and (absent := [name for name, count in (flow["classes"] or {}).items() if not count]):
        yield Finding("outcome", f"No stay is of the class {listed(absent)}.", "Check how the site spells it.")


def _phenotypes(survey: Survey, flow: _Summary) -> Iterator[Finding]:
    if not (phenotypes := survey.router.study.task.phenotypes):
        return
    if phenotypes.coded and (lost := flow["unlabelled"]) > MOST_UNKNOWN * flow["stays_found"]:
        text = f"{lost:,} of {flow['stays_found']:,} stays were never coded or never ended, which may bias the rest."
        yield Finding("outcome", text, "Check task.phenotypes.coded, and that diagnoses are timed within their stay.")
    if absent := [name for name, count in zip(phenotypes.names, flow["counts"].values(), strict=False) if not count]:
        yield Finding("outcome", f"No stay has {listed(absent)}.", "Check task.phenotypes against the site's codes.")


def _suggestions(mapping: MappingFile, suggested: list[Suggestion]) -> Iterator[Finding]:
    if targets := [each.target for each in suggested if mapping.awaits(each.code)]:
        text = f"{len(targets):,} unmapped code{'s' * (len(targets) > 1)} may be {listed(dict.fromkeys(targets))}."
        remedy = (
            f"Read the lines that begin with {PENDING.strip()} in {mapping.path}, and delete the wrong ones. "
            f"To accept the rest, remove each {PENDING.strip()}, or check again with --accept."
        )
        yield Finding("suggestions", text, remedy)


def _unused_entries(survey: Survey) -> Iterator[Finding]:
    router = survey.router
    codes = list(dict.fromkeys(each.route.code for each in survey.traffic))
    if unused := sorted(set(router.mapping.entries) - {key for code in codes for key in router.entries(code)}):
        folded = {code.casefold(): code for code in codes}
        close = difflib.get_close_matches(unused[0].casefold(), folded, 1)
        remedy = f"Check the spelling and the letter case{f': the site has {folded[close[0]]}' if close else ''}."
        yield Finding("mapping", f"{NAME} names codes that no event has: {listed(unused)}.", remedy)


def _coverage(survey: Survey, summary: _Summary, explained: set[str]) -> Iterator[Finding]:
    features = survey.router.study.features
    for name, found in summary["features"].items():
        untimed = sum(survey.untimed[code] for code in found["codes"])
        if untimed and (features[name].modality in MEASURED or features[name].elapsed):
            text = f"{name}: {untimed:,} of its {found['events']:,} events have no time, so they are not used."
            yield Finding("coverage", text, "Import them with their times, or make the feature a plain static one.")
            explained.add(name)
    idle = [
        name
        for name, found in summary["features"].items()
        if found["events"] >= LEAST_VALUES and not found["stays"] and name not in explained
    ]
    if idle and summary["flow"]["stays"]:
        text = f"The site records {listed(idle)}, but never with a usable value in time for a prediction."
        yield Finding("coverage", text, "Check those events' times and values against task.index and task.observe.")


def _implausible(survey: Survey, explained: set[str]) -> Iterator[Finding]:
    for traffic in survey.traffic:
        route = traffic.route
        if not route.number or route.refusal or route.number in explained:
            continue
        feature = survey.router.study.features[route.number]
        outside = ~is_possible(feature, route.convert(traffic.values))
        count = traffic.counts[outside].sum()
        if feature.range and not feature.elapsed and count >= max(LEAST_VALUES, MOST_IMPLAUSIBLE * traffic.numbers):
            commonest = traffic.values[outside][traffic.counts[outside].argmax()]
            text = (
                f"{route.number}: {count:,} values of {route.code} ({count / traffic.numbers:.0%}) are outside "
                f"{feature.range[0]:g} to {feature.range[1]:g}, and count as missing. The commonest is {commonest:g}."
            )
            remedy = "Nothing is needed if they stand for no reading. If they are real, widen the range in the study."
            yield Finding("implausible values", text, remedy)


def _revisions(survey: Survey) -> Iterator[Finding]:
    """A feature or a phenotype that lists one revision of ICD misses every patient who was coded in the other."""
    coded: Counter[str] = Counter()
    for traffic in survey.traffic:
        coded[(traffic.route.to or "").partition("/")[0]] += traffic.events
    task = survey.router.study.task
    defined = [(name, feature.codes) for name, feature in survey.router.study.features.items()]
    defined += task.phenotypes.groups.items() if task.phenotypes else ()
    for revision, other in (("9", "10"), ("10", "9")):
        sources = {each.route.code for each in survey.traffic if str(each.route.to).startswith(f"ICD{revision}CM/")}
        own = [each.route for each in survey.traffic if each.route.code in sources]
        for code in filter(None, (task.index, task.outcome)):
            is_bridged = any(code in survey.router.task.find(route.to or "") for route in own)
            if canonical(code).startswith(f"ICD{other}CM/") and coded[f"ICD{revision}CM"] and not is_bridged:
                text = f"The task's {code} misses every patient whom the site coded in ICD-{revision}."
                line = f'"ICD{revision}CM/CODE*" = {quoted(code.removesuffix("*"))}'
                yield Finding("diagnoses", text, f"Map the ICD-{revision} codes that mean it in {NAME}:", line)
        blind = [
            name
            for name, codes in defined
            if {canonical(code).partition("/")[0] for code in codes} == {f"ICD{other}CM"}
        ]
        if blind and (count := coded[f"ICD{revision}CM"]):
            text = (
                f"The site has {count:,} ICD-{revision} diagnoses, but only ICD-{other} codes define {listed(blind)}."
            )
            yield Finding("diagnoses", text, f"Add ICD{revision}CM codes to them in the study.")


def _outside_vocabulary(survey: Survey) -> Iterator[Finding]:
    """Such as all that a site coded in the other revision of ICD."""
    if not survey.router.study.task.visits:
        return
    read = {each.route.code for each in survey.traffic if each.route.in_task}
    coded = [each for each in survey.traffic if str(each.route.to).startswith(_ICD)]
    outside, total = [each for each in coded if each.route.code not in read], sum(each.events for each in coded)
    if (count := sum(each.events for each in outside)) > MOST_UNKNOWN * total:
        commonest = listed(dict.fromkeys(str(each.route.to) for each in outside), 4)
        text = f"{count:,} of the site's {total:,} ICD diagnoses are none of the task's codes: {commonest}."
        yield Finding("diagnoses", text, f"If they should count, widen task.visits.codes or map them in {NAME}.")


def _snomed_only(survey: Survey, summary: _Summary) -> Iterator[Finding]:
    """OMOP and FHIR often give diagnoses in SNOMED CT alone. Every patient would seem to be free of them."""
    if any(str(each.route.to).startswith(_ICD) and each.route.by != "mapping" for each in survey.traffic):
        return
    blind = [
        name
        for name, feature in survey.router.study.features.items()
        if all(canonical(code).startswith(_ICD) for code in feature.codes) and not summary["features"][name]["events"]
    ]
    if blind and sum(each["code"].startswith("SNOMED/") for each in summary["unmapped"]) >= LEAST_SNOMED_CODES:
        text = f"The site codes in SNOMED CT, but only ICD codes define {listed(blind)}, so no patient has them."
        remedy = f"Map the site's codes for them in {NAME}, or export the diagnoses with their ICD codes."
        yield Finding("diagnoses", text, remedy)


def _duplicates(survey: Survey, summary: _Summary) -> Iterator[Finding]:
    used = {each.route.code for each in survey.traffic if each.route.number or each.route.in_task}
    total = sum(each.events for each in survey.traffic if each.route.code in used)
    repeated = Counter({code: count for code, count in survey.repeated.items() if code in used})
    if repeated.total() > MOST_REPEATED * total:
        text = (
            f"{repeated.total():,} of the {total:,} measurements and task events repeat another exactly, most of all "
            f"{listed((code for code, _ in repeated.most_common(3)))}."
        )
        yield Finding("duplicates", text, "Check that the export holds no file twice and that no join multiplied rows.")
    if twins := summary["duplicates"]["patients"]:
        records = survey.records.filter(pl.col("record").is_duplicated()).sort("record", "subject_id")
        first, second = records["subject_id"][:2]
        text = f"{twins:,} patients have exactly the record of another, such as subject_id {first} and {second}."
        remedy = "Give each person one identifier, and import again: privacy is promised for each identifier."
        yield Finding("duplicates", text, remedy)


def findings_between(
    summaries: Mapping[str, _Summary], records: Mapping[str, pl.DataFrame]
) -> dict[str, list[Finding]]:
    """By site. Comparing sites needs no dictionary, so it also serves a study that was drafted from their data."""
    found = defaultdict(list)
    for name in next(iter(summaries.values()))["features"] if summaries else ():
        features = {site: summary["features"][name] for site, summary in summaries.items()}
        for site, finding in zeros_between(name, features):
            found[site].append(finding)
        spreads = {site: each["quantiles"] for site, each in features.items() if each["events"] >= LEAST_VALUES}
        spreads = {site: spread for site, spread in spreads.items() if spread and spread["p10"] > 0}
        for site, own in spreads.items() if len(spreads) > 1 else ():
            others = {key: median(each[key] for at, each in spreads.items() if at != site) for key in own}
            is_apart = own["p10"] > others["p90"] or own["p90"] < others["p10"]
            if is_apart and not 1 / 1.5 < own["median"] / others["median"] < 1.5:
                text = (
                    f"{name}: its median is {own['median']:g} here and {others['median']:g} at the other sites, "
                    "and the values hardly overlap."
                )
                remedy = f"Check the unit of {listed(features[site]['codes'])} at each site, and state it in {NAME}."
                found[site].append(Finding("likely unit mismatch", text, remedy, feature=name))
    if records:
        table = pl.concat(each.unique("record").with_columns(site=pl.lit(site)) for site, each in records.items())
        shared = table.with_columns(first=pl.col("site").min().over("record")).filter(pl.col("site") != pl.col("first"))
        for site, first, count in shared.group_by("site", "first").len().sort("site", "first").iter_rows():
            text = f"{count:,} patients have exactly the record of a patient at {first}."
            found[site].append(Finding("duplicates", text, "Keep each at one site, or a held-out result will flatter."))
    return found
