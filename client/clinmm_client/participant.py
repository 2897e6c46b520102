"""A site's part in one approved study: which steps it answers, and how each passes the ledger."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from numpy.typing import NDArray

from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.releases import Name
from clinmm.models.saved import weights_hash
from clinmm.planning.plan import Plan, Training
from clinmm.privacy.accounting import Mechanism
from clinmm.privacy.ledger import Ledger
from clinmm.privacy.randomness import Randomness
from clinmm.runtime.codes import Code, RefusalError
from clinmm.secagg.contributor import Contributor
from clinmm.study.roster import FrozenStudy
from clinmm.transport import protocol
from clinmm.transport.protocol import Answer, RoundId, SignedCount, Step, Summary
from clinmm_client.learner import Learner

Value = TypeVar("Value")
Weights = NDArray[np.float32]
_OPEN_SUMS = 2  # This round's, and the next one's key exchange.


def round_name(training: int, round: int) -> str:
    """An update's name in the ledger. It leaves out the attempt, so that one round's update never enters two sums."""
    return f"training {training} round {round}"


def randomness_of(seed: int | None, site: str, release: str) -> Randomness:
    return Randomness() if seed is None else Randomness.seeded(seed, f"{site}/{release}")


class Participant:
    def __init__(
        self,
        site: str,
        frozen: FrozenStudy,
        plan: Plan,
        learner: Learner,
        ledger: Ledger,
        signing_key: Ed25519PrivateKey,
        keep_scored: Callable[[Weights], object],
        seed: int | None = None,
    ) -> None:
        """`keep_scored` is given the model that this site scores. Only a simulation passes a seed."""
        self.site, self.frozen, self.plan, self.learner = site, frozen, plan, learner
        self._ledger, self._signing_key, self._seed = ledger, signing_key, seed
        self._sums: dict[RoundId, Contributor] = {}
        self._verified: dict[str, SignedCount] = {}
        self._keep_scored = keep_scored

    def answer(self, step: Step, weights: Weights | None) -> tuple[Answer, NDArray[np.uint32] | None]:
        """Raises `RefusalError` or `ProtocolError`, on grounds that are all public."""
        match step:
            case protocol.Count():
                if self.site not in self.plan.sites:
                    raise RefusalError(Code.NOT_IN_PLAN)
                sums = self._release("count", self.plan.count, lambda r: self.learner.count(r).tolist(), keep=True)
                classes = len(metrics_of(self.plan.study).classes)
                counts, tallies = sums[:classes], sums[classes:]
                signature = self._signing_key.sign(protocol.count_statement(self.frozen, self.site, counts))
                return SignedCount(counts=counts, tallies=tallies, signature=signature), None
            case protocol.Advertise():
                return self._begin_sum(step.round).advert, None
            case protocol.Share():
                return self._sum(step.round).share(step.adverts), None
            case protocol.Upload():
                return protocol.Uploaded(uploaded=True), self._upload(step, self._checked(weights))
            case protocol.Confirm():
                return self._sum(step.round).confirm(step.survivors), None
            case protocol.Open():
                opened = self._sum(step.round).open(step.confirmations)
                del self._sums[step.round]
                return opened, None
            case protocol.Evaluate():
                return self._evaluate(self._checked(weights)), None

    def _upload(self, step: protocol.Upload, weights: Weights) -> NDArray[np.uint32]:
        training = self._training(step.round)
        if self.site not in step.counts or not step.counts.keys() <= set(training.sites):
            raise RefusalError(Code.PROTOCOL)
        for site, count in step.counts.items():
            if self._verified.get(site) != count:
                count.verify(self.frozen, site)
                self._verified[site] = count
        patients, total = step.counts[self.site].patients, protocol.total_patients(step.counts)
        if (step.sealed is not None) != training.masked:
            raise RefusalError(Code.PROTOCOL)
        if step.sealed:
            self._sum(step.round).receive(step.sealed, protocol.model_hash(weights, total))
        # A colluder can sign any count, and a huge one would shrink every honest site's weight to nothing.
        if not self.plan.keeps_noise(training, total):
            raise RefusalError(Code.PROTOCOL)

        calibrates = self.plan.is_calibration(step.round.round)

        def compute(randomness: Randomness) -> NDArray[np.uint32]:
            if calibrates:
                sums = self.learner.calibrate(weights, randomness)
                words = self.plan.calibration_fixed_point(training, total).encode(sums)
            else:
                update = self.learner.update(weights, patients, randomness, training.noise_sharers)
                words = self.plan.fixed_point(training, total).encode(update, patients / total)
            return self._sum(step.round).mask(words) if training.masked else words

        mechanism = self.plan.calibration if calibrates else self.plan.update
        return self._release(round_name(step.round.training, step.round.round), mechanism, compute)

    def _evaluate(self, weights: Weights) -> Summary:
        if self.frozen.model_hash not in (None, weights_hash(weights)):
            raise RefusalError(Code.NOT_IN_PLAN)

        def release(name: Name, mechanism: Mechanism) -> protocol.Counts:
            def compute(randomness: Randomness) -> protocol.Counts:
                if name == "evaluation":
                    self._keep_scored(weights)
                return self.learner.evaluate(name, weights, mechanism, randomness).tolist()

            return self._release(name, mechanism, compute, keep=True)

        return Summary(
            releases={name: release(name, each) for name, each in self.plan.evaluations_at(self.site).items()}
        )

    def _release(
        self, name: str, mechanism: Mechanism, compute: Callable[[Randomness], Value], keep: bool = False
    ) -> Value:
        randomness = randomness_of(self._seed, self.site, name)
        return self._ledger.release(self.frozen.hash, name, mechanism, lambda: compute(randomness), keep=keep)

    def _checked(self, weights: Weights | None) -> Weights:
        if weights is None or len(weights) != self.learner.size or not np.isfinite(weights).all():
            raise RefusalError(Code.MALFORMED)
        return weights

    def _training(self, round: RoundId) -> Training:
        rounds = self.plan.study.training.rounds + self.plan.calibration_rounds
        if round.training >= len(self.plan.trainings) or round.round >= rounds:
            raise RefusalError(Code.NOT_IN_PLAN)
        training = self.plan.trainings[round.training]
        if self.site not in training.sites:
            raise RefusalError(Code.NOT_IN_PLAN)
        return training

    def _begin_sum(self, round: RoundId) -> Contributor:
        if not self._training(round).masked:
            raise RefusalError(Code.NOT_IN_PLAN)
        self._sums.pop(round, None)
        while len(self._sums) >= _OPEN_SUMS:
            del self._sums[next(iter(self._sums))]
        self._sums[round] = Contributor(round.setting(self.frozen, self.plan), self.site, self._signing_key)
        return self._sums[round]

    def _sum(self, round: RoundId) -> Contributor:
        if round not in self._sums:
            raise RefusalError(Code.PROTOCOL)
        return self._sums[round]
