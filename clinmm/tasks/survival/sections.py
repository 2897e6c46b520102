"""What a report shows of a survival task."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from clinmm.evaluation.performance import BySite, Performance, Pooled
from clinmm.report.blocks import forest, measures_table
from clinmm.report.figures import ACCENT, INK, panels
from clinmm.report.page import Block, Section, Table, Text
from clinmm.statistics.estimates import Measure
from clinmm.study.words import duration_in_words
from clinmm.tasks.binary.measures import OE_RATIO
from clinmm.tasks.binary.sections import calibration_panels
from clinmm.tasks.survival.measures import C_INDEX, COMPETING_RISK, OBSERVED, OF_MODEL
from clinmm.tasks.survival.metrics import Metrics

ALL_SITES = "All sites"


def sections(metrics: Metrics, by_site: BySite, pooled: Pooled | None) -> list[Section]:
    if not metrics.has_model:
        return [curve_section(metrics, by_site, pooled)]
    horizon = duration_in_words(metrics.task.horizon)
    performance: list[Block] = [
        *forest(C_INDEX, by_site, pooled, 0.5, "The C-index at each site. Guessing gives 0.5, the dotted line."),
        measures_table("performance", "Performance, with 95% intervals.", OF_MODEL, by_site, pooled),
        Text(
            f"The C-index covers follow-up until {horizon}. The AUROC is the chance that a patient who had the "
            "outcome by then is ranked above one who did not. O:E is the observed risk over the mean predicted risk; "
            "it and the calibration slope should be 1. The Brier score is the mean squared error of the risks, so "
            "lower is better.",
            "small",
        ),
    ]
    found = [Section("Performance", performance), curve_section(metrics, by_site, pooled)]
    if not (drawn := {site: result for site, result in by_site.items() if result.details.get("calibration")}):
        return found
    calibration: list[Block] = [
        Text(
            f"Do the risks predicted for {horizon} come true? An O:E ratio above 1 means that they are too low on "
            "average. A slope below 1 means that they are too extreme, and above 1 that they are too cautious."
        ),
        *forest(OE_RATIO, by_site, pooled, 1, "Observed over predicted risk at each site, on a log scale."),
        *calibration_panels(drawn),
    ]
    return [*found, Section("Calibration", calibration)]


def curve_section(metrics: Metrics, by_site: BySite, pooled: Pooled | None) -> Section:
    """Return the observed risks and their curves, which do not depend on a model."""
    task = metrics.task
    by_site = {**by_site, **_together(metrics, by_site)}
    drawn = {site: points for site, result in by_site.items() if (points := result.details.get("curves"))}
    unit, length = ("Years", task.days / 365.25) if task.days > 700 else ("Days", task.days)
    unit, length = ("Hours", 24 * task.days) if task.days <= 3 else (unit, length)
    keys = [measure.key for measure in metrics.observed]

    def plots(name: str, caption: str, title: str, *shown: Measure, survival: bool = False) -> list[Block]:
        ends = [one[2] for points in drawn.values() for point in points for m in shown if (one := point[m.key])]
        top = min(1.0, 1.05 * max(ends, default=1))
        draw = partial(_curves, shown=shown, length=length, top=top, survival=survival)
        return panels(name, caption, drawn, draw, unit, title)

    text = "The observed risk is one minus the Kaplan-Meier estimate of survival."
    blocks: list[Block] = []
    if task.causes > 1:
        text = (
            "The observed risk is the cumulative incidence of the outcome, by the Aalen-Johansen method. The "
            "Kaplan-Meier risk treats competing events as censoring, and so overstates how many have the outcome."
        )
        caption = "Cumulative incidence of the outcome (solid) and of competing events (dashed), with 95% intervals."
        blocks += plots("incidence", caption, "Cumulative incidence", OBSERVED, COMPETING_RISK)
    caption = "Kaplan-Meier curves, with 95% intervals." + " Competing events are censored." * (task.causes > 1)
    blocks += plots("kaplan-meier", caption, "Free of the outcome", metrics.observed[-1], survival=True)
    if ALL_SITES in by_site:
        text += f" “{ALL_SITES}” counts every patient alike" + ", and “Pooled” is the average site" * bool(pooled) + "."
    caption = f"Risks at {duration_in_words(task.horizon)}, with 95% intervals."
    rows = [
        [site, point["time"] * task.days, point["at_risk"], key, *point[key]]
        for site, points in drawn.items()
        for point in points
        for key in keys
        if point[key]
    ]
    header = ["site", "days", "at_risk", "measure", "estimate", "low", "high"]
    return Section(
        "Outcomes over time",
        [
            Text(text),
            measures_table("observed-risks", caption, metrics.observed, by_site, pooled),
            *blocks,
            *([_at_risk(metrics, by_site, unit, length)] if drawn else []),
            Table("curves", "", header, rows, style="file"),
        ],
    )


def _together(metrics: Metrics, by_site: BySite) -> BySite:
    """Return the curves of the sum of the sites' released tables."""
    tables = [table for result in by_site.values() if (table := result.details.get("follow_up"))]
    if len(tables) < 2 or ALL_SITES in by_site:
        return {}
    counts = np.sum([table["counts"] for table in tables], 0)
    noise = float(np.linalg.norm([table["noise"] for table in tables]))
    effect = max(table.get("design_effect", 1) for table in tables)
    found = metrics.released_curves(counts / effect, noise / effect)
    curves = [point | {"at_risk": round(effect * point["at_risk"])} for point in found["curves"]]
    return {ALL_SITES: Performance(**found | {"patients": max(0, round(counts.sum())), "curves": curves})}


def _at_risk(metrics: Metrics, by_site: BySite, unit: str, length: float) -> Table:
    times = metrics.curve.edges[: 0 : -max(1, metrics.task.intervals // 8)][::-1]
    rows = []
    for site, result in by_site.items():
        counts = {round(point["time"], 9): f"{point['at_risk']:,}" for point in result.details.get("curves", ())}
        if counts:
            rows.append([site, f"{result.stays or result.patients:,}", *(counts.get(round(t, 9), "") for t in times)])
    caption = f"The number still followed and free of any event, by {unit.lower()}."
    if any("follow_up" in result.details for result in by_site.values()):
        caption += " Between the first and the last column it is approximate, since times are released by interval."
    return Table("at-risk", caption, ["Site", "0", *(f"{length * time:.3g}" for time in times)], rows)


def _curves(
    axes: Axes,
    points: list[dict[str, list[float]]],
    shown: Sequence[Measure],
    length: float,
    top: float,
    survival: bool,
) -> None:
    for key, colour, style in zip((measure.key for measure in shown), (INK, ACCENT), ("-", "--"), strict=False):
        time, *risks = np.array([[0] * 4, *([point["time"], *point[key]] for point in points if point[key])]).T
        estimate, low, high = 1 - np.array(risks) if survival else risks
        axes.fill_between(length * time, low, high, color=colour, alpha=0.18, linewidth=0)
        axes.plot(length * time, estimate, color=colour, linestyle=style)
    axes.set(xlim=(0, length), ylim=(1 - top, 1) if survival else (0, top))
