"""What looks wrong in a site's data, beyond its units, and between sites."""

import difflib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from clinmm.check.survey import Survey
from clinmm.data.codes import canonical
from clinmm.data.mapping.file import IGNORE, NAME, PENDING, MappingFile
from clinmm.data.mapping.findings import Finding
from clinmm.data.mapping.mismatch import LEAST_VALUES, is_zero_unusual, outlying_sites
from clinmm.data.mapping.suggest import Suggestion
from clinmm.runtime.toml_writer import toml_value
from clinmm.study.words import listed

LEAST_SNOMED_CODES = 20
MOST_REPEATED = 0.05
LEAST_OUTCOMES = 10
_ICD = ("ICD9CM/", "ICD10CM/")
_CHANCE = 1e-4
_Summary = Mapping[str, Any]


def site_findings(
    survey: Survey, summary: _Summary, suggested: list[Suggestion], known: list[Finding]
) -> list[Finding]:
    """Return what looks wrong at one site. `known` are findings about units and values, which are not repeated."""
    zeros = list(_zero_findings(survey, summary))
    explained = {finding.feature for finding in (*known, *zeros) if finding.feature}
    return [
        *_task_events(survey, summary),
        *_few_outcomes(summary["flow"]),
        *_suggestions(survey.router.mapping, suggested),
        *_unused_entries(survey),
        *_coverage(survey, summary, explained),
        *zeros,
        *_snomed_only(survey, summary),
        *_repeats(survey),
    ]


def _task_events(survey: Survey, summary: _Summary) -> Iterator[Finding]:
    router, task = survey.router, survey.router.study.task
    found = {code for each in survey.usage if each.route.to for code in router.task.find(each.route.to)}
    codes = list(dict.fromkeys(each.route.code for each in survey.usage if not each.numbers))
    groups = [task.index_codes, task.outcome_codes, *(rule.codes or [] for rule in router.study.cohort.rules)]
    groups += [[code] for code in task.codes if code in task.model_dump().values() and [code] not in groups]
    for group in groups:
        if group and found.isdisjoint(group) and summary["events"]:
            code = group[0]
            close = difflib.get_close_matches(code, codes, 3)
            remedy = f"Map the site's code for it in {NAME}{f' (the nearest: {listed(close)})' if close else ''}:"
            text = f"No event has the code {' or '.join(group[:5])}, which the task needs."
            line = f'"LOCAL CODE" = {toml_value(code.removesuffix("*"))}'
            yield Finding("task", text, remedy, line, is_error=group == task.index_codes)


def _few_outcomes(flow: _Summary) -> Iterator[Finding]:
    if flow["outcomes"] and 0 < (fewer := min(flow["outcomes"], flow["stays"] - flow["outcomes"])) < LEAST_OUTCOMES:
        text = f"Only {fewer} stays {'have' if fewer == flow['outcomes'] else 'lack'} the outcome."
        yield Finding("outcome", text, "Expect very wide intervals here. Add patients, or join small sites.")


def _suggestions(mapping: MappingFile, suggested: list[Suggestion]) -> Iterator[Finding]:
    if targets := [each.target for each in suggested if mapping.awaits(each.code)]:
        text = f"{len(targets):,} unmapped code{'s' * (len(targets) > 1)} may be {listed(dict.fromkeys(targets))}."
        remedy = (
            f"A check adds them to {mapping.path}, as lines that begin with {PENDING.strip()}. Delete the wrong ones. "
            f"To accept the rest, remove each {PENDING.strip()}, or check again with --accept."
        )
        yield Finding("suggestions", text, remedy)


def _unused_entries(survey: Survey) -> Iterator[Finding]:
    router = survey.router
    codes = list(dict.fromkeys(each.route.code for each in survey.usage))
    if unused := sorted(set(router.mapping.entries) - {key for code in codes for key in router.entries(code)}):
        folded = {code.casefold(): code for code in codes}
        close = difflib.get_close_matches(unused[0].casefold(), folded, 1)
        remedy = f"Check the spelling and the letter case{f': the site has {folded[close[0]]}' if close else ''}."
        yield Finding("mapping", f"{NAME} names codes that no event has: {listed(unused)}.", remedy)


def _coverage(survey: Survey, summary: _Summary, explained: set[str]) -> Iterator[Finding]:
    idle = [
        name
        for name, found in summary["features"].items()
        if found["events"] >= LEAST_VALUES and not found["stays"] and name not in explained
    ]
    if idle and summary["flow"]["stays"]:
        text = f"The site records {listed(idle)}, but never with a usable value in time for a prediction."
        yield Finding("coverage", text, "Check those events' times and values against task.index and task.observe.")


def _snomed_only(survey: Survey, summary: _Summary) -> Iterator[Finding]:
    """Warn of ICD features at a site that codes in SNOMED CT alone, as OMOP and FHIR often do."""
    if any(str(each.route.to).startswith(_ICD) and each.route.by != "mapping" for each in survey.usage):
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


def _repeats(survey: Survey) -> Iterator[Finding]:
    used = {each.route.code for each in survey.usage if each.route.number or each.route.in_task}
    total = sum(each.events for each in survey.usage if each.route.code in used)
    repeated = Counter({code: count for code, count in survey.repeated.items() if code in used})
    if repeated.total() > MOST_REPEATED * total:
        text = (
            f"{repeated.total():,} of the {total:,} measurements and task events repeat another exactly, most of all "
            f"{listed((code for code, _ in repeated.most_common(3)))}."
        )
        yield Finding("duplicates", text, "Check that the export holds no file twice and that no join multiplied rows.")


def findings_between(
    summaries: Mapping[str, _Summary], records: Mapping[str, pl.DataFrame]
) -> dict[str, list[Finding]]:
    """Return, by site, where it differs from the others. It needs no dictionary, so it serves a drafted study too."""
    found = defaultdict(list)
    for name in next(iter(summaries.values()))["features"] if summaries else ():
        features = {site: summary["features"][name] for site, summary in summaries.items()}
        for site, finding in _zeros_between(name, features):
            found[site].append(finding)
        spreads = {site: each["quantiles"] for site, each in features.items() if each["events"] >= LEAST_VALUES}
        for site, usual in outlying_sites({site: spread for site, spread in spreads.items() if spread}).items():
            text = (
                f"{name}: its median is {spreads[site]['median']:g} here and {usual:g} at the other sites, "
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


def _zero_findings(survey: Survey, summary: _Summary) -> Iterator[Finding]:
    """Yield the numbers that are all 0 where the study expects otherwise. This needs no other site."""
    for name, found in summary["features"].items():
        feature = survey.router.study.features[name]
        is_all_zero = feature.range and not feature.elapsed and found["zeros"] == found["numbers"] >= LEAST_VALUES
        if is_all_zero and is_zero_unusual(feature):
            yield _all_zero(name, found, f"the study expects about {feature.centre:g}")


def _zeros_between(name: str, features: Mapping[str, _Summary]) -> Iterator[tuple[str, Finding]]:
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
