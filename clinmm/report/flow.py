"""The report's account of who was left out of the cohort, and at which rule."""

import math
import textwrap

import numpy as np

from clinmm.evaluation.flow import Flow
from clinmm.report.figures import flow_diagram
from clinmm.report.page import Block, Figure, Section, Table, Text
from clinmm.report.table_one import SWAMPED, rounded
from clinmm.statistics.estimates import Z

TITLE = "Flow of patients"
SITES_IN_A_TABLE = 6
_LONGEST_REASON = 200


def patients_text(count: float, noise: float) -> str:
    """Return a count, rounded to suit its noise. Of one that cannot be told from zero, only an upper limit."""
    if noise and count < 2 * Z * noise:
        return f"<{math.ceil(max(0, count) + Z * noise):,}{SWAMPED}"
    return "≈" * bool(noise) + rounded(count, noise, 0)


def flow_sections(flow: Flow | None) -> list[Section]:
    """Return the section, if the study has a flow."""
    if not flow:
        return []
    steps = len(flow.reasons)

    def column(counts: list[float], noise: float) -> list[str]:
        return [patients_text(sum(counts), noise * (steps + 1) ** 0.5), *(patients_text(n, noise) for n in counts)]

    noise = math.hypot(*flow.noise.values())
    found, *left, kept = column(np.sum([*flow.counts.values()], 0).tolist(), noise)
    boxes = [
        f"{count} {textwrap.shorten(reason, _LONGEST_REASON, placeholder='…')}"
        for count, reason in zip(left, flow.reasons, strict=True)
    ]
    caption = "The flow of patients into the cohort. Each is counted once, at the last step that any stay reached."
    if noise:
        caption += (
            f" The counts hold privacy noise, of about ±{Z * noise:.0f} at each step, and need not add up. "
            f"{SWAMPED} Too few to tell from none."
        )
    blocks: list[Block] = [Text(" ".join(flow.rules))] * bool(flow.rules)
    blocks.append(
        Figure("flow", caption, flow_diagram(f"{found} patients with a stay", boxes, f"{kept} in the cohort"))
    )
    titles = ["Patients with a stay", *(f"Left out, as they {reason}" for reason in flow.reasons), "In the cohort"]
    sites = list(flow.counts)
    for number, start in enumerate(range(0, len(sites), SITES_IN_A_TABLE), 1):
        shown = sites[start : start + SITES_IN_A_TABLE]
        rows = list(zip(titles, *(column(flow.counts[site], flow.noise[site]) for site in shown), strict=True))
        name, caption = (f"patient-flow-{number}", "Continued.") if start else ("patient-flow", "The flow by site.")
        blocks.append(Table(name, caption, ["", *shown], rows, totals=1, style="dense"))
    return [Section(TITLE, blocks)]
