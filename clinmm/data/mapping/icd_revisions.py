"""Finding the diagnoses that a study misses because it lists one revision of ICD, and the site uses the other."""

from collections.abc import Iterable, Iterator
from itertools import permutations

from clinmm.data.codes import canonical
from clinmm.data.mapping.file import NAME
from clinmm.data.mapping.findings import MOST_WRONG, Finding
from clinmm.data.mapping.mapper import Mapper, RouteUsage
from clinmm.data.mapping.routes import DIAGNOSES, Router
from clinmm.runtime.toml_writer import toml_value
from clinmm.study.schema import Study
from clinmm.study.words import listed

MOST_MISLABELLED = 0.1
"""Where a larger share of a site's diagnoses cannot give the outcome, the study stops."""
MOST_OUTSIDE = 0.2


def revision_findings(mapper: Mapper) -> list[Finding]:
    """The problems with ICD revisions in the events that the mapper has seen."""
    coded = [each for each in mapper.usage if str(each.route.to).startswith(DIAGNOSES)]
    found = [each for revision in ("9", "10") for each in _missed(mapper, coded, revision)]
    return found + list(_outside_vocabulary(mapper, coded))


def missed_revisions(router: Router) -> tuple[str, ...]:
    """How the codes begin of each revision in which the study lacks something, and that the mapping does not mend.

    Unlike `revision_findings`, it looks at no event.
    """
    study, task = router.study, router.study.task
    groups = _deciding_codes(study) + list(task.hidden_codes.values())
    features = [feature.codes for feature in study.features.values()]
    if study.drafted:  # It has a flag for each common code of either revision.
        features = [[code for codes in features for code in codes if canonical(code).startswith(DIAGNOSES)]]
    groups += features
    groups += [list(task.visit_history.vocabulary.patterns)] if task.visit_history else []
    mended = _systems(router.mapping.entries)
    return tuple(
        f"{own}/"
        for own, other in permutations(("ICD9CM", "ICD10CM"))
        if own not in mended and any(_systems(codes) == {other} for codes in groups)
    )


def _deciding_codes(study: Study) -> list[list[str]]:
    """The codes of the index event, of the outcome, and of each of the cohort's rules."""
    groups = study.task.index_codes, study.task.outcome_codes, *(rule.codes for rule in study.cohort.rules)
    return [codes for codes in groups if codes]


def _systems(codes: Iterable[str]) -> set[str]:
    return {canonical(code).partition("/")[0] for code in codes}


def _missed(mapper: Mapper, coded: list[RouteUsage], revision: str) -> Iterator[Finding]:
    """Yield what the study defines only in the other revision, unless the site's mapping leads there from this one."""
    study, task, other = mapper.router.study, mapper.router.study.task, "ICD10CM" if revision == "9" else "ICD9CM"
    own = [each for each in coded if str(each.route.to).startswith(f"ICD{revision}CM/")]
    if not (count := sum(each.events for each in own)):
        return
    sources, share = {each.route.code for each in own}, count / sum(each.events for each in coded)
    routes = [each.route for each in mapper.usage if each.route.code in sources]
    reached = {code for route in routes for code in mapper.router.task.find(route.to or "")}
    served = {name for route in routes for name in route.features}
    for codes in _deciding_codes(study):
        if _systems(codes) == {other} and reached.isdisjoint(codes):
            code = codes[0]
            text = f"The task's {code} misses every patient whom the site coded in ICD-{revision}."
            remedy = f"Map the ICD-{revision} codes that mean it in {NAME}:"
            line = f'"ICD{revision}CM/CODE*" = {toml_value(code.removesuffix("*"))}'
            yield Finding("diagnoses", text, remedy, line, share > MOST_MISLABELLED)
    groups = task.hidden_codes
    phenotypes = [name for name, codes in groups.items() if _systems(codes) == {other} and reached.isdisjoint(codes)]
    features = [name for name, each in study.features.items() if _systems(each.codes) == {other} and name not in served]
    # A draft has a flag for each common code of either revision.
    is_most = share > MOST_WRONG and not (study.drafted and served)
    for affected, is_error in ((phenotypes, share > MOST_MISLABELLED), (features, is_most)):
        if affected:
            text = f"The site has {count:,} ICD-{revision} diagnoses, but only {other} codes define {listed(affected)}."
            remedy = f"Add ICD{revision}CM codes to them in the study, or map the site's to them in {NAME}."
            yield Finding("diagnoses", text, remedy, is_error=is_error)


def _outside_vocabulary(mapper: Mapper, coded: list[RouteUsage]) -> Iterator[Finding]:
    """Yield a finding if the task's vocabulary lacks many diagnoses. Lacking the revision of most is an error."""
    if not (visits := mapper.router.study.task.visit_history):
        return
    read = {each.route.code for each in mapper.usage if each.route.in_task}
    outside, total = [each for each in coded if each.route.code not in read], sum(each.events for each in coded)
    if (count := sum(each.events for each in outside)) > MOST_OUTSIDE * total:
        served = _systems(str(each.route.to) for each in coded if each.route.code in read)
        served |= _systems(visits.vocabulary.patterns)
        missed = sum(each.events for each in outside if not _systems([str(each.route.to)]) <= served)
        commonest = listed(dict.fromkeys(str(each.route.to) for each in outside), 4)
        text = f"{count:,} of the site's {total:,} ICD diagnoses are none of the task's codes: {commonest}."
        remedy = f"If they should count, widen task.visits.codes or map them in {NAME}."
        is_of_icd = any(system.startswith("ICD") for system in served)
        yield Finding("diagnoses", text, remedy, is_error=is_of_icd and missed > MOST_WRONG * total)
