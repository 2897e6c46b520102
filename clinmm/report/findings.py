"""The report's opening: what a study found, in words for a reader who is no statistician."""

from collections.abc import Mapping
from typing import Any

from clinmm.evaluation.metrics import metrics_of

WIDEST_FORECAST = 0.5
"""For an AUROC, that is all the way from guessing to perfect."""
WIDEST_RATIO = 4
"""The same for an error, which has a unit."""


def findings(results: Mapping[str, Any]) -> list[str]:
    kind = metrics_of(results["study"])
    measure, pooled = kind.headline, results["pooled"]
    found = {site: metrics for site, metrics in results["held_out"].items() if metrics[measure.key]}
    if not found:
        return ["No site gave an estimate, so this study says nothing of how the model does at a site it never saw."]
    ranked = sorted((metrics[measure.key]["estimate"], site) for site, metrics in found.items())
    (lowest, worst), (highest, best) = ranked[0], ranked[-1]
    form = ".2g" if measure.scale == "log" and highest < 0.1 else ".2f"  # An error may be of any size.
    unseen = not any(results["sites"][site]["seen"] for site in found)
    if len(found) == 1:
        one = found[best][measure.key]
        text = (
            f"At {best}, {'which the model never saw, its' if unseen else 'the'} {measure.title} was {highest:{form}} "
            f"(95% interval {one['low']:{form}} to {one['high']:{form}})."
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
    if together := pooled[measure.key]:
        low, high = together["prediction_low"], together["prediction_high"]
        is_narrow = high < WIDEST_RATIO * low if measure.scale == "log" else high - low < WIDEST_FORECAST
        text += f" The average was {together['estimate']:{form}}. " + (
            f"At a new site like these, expect between {low:{form}} and {high:{form}}."
            if is_narrow
            else "These sites are too few or too unlike to say what to expect at a new one."
        )
    else:
        reason = pooled.get("not_estimated", "a site's estimate lies at the very end of the scale")
        text += f" There is no average, and no forecast for a new site: {reason}."
    return [text, *kind.findings(found)]
