"""From all that a study reads to the inputs of one of its models."""

from dataclasses import replace

import torch
from torch import Tensor

from clinmm.models.inputs import Inputs
from clinmm.study.features import CODED, MEASURED, Modality, names
from clinmm.study.schema import Study


def narrowed(inputs: Inputs, whole: Study, part: Study) -> Inputs:
    """Return the inputs of `whole` as `part` would have built them: with its features alone, within its bound."""
    if part is whole:
        return inputs

    def places(*modalities: Modality) -> Tensor:
        among = {name: at for at, name in enumerate(names(whole.features, *modalities))}
        return torch.tensor([among[name] for name in names(part.features, *modalities)], dtype=torch.int64)

    bound = part.model.input_bound
    measured = places(*MEASURED)
    static = places("static")
    columns = torch.full([inputs.values.shape[-1]], -1.0).index_put([measured], torch.arange(len(measured)).float())
    time, column, value = inputs.measurements.T
    measurements = torch.stack([time, columns[column.long()], value.clamp(-bound, bound)], 1)
    kept = measurements[:, 1] >= 0
    concepts = part.knowledge.concepts if part.knowledge else 0
    return replace(
        inputs,
        values=inputs.values[..., measured].clamp(-bound, bound),
        seen=inputs.seen[..., measured],
        summaries=inputs.summaries[:, measured].clamp(-bound, bound),
        codes=inputs.codes[..., places(*CODED)],
        static=inputs.static[:, static].clamp(-bound, bound),
        known=inputs.known[:, static],
        notes=inputs.notes[:, :, places("notes"), : None if part.notes else 0],
        images=inputs.images[:, :, places("images"), : None if part.images else 0],
        concepts=inputs.concepts[:, :concepts],
        concept_rows=inputs.concept_rows[:, :concepts],
        measurement_counts=torch.repeat_interleave(inputs.measurement_counts)[kept].bincount(minlength=len(inputs)),
        measurements=measurements[kept],
        readings=inputs.readings[:, torch.cat([measured, inputs.values.shape[-1] + static])],
    )
