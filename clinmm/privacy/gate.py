"""The gate: the only code that turns what a site computes from its patients into something that may leave it.

Each release is checked against the ledger's reservation and recorded before it is computed. The gate then samples the
patients, clips and sums their contributions, and adds the noise. An upload is also masked. A caller supplies only
the contributions, and is never handed a sum without its noise.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from clinmm.privacy.clipping import clipped, clipper_of
from clinmm.privacy.fixed_point import FixedPoint, keeps_noise
from clinmm.privacy.ledger import Ledger
from clinmm.privacy.masking import Masks, digest, list_digest
from clinmm.privacy.noise import GradientDescent, PrivateOptimizer, noised_counts
from clinmm.privacy.query import Query, Training
from clinmm.privacy.randomness import Randomness
from clinmm.privacy.sampling import Patients
from clinmm.privacy.sums import Gradients, OnFailure, Rows, summed_gradients, summed_rows
from clinmm.runtime.codes import Code, RefusalError
from clinmm.runtime.compute import device


@dataclass(frozen=True)
class Round:
    """One sum over sites, as the coordinator asked for it. All of it is public."""

    name: str
    """Its name in the ledger. A site answers each name once."""
    training: Training
    keys: Mapping[str, bytes]
    """The sites in this sum, each with its signed key. Empty where the training has no masks."""
    weights: NDArray[np.float32]
    own_count: float
    total_count: float
    """The released counts of stays, at this site and at all of the training's."""


@dataclass(frozen=True)
class Gate:
    """One site's way out, for one study. Its methods raise `RefusalError`, on grounds that are all public."""

    ledger: Ledger
    study: str
    patients: Patients
    masks: Masks
    on_failure: OnFailure
    """Is told, at the site, why a patient's contribution counted as zero."""
    seed: int | None = None
    """Only a simulation gives one. It protects nobody."""
    deadline: Callable[[Query], AbstractContextManager[object]] = nullcontext
    """Holds each sum until a public time. The rest of a reply takes the same work whoever the patients are."""

    def release(self, query: Query, rows: Rows) -> list[float]:
        """Return a query's noised sum. It is stored, so that asking again gives the same numbers."""
        if query.rounds or query.size is None:
            raise RefusalError(Code.NOT_IN_PLAN)
        self.ledger.record(self.study, query, query.name)
        if (stored := self.ledger.value(self.study, query.name)) is not None:
            return stored
        noised = self._noised_sum(query, rows, query.size, self._randomness(query.name))
        return self.ledger.keep_value(self.study, query.name, noised.tolist())

    def upload(self, query: Query, round: Round, contributions: Rows | Gradients) -> NDArray[np.uint32]:
        """Return this site's part of a sum over sites, in fixed point and masked.

        The very same request gets the same bytes until the next round. Any other request for this round is refused,
        since one contribution under two lists of sites would let the coordinator subtract the sums.
        """
        training = round.training
        if not query.rounds or bool(query.descent) != isinstance(contributions, Gradients):
            raise RefusalError(Code.NOT_IN_PLAN)
        state = digest(query.name, np.ascontiguousarray(round.weights).data.cast("B")) if training.masked else b""
        context = digest(self.study, round.name, list_digest(round.keys), state, round.total_count.hex())
        if (stored := self.ledger.stored_upload(self.study, context)) is not None:
            return stored
        self.masks.check(round.keys, training)
        sharers = training.sharers(query, len(round.keys))
        # A colluder can sign any count, and a huge one would round every honest site's part of the noise away.
        if not keeps_noise(query, training, round.total_count, sharers):
            raise RefusalError(Code.PROTOCOL)
        if training.masked and not query.sigma:
            self.ledger.bind_state(self.study, state, digest(*sorted(round.keys)))
        self.ledger.record(self.study, query, round.name, training)

        randomness = self._randomness(round.name)
        code = FixedPoint.of(query, training, round.total_count)
        if isinstance(contributions, Gradients):
            change = self._descend(query, round, contributions, sharers, randomness)
            words = code.encode(change, round.own_count / round.total_count)
        else:
            noised = self._noised_sum(query, contributions, query.size or len(round.weights), randomness, sharers)
            words = code.encode(noised) if sharers == 1 else code.encode_wrapping(noised)
        self.ledger.require_approved(self.study)
        if training.masked:
            self.masks.apply(words, round.keys, context)
            self.ledger.store_upload(self.study, context, words)
        return words

    def _noised_sum(
        self, query: Query, rows: Rows, size: int, randomness: Randomness, sharers: int = 1
    ) -> NDArray[np.float64]:
        with self.deadline(query):
            exact = summed_rows(query, self.patients, rows, size, randomness, self.on_failure)
        return noised_counts(exact, query.mechanism, randomness, sharers)

    def _descend(
        self, query: Query, round: Round, gradients: Gradients, sharers: int, randomness: Randomness
    ) -> NDArray[np.float64]:
        """Return the change in the weights after a round's steps, each of which follows one noised sum."""
        assert query.descent
        start = torch.tensor(round.weights, dtype=torch.float64, device=device())
        change = torch.nn.Parameter(torch.zeros_like(start))
        divisor = query.divisor(round.own_count)
        optimizer = GradientDescent(change, query.descent.learning_rate, query.descent.pull)
        if query.sigma:
            optimizer = PrivateOptimizer(optimizer, query.mechanism, divisor, randomness, sharers)
        for _ in range(query.descent.steps):
            clipper_of(gradients.model, query.bound).set_weights((start + change.detach()).float())
            with self.deadline(query):
                total = summed_gradients(query, self.patients, gradients, round.own_count, randomness, self.on_failure)
            change.grad = total if query.sigma else clipped(total / divisor, query.bound)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
        return change.detach().cpu().numpy()

    def _randomness(self, release: str) -> Randomness:
        return Randomness() if self.seed is None else Randomness.seeded(self.seed, f"{self.masks.site}/{release}")
