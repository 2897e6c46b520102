"""The report's opening: what a study found, in words for a reader who is no statistician."""

from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.performance import estimates_of
from clinmm.evaluation.results import Results

WIDEST_FORECAST = 0.5
"""For an AUROC, that is all the way from guessing to perfect."""
WIDEST_RATIO = 4
"""The same for an error, which has a unit."""


def findings(results: Results) -> list[str]:
    """Return the paragraph on the headline measure, and then the task's own."""
    metrics = metrics_of(results.study)
    measure = metrics.headline
    if not (found := estimates_of(measure, results.held_out)):
        return ["No site gave an estimate, so this study says nothing of how the model does at a site it never saw."]
    lowest, worst = min((one.estimate, site) for site, one in found.items())
    highest, best = max((one.estimate, site) for site, one in found.items())
    form = ".2g" if measure.scale == "log" and highest < 0.1 else ".2f"  # An error may be of any size.
    unseen = not any(results.sites[site].seen for site in found)
    if len(found) == 1:
        one = found[best]
        text = (
            f"At {best}, {'which the model never saw, its' if unseen else 'the'} {measure.title} was {highest:{form}} "
            f"(95% interval {one.low:{form}} to {one.high:{form}})."
        )
    else:
        same = f"{lowest:{form}}" == f"{highest:{form}}"
        spread = (
            f"was {lowest:{form}} at each"
            if same
            else f"ran from {lowest:{form}} ({worst}) to {highest:{form}} ({best})"
        )
        text = (
            f"At {len(found)} sites{' that the model never saw, its' if unseen else ', the'} {measure.title} {spread}."
        )
    if together := results.pooled[measure]:
        low, high = together.prediction_low, together.prediction_high
        is_narrow = high < WIDEST_RATIO * low if measure.scale == "log" else high - low < WIDEST_FORECAST
        text += f" The average was {together.estimate:{form}}. " + (
            f"At a new site like these, expect between {low:{form}} and {high:{form}}."
            if is_narrow
            else "These sites are too few or too unlike to say what to expect at a new one."
        )
    else:
        reason = results.pooled.not_estimated or "a site's estimate lies at the very end of the scale"
        text += f" There is no average, and no forecast for a new site: {reason}."
    return [text, *metrics.findings({site: results.held_out[site] for site in found})]
