"""The comparators beside the study's model: on the forest, calibration and decision plots, with paired differences."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from clinmm.evaluation.comparators import paired_measures
from clinmm.evaluation.metrics import TaskMetrics, metrics_of
from clinmm.evaluation.performance import estimates_of
from clinmm.evaluation.results import ComparatorResults, Results, Validation
from clinmm.report.blocks import forest, measures_table, numbers_table
from clinmm.report.figures import GREY, INK, MOST_ROWS, forest_plot, panels, short
from clinmm.report.page import Block, Figure, Items, Section, Table, Text
from clinmm.report.statements import count_text, estimate_text
from clinmm.statistics.estimates import Interval, Measure
from clinmm.study.words import counted

MODEL = "Study's model"
_COLOURS = (INK, "#b35900", "#2e7d32", "#7b1fa2", "#c2185b", "#00796b", "#5d4037")
_MARKERS = "os^Dv<>"
_Shown = Mapping[str, Validation]


def comparator_findings(results: Results) -> list[str]:
    """Return a paragraph on each comparator's headline measure, and on how the model differed from it."""
    paragraphs = []
    for name, found in results.comparators.items():
        measure = metrics_of(results.study).headline
        where, one = _overall(measure, found)
        if not one:
            paragraphs.append(
                f"No site had enough patients to estimate the {measure.title} of the comparator “{name}”."
            )
            continue
        text = f"The {measure.title} of the comparator “{name}” was {_with_interval(one)} {where}."
        there, gain = _overall(measure, found.difference) if found.difference else ("", None)
        if gain:
            verdict = "higher" if gain.low > 0 else "lower" if gain.high < 0 else "not clearly different"
            text += (
                f" On the same patients, that of the study's model was {verdict}: the difference was "
                f"{_with_interval(gain, '+')}{f' {there}' * (there != where)}."
            )
        paragraphs.append(text)
    return paragraphs


def comparator_sections(results: Results) -> list[Section]:
    if not results.comparators:
        return []
    study = results.study
    metrics = metrics_of(study)
    own = {MODEL: Validation(held_out=results.held_out, pooled=results.pooled)} if study.has_model else {}
    shown = {**own, **results.comparators}
    blocks: list[Block] = [
        Items([f"“{name}” is {comparator.in_words()}." for name, comparator in study.comparators.items()]),
        Text(
            "A patient whose score is missing, or who lacks a value that an equation needs, is left out of that "
            "comparator's figures. A score that only ranks has no calibration."
            + " The counts of patients hold noise." * bool(results.privacy)
            + (
                " Each difference is the study's model less the comparator, with both scored on the patients who "
                "remain. Its interval is paired, by DeLong's method on a joint table of the two scores"
                f"{', and holds the privacy noise' * bool(results.privacy)}."
            )
            * bool(own)
        ),
        *_forest(metrics.headline, shown),
    ]
    for number, (name, found) in enumerate(results.comparators.items(), 1):
        blocks += _of_comparator(f"comparator-{number}", name, found, metrics, study.comparators[name].only_ranks)
    styles = {name: {"color": c, "marker": m} for name, c, m in zip(shown, cycle(_COLOURS), cycle(_MARKERS))}
    if points := _curves(shown, "calibration"):
        ends = [max(p["predicted"], p["observed"]) for site in points.values() for own in site.values() for p in own]
        draw = partial(_calibration, styles=styles, top=min(1.0, 1.1 * max(ends)))
        caption = "Observed against predicted risk, with 95% intervals. Above the dotted line a risk was too low."
        blocks += panels("comparators-calibration", caption, points, draw, "Predicted risk", "Observed risk")
    if curves := _curves(shown, "decision_curve"):
        draw = partial(_decisions, styles=styles, highest=max(study.evaluation.thresholds))
        caption = "Decision curves. The highest is of most use. Dashed is flagging everyone, and dotted nobody."
        blocks += panels("comparators-decision-curve", caption, curves, draw, "Threshold", "Net benefit")
    return [Section("Comparators", blocks)]


def _overall(measure: Measure, found: Validation) -> tuple[str, Interval | None]:
    """Return the average over the sites or, where there is none, the most precise site's estimate."""
    if pooled := found.pooled[measure]:
        return f"on average over {counted(pooled.sites, 'site')}", pooled
    by_site = estimates_of(measure, found.held_out)
    site = min(by_site, key=lambda site: by_site[site].se, default="")
    return f"at {site}" + ", the site with the narrowest interval" * (len(by_site) > 1), by_site.get(site)


def _with_interval(one: Interval, sign: str = "") -> str:
    return f"{one.estimate:{sign}z.3f} (95% interval {one.low:{sign}z.3f} to {one.high:{sign}z.3f})"


