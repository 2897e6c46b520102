"""A simulation's report on what privacy cost. It is made from exact figures, so it is not private."""

from collections.abc import Mapping
from typing import Any

from clinmm.evaluation.metrics import describe_task, metrics_of
from clinmm.report.blocks import measures_table, numbers_table
from clinmm.report.figures import forest_plot
from clinmm.report.page import Block, Figure, Items, Page, Section, Table, Text
from clinmm.report.statements import SYNTHETIC, estimate_text
from clinmm.statistics.estimates import Measure

NOT_PRIVATE, COMPARISON = "not-private", "comparison.json"
STUDY = "study"
_MEANINGS = {
    "without_dp": "The same federation, with no noise and no clipping of single patients' gradients.",
    "pooled": "The same model without noise, on one machine that holds the patients of all training sites.",
    "logistic": "The same federation and privacy, with a logistic regression on summaries of the same features.",
}


def comparison_report(comparison: Mapping[str, Any]) -> Page:
    study, models, kind = comparison["study"], comparison["models"], metrics_of(comparison["study"])
    headline, others = kind.headline, {name: model for name, model in models.items() if name != STUDY}
    gains = {model["title"]: model["difference"]["mean"][headline.key] for model in others.values()}
    means = {model["title"]: model["mean"] for model in models.values()}
    overall: list[Block] = [
        *(Text(_MEANINGS[name], lead=model["title"]) for name, model in others.items()),
        measures_table(
            "means",
            "The mean over the held-out sites, with 95% intervals.",
            [measure for measure in kind.measures if not measure.where],
            means,
            first="Model",
        ),
    ]
    if any(gains.values()):
        gain = Measure("gain", f"{headline.title} less the study's", "plain")
        caption = f"The difference in mean {headline.title}. The dotted line is the study."
        overall.insert(-1, Figure("differences", caption, forest_plot(gain, gains, None, 0)))
    method = (
        "Every model was trained on the study's folds, with its rounds and step sizes, and scored on the same stays "
        "of a site that it never saw. Nothing was tuned again, and other settings may suit a model without noise "
        "better. Differences are paired. Intervals hold the sampling of patients at these sites, and not the chance "
        "in training: each model was trained once."
    )
    files = [numbers_table(kind.measures, model["sites"], name=f"measures-{name}") for name, model in models.items()]
    return Page(
        f"{study['name']}: what did privacy cost?",
        describe_task(study, in_words=True),
        [
            *(Text(finding, "finding") for finding in comparison_findings(comparison)),
            Text(f"{headline.title} is {headline.meaning}.", "small"),
            Items([SYNTHETIC] * comparison["synthetic"], "cautions"),
            *files,
        ],
        [
            Section("Over all sites", overall),
            Section("By site", _by_site(headline, models, others)),
            Section("Methods", [Text(method)]),
        ],
        f"Study hash: {study['hash']}",
        comparison["synthetic"],
        warning="Not private: these figures are exact, and lie outside the study's epsilon.",
    )


def comparison_findings(comparison: Mapping[str, Any]) -> list[str]:
    measure, models = metrics_of(comparison["study"]).headline, comparison["models"]
    if not all(model["mean"][measure.key] for model in models.values()):
        return [f"Some site has no {measure.title}, so the models cannot be compared over all sites."]

    def against(name: str, start: str) -> str:
        mean, gain = models[name]["mean"][measure.key], models[name]["difference"]["mean"][measure.key]
        doubt = ", which may be chance" * (gain["low"] <= 0 <= gain["high"])
        return f"{start} {mean['estimate']:.3f}: a difference of {estimate_text(gain, signed=True)}{doubt}."

    privacy = comparison["study"]["privacy"]
    setting = f"At epsilon {privacy['epsilon']:g}" if privacy["enabled"] else "With no privacy noise"
    starts = {
        "without_dp": "Without the noise it was",
        "pooled": "With no noise and all patients in one place it was",
        "logistic": "The logistic baseline, under the study's privacy, reached",
    }
    return [
        f"{setting}, the study's mean {measure.title} at held-out sites was "
        f"{models[STUDY]['mean'][measure.key]['estimate']:.3f}.",
        *(against(name, start) for name, start in starts.items() if name in models),
    ]


def _by_site(measure: Measure, models: Mapping[str, Any], others: Mapping[str, Any]) -> list[Block]:
    def table(name: str, caption: str, columns: Mapping[str, Any], signed: bool) -> Table:
        rows = [
            [site, *(estimate_text(each["sites"][site][measure.key], signed=signed) for each in columns.values())]
            for site in models[STUDY]["sites"]
        ]
        mean = ["Mean", *(estimate_text(each["mean"][measure.key], signed=signed) for each in columns.values())]
        return Table(name, caption, ["Held-out site", *columns], [*rows, mean], totals=1)

    values = {model["title"]: model for model in models.values()}
    gains = {model["title"]: model["difference"] for model in others.values()}
    return [
        table("by-site", f"{measure.title} at each site, with 95% intervals.", values, signed=False),
        table("differences", f"{measure.title} less the study's, with paired 95% intervals.", gains, signed=True),
    ]
