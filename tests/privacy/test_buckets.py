"""The patients graph under DP: several buckets share a pass of the model, and nothing else."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clinmm.models.encoder import Mode
from clinmm.models.probes import DAMAGE, largest_shift
from clinmm.privacy.clipping import Clipper, clipped
from clinmm.privacy.sampling import packed
from clinmm.runtime.compute import device
from tests.privacy.test_sensitivity import PATIENTS, AllLinked, setting
from tests.support import TASKS, OpenSite

BUCKETS = [np.array(rows, np.int64) for rows in ([0, 1, 2, 3, 4], [], [5, 6], [7], [8, 9, 10, 11])]


def site_of(damage=None, *settings):
    plan, inputs, labels, weights = setting("mstgca-patients", damage, *settings)
    site = OpenSite(plan, inputs, labels)
    site.network.set_weights(weights)
    return plan, inputs.to(device()), labels.to(device()), site


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40), st.integers(1, 8), st.integers(1, 64))
def test_each_bucket_is_packed_once_and_whole(sizes, length, most):
    buckets = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    batches = list(packed(buckets, length, most))
    found = [places[places >= 0].tolist() for batch in batches for places in batch]
    assert sorted(filter(None, found)) == [bucket.tolist() for bucket in buckets if len(bucket)]
    assert all(batch.size <= most for batch in batches if len(batch) > 1)


@given(st.lists(st.integers(0, 9), min_size=2, max_size=40), st.integers(1, 8), st.integers(1, 64))
def test_a_patient_moves_no_other_bucket_from_its_place_or_shape(sizes, length, most):
    def places(buckets):
        batches = packed(buckets, length, most)
        return {row: (batch.shape, at) for batch in batches for at, row in np.ndenumerate(batch) if row >= 0}

    buckets = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    for changed, bucket in enumerate(buckets[:4]):
        before, after = places(buckets), places([*buckets[:changed], bucket[1:], *buckets[changed + 1 :]])
        assert all(after[row] == before[row] for row in after.keys() - set(bucket))


@pytest.mark.parametrize("length", [1, 4, 12, 200])
@pytest.mark.parametrize(
    "settings", [(), ("model.without=dynamic_graph",), TASKS["plan"], ("privacy.clip=1000",), ("model.size=paper",)]
)
def test_the_sum_is_that_of_plain_autograd_on_one_bucket_at_a_time(settings, length):
    plan, inputs, labels, site = site_of(None, *settings)
    clipper = Clipper(site.network, plan.study.privacy.clip)
    mode = Mode(lambda shape, chance: torch.ones(shape, dtype=torch.bool), linked=True)

    def alone(rows):
        return clipped(clipper.gradient(lambda: site.network.losses(inputs[rows], labels[rows], mode)), clipper.clip)

    slow = sum(alone(torch.from_numpy(rows)) for rows in BUCKETS if len(rows))
    assert (
        site.summed_gradient(list(packed(BUCKETS, length, 384)), None, AllLinked()) - slow
    ).norm() <= 1e-4 * slow.norm()


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_buckets_gradient_is_the_same_bits_whatever_the_others_hold(damage):
    _, inputs, labels, site = site_of(DAMAGE[damage])
    network, clipper = site.network, Clipper(site.network, 1.0)

    def of_the_middle(first, last):
        """Only the middle bucket's losses count, so the sum is its gradient."""
        places = torch.tensor([first, [0, 1, 7, 8, -1], last], device=device())
        rows, mode = places.clamp(min=0).flatten(), Mode(linked=True, buckets=places >= 0)
        counted = torch.tensor([0] * 5 + [1] * 4 + [0] * 6, device=device())
        return clipper.clipped_sum(lambda: network.losses(inputs[rows], labels[rows], mode) * counted, 15, together=5)

    first = of_the_middle([2, 3, 4, 9, 10], [11, -1, -1, -1, -1])
    assert first.norm() > 0.1
    assert torch.equal(of_the_middle([5, 6, 2, -1, -1], [-1] * 5), first)
    assert torch.equal(of_the_middle([-1] * 5, [6, 5, 2, 3, 4]), first)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_patient_who_makes_a_bucket_too_long_or_leaves_it_empty_stays_within_the_sensitivity(damage):
    plan, _, _, site = site_of(DAMAGE[damage])

    def total_without(gone):
        return site.summed_gradient(list(packed([rows[rows != gone] for rows in BUCKETS], 4, 384)), None, AllLinked())

    assert 0.1 * plan.study.privacy.clip < largest_shift(total_without, PATIENTS) <= 2 * plan.study.privacy.clip
