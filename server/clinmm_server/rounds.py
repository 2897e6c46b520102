"""The rounds of one training, as sums over sites.

A secure round takes three exchanges (upload, confirm, open), because the two exchanges of the next round's
keys ride on the first two.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clinmm.methods.dp_sgd.calibration import calibration_size
from clinmm.models.network import Network
from clinmm.planning.plan import Plan
from clinmm.secagg.collector import Collector, modular_sum
from clinmm.secagg.messages import Advert, Confirmation, Opened, ProtocolError, Sealed
from clinmm.study.roster import FrozenStudy
from clinmm.transport import protocol
from clinmm.transport.protocol import RoundId
from clinmm_server.exchange import Answers, Sites, Steps


@dataclass(frozen=True)
class Summed:
    values: NDArray[np.float64]
    """The mean of the survivors' updates, weighted by their released counts. In calibration, the sum of their sums."""
    survivors: list[str]
    saturated: int


class _KeyExchange:
    """The steps of a sum that come before any upload. They release nothing, so they can be tried again."""

    def __init__(self, round: RoundId, frozen: FrozenStudy, plan: Plan, sites: set[str]) -> None:
        self.round, self.collector = round, Collector(round.setting(frozen, plan))
        self.steps: Steps = dict.fromkeys(sites, protocol.Advertise(round=round))
        self.routed: dict[str, Sealed] = {}
        self._advertised = False

    def advance(self, answers: Answers) -> None:
        self.steps = {}
        try:
            if self._advertised:
                self.routed = self.collector.route(answers.of(Sealed))
            else:
                adverts = self.collector.adverts(answers.of(Advert))
                self._advertised = True
                self.steps = dict.fromkeys(adverts, protocol.Share(round=self.round, adverts=adverts))
        except ProtocolError:
            pass  # Too few sites: `routed` stays empty.


class Rounds:
    def __init__(
        self, sites: Sites, frozen: FrozenStudy, plan: Plan, index: int, counts: Mapping[str, protocol.SignedCount]
    ) -> None:
        self._sites, self._frozen, self._plan, self._index = sites, frozen, plan, index
        self._counts = {site: count.model_copy(update={"tallies": []}) for site, count in counts.items()}
        self._training = plan.trainings[index]
        self._total = protocol.total_patients(counts)
        self._ahead: _KeyExchange | None = None
        self._attempts: Counter[int] = Counter()
        self._went_well = True

    def prepare(self, number: int, present: set[str]) -> Steps:
        """Agree on keys, and return the round's upload steps: none if too few sites are there."""
        self._calibrates = self._plan.is_calibration(number)
        if not self._training.masked:
            round = RoundId(training=self._index, round=number, attempt=0)
            return dict.fromkeys(present, protocol.Upload(round=round, counts=self._counts, sealed=None))
        keys = self._ahead
        # Keys agreed ahead are no good if sites have come or gone, or one has restarted and so lost its own.
        if keys is None or keys.round.round != number or keys.routed.keys() != present or not self._went_well:
            keys = self._key_exchange(number, present)
            while keys.steps:
                keys.advance(*self._sites.ask(keys.steps))
        self._keys = keys
        rounds = self._plan.study.training.rounds + self._plan.calibration_rounds
        self._ahead = self._key_exchange(number + 1, present) if number + 1 < rounds else None
        return {
            site: protocol.Upload(round=keys.round, counts=self._counts, sealed=sealed)
            for site, sealed in keys.routed.items()
        }

    def sum(self, uploads: Steps, weights: NDArray[np.float32]) -> Summed | None:
        """Collect a prepared round. None if it failed: it must then be skipped, since updates have left the sites."""
        vectors = self._ask(uploads, weights).vectors
        size = calibration_size(Network(self._plan.study)) if self._calibrates else len(weights)
        vectors = {site: vector for site, vector in vectors.items() if len(vector) == size + 1}
        if len(vectors) < self._training.threshold:
            return None
        try:
            total = self._unmask(vectors, weights) if self._training.masked else modular_sum(vectors)
        except ProtocolError:
            return None
        if self._calibrates:
            values, saturated = self._plan.calibration_fixed_point(self._training, self._total).decode(total)
        else:
            weight = self._total / sum(self._counts[site].patients for site in vectors)
            values, saturated = self._plan.fixed_point(self._training, self._total).decode(total, weight)
        if saturated > len(vectors):  # Masks that did not cancel leave this word random.
            return None
        return Summed(values, sorted(vectors), saturated)

    def _unmask(self, vectors: dict[str, NDArray[np.uint32]], weights: NDArray[np.float32]) -> NDArray[np.uint32]:
        round, collector = self._keys.round, self._keys.collector
        survivors = collector.add(vectors, protocol.model_hash(weights, self._total))
        answers = self._ask(dict.fromkeys(survivors, protocol.Confirm(round=round, survivors=survivors)))
        confirmations = collector.confirmations(answers.of(Confirmation))
        answers = self._ask(dict.fromkeys(confirmations, protocol.Open(round=round, confirmations=confirmations)))
        return collector.unmask(answers.of(Opened))

    def _ask(self, steps: Steps, weights: NDArray[np.float32] | None = None) -> Answers:
        riding = self._ahead.steps if self._ahead else {}
        answers, for_next = self._sites.ask(steps, riding, weights=weights)
        self._went_well = not self._sites.trouble
        if self._ahead and riding:
            self._ahead.advance(for_next)
        return answers

    def _key_exchange(self, number: int, sites: set[str]) -> _KeyExchange:
        self._attempts[number] += 1
        round = RoundId(training=self._index, round=number, attempt=self._attempts[number])
        return _KeyExchange(round, self._frozen, self._plan, sites)
