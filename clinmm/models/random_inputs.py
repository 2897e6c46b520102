"""Random inputs and weights in the shape of a study, for trying a model with no patient at hand."""

from dataclasses import fields, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from clinmm.models.inputs import SUMMARIES, Inputs, Layout
from clinmm.models.network import Network
from clinmm.study.encoders import reads_measurements
from clinmm.study.features import MEASURED, names
from clinmm.study.pretrained import CONCEPT_WIDTH
from clinmm.study.schema import Study
from clinmm.study.vocabulary import MOST_EARLIER


def random_inputs_for(study: Study, count: int, random: torch.Generator) -> Inputs:
    """Return the inputs of so many random stays."""
    layout = Layout.of(study)

    def normal(*shape: int) -> Tensor:
        return torch.randn(count, *shape, generator=random)

    def some_vectors(*shape: int) -> Tensor:
        return F.normalize(normal(*shape), dim=-1) * (normal(*shape[:-1], 1) > 0.5)

    seen, known = normal(layout.steps, layout.measured) > 0.5, normal(layout.static) > -1
    summaries = normal(layout.measured, len(SUMMARIES)) * seen.any(1).unsqueeze(-1)
    summaries[..., -1] = seen.any(1)
    values = normal(layout.steps, layout.measured) * (seen.cumsum(1) > 0)
    codes, static = (normal(layout.steps, layout.coded) > 1.3).float(), normal(layout.static) * known
    notes = some_vectors(layout.steps, layout.notes, layout.note_width)
    images = some_vectors(layout.steps, layout.images, layout.image_width)
    concepts = some_vectors(layout.concepts, CONCEPT_WIDTH)
    rows = torch.where(concepts.any(-1), torch.arange(layout.concepts), -1)
    structured = (values, seen, summaries, codes, static, known)
    measurements = _one_by_one(values, seen & reads_measurements(study.model.name))
    history = _history(layout, count, random)
    readings = _readings(study, torch.cat([summaries[..., SUMMARIES.index("last")], static], 1))
    return Inputs(torch.arange(count), *structured, notes, images, concepts, rows, *history, *measurements, readings)


def _readings(study: Study, scaled: Tensor) -> Tensor:
    readings = torch.zeros_like(scaled)
    for at, name in enumerate(names(study.features, *MEASURED, "static")):
        if ends := study.features[name].range:
            readings[:, at] = study.features[name].unscaled(scaled[:, at], torch).clamp(*ends)
    return readings


def fullest_inputs_for(study: Study, count: int, random: torch.Generator) -> Inputs:
    """Return random stays that are as much work as any can be at a site that keeps deadlines.

    Only the single measurements have no fixed shape. Each stay gets the most that it may have, all at different times.
    """
    inputs = random_inputs_for(study, count, random)
    layout = Layout.of(study)
    if not (layout.measured and reads_measurements(study.model.name)):
        return inputs
    most = layout.measurements_in_deadline
    time = torch.linspace(0, 1, most).repeat(count)
    column = torch.randint(layout.measured, time.shape, generator=random)
    measurements = torch.stack([time, column.float(), torch.randn(time.shape, generator=random)], 1)
    return replace(inputs, measurement_counts=torch.full((count,), most), measurements=measurements)


def _history(layout: Layout, count: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Each patient's visits draw on a few codes of their own, so that some recur."""
    if not layout.visit_size:
        return torch.zeros(count, layout.steps, 0, dtype=torch.int16), torch.zeros(count, 0, dtype=torch.int16)
    own = torch.rand(count, len(layout.families), generator=random).argsort(1)[:, : 2 * layout.visit_size] + 1
    picked = torch.rand(count, layout.steps, own.shape[1], generator=random).argsort(-1)[..., : layout.visit_size]
    visits = F.pad(own[:, None].take_along_dim(picked, -1), (0, layout.visit_size - picked.shape[-1]))
    sizes = torch.randint(1, layout.visit_size + 1, (count, layout.steps, 1), generator=random)
    first = torch.randint(layout.steps, (count, 1, 1), generator=random)
    visits = visits * (torch.arange(layout.visit_size) < sizes) * (torch.arange(layout.steps)[:, None] >= first)
    return visits.short(), F.pad(own, (0, MOST_EARLIER - own.shape[1])).short()


def _one_by_one(values: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """A measurement for each step and feature that is seen. Within a step, each two features share a moment."""
    stay, step, column = seen.nonzero(as_tuple=True)
    time = (step + (column // 2 + 1) / (seen.shape[2] // 2 + 2)) / seen.shape[1]
    return seen.sum((1, 2)), torch.stack([time, column.float(), values[stay, step, column]], 1)


def emptied(inputs: Inputs) -> Inputs:
    """Return as many stays, with nothing in their records."""
    zeros = Inputs(*(torch.zeros_like(getattr(inputs, field.name)) for field in fields(inputs)))
    return replace(zeros, measurements=zeros.measurements[:0])


def random_network(study: Study, seed: int = 0) -> Network:
    """Return a network with no weight at zero, so that every layer has a gradient."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = Network(study)
        network.set_weights(network.weights() + 0.03 * torch.randn_like(network.weights()))
    return network
