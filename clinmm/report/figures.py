"""Figures for every kind of task, as SVG. Position, shape and labels tell things apart, never colour alone."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from clinmm.report.page import Block, Figure
from clinmm.report.statements import estimate_text, prediction_text
from clinmm.statistics.estimates import Interval, Measure, PooledEstimate

if TYPE_CHECKING:  # Matplotlib is imported with the first figure, since `predict` imports this file and draws nothing.
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure as Canvas

INK, ACCENT, GREY = "#0b5394", "#b35900", "#6b6b6b"
WIDTH = 9.0
MOST_PANELS, MOST_ROWS = 12, 30
"""What one printed page holds."""
_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # A site's name is text, whatever signs it holds.
    "svg.fonttype": "none",
    "svg.hashsalt": "clinmm",
    "font.family": "sans-serif",
}


@contextmanager
def _styled() -> Iterator[None]:
    from matplotlib import rc_context

    with rc_context(_STYLE):
        yield


def _canvas(height: float) -> "Canvas":
    from matplotlib.figure import Figure as Canvas

    return Canvas((WIDTH, height))


@_styled()
def forest_plot(
    measure: Measure,
    rows: Mapping[str, Interval | None],
    pooled: PooledEstimate | None,
    reference: float | None = None,
    span: Sequence[float] = (),
    longest_label: int = 32,
) -> bytes:
    """Draw a row for each site, and beneath them the pooled estimate and the range to expect at a new site.

    The axis also takes in `span`, so that several plots can share it.
    """
    from matplotlib.ticker import FixedLocator, NullLocator, StrMethodFormatter

    labels = {
        row: (short(name, longest_label), estimate_text(one, measure.digits))
        for row, (name, one) in enumerate(rows.items())
    }
    places: dict[float, tuple[str, str]] = dict(labels.items())
    if pooled:
        places[len(rows) + 0.3] = ("Pooled", estimate_text(pooled, measure.digits))
        places[len(rows) + 1.3] = ("At a new site", prediction_text(pooled, measure.digits))
    height = 0.75 + 0.3 * (max(places) + 1.2)
    left = (0.3 + 0.085 * max(len(name) for name, _ in places.values())) / WIDTH
    canvas = _canvas(height)
    axes = canvas.add_axes((left, 0.6 / height, 0.76 - left, 1 - 0.65 / height))
    ends = [*span] if reference is None else [*span, reference]
    for row, one in enumerate(rows.values()):
        if one:
            axes.hlines(row, one.low, one.high, color=INK)
            axes.plot(one.estimate, row, "s", color=INK)
            ends += [one.low, one.high]
    if pooled:
        below, centre = len(rows) + 0.3, pooled.estimate
        axes.fill([pooled.low, centre, pooled.high, centre], [below, below - 0.3, below, below + 0.3], color=INK)
        axes.hlines(below + 1, pooled.prediction_low, pooled.prediction_high, color=ACCENT, linewidth=5)
        ends += [pooled.low, pooled.high, pooled.prediction_low, pooled.prediction_high]
    if reference is not None:
        axes.axvline(reference, color=GREY, linestyle=":")
    low, high = min(ends, default=0), max(ends, default=1)
    if measure.scale == "log" and measure.better == 1:
        axes.set(xscale="log", xlim=(max(low, 0.05) / 1.1, min(high, 20) * 1.1))
        ticks = (0.1, 0.25, 0.5, 1, 2, 4, 10) if high > 4 * low else (0.25, 0.33, 0.5, 0.67, 0.8, 1, 1.25, 1.5, 2, 3, 4)
        axes.xaxis.set(major_locator=FixedLocator(ticks), minor_locator=NullLocator())
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    else:
        margin = 0.04 * (high - low) + 1e-3
        axes.set_xlim(low - margin, 1 if measure.scale == "logit" else high + margin)
    axes.set(ylim=(max(places) + 0.6, -0.6), yticks=[], xlabel=f"{measure.title}, with its 95% interval")
    axes.spines.left.set_visible(False)
    axes.grid(axis="x", color="#e8e8e8")
    axes.set_axisbelow(True)
    for place, (name, text) in places.items():
        style: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "center"}
        style["weight"] = "bold" if place > len(rows) else "normal"
        axes.text(-0.02, place, name, ha="right", **style)
        axes.text(1.03, place, text, **style)
    return _svg(canvas)


@_styled()
def panels(
    name: str, caption: str, by_site: Mapping[str, Any], draw: Callable[["Axes", Any], None], x: str, y: str
) -> list[Block]:
    """Draw a small plot for each site, in as many figures as keep each within a printed page."""
    sites, figures = list(by_site), list[Block]()
    columns = 4 if len(sites) == 4 or len(sites) > 6 else min(3, len(sites))
    cell = min(3.2, (WIDTH - 0.4) / max(columns, 1))
    for start in range(0, len(sites), MOST_PANELS):
        shown = sites[start : start + MOST_PANELS]
        height = math.ceil(len(shown) / columns) * (cell + 0.1) + 0.3
        canvas, margin = _canvas(height), (WIDTH - columns * cell) / 2
        for number, site in enumerate(shown):
            row, column = divmod(number, columns)
            corner = (margin + 0.55 + column * cell) / WIDTH, 1 - ((row + 1) * (cell + 0.1) - 0.3) / height
            axes = canvas.add_axes((*corner, (cell - 0.5) / WIDTH, (cell - 0.5) / height))
            axes.tick_params(labelsize=8)
            axes.locator_params(nbins=4)
            axes.set_title(short(site, int(11 * cell)))
            axes.set(xlabel=x if number + columns >= len(shown) else "", ylabel="" if column else y)
            draw(axes, by_site[site])
        suffix = f"-{start // MOST_PANELS + 1}" if start else ""
        figures.append(Figure(name + suffix, "Continued." if start else caption, _svg(canvas)))
    return figures


def short(name: str, most: int = 32) -> str:
    shown = "".join(character if character.isprintable() else " " for character in name)
    return shown if len(shown) <= most else f"{shown[: most // 2 - 1]}…{shown[-(most // 2) :]}"


def _svg(canvas: "Canvas") -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, with its own fonts.
        canvas.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


@_styled()
def flow_diagram(first: str, left_out: Sequence[str], last: str) -> bytes:
    """Draw two boxes with an arrow between them, from which a branch leads to each group that was left out."""
    texts = [textwrap.fill(text, 68) for text in left_out]
    heights = [0.42 + 0.17 * text.count("\n") for text in texts]
    height = 1.3 + sum(heights)
    canvas = _canvas(height)
    axes = canvas.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(height, 0))
    axes.set_axis_off()
    arrow = {"arrowstyle": "-|>", "color": GREY, "shrinkA": 0, "shrinkB": 0}
    box = {"boxstyle": "square,pad=0.5", "facecolor": "white", "edgecolor": GREY}
    axes.annotate("", (1.7, height - 0.5), (1.7, 0.3), arrowprops=arrow)
    for text, at in ((first, 0.3), (last, height - 0.3)):
        axes.text(1.7, at, text, ha="center", va="center", weight="bold", bbox=box | {"edgecolor": INK})
    top = 0.62
    for text, own in zip(texts, heights, strict=True):
        axes.annotate("", (3.1, top + own / 2), (1.7, top + own / 2), arrowprops=arrow)
        axes.text(3.2, top + own / 2, text, va="center", bbox=box)
        top += own
    return _svg(canvas)
