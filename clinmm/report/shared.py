"""The report that all sites share. It is made from released results alone."""

from collections.abc import Mapping

from clinmm.evaluation.metrics import TaskMetrics, describe_task, metrics_of
from clinmm.evaluation.results import Results, Validation
from clinmm.report import methods
from clinmm.report.blocks import about, measures_table, numbers_table
from clinmm.report.coefficients import coefficient_findings, coefficient_sections
from clinmm.report.comparators import comparator_findings, comparator_sections
from clinmm.report.description import description_methods, outcome_sections
from clinmm.report.differences import differences
from clinmm.report.findings import findings
from clinmm.report.flow import flow_sections
from clinmm.report.page import Block, Items, Page, Section, Text
from clinmm.report.statements import cautions, privacy_statement
from clinmm.report.table_one import table_one_sections
from clinmm.report.tripod import tripod
from clinmm.study.registry import TASKS

RESULTS, RESULTS_FORMAT = "results.json", Results.FORMAT
_NOT_PRIVATE = "Not private: this study ran without differential privacy."


def shared_report(results: Results) -> Page:
    study = results.study
    if not study.has_model:
        return _description(results)
    metrics = metrics_of(study)
    return Page(
        study.name,
        f"{describe_task(study, in_words=True)} {methods.design(results)}",
        [
            *about(study),
            *(Text(finding, "finding") for finding in (*coefficient_findings(results), *findings(results))),
            *(Text(finding, "finding") for finding in comparator_findings(results)),
            Text(f"{metrics.headline.title} is {metrics.headline.meaning}. {privacy_statement(results)}", "small"),
            Items(cautions(results), "cautions"),
            numbers_table(metrics.measures, results.held_out, results.pooled),
        ],
        [
            *coefficient_sections(results),
            *TASKS.part(study.task.kind, "sections")(metrics, results.held_out, results.pooled),
            *comparator_sections(results),
            *([_subgroups(results.subgroups, metrics)] if results.subgroups else []),
            *flow_sections(results.flow),
            methods.participants(results, metrics),
            *table_one_sections(results.table_one, sum(results.features.values()), study.task),
            *([differences(results.characteristics, bool(results.privacy))] if results.characteristics else []),
            methods.privacy(results),
            methods.methods(results, metrics),
            tripod(results),
        ],
        f"Made by clinmm {results.clinmm}. Study hash: {study.hash}",
        results.synthetic,
        warning=_NOT_PRIVATE * (results.privacy is None),
    )


def _description(results: Results) -> Page:
    study, outcome = results.study, results.outcome
    return Page(
        study.name,
        describe_task(study, in_words=True),
        [
            *about(study),
            *(Text(finding, "finding") for finding in (*findings(results), *comparator_findings(results))),
            Text(privacy_statement(results), "small"),
            Items(cautions(results), "cautions"),
        ],
        [
            *table_one_sections(results.table_one, sum(results.features.values()), study.task),
            *flow_sections(results.flow),
            *(outcome_sections(study, outcome.sites, outcome.overall) if outcome else []),
            *comparator_sections(results),
            methods.privacy(results),
            description_methods(results),
        ],
        f"Made by clinmm {results.clinmm}. Study hash: {study.hash}",
        results.synthetic,
        warning=_NOT_PRIVATE * (results.privacy is None),
    )


def _subgroups(subgroups: Mapping[str, Validation], metrics: TaskMetrics) -> Section:
    blocks: list[Block] = [
        Text("The same models, on parts of each site's patients. A small subgroup gets no estimate.")
    ]
    for number, (title, found) in enumerate(subgroups.items(), 1):
        blocks.append(measures_table(f"subgroup-{number}", f"{title}.", metrics.brief, found.held_out, found.pooled))
    return Section("Subgroups", blocks)
