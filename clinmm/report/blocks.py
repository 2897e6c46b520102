"""Measures by site, as the tables and forest plots that the sections of every kind are made of."""

from collections.abc import Mapping, Sequence

from clinmm.report.figures import MOST_ROWS, forest_plot
from clinmm.report.page import Block, Figure, Table
from clinmm.report.statements import estimate_text, prediction_text
from clinmm.statistics.estimates import Estimates, Measure


def measures_table(
    name: str,
    caption: str,
    measures: Sequence[Measure],
    by_row: Mapping[str, Estimates],
    pooled: Estimates | None = None,
    first: str = "Site",
) -> Table:
    def row(label: str, metrics: Estimates) -> list[str]:
        return [label, *(estimate_text(metrics[m.key], m.digits) for m in measures)]

    totals = []
    if pooled and any(pooled[m.key] for m in measures):
        totals = [
            row("Pooled", pooled),
            ["At a new site", *(prediction_text(pooled[m.key], m.digits) for m in measures)],
            ["Heterogeneity, I²", *(f"{one['i_squared']:.0%}" if (one := pooled[m.key]) else "" for m in measures)],
        ]
    rows = [*(row(label, metrics) for label, metrics in by_row.items()), *totals]
    return Table(name, caption, [first, *(measure.title for measure in measures)], rows, len(totals))


def forest(
    measure: Measure, by_site: Mapping[str, Estimates], pooled: Estimates | None, reference: float | None, caption: str
) -> list[Block]:
    """Nothing, where there are no sites to compare."""
    rows, together = {site: metrics[measure.key] for site, metrics in by_site.items()}, (pooled or {}).get(measure.key)
    if len(rows) < 2 or not any(rows.values()):
        return []
    if together:
        caption += " The diamond is the average site, and the thick bar the 95% prediction interval for a new one."
    name = f"forest-{measure.key.replace('_', '-')}"
    ends = ("low", "high", "prediction_low", "prediction_high")
    span = [one[end] for one in (*rows.values(), together) if one for end in ends if end in one]
    parts = [dict(list(rows.items())[start : start + MOST_ROWS]) for start in range(0, len(rows), MOST_ROWS)]
    return [
        Figure(
            f"{name}-{number + 1}" if number else name,
            "Continued." if number else caption,
            forest_plot(measure, part, together if part is parts[-1] else None, reference, span),
        )
        for number, part in enumerate(parts)
    ]


def numbers_table(
    measures: Sequence[Measure],
    by_site: Mapping[str, Estimates],
    pooled: Estimates | None = None,
    name: str = "measures",
) -> Table:
    """Every estimate at full precision, one to a row, for other programs. A pooled row has no site."""
    keys = (
        "estimate",
        "se",
        "low",
        "high",
        *(("prediction_low", "prediction_high", "tau", "i_squared") if pooled else ()),
    )
    rows = [
        [site, measure.key, *(one.get(key, "") for key in keys)]
        for site, metrics in (*by_site.items(), ("", pooled or {}))
        for measure in measures
        if (one := metrics.get(measure.key))
    ]
    return Table(name, "", ["site", "measure", *keys], rows, style="file")
