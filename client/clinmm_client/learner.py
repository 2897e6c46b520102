"""Everything that a site computes from its patients for release: counts, updates, and sums of a model's results.

Nothing here branches on the data in a way that can fail: a site with no patients runs like any other.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from clinmm.evaluation.characteristics import characteristic_cells
from clinmm.evaluation.clusters import cluster_contributions
from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.releases import Name
from clinmm.evaluation.scoring import scored
from clinmm.evaluation.subgroups import subgroups_of
from clinmm.methods.dp_sgd.calibration import calibration_sums
from clinmm.models.encoder import Mode
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.planning.plan import Plan
from clinmm.privacy.accounting import Mechanism
from clinmm.privacy.clipping import Clipper
from clinmm.privacy.layers import DropoutMask
from clinmm.privacy.noise import PrivateOptimizer, noised_counts
from clinmm.privacy.randomness import Randomness
from clinmm.privacy.sampling import Patients, by_width, deal, packed, stays_in, widths_for
from clinmm.runtime.compute import chunk_size, device, map_chunks, most_rows, padded, room_for


class Learner:
    def __init__(self, plan: Plan, inputs: Inputs, labels: Tensor) -> None:
        self._plan, self._inputs, self._labels = plan, inputs, labels
        self._patients, self._kind = Patients(inputs.patient.numpy()), metrics_of(plan.study)
        self.network = Network(plan.study).to(device())
        self._clipper = Clipper(self.network, plan.study.gradient_clip)
        self._cap = plan.study.task.max_stays
        self.size = len(self.network.weights())

    def count(self, randomness: Randomness) -> NDArray[np.float64]:
        """The stays of each class, and then the tallies."""
        labels = self._kind.truth(self._labels[self._stays(self._cap, randomness)].numpy())
        return noised_counts(
            np.append(self._kind.count(labels), self._kind.tally(labels).sum(0)), self._plan.count, randomness
        )

    def evaluate(
        self, name: Name, weights: NDArray[np.float32], mechanism: Mechanism, randomness: Randomness
    ) -> NDArray[np.float64]:
        """One of the releases of a site that scores a model."""
        study, rows = self._plan.study, self._stays(1 if name == "characteristics" else self._cap, randomness)
        inputs = self._inputs[rows]
        if name == "clusters":
            labels = self._kind.truth(self._labels[rows].numpy())
            return noised_counts(
                cluster_contributions(self._kind, labels, inputs.patient.numpy(), self._cap).sum(0),
                mechanism,
                randomness,
            )
        if name == "characteristics":
            return noised_counts(characteristic_cells(study, inputs).sum(0), mechanism, randomness)
        self.network.set_weights(torch.tensor(weights))
        found = scored(self.network, inputs, self._labels[rows], alone=True)
        parts = [found[group.holds(inputs)] for group in subgroups_of(study)] if name == "subgroups" else [found]
        return noised_counts(
            np.concatenate([self._kind.contributions(part).sum(0) for part in parts]), mechanism, randomness
        )

    def calibrate(self, weights: NDArray[np.float32], randomness: Randomness) -> NDArray[np.float64]:
        """The sums for one step of correcting a trained model's risks."""
        rows = self._stays(self._cap, randomness)
        self.network.set_weights(torch.tensor(weights))
        sums = calibration_sums(self.network, self._inputs[rows], self._labels[rows])
        return noised_counts(sums, self._plan.calibration, randomness)

    def _stays(self, most: int, randomness: Randomness) -> Tensor:
        """The rows of at most so many stays of every patient."""
        return torch.from_numpy(stays_in(self._patients.sample(1.0, most, randomness)))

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
        widths = widths_for(self._cap) if plan.private else [1]
        size = chunk_size(expected / len(widths), self.network.chunk_size)
        size = room_for(expected / buckets) if plan.bucketed else size + -size % widths[-1]
        for _ in range(plan.update.steps):
            self.network.set_weights((start + change.detach()).float())
            sample = self._patients.sample(plan.update.sampling_rate, self._cap, randomness)
            if plan.bucketed:
                parts = deal(sample, buckets, randomness)
            else:
                tables = by_width(sample) if plan.private else [stays_in(sample)[:, None]]
                parts = [chunk for table in tables for chunk in _cut(table, size, randomness)]
            total = self.summed_gradient(parts, size, randomness)
            change.grad = total if plan.private else self._clipper.clipped(total / plan.divisor(patients))
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
        return change.detach().cpu().numpy()

    def summed_gradient(self, parts: Sequence[NDArray[np.int64]], size: int, randomness: Randomness) -> Tensor:
        """The sum before noise. The parts are chunks [patients, places] or buckets, of a public `size` in rows."""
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

    def _of_chunk(self, places: Tensor, size: int, keep: DropoutMask) -> Tensor:
        """Clipped by patient, with all of their stays as one, or without DP not at all."""
        private, real = self._plan.private, _filled(places)
        rows = padded(real, size) if private else real
        inputs, labels = self._inputs.chunk(real, len(rows)).to(device()), self._labels[rows].to(device())
        counted = F.pad((places >= 0).flatten(), (0, len(rows) - len(real))).to(device())

        def losses() -> Tensor:
            return self.network.losses(inputs, labels, Mode(keep, linked=not private)) * counted

        return self._clipper.clipped_sum(losses, size, places.shape[1]) if private else self._clipper.gradient(losses)

    def _of_buckets(self, places: Tensor, keep: DropoutMask) -> Tensor:
        """Clipped by bucket. An empty one counts for nothing."""
        rows = _filled(places)
        inputs, labels = self._inputs[rows].to(device()), self._labels[rows].to(device())
        taken = (places >= 0).to(device())

        def losses() -> Tensor:
            return self.network.losses(inputs, labels, Mode(keep, linked=True, buckets=taken)) * taken.flatten()

        return self._clipper.clipped_sum(losses, len(rows), together=places.shape[1])


def _filled(places: Tensor) -> Tensor:
    """The rows of a table of patients or buckets, with the empty places of each taken by its own first stay."""
    return torch.where(places >= 0, places, places[:, :1].clamp(min=0)).flatten()


def _cut(table: NDArray[np.int64], size: int, randomness: Randomness) -> list[NDArray[np.int64]]:
    """Chunks of at most `size` places, in random order, so that with the patients graph any two patients can meet."""
    shuffled, length = table[np.argsort(randomness.uniform(len(table)))], size // table.shape[1]
    return [shuffled[start : start + length] for start in range(0, len(table), length)]
