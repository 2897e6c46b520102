"""A site's own report: was it worth joining?"""

from clinmm.evaluation.classifier import Classifier
from clinmm.evaluation.exact import Joining, SiteResults
from clinmm.evaluation.metrics import TaskMetrics, describe_task, metrics_of
from clinmm.report.blocks import about, measures_table, numbers_table
from clinmm.report.description import outcome_sections, rate_finding
from clinmm.report.figures import forest_plot
from clinmm.report.flow import flow_sections
from clinmm.report.page import Block, Figure, Items, Page, Section, Table, Text
from clinmm.report.statements import SYNTHETIC, count_text, estimate_text
from clinmm.report.table_one import table_one_sections
from clinmm.statistics.estimates import FEWEST_PER_CLASS
from clinmm.study.registry import TASKS
from clinmm.study.words import counted

METRICS, RECALIBRATION = "metrics.json", "recalibration.json"
JOINT, ALONE = "The study's model", "This site alone"
_EXACT = "These figures are exact, and so not private. Keep this page at the site."


def site_report(results: SiteResults) -> Page:
    study = results.study
    site = results.site
    metrics = metrics_of(study)
    patients = [*flow_sections(results.flow), *table_one_sections(results.table_one or {}, 0, study.task)]
    if not study.has_model:
        return _description(results, metrics, patients)
    which = "which was trained here too, and may be flattered" if results.seen else "which was trained without it"
    return Page(
        f"{study.name} at {site}",
        f"{describe_task(study, in_words=True)} These figures are for the model that this site scored, {which}.",
        [
            *about(study),
            *(Text(text, "finding") for text in (*_verdict(results, metrics), *metrics.findings({site: results}))),
            Text(f"{metrics.headline.title} is {metrics.headline.meaning}.", "small"),
            Items([SYNTHETIC] * results.synthetic + results.warnings, "cautions"),
            numbers_table(metrics.measures, {site: results}),
        ],
        [
            *([_joining(results, results.joining, metrics)] if results.joining else []),
            *([_comparators(results, metrics)] if results.comparators else []),
            *TASKS.part(study.task.kind, "sections")(metrics, {site: results}, None),
            *([_subgroups(results, metrics)] if results.subgroups else []),
            _recalibration(results, metrics),
            _flow(results, metrics),
            *patients,
        ],
        f"Study hash: {study.hash}",
        results.synthetic,
        warning=_EXACT,
    )


def _description(results: SiteResults, metrics: TaskMetrics, patients: list[Section]) -> Page:
    study, outcome = results.study, results.outcome
    finding = f"The cohort held {counted(results.patients, 'patient')} here."
    return Page(
        f"{study.name} at {results.site}",
        describe_task(study, in_words=True),
        [
            *about(study),
            Text(finding + (rate_finding(metrics, outcome) if outcome else ""), "finding"),
            Items([SYNTHETIC] * results.synthetic + results.warnings, "cautions"),
        ],
        [
            *patients,
            *(outcome_sections(study, {results.site: outcome}) if outcome else []),
            *([_comparators(results, metrics)] if results.comparators else []),
            _flow(results, metrics),
        ],
        f"Study hash: {study.hash}",
        results.synthetic,
        warning=_EXACT,
    )


def _verdict(results: SiteResults, metrics: TaskMetrics) -> list[str]:
    """Return whether it was worth joining, or nothing for a task that has no model of a site's own."""
    if not metrics.own_model_text:
        return []
    measure = metrics.headline
    joining = results.joining
    joint = results[measure]
    if not (joining and joint and (alone := joining.alone[measure]) and (gain := joining.difference[measure])):
        return ["Was it worth joining? This site has too few patients to build a model of its own, or to compare one."]
    answer = "There is no clear difference."
    if not gain.low <= 0 <= gain.high:
        answer = "Yes." if (gain.estimate < 0) == (measure.better == "lower") else "Not for accuracy."
    model = "The study's model" if results.seen else "Without having seen this site, the study's model"
    return [
        f"Was it worth joining? {answer} {model} reached {measure.title} {joint.estimate:.3f} here. A model of this "
        f"site's data alone reached {alone.estimate:.3f}. The difference is {estimate_text(gain, signed=True)}."
    ]


