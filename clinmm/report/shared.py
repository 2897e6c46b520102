"""The report that all sites share. It is made from released results alone."""

from collections.abc import Mapping
from typing import Any

from clinmm.evaluation.metrics import TaskMetrics, describe_task, metrics_of
from clinmm.report import methods
from clinmm.report.blocks import measures_table, numbers_table
from clinmm.report.differences import differences
from clinmm.report.findings import findings
from clinmm.report.page import Block, Items, Page, Section, Text
from clinmm.report.statements import cautions, privacy_statement
from clinmm.report.tripod import tripod
from clinmm.study.registry import TASKS

RESULTS, RESULTS_FORMAT = "results.json", 2


def shared_report(results: Mapping[str, Any]) -> Page:
    study, kind = results["study"], metrics_of(results["study"])
    warning = "Not private: this study ran without differential privacy." if results["privacy"] is None else ""
    return Page(
        study["name"],
        f"{describe_task(study, in_words=True)} {methods.design(results)}",
        [
            *(Text(finding, "finding") for finding in findings(results)),
            Text(f"{kind.headline.title} is {kind.headline.meaning}. {privacy_statement(results)}", "small"),
            Items(cautions(results), "cautions"),
            numbers_table(kind.measures, results["held_out"], results["pooled"]),
        ],
        [
            *TASKS.part(study["task"]["kind"], "sections")(kind, results["held_out"], results["pooled"]),
            *([_subgroups(results["subgroups"], kind)] if results["subgroups"] else []),
            methods.participants(results, kind),
            *(
                [differences(results["characteristics"], bool(results["privacy"]))]
                if results["characteristics"]
                else []
            ),
            methods.privacy(results),
            methods.methods(results, kind),
            tripod(results),
        ],
        f"Made by clinmm {results['clinmm']}. Study hash: {study['hash']}",
        results["synthetic"],
        warning=warning,
    )


def _subgroups(subgroups: Mapping[str, Any], kind: TaskMetrics) -> Section:
    blocks: list[Block] = [
        Text("The same models, on parts of each site's patients. A small subgroup gets no estimate.")
    ]
    for number, (title, found) in enumerate(subgroups.items(), 1):
        blocks.append(measures_table(f"subgroup-{number}", f"{title}.", kind.brief, found["held_out"], found["pooled"]))
    return Section("Subgroups", blocks)
