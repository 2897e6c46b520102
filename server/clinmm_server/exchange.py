"""Asking sites through a Flower Grid, and checking what they answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid
from numpy.typing import NDArray

from clinmm.runtime.codes import Code
from clinmm.runtime.service import log
from clinmm.transport.protocol import Answer, Refused, Reply, Request, Step, Uploaded
from clinmm.transport.records import MESSAGE_TYPE, as_array, pack, unpack

LONGEST_REPLY = 4 * 3600.0
"""Seconds for a site that stays in touch but does not answer."""
Kind = TypeVar("Kind")
Steps = Mapping[str, Step]
"""One step for each of some sites."""


@dataclass
class Answers:
    by_site: dict[str, Answer] = field(default_factory=dict)
    vectors: dict[str, NDArray[np.uint32]] = field(default_factory=dict)

    def of(self, kind: type[Kind]) -> dict[str, Kind]:
        """The answers of the expected kind. Any other site has dropped out."""
        return {site: answer for site, answer in self.by_site.items() if isinstance(answer, kind)}


class Sites:
    """The sites of one study."""

    def __init__(self, grid: Grid, study: str, nodes: Mapping[str, int]) -> None:
        self._grid, self._study, self._nodes = grid, study, nodes
        self.trouble: dict[str, str] = {}
        """The last reason for which each site failed to answer."""

    def ask(self, *groups: Steps, weights: NDArray[np.float32] | None = None) -> list[Answers]:
        """Send each site its steps of all groups in one message. The weights go to the sites of the first."""
        asked = {site: [i for i, group in enumerate(groups) if site in group] for site in sorted(set().union(*groups))}
        messages, before = [], dict(self.trouble)
        shared = None if weights is None else as_array(weights)
        for site, indices in asked.items():
            request = Request(study=self._study, steps=[groups[i][site] for i in indices])
            content = pack(request, shared if 0 in indices else None)
            messages.append(Message(content, self._nodes[site], MESSAGE_TYPE))
        replies = {
            reply.metadata.src_node_id: reply for reply in self._grid.send_and_receive(messages, timeout=LONGEST_REPLY)
        }
        results = [Answers() for _ in groups]
        for site, indices in asked.items():
            answers, vector = self._read(site, replies.get(self._nodes[site]), len(indices))
            for index, answer in zip(indices, answers, strict=False):
                results[index].by_site[site] = answer
                if isinstance(answer, Refused):
                    self.trouble[site] = f"refused with {answer.code.name}"
                elif isinstance(answer, Uploaded) and vector is not None:
                    results[index].vectors[site] = vector
        for site in asked.keys() & self.trouble.keys() - before.keys():
            log.warning("Study %s: %s %s", self._study[:8], site, self.trouble[site])
        return results

    def _read(self, site: str, reply: Message | None, expected: int) -> tuple[list[Answer], NDArray[Any] | None]:
        if reply is None:
            self.trouble[site] = "did not answer"
        elif reply.has_error():
            known = {code.value: f"refused with {code.name}" for code in Code}
            self.trouble[site] = known.get(reply.error.code, "did not answer")
        else:
            try:
                body, vector = unpack(reply.content, Reply, "uint32")
                if len(body.answers) == expected:
                    return body.answers, vector
            except ValueError:
                pass
            self.trouble[site] = "sent a malformed reply"
        return [], None

    def describe(self, sites: set[str]) -> str:
        return "; ".join(f"{site} {self.trouble.get(site, 'sent an invalid reply')}" for site in sorted(sites))
