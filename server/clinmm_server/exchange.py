"""Asking sites through a Flower Grid, and checking what they answer."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import numpy as np
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from clinmm.runtime.codes import Code
from clinmm.runtime.service import log
from clinmm.transport.control import Charge
from clinmm.transport.protocol import Answer, Refused, Reply, Request, Step, Upload, Uploaded
from clinmm.transport.records import MESSAGE_TYPE, pack, unpack

LONGEST_REPLY = 4 * 3600.0
"""Seconds for a site that stays in touch but does not answer."""
Expected = TypeVar("Expected")
Weights = NDArray[np.float32]
OnCharge = Callable[[str, Charge], object]


class Sites:
    """The sites of one study."""

    def __init__(self, grid: Grid, study: str, nodes: Mapping[str, int], on_charge: OnCharge | None = None) -> None:
        self._grid, self._study, self._nodes = grid, study, nodes
        self._on_charge = on_charge
        self._charges: dict[str, Charge] = {}
        self.trouble: dict[str, str] = {}
        """Why each site first failed to answer, since the coordinator last cleared this."""

    def ask(
        self, sites: Collection[str], step: Step, expected: type[Expected], weights: Weights | None = None
    ) -> dict[str, Expected]:
        """Return the answers of the expected kind. Any other site has dropped out."""
        replies = self.exchange(sites, step, weights)
        return {site: answer for site, (answer, _) in replies.items() if isinstance(answer, expected)}

    def uploads(self, sites: Collection[str], step: Upload, weights: Weights, length: int) -> dict[str, NDArray[Any]]:
        """Return the uploads that have this many words."""
        return {
            site: vector
            for site, (answer, vector) in self.exchange(sites, step, weights).items()
            if isinstance(answer, Uploaded) and vector is not None and len(vector) == length
        }

    def exchange(
        self, sites: Collection[str], step: Step, weights: Weights | None
    ) -> dict[str, tuple[Answer | None, NDArray[Any] | None]]:
        """Send every site the same step and its own last charge, and return each one's answer and vector."""
        shared = pack(Request(study=self._study, step=step), weights)

        def content(site: str) -> RecordDict:
            if not (charge := self._charges.get(site)):
                return shared
            return RecordDict({**shared, **pack(Request(study=self._study, step=step, charge=charge))})

        messages = [Message(content(site), self._nodes[site], MESSAGE_TYPE) for site in sorted(sites)]
        replies = self._grid.send_and_receive(messages, timeout=LONGEST_REPLY)
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        before = set(self.trouble)
        answers = {site: self._read(site, by_node.get(self._nodes[site])) for site in sorted(sites)}
        for site in self.trouble.keys() - before:
            log.warning("Study %s: %s %s", self._study[:8], site, self.trouble[site])
        return answers

    def _read(self, site: str, reply: Message | None) -> tuple[Answer | None, NDArray[Any] | None]:
        if reply is None or reply.has_error():
            known = {code.value: f"refused with {code.name}" for code in Code}
            self.trouble.setdefault(site, known.get(reply.error.code if reply else 0, "did not answer"))
            return None, None
        try:
            body, vector = unpack(reply.content, Reply, "uint32")
        except ValueError:
            self.trouble.setdefault(site, "sent a malformed reply")
            return None, None
        if body.charge and body.charge.hash == self._study and self._on_charge:
            self._charges[site] = body.charge
            self._on_charge(site, body.charge)
        if isinstance(body.answer, Refused):
            self.trouble.setdefault(site, f"refused with {body.answer.code.name}")
        return body.answer, vector

    def describe(self, sites: set[str]) -> str:
        return "; ".join(f"{site} {self.trouble.get(site, 'sent an invalid reply')}" for site in sorted(sites))
