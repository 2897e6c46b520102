"""A site's part in one approved study. Whatever it answers from its patients comes out of the gate."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from numpy.typing import ArrayLike, NDArray

from clinmm.evaluation.contributions import contributions
from clinmm.evaluation.flow import FLOW, flow_rows
from clinmm.evaluation.metrics import metrics_of
from clinmm.methods.method import Weights, method_of
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.models.saved import model_hash, weights_hash
from clinmm.planning.plan import Plan
from clinmm.privacy.gate import Gate, Round
from clinmm.privacy.ledger import Ledger
from clinmm.privacy.masking import Masks, digest
from clinmm.privacy.query import Query
from clinmm.privacy.sampling import Patients
from clinmm.privacy.sums import OnFailure
from clinmm.runtime.codes import Code, RefusalError
from clinmm.runtime.compute import device
from clinmm.study.roster import FrozenStudy
from clinmm.transport import protocol
from clinmm.transport.protocol import Answer, SignedCount, Step, Summary


class Participant:
    """Give it the site's cohort with `load` before it answers."""

    def __init__(
        self,
        site: str,
        frozen: FrozenStudy,
        plan: Plan,
        ledger: Ledger,
        signing_key: Ed25519PrivateKey,
        keep_scored: Callable[[Weights], object],
        on_failure: OnFailure,
        seed: int | None = None,
    ) -> None:
        """`keep_scored` is given the model that this site scores. `on_failure` and `seed` are the gate's."""
        self.site, self.frozen, self.plan = site, frozen, plan
        self._signing_key, self._keep_scored = signing_key, keep_scored
        self.network = Network(plan.study).to(device())
        self.size = len(self.network.weights())
        self._method = method_of(plan.study, plan.queries)
        weights = self.network.weights().cpu().numpy()
        self._message_sizes = {
            name: len(self._method.trial_message_of(query, weights)) for name, query in plan.queries.items()
        }
        self._classes = len(metrics_of(plan.study).classes)
        self._verified: dict[str, SignedCount] = {}
        masks = Masks(frozen.hash, site, signing_key, frozen.signing_keys)
        self._gate_for = partial(Gate, ledger, frozen.hash, masks=masks, on_failure=on_failure, seed=seed)

    def load(self, inputs: Inputs, labels: torch.Tensor, steps: ArrayLike = ()) -> None:
        """Take the labelled stays, at first or after a patient has opted out. `steps` are as `Cohort.steps`."""
        self._steps = np.asarray(steps, np.int64)
        self._in_flow = Patients(np.arange(len(self._steps)))
        self.inputs, self.labels = inputs, labels
        self._method.load(inputs)
        self.gate = self._gate_for(Patients(inputs.patient.numpy()))

    def answer(self, step: Step, weights: Weights | None) -> tuple[Answer, NDArray[np.uint32] | None]:
        """Raises `RefusalError`, on grounds that are all public."""
        if self.site not in self.plan.sites and not isinstance(step, protocol.Locate | protocol.Evaluate):
            raise RefusalError(Code.NOT_IN_PLAN)
        match step:
            case protocol.Locate():
                return self._position(), None
            case protocol.Count():
                return self._count(), None
            case protocol.Advertise():
                return protocol.Advert(key=self.gate.masks.key), None
            case protocol.Upload():
                return protocol.Uploaded(uploaded=True), self._upload(step, weights)
            case protocol.Evaluate():
                return self._evaluate(_checked(weights, sum(self.network.scored_sizes))), None

    def _position(self) -> protocol.Position:
        reached: dict[int, int] = {}
        runs = Counter[str]()
        for name in self.gate.ledger.releases(self.frozen.hash):
            if match := re.fullmatch(r"training (\d+) round (\d+)", name):
                training, number = map(int, match.groups())
                reached[training] = max(number + 1, reached.get(training, 0))
            runs[self.plan.query_of(number).name if match else name] += 1
        return protocol.Position(reached=reached, runs=dict(runs))

    def _count(self) -> SignedCount:
        sums = self._release(self.plan.queries["count"])
        counts = sums[: self._classes]
        signature = self._signing_key.sign(digest(*protocol.count_statement(self.frozen, self.site, counts)))
        return SignedCount(counts=counts, tallies=sums[self._classes :], signature=signature)

    def _upload(self, step: protocol.Upload, weights: Weights | None) -> NDArray[np.uint32]:
        trainings = self.plan.trainings
        in_plan = step.training < len(trainings) and step.round < self.plan.rounds
        if not in_plan or self.site not in trainings[step.training].sites:
            raise RefusalError(Code.NOT_IN_PLAN)
        training = trainings[step.training]
        query = self.plan.query_of(step.round)
        weights = _checked(weights, self._message_sizes[query.name])
        if self.site not in step.counts or not step.counts.keys() <= set(training.sites):
            raise RefusalError(Code.PROTOCOL)
        if step.counts != self._verified:
            if not all(count.is_genuine(self.frozen, site, self._classes) for site, count in step.counts.items()):
                raise RefusalError(Code.PROTOCOL)
            self._verified = step.counts
        name = f"training {step.training} round {step.round}"
        counts = step.counts[self.site].stays, protocol.total_stays(step.counts)
        own = self._method.contributions(query, weights, self.network, self.inputs, self.labels)
        return self.gate.upload(query, Round(name, training, step.keys, weights, *counts), own)

    def _evaluate(self, weights: Weights) -> Summary:
        if self.frozen.model_hash and self.frozen.model_hash != model_hash(self.network, weights):
            raise RefusalError(Code.NOT_IN_PLAN)
        queries = self.plan.evaluations_at(self.site)
        if self.gate.ledger.value(self.frozen.hash, "evaluation") is None:
            self._keep_scored(weights)
        if "evaluation" in queries:  # The stored scores must not pass for those of another model.
            self.gate.ledger.bind_state(self.frozen.hash, b"evaluation", weights_hash(weights).encode())
        self.network.set_weights(torch.tensor(weights))
        return Summary(releases={name: self._release(query) for name, query in queries.items()})

    def _release(self, query: Query) -> list[float]:
        if query.name == FLOW:
            return replace(self.gate, patients=self._in_flow).release(query, flow_rows(query, self._steps))
        return self.gate.release(query, contributions(query, self.network, self.inputs, self.labels))


def _checked(weights: Weights | None, size: int) -> Weights:
    if weights is None or len(weights) != size or not np.isfinite(weights).all():
        raise RefusalError(Code.MALFORMED)
    return weights
