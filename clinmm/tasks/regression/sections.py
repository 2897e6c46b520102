"""What a report shows of a regression."""

from functools import partial

from matplotlib.axes import Axes

from clinmm.evaluation.performance import BySite, Pooled
from clinmm.report.blocks import forest, measures_table
from clinmm.report.figures import GREY, INK, panels
from clinmm.report.page import Block, Section, Text
from clinmm.statistics.estimates import Estimates
from clinmm.tasks.regression.metrics import Metrics

_SHARE_ABOVE = {
    "median": "The model predicts a median, so half of the real values should lie above their prediction. "
    "A higher share means that it predicts too little.",
    "mean": "The model predicts a mean, so with a long upper tail fewer than half of the real values lie above it.",
}


def sections(metrics: Metrics, by_site: BySite, pooled: Pooled | None) -> list[Section]:
    in_unit = f", in {metrics.unit}" * bool(metrics.unit)
    performance: list[Block] = [
        *forest(metrics.mae, by_site, pooled, None, f"The mean absolute error at each site{in_unit}."),
        *forest(
            metrics.saved, by_site, pooled, 0, "What the model saves. At the dotted line, the median does as well."
        ),
        measures_table("performance", f"Performance{in_unit}, with 95% intervals.", metrics.measures, by_site, pooled),
        Text(
            "The MAE of the median is the error of predicting the site's own median for every patient, and the MAE "
            "saved is that less the model's. " + _SHARE_ABOVE[metrics.predicts],
            "small",
        ),
    ]
    if any(result[metrics.mae] and not result[metrics.saved] for result in by_site.values()):
        far = "A site whose median lies over 1.5 scales from task.quantity.centre gets no MAE of the median."
        performance.append(Text(far, "small"))
    drawn = {site: points for site, result in by_site.items() if (points := result.details.get("calibration"))}
    if not drawn:
        return [Section("Performance", performance)]
    keys = ("predicted", "lower_quartile", "upper_quartile")
    values = [point[key] for points in drawn.values() for point in points for key in keys]
    calibration = panels(
        "calibration",
        f"Real against predicted values{in_unit}, for groups of like predictions. Dots are medians, and belong on the "
        "dotted line. Bars hold the middle half of the patients.",
        drawn,
        partial(_calibration, ends=[min(values), max(values)]),
        "Predicted",
        "Real",
    )
    return [Section("Performance", performance), Section("Calibration", calibration)]


def _calibration(axes: Axes, points: list[Estimates], ends: list[float]) -> None:
    predicted, median, low, high = (
        [point[key] for point in points] for key in ("predicted", "median", "lower_quartile", "upper_quartile")
    )
    axes.plot(ends, ends, color=GREY, linestyle=":")
    axes.vlines(predicted, low, high, color=INK, linewidth=1)
    axes.plot(predicted, median, "o-", color=INK, markersize=3, linewidth=0.8)
