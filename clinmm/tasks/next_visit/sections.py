"""What a report shows of the next visit's codes, and at a site of the graphs in its records."""

from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes

from clinmm.evaluation.performance import BySite, Pooled
from clinmm.report.blocks import forest, measures_table
from clinmm.report.figures import INK, panels
from clinmm.report.page import Block, Section, Table, Text
from clinmm.study.vocabulary import RANKS
from clinmm.tasks.next_visit.metrics import Metrics, gain, recall

_GRAPHS = {"diseases": "Disease graph", "families": "The model's disease graph", "patients": "Patient graph"}


def sections(metrics: Metrics, by_site: BySite, pooled: Pooled | None) -> list[Section]:
    def table(name: str, caption: str, part: str, ranks: tuple[int, ...]) -> Table:
        measures = [recall(rank, part, baseline=flag) for rank in ranks for flag in (False, True)]
        return measures_table(name, caption, measures + [gain(rank) for rank in ranks if not part], by_site, pooled)

    first = RANKS[0]
    performance: list[Block] = [
        Text(
            "The baseline repeats the patient's earlier codes, and fills up with the commonest codes of the training "
            "sites. The gain is the model's recall less the baseline's, patient by patient."
            + " Each figure has its own privacy noise, if any, so they need not add up."
            * (pooled is not None)
        ),
        *forest(gain(first), by_site, pooled, 0, f"The gain in recall at {first}. The dotted line is the baseline."),
        *(table(f"recall-{k}", f"Among the {k} likeliest codes, with 95% intervals.", "", (k,)) for k in RANKS),
    ]
    apart: list[Block] = [
        Text(
            "A code is new if no earlier visit of the patient had it. Each table is over the visits that had such a "
            "code. The baseline finds nearly all recurring codes by design, so a model gains mostly on new ones."
        ),
        table("new-codes", "New codes.", "new_", RANKS),
        table("recurring-codes", "Recurring codes.", "recurring_", RANKS),
    ]
    graphs = [_graphs(result.details["graphs"]) for result in by_site.values() if "graphs" in result.details]
    return [Section("Performance", performance), Section("New and recurring codes", apart), *graphs]


def _graphs(graphs: Mapping[str, Any]) -> Section:
    text = (
        "In the disease graph, two codes are linked if a patient of this site has had both. In the patient graph, two "
        "patients are linked if they share a code. The model sees neither: its own graph links codes of one family, "
        "and is shown here over the codes that the site records. A node's degree is its number of links, and its "
        "centrality the share of the other nodes that it is linked to. Efficiency is the mean of 1 / distance over all "
        "pairs: 1 if all are linked, and 0 if none are."
    )
    if (patients := graphs["patients"])["sampled"] < patients["nodes"]:
        text += f" The patient graph's figures are those of {patients['sampled']:,} random patients, within all of it."
    rows = [
        [
            title,
            f"{one['nodes']:,}",
            f"{one['mean_degree']:,.1f}",
            f"{one['centrality']:.3f}",
            f"{one['efficiency']:.3f}",
        ]
        for name, title in _GRAPHS.items()
        if (one := graphs[name])
    ]
    others = max(graphs["diseases"]["nodes"] - 1, 1)
    central = [
        [code, f"{degree:,}", f"{degree / others:.3f}"] for code, degree in graphs["diseases"]["central"].items()
    ]
    drawn = {title: graphs[name]["distribution"] for name, title in _GRAPHS.items()}
    blocks: list[Block] = [
        Text(text),
        Table("graphs", "Over all visits.", ["", "Nodes", "Mean degree", "Mean centrality", "Efficiency"], rows),
        *panels("degrees", "The distribution of degrees.", drawn, _draw, "Degree", "Share of nodes"),
        Table(
            "central-codes", "The most central codes of the disease graph.", ["Code", "Degree", "Centrality"], central
        ),
    ]
    return Section("The graphs in this site's records", blocks)


def _draw(axes: Axes, distribution: Mapping[str, Any]) -> None:
    width, shares = distribution["width"], distribution["shares"]
    axes.stairs(shares, [width * step - 0.5 for step in range(len(shares) + 1)], fill=True, color=INK)