def _forest(measure: Measure, shown: _Shown) -> list[Block]:
    """Return a forest plot with a row for each model at each site, and then one for each on average."""
    groups: dict[str, dict[str, Interval | None]] = {}
    for name, found in shown.items():
        for site, result in found.held_out.items():
            groups.setdefault(f"{site}:", {})[name] = result[measure]
    groups["Pooled, all sites:"] = {name: found.pooled[measure] for name, found in shown.items()}
    drawn = [
        {f"{site} {name}": one for name, one in rows.items()} for site, rows in groups.items() if any(rows.values())
    ]
    span = [end for rows in drawn for one in rows.values() if one for end in (one.low, one.high)]
    step = MOST_ROWS // len(shown)
    return [
        Figure(
            "comparators-forest" + f"-{start // step + 1}" * bool(start),
            "Continued." if start else f"The {measure.title} of each. Guessing gives 0.5, the dotted line.",
            forest_plot(
                measure, {k: v for rows in drawn[start : start + step] for k, v in rows.items()}, None, 0.5, span, 40
            ),
        )
        for start in range(0, len(drawn), step)
    ]


def _of_comparator(file: str, name: str, found: ComparatorResults, metrics: TaskMetrics, ranks: bool) -> list[Block]:
    paired = paired_measures(metrics)
    measures = paired if ranks else list(dict.fromkeys([*paired, *metrics.brief]))
    table = measures_table(
        file, f"The comparator “{name}”, with 95% intervals.", measures, found.held_out, found.pooled
    )
    counts = [
        [count_text(result.patients), count_text(result.details.get("unscored"))] for result in found.held_out.values()
    ]
    counts += [["", ""]] * table.totals
    rows = [[row[0], *numbers, *row[1:]] for row, numbers in zip(table.rows, counts, strict=True)]
    blocks: list[Block] = [
        replace(table, header=["Site", "Scored", "No score", *table.header[1:]], rows=rows),
        numbers_table(metrics.measures, found.held_out, found.pooled, f"{file}-measures"),
    ]
    if not (difference := found.difference):
        return blocks
    gains = [replace(measure, title=f"Difference in {measure.title}", scale="plain") for measure in paired]
    caption = f"The study's model less “{name}”, on the same patients. Above zero the model ranks them better."
    figures = forest(gains[0], difference.held_out, difference.pooled, 0, caption)
    blocks += [replace(each, name=f"{file}-{each.name}") for each in figures if isinstance(each, Figure)]
    by_row: dict[str, Any] = {
        **difference.held_out,
        **({"Pooled": difference.pooled} if difference.pooled[gains[0]] else {}),
    }
    signed = [[site, *(estimate_text(one[m], signed=True) for m in gains)] for site, one in by_row.items()]
    header = ["Site", *(measure.title for measure in gains)]
    is_shown = not figures or len(gains) > 1
    return [*blocks, Table(f"{file}-difference", caption, header, signed, style="" if is_shown else "file")]


def _curves(shown: _Shown, key: str) -> dict[str, dict[str, Any]]:
    """Return each model's curve by site, unless no comparator has one."""
    found: dict[str, dict[str, Any]] = {}
    for name, each in shown.items():
        for site, result in each.held_out.items():
            if curve := result.details.get(key):
                found.setdefault(site, {})[name] = curve
    return {site: curves for site, curves in found.items() if curves.keys() - {MODEL}}


def _calibration(axes: Axes, by_name: Mapping[str, Any], styles: Mapping[str, Any], top: float) -> None:
    axes.plot([0, top], [0, top], color=GREY, linestyle=":")
    for name, points in by_name.items():
        predicted, observed, low, high = ([p[key] for p in points] for key in ("predicted", "observed", "low", "high"))
        axes.vlines(predicted, low, high, color=styles[name]["color"], linewidth=0.8, alpha=0.4)
        axes.plot(predicted, observed, markersize=3, linewidth=0.8, label=short(name, 16), **styles[name])
    axes.set(xlim=(0, top), ylim=(0, top))
    axes.legend(fontsize=7, frameon=False, loc="upper left")


def _decisions(axes: Axes, by_name: Mapping[str, Any], styles: Mapping[str, Any], highest: float) -> None:
    first = next(iter(by_name.values()))
    rate = first["outcome_rate"]
    risks = np.array(first["threshold"])
    axes.axhline(0, color=GREY, linestyle=":")
    axes.plot(risks, (rate - risks) / (1 - risks), color=GREY, linestyle="--", linewidth=1)
    for name, curve in by_name.items():
        axes.plot(risks, curve["net_benefit"], markersize=3, markevery=10, lw=1, label=short(name, 16), **styles[name])
    axes.set(xlim=(0, min(1, max(1.2 * highest, 1.5 * rate))), ylim=(-0.25 * rate, 1.1 * rate))
    axes.legend(fontsize=7, frameon=False, loc="upper right")
