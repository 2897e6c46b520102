"""What a report shows of a task with several phenotypes."""

from clinmm.evaluation.performance import BySite, Performance, Pooled
from clinmm.report.blocks import forest, measures_table
from clinmm.report.figures import MOST_ROWS, forest_plot
from clinmm.report.page import Block, Figure, Section, Table, Text
from clinmm.report.statements import count_text, estimate_text
from clinmm.tasks.multilabel.metrics import MACRO_AUROC, OF_EACH, Metrics


def sections(metrics: Metrics, by_site: BySite, pooled: Pooled | None) -> list[Section]:
    performance: list[Block] = [
        *forest(
            MACRO_AUROC, by_site, pooled, 0.5, "The macro AUROC at each site. Guessing gives 0.5, the dotted line."
        ),
        measures_table("performance", "Performance, with 95% intervals.", metrics.brief, by_site, pooled),
        Text(
            "A macro measure is the mean over the phenotypes that have an estimate at that site. Where those differ, "
            "compare sites phenotype by phenotype. AUPRC is the area under the precision-recall curve, where guessing "
            "gives the share of patients who have the phenotype. O:E is the number who have it over the number that "
            "the model expected, and should be 1.",
            "small",
        ),
    ]
    drawn = {site: result for site, result in by_site.items() if result[MACRO_AUROC]}
    if not drawn:
        return [Section("Performance", performance)]
    return [Section("Performance", performance), Section("Phenotypes", _phenotypes(metrics, drawn, pooled or Pooled()))]


def _phenotypes(metrics: Metrics, by_site: BySite, pooled: Pooled) -> list[Block]:
    def row(name: str, site: str, result: Performance | Pooled, having: int | None) -> list[str]:
        return [
            name,
            site,
            count_text(having),
            *(estimate_text(result[m], m.digits) for m in metrics.measures_of[name]),
        ]

    rows = []
    for name in metrics.names:
        rows += [row(name, site, result, result.details["having"][name]) for site, result in by_site.items()]
        rows += [row(name, "Pooled", pooled, None)] if pooled[metrics.measures_of[name][0]] else []
    header = ["Phenotype", "Site", "With it", *(measure.title for measure in OF_EACH)]
    table = Table("phenotypes", "Each phenotype, with 95% intervals.", header, rows, style="dense")
    where, shown = ("pooled over sites", pooled) if len(by_site) > 1 else next(iter(by_site.items()))
    aurocs = [(name, one) for name in metrics.names if (one := shown[metrics.measures_of[name][0]])]
    best = dict(sorted(aurocs, key=lambda item: -item[1].estimate)[:MOST_ROWS])
    caption = f"The AUROC of each phenotype ({where}), the best first. Guessing gives 0.5, the dotted line."
    return [Figure("phenotypes", caption, forest_plot(OF_EACH[0], best, None, 0.5)), table] if best else [table]