def _joining(results: SiteResults, joining: Joining, metrics: TaskMetrics) -> Section:
    rows = [
        [
            measure.label,
            *(estimate_text(each[measure], measure.digits) for each in (results, joining.alone)),
            estimate_text(joining.difference[measure], measure.digits, signed=True),
            measure.better if isinstance(measure.better, str) else f"nearer {measure.better:g}",
        ]
        for measure in metrics.measures
        if measure.compared and joining.difference[measure]
    ]
    text = (
        f"The site's own model is {metrics.own_model_text}, with no privacy noise. "
        f"It was cross-validated in {joining.folds} folds of patients, and tuned inside each. "
        "Both models scored the same stays, so the differences are paired. The comparison is hard on the study: its "
        "final model also learns from this site, if the site trained."
    )
    header = ["Measure", JOINT, ALONE, "Difference", "Better is"]
    return Section("Was it worth joining?", [Text(text), Table("joining", "With 95% intervals.", header, rows)])


def _comparators(results: SiteResults, metrics: TaskMetrics) -> Section:
    rows = [
        [
            name,
            f"{found.own.details['unscored']:,}",
            measure.label,
            estimate_text(found.own[measure], measure.digits),
            estimate_text(found.difference[measure], measure.digits, signed=True) if found.difference else "",
        ]
        for name, found in results.comparators.items()
        for measure in metrics.brief
        if found.own[measure] or measure == metrics.headline
    ]
    header = ["Comparator", "Stays with no score", "Measure", "Its value", "The study's model less it"]
    caption = "On the stays that each could score, with 95% intervals. Differences are paired, by DeLong's method."
    if not results.study.has_model:
        header, rows, caption = header[:-1], [row[:-1] for row in rows], caption.partition(" Differences")[0]
    return Section("Comparators", [Table("comparators", caption, header, rows)])


def _subgroups(results: SiteResults, metrics: TaskMetrics) -> Section:
    groups = {f"{title} ({found.stays:,})": found for title, found in results.subgroups.items()}
    rows, overall = {title: found[metrics.headline] for title, found in groups.items()}, results[metrics.headline]
    caption = f"By subgroup. Each needs {metrics.enough_text}."
    blocks: list[Block] = [measures_table("subgroups", caption, metrics.brief, groups, first="Subgroup (stays)")]
    if overall and any(rows.values()):
        plot = forest_plot(metrics.headline, rows, None, overall.estimate)
        blocks.insert(
            0, Figure("subgroups", f"{metrics.headline.title} by subgroup. The dotted line is all stays.", plot)
        )
    return Section("Subgroups", blocks)


def _recalibration(results: SiteResults, metrics: TaskMetrics) -> Section:
    final, found = results.final_model, results.recalibration
    if final is None:
        return Section("The final model", [Text("There is none, since the study ended early.")])
    caption = "The final model at this site, as it was saved." + final.trained_here * (
        " It was trained on these patients, so these figures flatter it. Check it on later ones."
    )
    blocks: list[Block] = [measures_table("final-model", caption, metrics.brief, {results.site: final})]
    if not isinstance(metrics, Classifier):
        return Section("The final model", blocks)
    if found is None:
        return Section("Recalibration", [Text(f"It needs {FEWEST_PER_CLASS} stays in every class."), *blocks])
    named = list(zip(metrics.classes, found.intercepts, strict=True))[1:]
    shifts = ", ".join(f"{value:+.2f}" + f" for {name}" * (len(named) > 1) for name, value in named)
    slope = (
        f"multiplies the final model's log-odds by {found.slope:.2f} and adds {shifts}"
        if found.slope != 1
        else f"adds {shifts} to the final model's log-odds (the site is too small to fit a slope as well)"
    )
    text = (
        f"To fit this site's patients, {RECALIBRATION} {slope}. "
        f"Use it with: clinmm predict MODEL SITE --recalibration {RECALIBRATION} --out risks.csv"
    )
    return Section("Recalibration", [Text(text), *blocks])


def _flow(results: SiteResults, metrics: TaskMetrics) -> Section:
    excluded, impossible = results.excluded, results.impossible_values
    unit = f"{metrics.task.row_name.capitalize()}s"
    counts = [
        (f"{unit} found", results.stays + sum(excluded.values())),
        *((f"Left out, as they {why}", count) for why, count in excluded.items()),
        (f"{unit} evaluated, of {results.patients:,} patients", results.stays),
        *((f"Of those, {name}", count) for name, count in zip(metrics.classes, results.classes, strict=True)),
    ]
    rows = [[title, count_text(count)] for title, count in counts]
    blocks: list[Block] = [Table("flow", "From the site's data to the cohort.", ["", unit], rows)]
    if impossible:
        listed = ", ".join(f"{name} {count:,}" for name, count in sorted(impossible.items(), key=lambda item: -item[1]))
        blocks.append(Text(f"Impossible values, treated as missing: {listed}.", "small"))
    blocks.append(Text(f"Intervals allow for patients with several {unit.lower()}.", "small"))
    return Section("Participants", blocks)
