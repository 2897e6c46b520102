"""The parts of a report that only a study with no model has."""

import math
from dataclasses import astuple

from clinmm.evaluation.metrics import TaskMetrics, metrics_of
from clinmm.evaluation.performance import BySite, Performance
from clinmm.evaluation.results import Results
from clinmm.evaluation.settings import StudySettings
from clinmm.report.figures import MOST_ROWS, forest_plot
from clinmm.report.flow import patients_text
from clinmm.report.page import Block, Figure, Section, Table, Text
from clinmm.report.table_one import SWAMPED, share_text
from clinmm.statistics.distributions import Figure as Share
from clinmm.statistics.estimates import Estimate, Measure, Z
from clinmm.study.registry import TASKS
from clinmm.study.words import counted, task_in_words

_RATE = Measure("rate", "Percentage of the patients", "plain", digits=1)


def description_findings(results: Results) -> list[str]:
    """Return one paragraph on the size of the cohort, and on its outcome."""
    if not (flow := results.flow):
        return ["No site released its counts, so this study says nothing of the cohort."]
    sizes = {site: counts[-1] for site, counts in flow.counts.items()}
    total, noise = sum(sizes.values()), math.hypot(*flow.noise.values())
    where = counted(len(sizes), "site")
    if total < 2 * Z * noise:
        return [f"The cohort at {where} held under {max(0, total) + Z * noise:.0f} patients, and perhaps none."]

    def size(site: str) -> str:
        text = patients_text(sizes[site], flow.noise[site]).removesuffix(SWAMPED)
        return f"{text.replace('≈', 'about ').replace('<', 'under ')} ({site})"

    text = f"The cohort held {patients_text(total, noise).replace('≈', 'about ')} patients at {where}"
    text += f", from {size(min(sizes, key=sizes.__getitem__))} to {size(max(sizes, key=sizes.__getitem__))}."
    if results.outcome:
        text += rate_finding(metrics_of(results.study), results.outcome.overall)
        rates = {site: one.estimate for site, found in results.outcome.sites.items() if (one := _rate(found))}
        if len(clear := [site for site in rates if not _is_swamped(results.outcome.sites[site])]) > 1:
            low, high = min(clear, key=rates.__getitem__), max(clear, key=rates.__getitem__)
            among = "the sites" if len(clear) == len(sizes) else f"the {len(clear)} sites large enough to tell"
            text += f" Across {among} it ranged from {rates[low]:.1%} ({low}) to {rates[high]:.1%} ({high})."
    return [text]


def rate_finding(metrics: TaskMetrics, found: Performance) -> str:
    """Return a space and a sentence on the outcome's rate, or nothing if there is no estimate."""
    if not (rate := _rate(found)):
        return ""
    if _is_swamped(found):
        return f" {metrics.rate_text()} was between {rate.low:.1%} and {rate.high:.1%} (95% interval)."
    return f" {metrics.rate_text()} was {rate.estimate:.1%} (95% interval {rate.low:.1%} to {rate.high:.1%})."


def _rate(found: Performance) -> Estimate | None:
    rate = found.details.get("rate")
    return Estimate(rate["estimate"], 0, rate["low"], rate["high"]) if isinstance(rate, dict) else rate


def _is_swamped(found: Performance) -> bool:
    return isinstance(rate := found.details["rate"], dict) and bool(rate["swamped"])


def outcome_sections(study: StudySettings, sites: BySite, overall: Performance | None = None) -> list[Section]:
    """Return the outcome's shares at each site, or the task's own curves."""
    metrics = metrics_of(study)
    if any("shares" not in found.details for found in sites.values()):
        return TASKS.part(study.task.kind, "sections")(metrics, sites, None)

    def row(title: str, found: Performance) -> list[str]:
        rate = _rate(found)
        cells = [share_text(one and Share(**one), found.patients or 0) for one in found.details["shares"]]
        return [title, *cells, f"{100 * rate.low:.1f} to {rate.high:.1%}" if rate else ""]

    rows = [row(*each) for each in (*sites.items(), *([("All sites", overall)] if overall else []))]
    header = ["Site", *(title[:1].upper() + title[1:] for title in metrics.classes), "95% interval of the last"]
    caption = "The outcome at each site, as n (%)."
    if any(SWAMPED in cell for cells in rows for cell in cells[1:]):
        caption += f" {SWAMPED} The privacy noise is too large for a figure to be given."
    blocks: list[Block] = [Table("outcome", caption, header, rows, totals=int(bool(overall)), style="dense")]
    rates = {site: _rate(found) for site, found in sites.items()}
    if overall and (together := _rate(overall)) and any(rates.values()) and len(rates) <= MOST_ROWS:
        percents = {site: one and Estimate(*(100 * end for end in astuple(one))) for site, one in rates.items()}
        caption = f"{metrics.rate_text()} at each site, with 95% intervals. The dotted line is all sites together."
        blocks.append(Figure("outcome", caption, forest_plot(_RATE, percents, None, 100 * together.estimate)))
    return [Section("Outcome", blocks)]


def description_methods(results: Results) -> Section:
    study = results.study
    metrics = metrics_of(study)
    metrics.task = task_in_words(study.task)
    private = results.privacy is not None
    cohort = metrics.cohort_text().replace("the time of prediction", "the start of follow-up")
    of_quartiles = "Woodruff's" if private else "those from ranks"
    analysis = (
        "No model was fitted. Each site released sums over its patients, with one stay of each, and no record left it. "
        "Values outside a feature's stated range were taken as missing. Intervals are 95%, and hold the sampling error"
        f"{' and the privacy noise' * private}: Wilson's for percentages, normal ones for means, and "
        f"{of_quartiles} for quartiles. A standardised difference is "
        "the difference of two means over the root of the mean of their variances. Figures for all sites are those "
        "of their patients taken together, and make no allowance for differences between sites."
    )
    return Section("Methods", [Text(cohort, lead="Cohort"), Text(analysis, lead="Analysis")])
