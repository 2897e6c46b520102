"""A site's own report: was it worth joining?"""

from collections.abc import Mapping
from typing import Any

from clinmm.evaluation.classifier import Classifier
from clinmm.evaluation.metrics import TaskMetrics, describe_task, metrics_of
from clinmm.report.blocks import measures_table, numbers_table
from clinmm.report.figures import forest_plot
from clinmm.report.page import Block, Figure, Items, Page, Section, Table, Text
from clinmm.report.statements import SYNTHETIC, count_text, estimate_text
from clinmm.statistics.estimates import FEWEST_PER_CLASS, Estimates
from clinmm.study.registry import TASKS

METRICS, RECALIBRATION = "metrics.json", "recalibration.json"
JOINT, ALONE = "The study's model", "This site alone"


def site_report(stored: Mapping[str, Any]) -> Page:
    metrics = dict(stored)
    study, kind, site = metrics["study"], metrics_of(metrics["study"]), metrics["site"]
    which = "which was trained here too, and may be flattered" if metrics["seen"] else "which was trained without it"
    return Page(
        f"{study['name']} at {site}",
        f"{describe_task(study, in_words=True)} These figures are for the model that this site scored, {which}.",
        [
            *(Text(text, "finding") for text in (verdict(metrics, kind), *kind.findings({site: metrics}))),
            Text(f"{kind.headline.title} is {kind.headline.meaning}.", "small"),
            Items([SYNTHETIC] * metrics["synthetic"] + metrics["warnings"], "cautions"),
            numbers_table(kind.measures, {site: metrics}),
        ],
        [
            *([_joining(metrics, kind)] if metrics["joining"] else []),
            *TASKS.part(study["task"]["kind"], "sections")(kind, {site: metrics}, None),
            *([_subgroups(metrics, kind)] if metrics["subgroups"] else []),
            _recalibration(metrics, kind),
            _flow(metrics, kind),
        ],
        f"Study hash: {study['hash']}",
        metrics["synthetic"],
        warning="These figures are exact, and so not private. Keep this page at the site.",
    )


def verdict(metrics: Estimates, kind: TaskMetrics) -> str:
    key, title, joining = kind.headline.key, kind.headline.title, metrics["joining"]
    if not (joining and joining["difference"][key]):
        return "Was it worth joining? This site has too few patients to build a model of its own, or to compare one."
    gain = joining["difference"][key]
    answer = "There is no clear difference."
    if not gain["low"] <= 0 <= gain["high"]:
        answer = "Yes." if (gain["estimate"] < 0) == (kind.headline.better == "lower") else "Not for accuracy."
    model = "The study's model" if metrics["seen"] else "Without having seen this site, the study's model"
    return (
        f"Was it worth joining? {answer} {model} reached {title} "
        f"{metrics[key]['estimate']:.3f} here. A model of this site's data alone reached "
        f"{joining['alone'][key]['estimate']:.3f}. The difference is {estimate_text(gain, signed=True)}."
    )


def _joining(metrics: Estimates, kind: TaskMetrics) -> Section:
    alone, difference = metrics["joining"]["alone"], metrics["joining"]["difference"]
    rows = [
        [
            measure.label,
            *(estimate_text(each[measure.key], measure.digits) for each in (metrics, alone)),
            estimate_text(difference[measure.key], measure.digits, signed=True),
            measure.better if isinstance(measure.better, str) else f"nearer {measure.better:g}",
        ]
        for measure in kind.measures
        if measure.compared and difference.get(measure.key)
    ]
    text = (
        f"The site's own model is {kind.own_model_text}, with no privacy noise. "
        f"It was cross-validated in {metrics['joining']['folds']} folds of patients, and tuned inside each. "
        "Both models scored the same stays, so the differences are paired. The comparison is hard on the study: its "
        "final model also learns from this site, if the site trained."
    )
    header = ["Measure", JOINT, ALONE, "Difference", "Better is"]
    return Section("Was it worth joining?", [Text(text), Table("joining", "With 95% intervals.", header, rows)])


def _subgroups(metrics: Estimates, kind: TaskMetrics) -> Section:
    groups = {f"{title} ({found['stays']:,})": found for title, found in metrics["subgroups"].items()}
    rows, overall = {title: found[kind.headline.key] for title, found in groups.items()}, metrics[kind.headline.key]
    caption = f"By sex and age. A subgroup needs {kind.enough_text}."
    blocks: list[Block] = [measures_table("subgroups", caption, kind.brief, groups, first="Subgroup (stays)")]
    if overall and any(rows.values()):
        plot = forest_plot(kind.headline, rows, None, overall["estimate"])
        blocks.insert(0, Figure("subgroups", f"{kind.headline.title} by subgroup. The dotted line is all stays.", plot))
    return Section("Subgroups", blocks)


def _recalibration(metrics: Estimates, kind: TaskMetrics) -> Section:
    final, found = metrics["final_model"], metrics["recalibration"]
    caption = "The final model at this site, as it was saved." + final["trained_here"] * (
        " It was trained on these patients, so these figures flatter it. Check it on later ones."
    )
    blocks: list[Block] = [measures_table("final-model", caption, kind.brief, {metrics["site"]: final})]
    if not isinstance(kind, Classifier):
        return Section("The final model", blocks)
    if found is None:
        return Section("Recalibration", [Text(f"It needs {FEWEST_PER_CLASS} stays in every class."), *blocks])
    named = list(zip(kind.classes, found["intercepts"], strict=True))[1:]
    shifts = ", ".join(f"{value:+.2f}" + f" for {name}" * (len(named) > 1) for name, value in named)
    slope = (
        f"multiplies the final model's log-odds by {found['slope']:.2f} and adds {shifts}"
        if found["slope"] != 1
        else f"adds {shifts} to the final model's log-odds (the site is too small to fit a slope as well)"
    )
    text = (
        f"To fit this site's patients, {RECALIBRATION} {slope}. "
        f"Use it with: clinmm predict MODEL SITE --recalibration {RECALIBRATION} --out risks.csv"
    )
    return Section("Recalibration", [Text(text), *blocks])


def _flow(metrics: Estimates, kind: TaskMetrics) -> Section:
    excluded, impossible = metrics["excluded"], metrics["impossible_values"]
    counts = [
        ("Stays found", metrics["stays"] + sum(excluded.values())),
        *((f"Left out, as they {why}", count) for why, count in excluded.items()),
        (f"Stays evaluated, of {metrics['patients']:,} patients", metrics["stays"]),
        *((f"Of those, {name}", count) for name, count in zip(kind.classes, metrics["classes"], strict=True)),
    ]
    rows = [[title, count_text(count)] for title, count in counts]
    blocks: list[Block] = [Table("flow", "From the site's data to the cohort.", ["", "Stays"], rows)]
    if impossible:
        listed = ", ".join(f"{name} {count:,}" for name, count in sorted(impossible.items(), key=lambda item: -item[1]))
        blocks.append(Text(f"Impossible values, treated as missing: {listed}.", "small"))
    blocks.append(Text("Intervals allow for patients with several stays.", "small"))
    return Section("Participants", blocks)
