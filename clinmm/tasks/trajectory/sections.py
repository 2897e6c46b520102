"""What a report shows of a trajectory."""

from datetime import timedelta
from functools import partial

from matplotlib.axes import Axes

from clinmm.evaluation.performance import BySite, Pooled
from clinmm.report.blocks import forest, measures_table
from clinmm.report.figures import ACCENT, GREY, INK, panels
from clinmm.report.page import Block, Section, Text
from clinmm.statistics.estimates import Estimates
from clinmm.study.table import duration
from clinmm.tasks.binary.sections import sections as binary_sections
from clinmm.tasks.trajectory.metrics import COVERAGE, SAVED, Metrics


def sections(metrics: Metrics, by_site: BySite, pooled: Pooled | None) -> list[Section]:
    drawn = {site: result.details["course"] for site, result in by_site.items() if result.details.get("course")}
    horizon = duration(metrics.task.horizon)
    name, unit = ("Days", timedelta(days=1)) if horizon > timedelta(days=4) else ("Hours", timedelta(hours=1))
    ends = [
        end
        for points in drawn.values()
        for p in points
        for end in (p["forecast"], p["observed"] - p["margin"], p["observed"] + p["margin"])
    ]
    forecasts: list[Block] = [
        *forest(SAVED, by_site, pooled, 0, "The squared error saved. Right of the dotted line, the forecasts help."),
        measures_table("forecasts", "Errors of the forecasts, with 95% intervals.", metrics.of_errors, by_site, pooled),
        Text(
            f"MSE and MAE are the mean squared and absolute errors, in {metrics.unit}, at the times when "
            f"{metrics.name} was really measured. "
            "MSE saved is how much larger the MSE would be if the latest value were carried forward. "
            "Coverage is the share of measurements inside their 95% intervals, and width the mean length of those. "
            "VC, the variance calibration, is the mean of each squared error over its forecast variance. It is 1 at "
            "best, and above 1 where the forecasts are too sure. "
            "RNH is how far a forecast moves when noise is added to its inputs, as a share of its error. Patients who "
            "died or were not measured again say nothing here, so the courses are those of patients who were.",
            "small",
        ),
        *forest(
            COVERAGE, by_site, pooled, 0.95, "Coverage of the 95% intervals. Left of the line they are too narrow."
        ),
        *panels(
            "course",
            f"The mean change in {metrics.name} from its latest value, in {metrics.unit}: forecast (dashed) and "
            "observed (dots, with the 95% margin of their difference). Each measurement counts at the nearest of the "
            "study's times. Under DP the dashed line holds noise too.",
            drawn,
            partial(_course, unit=unit, last=horizon / unit, span=(min([0, *ends]), max([0, *ends]))),
            f"{name} after the prediction",
            "Mean change",
        ),
    ]
    first, *others = binary_sections(metrics.expansion, by_site, pooled)
    meaning = (
        "that a measurement within the horizon shows it, for a patient who is measured again as often as those at the "
        "training sites were."
        if metrics.course.calibrated
        else f"that a measurement at one of these times shows it: {metrics.times_text}. It is set against whether any "
        "real one did, so it seems too high where patients are measured less often than that."
    )
    about = Text(f"Expansion is {metrics.rise_text} above the latest value. Its risk is the probability {meaning}")
    return [
        Section("Forecasts", forecasts),
        Section("Risk of expansion", [about, *first.blocks]),
        *others,
    ]


def _course(axes: Axes, points: list[Estimates], unit: timedelta, last: float, span: tuple[float, float]) -> None:
    times = [duration(point["at"]) / unit for point in points]
    forecast, observed, margin = ([point[key] for point in points] for key in ("forecast", "observed", "margin"))
    axes.axhline(0, color=GREY, linestyle=":")
    axes.plot([0, *times], [0, *forecast], color=ACCENT, linestyle="--")
    axes.errorbar(times, observed, margin, fmt="o", color=INK, markersize=3, linewidth=1)
    room = 0.05 * (span[1] - span[0]) + 1e-9
    axes.set(xlim=(0, 1.05 * last), ylim=(span[0] - room, span[1] + room))
