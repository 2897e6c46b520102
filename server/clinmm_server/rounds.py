"""The rounds of one training, as sums over sites. Once the sites' keys are known, a round is one exchange."""

import time
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from clinmm.methods.method import Summed, Weights
from clinmm.planning.plan import Plan
from clinmm.privacy.fixed_point import FixedPoint
from clinmm.privacy.masking import is_sites_key
from clinmm.study.roster import FrozenStudy
from clinmm.transport import protocol
from clinmm_server.exchange import Sites

RESTART_SECONDS = 2.0
"""After a longer pause between rounds, a site may have restarted, and so have a new key."""


class Rounds:
    def __init__(
        self, sites: Sites, frozen: FrozenStudy, plan: Plan, index: int, counts: Mapping[str, protocol.SignedCount]
    ) -> None:
        self._sites, self._frozen, self._plan, self._index = sites, frozen, plan, index
        self._counts = {site: count.model_copy(update={"tallies": []}) for site, count in counts.items()}
        self._training = plan.trainings[index]
        self._keys: dict[str, bytes] = {}
        self._last_sum = 0.0
        self._missing: set[str] = set()
        self._losses: Counter[str] = Counter()
        """The sites that the last round was lost for, and how many each has lost since its last upload."""

    def list_of(self, present: set[str]) -> dict[str, bytes]:
        """Return the sites of the next sum, each with its key. It releases nothing, so it can be tried again.

        Where the rest are enough, a site that lost a round is left out of the next. If it then loses another, it is
        left out of the rest of the training, since each loss costs every site privacy.
        """
        if not self._training.masked:
            return dict.fromkeys(sorted(present), b"")
        reliable = {site for site in present - self._missing if self._losses[site] < 2}
        present = reliable if len(reliable) >= self._training.threshold else present
        if self._keys.keys() != present or time.monotonic() > self._last_sum + RESTART_SECONDS:
            adverts = self._sites.ask(present, protocol.Advertise(), protocol.Advert)
            self._keys = {
                site: advert.key
                for site, advert in adverts.items()
                if is_sites_key(advert.key, self._frozen.hash, site, self._frozen.signing_keys[site])
            }
        return self._keys

    def sum(
        self, number: int, listed: dict[str, bytes], weights: Weights, wait_for: Callable[[set[str]], set[str]]
    ) -> Summed | None:
        """Return a round's sum, or None if it is lost.

        Masks cancel only over the whole list. So a missing site is waited for and asked once more: if it had made its
        upload before it was cut off or restarted, it sends the same bytes.
        """
        training, query = self._training, self._plan.query_of(number)
        keys = listed if training.masked else {}
        step = protocol.Upload(training=self._index, round=number, counts=self._counts, keys=keys)
        length = (query.size or len(weights)) + 1
        uploads = self._sites.uploads(listed, step, weights, length)
        if missing := keys.keys() - uploads.keys():
            self._keys = {}  # A site that has restarted has a new one.
            uploads |= self._sites.uploads(wait_for(missing), step, weights, length)
        self._missing = keys.keys() - uploads.keys()
        self._losses = Counter({site: count for site, count in self._losses.items() if site not in uploads})
        self._losses.update(self._missing)
        self._last_sum = time.monotonic()
        if len(uploads) < max(training.threshold, len(keys)):
            return None
        total = protocol.total_stays(self._counts)
        stays = sum(self._counts[site].stays for site in sorted(uploads))
        code = FixedPoint.of(query, training, total)
        values, saturated = code.decode(modular_sum(uploads), total / stays if query.descent else 1.0)
        if saturated > len(uploads):  # Masks that did not cancel leave this word random.
            return None
        variance = query.noise**2 / training.sharers(query, len(keys)) + code.unit**2 / 12
        return Summed(query, number, values, sorted(uploads), saturated, stays, (len(uploads) * variance) ** 0.5)


def modular_sum(uploads: Mapping[str, NDArray[np.uint32]]) -> NDArray[np.uint32]:
    first, *rest = uploads.values()
    total = first + rest.pop() if rest else first
    for upload in rest:
        total += upload
    return total
