"""Everything that a site computes from its patients for release: a count, updates, and summaries of a model's results.

Nothing here branches on the data in a way that can fail: a site with no patients runs like any other.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clinmm.compute import chunk_size, device, map_chunks, most_rows, padded, room_for
from clinmm.evaluation.characteristics import count_characteristics
from clinmm.evaluation.kinds import kind_of
from clinmm.evaluation.releases import Name
from clinmm.evaluation.scoring import scored
from clinmm.evaluation.subgroups import subgroups_of
from clinmm.models.encoder import Mode
from clinmm.models.inputs import Inputs
from clinmm.models.layers import Keep
from clinmm.models.network import Network
from clinmm.privacy.accounting import Mechanism
from clinmm.privacy.clipping import Clipper
from clinmm.privacy.noise import PrivateOptimizer, noised_counts
from clinmm.privacy.randomness import Randomness
from clinmm.privacy.sampling import Patients, deal, packed
from clinmm.study.plan import Plan


class Learner:
    def __init__(self, plan: Plan, inputs: Inputs, labels: Tensor) -> None:
        self._plan, self._inputs, self._labels = plan, inputs, labels
        self._patients, self._kind = Patients(inputs.patient.numpy()), kind_of(plan.study)
        self.network = Network(plan.study).to(device())
        self._clipper = Clipper(self.network, plan.study.privacy.clip)
        self.size = len(self.network.weights())

    def count(self, randomness: Randomness) -> NDArray[np.float64]:
        """The patients of each class and then the tallies, by one stay of each."""
        labels = self._kind.truth(self._labels.numpy())[self._patients.sample(1.0, randomness)]
        return noised_counts(
            np.append(self._kind.count(labels), self._kind.tally(labels)), self._plan.count, randomness
        )

    def evaluate(
        self, name: Name, weights: NDArray[np.float32], mechanism: Mechanism, randomness: Randomness
    ) -> NDArray[np.float64]:
        """One of the releases of a site that scores a model, over one stay of each patient."""
        study, rows = self._plan.study, torch.from_numpy(self._patients.sample(1.0, randomness))
        inputs = self._inputs[rows]
        if name == "characteristics":
            return noised_counts(count_characteristics(study, inputs), mechanism, randomness)
        self.network.set_weights(torch.tensor(weights))
        found = scored(self.network, inputs, self._labels[rows], alone=True)
        parts = [found[group.holds(inputs)] for group in subgroups_of(study)] if name == "subgroups" else [found]
        return noised_counts(np.concatenate([self._kind.summary(part) for part in parts]), mechanism, randomness)

    def update(
        self, weights: NDArray[np.float32], patients: float, randomness: Randomness, noise_sharers: int = 1
    ) -> NDArray[np.float64]:
        """The change in the weights after a round's steps. `patients` is this site's released count."""
        plan, training = self._plan, self._plan.study.training
        start = torch.tensor(weights, dtype=torch.float64, device=device())
        change = torch.nn.Parameter(torch.zeros_like(start))
        # Decaying the change is FedProx's pull towards the starting weights.
        pull = training.proximal if training.strategy == "fedprox" else 0.0
        optimizer: torch.optim.Optimizer = torch.optim.SGD([change], training.learning_rate, weight_decay=pull)
        if plan.private:
            own_part = replace(plan.update, sigma=plan.update.sigma / noise_sharers**0.5)
            optimizer = PrivateOptimizer(optimizer, own_part, plan.divisor(patients), randomness)
        expected, buckets = plan.update.sampling_rate * patients, plan.study.privacy.buckets
        size = room_for(expected / buckets) if plan.bucketed else chunk_size(expected, self.network.chunk_size)
        for _ in range(plan.update.steps):
            self.network.set_weights((start + change.detach()).float())
            rows = self._patients.sample(plan.update.sampling_rate, randomness)
            parts = deal(rows, buckets, randomness) if plan.bucketed else _cut(rows, size, randomness)
            total = self.summed_gradient(parts, size, randomness)
            change.grad = total if plan.private else self._clipper.clipped(total / plan.divisor(patients))
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
        return change.detach().cpu().numpy()

    def summed_gradient(self, parts: Sequence[NDArray[np.int64]], size: int, randomness: Randomness) -> Tensor:
        """The sum before noise. The parts are chunks or buckets, and `size` is their public length."""
        bucketed = self._plan.bucketed

        def work(job: tuple[NDArray[np.int64], Randomness]) -> Tensor:
            rows, own = torch.from_numpy(job[0]), job[1]

            def keep(shape: torch.Size, chance: float) -> Tensor:
                return torch.from_numpy(own.bernoulli(shape, chance))

            return self._of_buckets(rows, keep) if bucketed else self._of_chunk(rows, size, keep)

        batches = packed(parts, size, most_rows(self.network.chunk_size)) if bucketed else parts
        total = torch.zeros(self.size, dtype=torch.float64, device=device())
        for gradient in map_chunks(work, [(rows, randomness.child()) for rows in batches]):
            total += gradient
        return total

    def _of_chunk(self, real: Tensor, size: int, keep: Keep) -> Tensor:
        """Clipped by patient, or without DP not at all."""
        private = self._plan.private
        rows = padded(real, size) if private else real
        inputs, labels = self._inputs.chunk(real, len(rows)).to(device()), self._labels[rows].to(device())
        counted = torch.arange(len(rows), device=device()) < len(real)

        def losses() -> Tensor:
            return self.network.losses(inputs, labels, Mode(keep, linked=not private)) * counted

        return self._clipper.clipped_sum(losses, size) if private else self._clipper.gradient(losses)

    def _of_buckets(self, places: Tensor, keep: Keep) -> Tensor:
        """Clipped by bucket. A bucket is filled up with its own first stay, and an empty one counts for nothing."""
        rows = torch.where(places >= 0, places, places[:, :1].clamp(min=0)).flatten()
        inputs, labels = self._inputs[rows].to(device()), self._labels[rows].to(device())
        taken = (places >= 0).to(device())

        def losses() -> Tensor:
            return self.network.losses(inputs, labels, Mode(keep, linked=True, buckets=taken)) * taken.flatten()

        return self._clipper.clipped_sum(losses, len(rows), together=places.shape[1])


def _cut(rows: NDArray[np.int64], size: int, randomness: Randomness) -> list[NDArray[np.int64]]:
    """Chunks in random order, so that with the patients graph any two patients can meet."""
    shuffled = rows[np.argsort(randomness.uniform(len(rows)))]
    return [shuffled[start : start + size] for start in range(0, len(rows), size)]
