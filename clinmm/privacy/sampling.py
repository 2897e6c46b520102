"""Choosing stays so that the patient, with all of their stays, is the unit of privacy."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from clinmm.privacy.randomness import Randomness

Sample = NDArray[np.int64]
"""[patients, places]: the positions of each patient's stays in the cohort, and then -1. A row may also be a bucket."""
_LEAST_PACKED = 4
"""With fewer buckets in a batch, the empty places cost more than packing saves."""


class Patients:
    """The patients of a cohort, given the patient of each stay."""

    def __init__(self, patient_of_stay: NDArray[np.int64]) -> None:
        self._rows = np.argsort(patient_of_stay, kind="stable")
        _, self._first, self._stays = np.unique(patient_of_stay[self._rows], return_index=True, return_counts=True)

    def __len__(self) -> int:
        return len(self._first)

    def sample(self, rate: float, most: int, randomness: Randomness) -> Sample:
        """Take each patient independently with this probability, with at most `most` of their stays.

        A patient with more stays gives a run of `most` from a random start, in which each stay is equally likely.
        """
        taken = randomness.bernoulli((len(self),), rate)
        first, stays, places = self._first[taken, None], self._stays[taken], np.arange(most)
        rows = self._rows[first + (randomness.below(stays)[:, None] + places) % stays[:, None]]
        return np.where(places < stays[:, None], rows, -1)


def stays_in(sample: Sample) -> NDArray[np.int64]:
    """The rows of a sample, without its empty places."""
    return sample[sample >= 0]


def widths_for(most: int) -> list[int]:
    """The powers of two up to the first that holds so many stays."""
    return [2**power for power in range((most - 1).bit_length() + 1)]


def by_width(sample: Sample) -> Iterator[Sample]:
    """The sample in parts [patients, width]. Each patient is in the narrowest that holds their own stays."""
    widths, stays = widths_for(sample.shape[1]), (sample >= 0).sum(1)
    filled = np.pad(sample, ((0, 0), (0, widths[-1] - sample.shape[1])), constant_values=-1)
    return (filled[(stays > width // 2) & (stays <= width), :width] for width in widths)


def deal(sample: Sample, buckets: int, randomness: Randomness) -> list[NDArray[np.int64]]:
    """Put each patient independently into one of a fixed number of buckets, and return the rows of all, empty or not.

    One patient more or fewer then changes one bucket. Cutting consecutive chunks would change them all.
    """
    bucket = randomness.below(np.full(len(sample), buckets))
    order = np.argsort(bucket, kind="stable")
    return list(map(stays_in, np.split(sample[order], np.searchsorted(bucket[order], np.arange(1, buckets)))))


def packed(buckets: Sequence[NDArray[np.int64]], length: int, most: int) -> Iterator[Sample]:
    """Batches [buckets, places] of at most `most` places, where -1 marks a place that is not taken.

    Each bucket is padded to a fixed length, at a fixed offset, so that not even its rounding depends on another
    bucket. One that is longer than `length` gets a batch of its own, and leaves its place empty.
    """
    if most // length >= _LEAST_PACKED:
        table = np.full((len(buckets), length), -1)
        for places, bucket in zip(table, buckets, strict=True):
            if len(bucket) <= length:
                places[: len(bucket)] = bucket
        yield from (batch for batch in np.array_split(table, -(-len(table) // (most // length))) if batch.max() >= 0)
        buckets = [bucket for bucket in buckets if len(bucket) > length]
    yield from (bucket[None] for bucket in buckets if len(bucket))
