"""Degree centrality, degree distribution and efficiency of the graphs in a site's records. They stay at the site.

A graph is given by groups: two nodes are linked if a group holds both. The links are never written out, since a common
code would make their number the square of the patients'. A breadth-first search goes from nodes to groups and back,
from 64 nodes at once, each a bit of one word.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_PATIENTS = 1024
"""Searches start from so many of a site's patients. Each still goes through all."""
FARTHEST = 100
"""Nodes further apart count as unlinked, which lowers the efficiency by less than 0.01."""
MOST_CENTRAL = 10
_BINS = 20
Numbers = NDArray[np.int64]


def record_graphs(patient: Numbers, code: Numbers, names: Sequence[str], families: Sequence[int]) -> dict[str, Any]:
    """Return each graph's measures, from the distinct pairs of a patient and a code's place in `names`."""
    recorded = np.unique(code)
    named = [names[number] for number in recorded]
    return {
        "diseases": graph_measures(code, patient, len(recorded), named),
        "families": graph_measures(recorded, np.array(families)[recorded], len(recorded), named),
        "patients": graph_measures(patient, code, MOST_PATIENTS),
    }


def graph_measures(node: Numbers, group: Numbers, most: int, names: Sequence[str] = ()) -> dict[str, Any]:
    """Return the measures of a graph that links the nodes of each group, over a sample of `most` nodes."""
    node, group = (np.unique(each, return_inverse=True)[1] for each in (node, group))
    size = int(node.max()) + 1
    sources = np.sort(np.random.default_rng(0).permutation(size)[:most])
    to_groups, to_nodes = _Spread(node, group), _Spread(group, node)
    degrees, closeness = np.zeros(len(sources), np.int64), 0.0
    for start in range(0, len(sources), 64):
        own = sources[start : start + 64]
        reached = np.zeros(size, np.uint64)
        reached[own] = np.uint64(1) << np.arange(len(own), dtype=np.uint64)
        for distance in range(1, FARTHEST + 1):
            fresh = to_nodes(to_groups(reached)) & ~reached
            if not (count := int(np.bitwise_count(fresh).sum())):
                break
            if distance == 1:
                degrees[start : start + 64] = [np.count_nonzero(fresh & bit) for bit in reached[own]]
            reached, closeness = reached | fresh, closeness + count / distance
    others, width = max(size - 1, 1), int(degrees.max()) // _BINS + 1
    central = np.argsort(-degrees, kind="stable")[: MOST_CENTRAL * bool(names)]
    return {
        "nodes": size,
        "sampled": len(sources),
        "mean_degree": float(degrees.mean()),
        "centrality": float(degrees.mean()) / others,
        "efficiency": closeness / (len(sources) * others),
        "distribution": {"width": width, "shares": (np.bincount(degrees // width) / len(sources)).tolist()},
        "central": {names[sources[place]]: int(degrees[place]) for place in central},
    }


class _Spread:
    """Gives each target the bits of all of its origins."""

    def __init__(self, origin: Numbers, target: Numbers) -> None:
        order = np.argsort(target, kind="stable")
        self._origin, self._starts = origin[order], np.flatnonzero(np.diff(target[order], prepend=-1))

    def __call__(self, bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
        return np.bitwise_or.reduceat(bits[self._origin], self._starts)
