"""What a study would use at each site, and all that is wrong there."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from clinmm.check.faults import FaultFinder
from clinmm.check.findings import findings_between, site_findings
from clinmm.check.summary import summarise
from clinmm.check.survey import Survey
from clinmm.check.visits import unknown_kinds
from clinmm.data.mapping.draft import accept_pending, add_draft
from clinmm.data.mapping.file import NAME, entry_line
from clinmm.data.mapping.findings import Finding
from clinmm.data.mapping.suggest import Suggestion, suggestions
from clinmm.data.site import Cohort, cohort_findings, load_cohort, outcome_problem, reading_findings
from clinmm.data.store import SiteFolder
from clinmm.models.self_test import require_self_test
from clinmm.planning.forecast import too_small
from clinmm.planning.sizes import size_of
from clinmm.runtime.errors import MOST_PROBLEMS_SHOWN, ClinmmError
from clinmm.study.schema import MOST_SITES, Study


@dataclass
class _Checked:
    summary: dict[str, Any] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    records: pl.DataFrame | None = None


def check_sites(
    study: Study,
    folders: Sequence[SiteFolder],
    *,
    opted_out: Collection[int] = (),
    accept: bool = False,
    validates: bool = False,
) -> dict[str, Any]:
    """Check each site, and add any new suggestions to its mapping.toml. `accept` first accepts those already there.

    With `validates`, the sites only score the final model, and so need fewer patients.
    """
    require_self_test(study)
    # Sites may share one file through links, and what one's check adds to it has not yet been read.
    first = {(folder.path / NAME).resolve(): folder for folder in reversed(folders)}.values()
    checked = {
        folder.name: _check(study, folder, opted_out, accept and folder in first, validates) for folder in folders
    }
    if len(folders) > MOST_SITES:
        text = f"A study takes at most {MOST_SITES} sites, and this is one of {len(folders):,}."
        remedy = "Import the data with --pool-below, which joins small sites."
        checked[folders[-1].name].findings.append(Finding("sites", text, remedy, is_error=True))
    return _report(study, checked)


def check_for_approval(
    study: Study, folder: SiteFolder, opted_out: Collection[int], *, validates: bool = False
) -> tuple[Cohort, pl.DataFrame, dict[str, Any]]:
    """Return a site's cohort, its patients' faults as a `FaultFinder` has them, and the report of its check.

    It raises only for what is wrong with whole files or with the study. What it cannot read of a patient is left out.
    """
    problems: list[str] = []
    finder = FaultFinder(folder.path, study)
    cohort = load_cohort(replace(folder, on_fault=problems.append), study, opted_out, finder)
    warnings = []
    try:
        warnings = cohort.flow["warnings"]
        checked = _checked(study, cohort.labelled(), finder, suggestions(finder), validates)
    except (Exception, pl.exceptions.PanicException) as failure:  # Which records make it fail must decide nothing.
        checked = _Checked(findings=[Finding("check", f"It failed ({failure!r:.200}).", "Please report this fault.")])
    checked.findings += [
        Finding("files", text, "The study leaves out what it cannot read.", is_error=True)
        for text in list(dict.fromkeys(problems))[:MOST_PROBLEMS_SHOWN]
    ]
    cohort = replace(cohort, mapper=None, warnings=tuple(warnings))
    return cohort, finder.faults, _report(study, {folder.name: checked})


def _report(study: Study, checked: dict[str, _Checked]) -> dict[str, Any]:
    read = {name: site for name, site in checked.items() if site.summary}
    records = {name: site.records for name, site in read.items() if site.records is not None}
    for name, found in findings_between({name: site.summary for name, site in read.items()}, records).items():
        said = {each.feature for each in checked[name].findings if each.feature}
        checked[name].findings += [each for each in found if each.feature not in said]
    findings = [
        {
            "site": name,
            "level": "error" if each.is_error else "warning",
            **{key: getattr(each, key) for key in ("topic", "feature", "text", "remedy", "line")},
        }
        for name, site in checked.items()
        for each in site.findings
    ]
    return {
        "study": study.name,
        "passed": all(each["level"] != "error" for each in findings),
        "sites": {name: site.summary for name, site in read.items()},
        "findings": sorted(findings, key=lambda each: each["level"] == "error"),
    }


def _check(study: Study, folder: SiteFolder, opted_out: Collection[int], accept: bool, validates: bool) -> _Checked:
    try:
        accepted = accept_pending(folder.path) if accept else 0
        survey = Survey(folder.path, study)
        cohort = load_cohort(folder, study, opted_out, survey).labelled()
    except ClinmmError as error:
        return _Checked(findings=[Finding("files", line, "", is_error=True) for line in str(error).split("\n")])
    suggested = suggestions(survey)
    checked = _checked(study, cohort, survey, suggested, validates)
    checked.summary["mapping"]["accepted"] = accepted
    checked.findings += _draft(survey, suggested)
    return checked


def _draft(survey: Survey, suggested: list[Suggestion]) -> list[Finding]:
    """Add the suggestions to the site's mapping.toml, or return why they cannot be."""
    try:
        add_draft(survey, suggested)
    except (OSError, ClinmmError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        lines = "\n".join(entry_line(each.code, each.rule) for each in suggested) or None
        remedy = "Check as a user who may write there" + (
            ", or add those of these lines that are right:" if lines else "."
        )
        return [Finding("mapping", f"The draft of {NAME} could not be saved ({cause}).", remedy, lines)]
    return []


def _checked(study: Study, cohort: Cohort, survey: Survey, suggested: list[Suggestion], validates: bool) -> _Checked:
    folder = cohort.folder
    summary, findings = summarise(cohort, survey, study), reading_findings(survey)
    findings += site_findings(survey, summary, suggested, findings)
    findings += [*unknown_kinds(survey), *cohort_findings(cohort)]
    has_no_index = any(each.is_error and each.topic == "task" for each in findings)
    unreported = replace(cohort, mapper=None, records=cohort.records.clear(), suspect=Counter())
    if not has_no_index and (problem := outcome_problem(unreported, study)):
        text = problem.removeprefix(f"{folder.path}: ")
        findings.append(Finding("cohort", text[0].upper() + text[1:], "", is_error=True))
    elif len(cohort.stays) and (small := too_small(study, size_of(study, cohort.stays), validates=validates)):
        findings.append(Finding("size", *small))
    summary["mapping"] = {
        "path": str(folder.path / NAME),
        "entries": len(survey.router.mapping.entries),
        "accepted": 0,
        "suggestions": [{"code": each.code, "to": each.target, "about": each.evidence} for each in suggested],
    }
    return _Checked(summary, findings, cohort.records)
