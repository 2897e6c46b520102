"""What a logistic model relies on, from its weights alone: how its output moves with each feature of a typical stay."""

from typing import NamedTuple

import torch

from clinmm.models.inputs import SUMMARIES
from clinmm.models.network import Network
from clinmm.models.random_inputs import emptied, random_inputs_for
from clinmm.study.features import CODED, MEASURED, names
from clinmm.study.words import unit_in_words

MOST_SHOWN = 15
_CHUNK = 128


class Reliance(NamedTuple):
    feature: str
    change: str
    effect: float
    """On the number that the head explains, such as the log-odds."""


def reliance(network: Network) -> list[Reliance]:
    """Return the largest effects of a flag, or of a number that is one scale above or below its centre throughout."""
    features = network.study.features
    if network.study.model.name != "logistic" or not network.head.equation:
        return []
    changes = [
        (name, side)
        for name in names(features, *MEASURED, *CODED, "static")
        for side in ((1, -1) if features[name].range else (1,) * (not features[name].reference))
    ]
    largest: dict[str, Reliance] = {}
    for start in range(0, len(changes), _CHUNK):
        part = changes[start : start + _CHUNK]
        for (name, side), effect in zip(part, _effects(network, part), strict=True):
            feature = features[name]
            change = "present"
            if feature.range:
                change = f"from {feature.centre:.3g} to {feature.unscaled(side):.3g} {unit_in_words(feature.unit)}"
            if abs(effect) > (abs(largest[name].effect) if name in largest else 0):
                largest[name] = Reliance(name, change.strip(), round(effect, 4))
    return sorted(largest.values(), key=lambda each: -abs(each.effect))[:MOST_SHOWN]


def _effects(network: Network, changes: list[tuple[str, int]]) -> list[float]:
    features = network.study.features
    measured, coded, static = (names(features, *group) for group in (MEASURED, CODED, ("static",)))
    inputs = emptied(random_inputs_for(network.study, 1 + len(changes), torch.Generator()))
    inputs.known[:] = True
    inputs.summaries[..., SUMMARIES.index("measured")] = 1
    for row, (name, side) in enumerate(changes, 1):
        if name in measured:
            inputs.summaries[row, measured.index(name), : SUMMARIES.index("often")] = side
        elif name in coded:
            inputs.codes[row, 0, coded.index(name)] = 1
        else:
            feature = features[name]
            inputs.static[row, static.index(name)] = side / (1 if feature.range else feature.scale or 1)
    with torch.no_grad():
        outputs = network(inputs)
        explained = network.head.explained(outputs, outputs)
    return (explained[1:] - explained[0]).tolist()
