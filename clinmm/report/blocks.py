"""Measures by site, as the tables and forest plots that the sections of every task are made of."""

from collections.abc import Sequence

from clinmm.evaluation.performance import BySite, Performance, Pooled, every_estimate
from clinmm.evaluation.settings import StudySettings
from clinmm.report.figures import MOST_ROWS, forest_plot
from clinmm.report.page import Block, Figure, Table, Text
from clinmm.report.statements import estimate_text, prediction_text
from clinmm.statistics.estimates import Measure


def about(study: StudySettings) -> list[Text]:
    """Return the study's purpose, investigator and ethics reference, unless it states none of them."""
    stated = study.about.stated() if any(text for _, text in study.about) else {}
    return [Text(text, "small", lead=title) for title, text in stated.items()]


def measures_table(
    name: str,
    caption: str,
    measures: Sequence[Measure],
    by_row: BySite,
    pooled: Pooled | None = None,
    first: str = "Site",
) -> Table:
    """Return a table with a column for each measure, and the pooled figures beneath the rows."""

    def row(label: str, result: Performance | Pooled) -> list[str]:
        return [label, *(estimate_text(result[m], m.digits) for m in measures)]

    totals = []
    if pooled and any(pooled[m] for m in measures):
        totals = [
            row("Pooled", pooled),
            ["At a new site", *(prediction_text(pooled[m], m.digits) for m in measures)],
            ["Heterogeneity, I²", *(f"{one.i_squared:.0%}" if (one := pooled[m]) else "" for m in measures)],
        ]
    rows = [*(row(label, result) for label, result in by_row.items()), *totals]
    return Table(name, caption, [first, *(measure.title for measure in measures)], rows, len(totals))


def forest(
    measure: Measure, by_site: BySite, pooled: Pooled | None, reference: float | None, caption: str
) -> list[Block]:
    """Return a forest plot of one measure, a page at a time, or nothing where there are no sites to compare."""
    rows = {site: result[measure] for site, result in by_site.items()}
    together = pooled[measure] if pooled else None
    if len(rows) < 2 or not (together or any(rows.values())):
        return []
    span = [end for one in rows.values() if one for end in (one.low, one.high)]
    if together:
        span += [together.low, together.high, together.prediction_low, together.prediction_high]
        caption += " The diamond is the average site, and the thick bar the 95% prediction interval for a new one."
    name = f"forest-{measure.key.replace('_', '-')}"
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
    by_site: BySite,
    pooled: Pooled | None = None,
    name: str = "measures",
) -> Table:
    """Return every estimate at full precision, one to a row, for other programs. A pooled row has no site."""
    keys = ["estimate", "se", "low", "high"]
    if pooled:
        keys += ["prediction_low", "prediction_high", "tau", "i_squared"]
    rows = [
        [site or "", measure.key, *(getattr(one, key, "") for key in keys)]
        for site, measure, one in every_estimate(measures, by_site, pooled)
    ]
    return Table(name, "", ["site", "measure", *keys], rows, style="file")
