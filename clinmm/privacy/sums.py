"""Sampling patients, and summing their clipped contributions. Only the gate may use what this returns.

A contribution is either written out, with a row for each stay, or is the gradient of a loss. In both cases the norms
are taken here. A patient whose contribution is not finite, has the wrong shape, or raises, adds zero.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from clinmm.privacy.clipping import clipper_of
from clinmm.privacy.layers import DropoutMask
from clinmm.privacy.query import Query
from clinmm.privacy.randomness import Randomness
from clinmm.privacy.sampling import Patients, Sample, by_width, deal, packed, stays_in, widths_for
from clinmm.runtime.compute import chunk_size, device, map_chunks, most_rows, room_for

Sum = TypeVar("Sum")
Rows = Callable[[NDArray[np.int64]], ArrayLike]
"""From the positions of some stays in the cohort to what each adds, [stays, size]. A patient's stays come together."""
OnFailure = Callable[[Exception], object]
_MOST_NUMBERS, _MOST_STAYS = 1 << 22, 12_288
"""In the rows that are written out at a time."""


class Batch(NamedTuple):
    """The stays whose losses are wanted."""

    rows: Tensor
    size: int
    """The number of losses to give. Fill the batch up to it, as `clinmm.runtime.compute.padded` does."""
    keep: DropoutMask
    linked: bool
    """Whether stays may read each other."""
    buckets: Tensor | None
    """[buckets, places]: which rows are real. If given, stays may read only those of their own bucket."""


@dataclass(frozen=True)
class Gradients:
    """Each stay's contribution is the gradient of its loss in the model's weights."""

    model: nn.Module
    losses: Callable[[Batch], Tensor]
    chunk_size: int
    """The stays that one core takes at a time."""


def summed_rows(
    query: Query, patients: Patients, rows: Rows, size: int, randomness: Randomness, on_failure: OnFailure
) -> NDArray[np.float64]:
    """Return the sum over a Poisson sample of patients, each clipped with all of their stays as one."""

    def clipped_sum(sample: Sample) -> NDArray[np.float64]:
        stays = (sample >= 0).sum(1)
        stays = stays[stays > 0]
        given = np.asarray(rows(stays_in(sample)), np.float64)
        if given.shape != (stays.sum(), size):
            raise ValueError(f"The query {query.name} wants {size} numbers for each stay, and got {given.shape}.")
        with np.errstate(all="ignore"):
            vectors = np.add.reduceat(given, stays.cumsum() - stays) if stays.max() > 1 else given
            norms = np.linalg.norm(vectors, axis=1)
            factors = np.minimum(1, (query.bound if query.sigma else np.inf) / norms)
        finite = np.isfinite(norms)
        return factors[finite] @ vectors[finite]

    sample = patients.sample(query.sampling_rate, query.stays, randomness)
    length = max(1, min(_MOST_STAYS, _MOST_NUMBERS // size) // query.stays)
    total = np.zeros(size)
    for start in range(0, len(sample), length):
        total += sum(_without_failures(clipped_sum, sample[start : start + length], on_failure))
    return total


def summed_gradients(
    query: Query, patients: Patients, gradients: Gradients, stays: float, randomness: Randomness, on_failure: OnFailure
) -> Tensor:
    """Return the same for gradients. `stays` is the site's released count, from which every batch's size follows.

    Without DP, patients are neither clipped nor kept apart, so one who is not finite spoils that step's sum.
    """
    sample = patients.sample(query.sampling_rate, query.stays, randomness)
    expected = query.sampling_rate * stays
    if query.buckets:
        buckets = deal(sample, query.buckets, randomness)
        batches = list(packed(buckets, room_for(expected / query.buckets), most_rows(gradients.chunk_size)))
        return summed_batches(query, gradients, batches, None, randomness, on_failure)
    widths = widths_for(query.stays) if query.sigma else [1]
    size = chunk_size(expected, gradients.chunk_size, len(widths))
    size += -size % widths[-1]
    parts = by_width(sample) if query.sigma else [stays_in(sample)[:, None]]
    batches = [batch for part in parts for batch in _shuffled_batches(part, size, randomness)]
    return summed_batches(query, gradients, batches, size if query.sigma else None, randomness, on_failure)


def summed_batches(
    query: Query,
    gradients: Gradients,
    batches: list[Sample],
    size: int | None,
    randomness: Randomness,
    on_failure: OnFailure,
) -> Tensor:
    """Return the sum over batches, each filled up to `size` stays. A row of a batch is a patient, or a bucket."""
    clipper = clipper_of(gradients.model, query.bound)

    def of_batch(job: tuple[Sample, Randomness]) -> list[Tensor]:
        def keep(shape: torch.Size, chance: float) -> Tensor:
            return torch.from_numpy(job[1].bernoulli(shape, chance))

        def clipped_sum(sample: Sample) -> Tensor:
            real = torch.from_numpy(sample >= 0).to(device())
            is_linked = bool(query.buckets) or not query.sigma
            batch = Batch(_filled(sample), size or sample.size, keep, is_linked, real if query.buckets else None)
            counted = F.pad(real.flatten(), (0, batch.size - sample.size))

            def losses() -> Tensor:
                return gradients.losses(batch) * counted

            return clipper.clipped_sum(losses, batch.size, sample.shape[1]) if query.sigma else clipper.gradient(losses)

        return list(_without_failures(clipped_sum, job[0], on_failure))

    total = torch.zeros(clipper.size, dtype=torch.float64, device=device())
    for parts in map_chunks(of_batch, [(batch, randomness.child()) for batch in batches]):
        for part in parts:
            total += part
    return total


def _without_failures(work: Callable[[Sample], Sum], sample: Sample, on_failure: OnFailure) -> Iterator[Sum]:
    """Yield sums that cover each row of the sample once, but for the rows that fail on their own.

    Dropping a whole batch would let one patient take all the others out of the sum. So a batch that fails is halved.
    """
    try:
        yield work(sample)
    except Exception as failure:
        if len(taken := np.flatnonzero(sample[:, 0] >= 0)) == 1:
            on_failure(failure)
            return
        for half in np.array_split(taken, 2):
            part = np.full_like(sample, -1)
            part[half] = sample[half]
            yield from _without_failures(work, part, on_failure)


def _filled(sample: Sample) -> Tensor:
    """Return the stays of a sample. Each empty place repeats its own row's first stay, or else the sample's."""
    firsts = np.where(sample[:, :1] >= 0, sample[:, :1], stays_in(sample)[0])
    return torch.from_numpy(np.where(sample >= 0, sample, firsts).ravel())


def _shuffled_batches(sample: Sample, size: int, randomness: Randomness) -> list[Sample]:
    """Cut a sample into batches of at most `size` places, in random order so that any two patients can be linked."""
    shuffled = sample[np.argsort(randomness.uniform(len(sample)))]
    length = size // sample.shape[1]
    return [shuffled[start : start + length] for start in range(0, len(sample), length)]
