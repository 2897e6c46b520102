"""The report's section on how the sites differ, for results of format 1, which have no Table 1."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

import numpy as np

from clinmm.evaluation.characteristics import Characteristic, Share
from clinmm.report.page import Block, Items, Section, Table, Text
from clinmm.study.words import unit_in_words

LEAST_GAP = 0.15
"""Between a site's share and the middle half of the others', for it to stand out. So are three standard errors."""
SITES_IN_A_TABLE = 6
RARE = 0.01


@dataclass(frozen=True)
class _Row:
    title: str
    shares: Mapping[str, Share | None]

    def gap(self, site: str) -> float:
        """Return the site's share less the other sites' median, or zero if it does not stand out."""
        others = [share for other, share in self.shares.items() if share and other != site]
        if not (own := self.shares[site]) or not others:
            return 0.0
        low, middle, high = np.percentile([share.estimate for share in others], [25, 50, 75])
        error = np.hypot(own.se, median(share.se for share in others) / len(others) ** 0.5)
        beyond = max(low - own.estimate, own.estimate - high)
        return float(own.estimate - middle) if beyond >= max(LEAST_GAP, 3 * error) else 0.0

    def is_rare(self) -> bool:
        """Return whether next to nobody has it at any site, as far as the noise lets one tell."""
        return all(one and one.estimate <= RARE + 3 * one.se for one in self.shares.values())

    def text(self, site: str) -> str:
        return f"{share.estimate:.0%}" if (share := self.shares.get(site)) else "·"


def differences(features: Mapping[str, Characteristic], private: bool) -> Section:
    """Return the section that sets each site's shares beside the others', and names those that stand out."""
    recorded, above = {}, {}
    for name, feature in features.items():
        title = name.replace("_", " ")
        recorded[name] = _Row(title if feature.centre is None else f"{title} recorded", feature.recorded)
        if feature.centre is not None:
            unit = unit_in_words(feature.unit)
            above[name] = _Row(f"{title} above {feature.centre:g} {unit}".strip(), feature.above)
    every_site = list(next(iter(recorded.values())).shares)
    errors = {site: [one.se for row in recorded.values() if (one := row.shares[site])] for site in every_site}
    if not (sites := [site for site in every_site if errors[site]]):
        return Section("How the sites differ", [Text("The sites are too small for the noise on these counts.")])
    rows = [*recorded.values(), *above.values()]
    blocks: list[Block] = [
        Text("A model meets other patients, and other habits of measuring, at each site. These stand out most:"),
        Items([_standing_out(site, rows) for site in (sites[:1] if len(sites) == 2 else sites)]),
    ] * (len(sites) > 1)
    margins = sorted(196 * max(errors[site]) for site in sites)
    caption = (
        "For each feature, the share of patients who have it recorded; and of those, the share whose mean value is "
        "above the typical one. Bold marks a site that is far from the others. A dot means too few patients to say."
    ) + private * (
        f" The counts are noised: the first share is good to about ±{margins[0]:.0f} at the largest site and "
        f"±{margins[-1]:.0f} at the smallest, and the second is less exact for a rare feature."
    )
    rare = [name for name, row in recorded.items() if row.is_rare()]
    for start in range(0, len(sites), SITES_IN_A_TABLE):
        shown = sites[start : start + SITES_IN_A_TABLE]
        cells, marked = list[list[str]](), set[tuple[int, int]]()
        for name in (name for name in features if name not in rare):
            for row in (recorded[name], above.get(name)):
                if row and any(row.shares[site] for site in shown):
                    marked |= {(len(cells), 1 + column) for column, site in enumerate(shown) if row.gap(site)}
                    cells.append([row.title, *map(row.text, shown)])
        name = f"characteristics-{start // SITES_IN_A_TABLE + 1}" if start else "characteristics"
        title = "Continued." if start else caption
        blocks.append(Table(name, title, ["Feature", *shown], cells, marked=frozenset(marked), style="dense"))
    if rare:
        listed = ", ".join(name.replace("_", " ") for name in rare)
        blocks.append(Text(f"Recorded at no site, or too rarely to tell from that: {listed}.", "small"))
    return Section("How the sites differ", blocks)


def _standing_out(site: str, rows: list[_Row]) -> str:
    def text(row: _Row) -> str:
        own = row.shares[site]
        assert own
        return f"{row.title} ({own.estimate:.0%} against {own.estimate - row.gap(site):.0%} elsewhere)"

    widest = sorted((row for row in rows if row.gap(site)), key=lambda row: -abs(row.gap(site)))[:4]
    return f"{site}: {'; '.join(map(text, widest)) or 'nothing stands out'}."
