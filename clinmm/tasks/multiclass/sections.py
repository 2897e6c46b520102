"""What a report shows of a task with several classes."""

import numpy as np

from clinmm.evaluation.performance import BySite, Pooled
from clinmm.report.blocks import forest, measures_table
from clinmm.report.page import Block, Section, Table, Text
from clinmm.tasks.multiclass.metrics import KAPPA, Metrics


def sections(metrics: Metrics, by_site: BySite, pooled: Pooled | None) -> list[Section]:
    note = (
        "Macro F1 is the mean over classes of the harmonic mean of precision and recall; it needs enough patients in "
        "every class. Accuracy is the share of patients whose class was predicted."
    )
    if metrics.plans:
        note += (
            " Plan validity is the share of proposed plans that keep to the study's rules. Plan agreement, from 0 to "
            "1, compares them with what was really done, which need not have been best."
        )
    performance: list[Block] = [
        *forest(KAPPA, by_site, pooled, 0, "Cohen's kappa at each site. Guessing gives 0, the dotted line."),
        measures_table("performance", "Performance, with 95% intervals.", metrics.measures, by_site, pooled),
        Text(note, "small"),
    ]
    drawn = {site: result for site, result in by_site.items() if result[KAPPA]}
    rows = [
        [site, real, *(f"{count:,.0f}" for count in np.abs(np.clip(counts, 0, None)))]
        for site, result in drawn.items()
        for real, counts in zip(metrics.classes, result.details["confusion"], strict=True)
    ]
    confusion = Table(
        "confusion",
        "Real against predicted classes. Right predictions are in bold.",
        ["Site", "Real class", *(f"Predicted {name}" for name in metrics.classes)],
        rows,
        marked=frozenset((row, 2 + row % len(metrics.classes)) for row in range(len(rows))),
        style="dense",
    )
    return [Section("Performance", performance), *([Section("Classes", [confusion])] if drawn else [])]
