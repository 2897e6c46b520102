"""A simulation's report on what privacy cost. It is made from exact figures, so it is not private."""

from collections.abc import Mapping

from clinmm.evaluation.exact import AcrossSites, Comparison
from clinmm.evaluation.metrics import describe_task, metrics_of
from clinmm.evaluation.performance import estimates_of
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


def comparison_report(comparison: Comparison) -> Page:
    study = comparison.study
    models = comparison.models
    metrics = metrics_of(study)
    headline = metrics.headline
    differences = {model.title: model.difference for model in models.values() if model.difference}
    gains = {title: difference.mean[headline] for title, difference in differences.items()}
    means = {model.title: model.mean for model in models.values()}
    overall: list[Block] = [
        *(Text(_MEANINGS[name], lead=model.title) for name, model in models.items() if name != STUDY),
        measures_table(
            "means",
            "The mean over the held-out sites, with 95% intervals.",
            [measure for measure in metrics.measures if not measure.where],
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
    files = [numbers_table(metrics.measures, model.sites, name=f"measures-{name}") for name, model in models.items()]
    return Page(
        f"{study.name}: what did privacy cost?",
        describe_task(study, in_words=True),
        [
            *(Text(finding, "finding") for finding in comparison_findings(comparison)),
            Text(f"{headline.title} is {headline.meaning}.", "small"),
            Items([SYNTHETIC] * comparison.synthetic, "cautions"),
            *files,
        ],
        [
            Section("Over all sites", overall),
            Section("By site", _by_site(headline, {model.title: model for model in models.values()}, differences)),
            Section("Methods", [Text(method)]),
        ],
        f"Study hash: {study.hash}",
        comparison.synthetic,
        warning="Not private: these figures are exact, and lie outside the study's epsilon.",
    )


def comparison_findings(comparison: Comparison) -> list[str]:
    """Return a sentence on the study's headline measure, and one on each other model's."""
    measure = metrics_of(comparison.study).headline
    means = estimates_of(measure, {name: model.mean for name, model in comparison.models.items()})
    if len(means) < len(comparison.models):
        return [f"Some site has no {measure.title}, so the models cannot be compared over all sites."]
    privacy = comparison.study.privacy
    setting = f"At epsilon {privacy.epsilon:g}" if privacy.enabled else "With no privacy noise"
    found = [f"{setting}, the study's mean {measure.title} at held-out sites was {means[STUDY].estimate:.3f}."]
    starts = {
        "without_dp": "Without the noise it was",
        "pooled": "With no noise and all patients in one place it was",
        "logistic": "The logistic baseline, under the study's privacy, reached",
    }
    for name, model in comparison.models.items():
        if model.difference and (gain := model.difference.mean[measure]):
            difference = estimate_text(gain, signed=True) + ", which may be chance" * (gain.low <= 0 <= gain.high)
            found.append(f"{starts[name]} {means[name].estimate:.3f}: a difference of {difference}.")
    return found


def _by_site(measure: Measure, values: Mapping[str, AcrossSites], gains: Mapping[str, AcrossSites]) -> list[Block]:
    def table(name: str, caption: str, columns: Mapping[str, AcrossSites], signed: bool) -> Table:
        rows = [
            [site, *(estimate_text(each.sites[site][measure], signed=signed) for each in columns.values())]
            for site in next(iter(values.values())).sites
        ]
        mean = ["Mean", *(estimate_text(each.mean[measure], signed=signed) for each in columns.values())]
        return Table(name, caption, ["Held-out site", *columns], [*rows, mean], totals=1)

    return [
        table("by-site", f"{measure.title} at each site, with 95% intervals.", values, signed=False),
        table("differences", f"{measure.title} less the study's, with paired 95% intervals.", gains, signed=True),
    ]
