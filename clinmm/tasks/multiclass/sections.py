"""What a report shows of a task with several classes."""

from collections.abc import Mapping

import numpy as np

from clinmm.report.blocks import forest, measures_table
from clinmm.report.page import Block, Section, Table, Text
from clinmm.statistics.estimates import Estimates
from clinmm.tasks.multiclass.metrics import KAPPA, Metrics


def sections(kind: Metrics, by_site: Mapping[str, Estimates], pooled: Estimates | None) -> list[Section]:
    note = (
        "Macro F1 is the mean over classes of the harmonic mean of precision and recall; it needs enough patients in "
        "every class. Accuracy is the share of patients whose class was predicted."
    )
    if kind.plans:
        note += (
            " Plan validity is the share of proposed plans that keep to the study's rules. Plan agreement, from 0 to "
            "1, compares them with what was really done, which need not have been best."
        )
    performance: list[Block] = [
        *forest(KAPPA, by_site, pooled, 0, "Cohen's kappa at each site. Guessing gives 0, the dotted line."),
        measures_table("performance", "Performance, with 95% intervals.", kind.measures, by_site, pooled),
        Text(note, "small"),
    ]
    drawn = {site: metrics for site, metrics in by_site.items() if metrics[KAPPA.key]}
    rows = [
        [site, real, *(f"{count:,.0f}" for count in np.abs(np.clip(counts, 0, None)))]
        for site, metrics in drawn.items()
        for real, counts in zip(kind.classes, metrics["confusion"], strict=True)
    ]
    confusion = Table(
        "confusion",
        "Real against predicted classes. Right predictions are in bold.",
        ["Site", "Real class", *(f"Predicted {name}" for name in kind.classes)],
        rows,
        marked=frozenset((row, 2 + row % len(kind.classes)) for row in range(len(rows))),
        style="dense",
    )
    return [Section("Performance", performance), *([Section("Classes", [confusion])] if drawn else [])]
