import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from clinmm.privacy.accounting import Mechanism
from clinmm.privacy.noise import GradientDescent, PrivateOptimizer, noised_counts
from clinmm.privacy.randomness import Randomness
from clinmm.privacy.sampling import Patients, by_width, deal, stays_in


def test_the_stream_is_aes_256():
    assert Randomness(bytes(32)).bytes(16).hex() == "dc95c078a2408989ad48a21492842087"


def test_unseeded_streams_ignore_the_libraries_seeds():
    def draw():
        torch.manual_seed(0)
        return Randomness().bytes(16)

    assert draw() != draw()


def test_noise_is_standard_normal():
    draws = Randomness.seeded(0, "noise").normal(400_000)
    assert draws.dtype == np.float64
    assert stats.kstest(draws, "norm").pvalue > 0.01
    assert abs(draws.std() - 1) < 0.005


def test_the_optimiser_adds_sigma_times_the_sensitivity_and_divides():
    parameter = torch.nn.Parameter(torch.zeros(100_000, dtype=torch.float64))
    optimizer = PrivateOptimizer(GradientDescent(parameter, 1.0), Mechanism(1.5, 4.0), 10.0, Randomness.seeded(0, ""))
    parameter.grad = torch.full_like(parameter, 5.0)
    optimizer.step()
    assert parameter.mean().item() == pytest.approx(-0.5, abs=0.01)
    assert parameter.std().item() == pytest.approx(0.6, rel=0.01)
    steps = parameter.detach().numpy() * 1024 / 0.6
    assert steps == pytest.approx(steps.round(), abs=1e-6)


def test_a_part_of_shared_noise_lies_on_no_grid_of_its_own():
    """A colluder could line the fixed point up with one, and read the site's part from the sum's remainder."""
    parameter = torch.nn.Parameter(torch.zeros(100_000, dtype=torch.float64))
    parameter.grad = torch.zeros_like(parameter)
    mechanism, randomness = Mechanism(1.5, 4.0), Randomness.seeded(0, "")
    PrivateOptimizer(GradientDescent(parameter, 1.0), mechanism, 1.0, randomness, sharers=4).step()
    for part in (parameter.detach().numpy(), noised_counts(np.zeros(100_000), mechanism, randomness, sharers=4)):
        assert part.std() == pytest.approx(3, rel=0.01)
        assert len(np.unique(part)) == len(part)


def test_a_patient_is_sampled_at_the_rate_however_many_stays_they_have():
    owner = np.array([7, 7, 7, 3, 9, 9])
    patients, randomness = Patients(owner), Randomness.seeded(0, "")
    samples = [patients.sample(0.3, 1, randomness)[:, 0] for _ in range(10_000)]
    assert all(len(set(owner[rows])) == len(rows) for rows in samples)
    assert np.bincount(np.concatenate(samples)) / 10_000 == pytest.approx([0.1, 0.1, 0.1, 0.3, 0.15, 0.15], abs=0.012)
    assert np.var([len(rows) for rows in samples]) == pytest.approx(3 * 0.3 * 0.7, rel=0.05)


def test_each_of_a_patients_stays_is_equally_likely_to_count():
    patients, randomness = Patients(np.array([7, 7, 7, 7, 7, 3, 9, 9])), Randomness.seeded(0, "")
    rows = np.concatenate([stays_in(patients.sample(0.5, 3, randomness)) for _ in range(10_000)])
    assert np.bincount(rows) / 10_000 == pytest.approx([0.3] * 5 + [0.5] * 3, abs=0.015)


@given(st.lists(st.integers(-5, 5)), st.integers(1, 9))
def test_a_full_sample_has_each_patient_once_with_their_stays_up_to_the_cap(owners, cap):
    owner = np.array(owners, dtype=np.int64)
    sample = Patients(owner).sample(1.0, cap, Randomness.seeded(0, ""))
    for rows in (sample, [row for part in by_width(sample) for row in part]):
        found = sorted(owner[np.unique(stays_in(row))].tolist() for row in rows)
        assert found == [[who] * min(cap, owners.count(who)) for who in sorted(set(owners))]


def test_a_patients_stays_share_a_bucket():
    sample = np.array([[0, 1, 2], [3, -1, -1], [4, 5, -1]])
    for seed in range(20):
        buckets = [set(bucket) for bucket in deal(sample, 4, Randomness.seeded(seed, ""))]
        assert all(any(set(stays_in(row)) <= bucket for bucket in buckets) for row in sample)


def test_buckets_are_drawn_independently():
    randomness = Randomness.seeded(0, "")
    deals = [deal(np.arange(6)[:, None], 4, randomness) for _ in range(4000)]
    assert all(sorted(np.concatenate(parts)) == list(range(6)) for parts in deals)
    for other in (1, 5):
        together = np.mean([any(0 in part and other in part for part in parts) for parts in deals])
        assert together == pytest.approx(0.25, abs=0.025)


@pytest.mark.parametrize("decay", [0.0, 0.3])
def test_gradient_descent_takes_the_steps_of_torch(decay):
    ours, theirs = (torch.nn.Parameter(torch.ones(50, dtype=torch.float64)) for _ in range(2))
    optimizers = GradientDescent(ours, 0.2, decay), torch.optim.SGD([theirs], 0.2, weight_decay=decay)
    for gradient in torch.randn(3, 50, dtype=torch.float64, generator=torch.Generator().manual_seed(0)):
        for parameter, optimizer in zip((ours, theirs), optimizers, strict=True):
            parameter.grad = gradient.clone()
            optimizer.step()
    assert torch.equal(ours, theirs)
