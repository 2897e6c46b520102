"""What a report shows of a task with several phenotypes."""

from collections.abc import Mapping

from clinmm.report.blocks import forest, measures_table
from clinmm.report.figures import MOST_ROWS, forest_plot
from clinmm.report.page import Block, Figure, Section, Table, Text
from clinmm.report.statements import count_text, estimate_text
from clinmm.statistics.estimates import Estimates
from clinmm.tasks.multilabel.metrics import MACRO_AUROC, OF_EACH, Metrics


def sections(kind: Metrics, by_site: Mapping[str, Estimates], pooled: Estimates | None) -> list[Section]:
    performance: list[Block] = [
        *forest(
            MACRO_AUROC, by_site, pooled, 0.5, "The macro AUROC at each site. Guessing gives 0.5, the dotted line."
        ),
        measures_table("performance", "Performance, with 95% intervals.", kind.brief, by_site, pooled),
        Text(
            "A macro measure is the mean over the phenotypes that have an estimate at that site. Where those differ, "
            "compare sites phenotype by phenotype. AUPRC is the area under the precision-recall curve, where guessing "
            "gives the share of patients who have the phenotype. O:E is the number who have it over the number that "
            "the model expected, and should be 1.",
            "small",
        ),
    ]
    drawn = {site: metrics for site, metrics in by_site.items() if metrics[MACRO_AUROC.key]}
    if not drawn:
        return [Section("Performance", performance)]
    return [Section("Performance", performance), Section("Phenotypes", _phenotypes(kind, drawn, pooled or {}))]


def _phenotypes(kind: Metrics, by_site: Mapping[str, Estimates], pooled: Estimates) -> list[Block]:
    def row(name: str, site: str, metrics: Estimates, having: int | None) -> list[str]:
        return [
            name,
            site,
            count_text(having),
            *(estimate_text(metrics[m.key], m.digits) for m in kind.measures_of[name]),
        ]

    rows = []
    for name in kind.names:
        rows += [row(name, site, metrics, metrics["having"][name]) for site, metrics in by_site.items()]
        rows += [row(name, "Pooled", pooled, None)] if pooled.get(kind.measures_of[name][0].key) else []
    header = ["Phenotype", "Site", "With it", *(measure.title for measure in OF_EACH)]
    table = Table("phenotypes", "Each phenotype, with 95% intervals.", header, rows, style="dense")
    where, shown = ("pooled over sites", pooled) if len(by_site) > 1 else next(iter(by_site.items()))
    aurocs = [(name, one) for name in kind.names if (one := shown.get(kind.measures_of[name][0].key))]
    best = dict(sorted(aurocs, key=lambda item: -item[1]["estimate"])[:MOST_ROWS])
    caption = f"The AUROC of each phenotype ({where}), the best first. Guessing gives 0.5, the dotted line."
    return [Figure("phenotypes", caption, forest_plot(OF_EACH[0], best, None, 0.5)), table] if best else [table]
