"""The report's opening: what a study found, in words for a reader who is no statistician."""

from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.performance import estimates_of
from clinmm.evaluation.results import Results
from clinmm.report.description import description_findings
from clinmm.statistics.estimates import Measure


def findings(results: Results) -> list[str]:
    """Return the paragraph on the headline measure, and then the task's own."""
    if not results.study.has_model:
        return description_findings(results)
    metrics = metrics_of(results.study)
    measure = metrics.headline
    if not (estimates_of(measure, results.held_out) or results.pooled[measure]):
        return ["No site gave an estimate, so this study says nothing of how the model does at a site it never saw."]
    estimated = {site: result for site, result in results.held_out.items() if result.has_estimates}
    return [f"{_at_sites(results, measure)} {_together(results, measure)}", *metrics.findings(estimated)]


def _form(results: Results, measure: Measure) -> str:
    """Return the format of a value. An error may be of any size."""
    highest = max((one.estimate for one in estimates_of(measure, results.held_out).values()), default=1)
    return ".2g" if measure.scale == "log" and highest < 0.1 else ".2f"


def _at_sites(results: Results, measure: Measure) -> str:
    if not (found := estimates_of(measure, results.held_out)):
        return f"No site had enough patients for its own {measure.title}."
    lowest, worst = min((one.estimate, site) for site, one in found.items())
    highest, best = max((one.estimate, site) for site, one in found.items())
    form = _form(results, measure)
    unseen = not any(results.sites[site].seen for site in found)
    if len(found) == 1:
        one = found[best]
        return (
            f"At {best}, {'which the model never saw, its' if unseen else 'the'} {measure.title} was {highest:{form}} "
            f"(95% interval {one.low:{form}} to {one.high:{form}})."
        )
    same = f"{lowest:{form}}" == f"{highest:{form}}"
    spread = (
        f"was {lowest:{form}} at each" if same else f"ran from {lowest:{form}} ({worst}) to {highest:{form}} ({best})"
    )
    return f"At {len(found)} sites{' that the model never saw, its' if unseen else ', the'} {measure.title} {spread}."


def _together(results: Results, measure: Measure) -> str:
    if not (together := results.pooled[measure]):
        reason = results.pooled.not_estimated or "a site's estimate lies at the very end of the scale"
        return f"There is no average, and no forecast for a new site: {reason}."
    form = _form(results, measure)
    low, high = together.prediction_low, together.prediction_high
    has_more = together.sites > len(estimates_of(measure, results.held_out))
    over = f" over {together.sites} sites, with those too small for a figure of their own," * has_more
    return f"The average{over} was {together.estimate:{form}}. " + (
        f"At a new site like these, expect between {low:{form}} and {high:{form}}."
        if measure.is_informative(low, high)
        else "These sites are too few or too unlike to say what to expect at a new one."
    )
