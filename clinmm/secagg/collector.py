"""The coordinator's side of one secure sum."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from clinmm.secagg import primitives
from clinmm.secagg.messages import Advert, Confirmation, Opened, ProtocolError, Sealed
from clinmm.secagg.primitives import Setting

Reply = TypeVar("Reply")


class Collector:
    """Each method takes the replies that arrived and gives what to send next.

    A site whose reply is absent or invalid has dropped out. Below the threshold, `ProtocolError` is raised.
    """

    def __init__(self, setting: Setting) -> None:
        self._setting = setting

    def adverts(self, replies: Mapping[str, Advert]) -> dict[str, Advert]:
        def check(site: str, advert: Advert) -> None:
            statement = self._setting.keys_statement(site, advert.sealing_key, advert.masking_key)
            self._setting.verify(site, advert.signature, statement)

        self._adverts = self._valid(replies, self._setting.signing_keys, check)
        return self._adverts

    def route(self, replies: Mapping[str, Sealed]) -> dict[str, Sealed]:
        def check(site: str, sealed: Sealed) -> None:
            if set(sealed.shares) != set(self._adverts) - {site}:
                raise ProtocolError("shares are missing")

        self._sharers = self._valid(replies, self._adverts, check)
        return {
            receiver: Sealed(
                shares={site: sent.shares[receiver] for site, sent in self._sharers.items() if site != receiver}
            )
            for receiver in self._sharers
        }

    def add(self, replies: Mapping[str, NDArray[np.uint32]], model: bytes) -> list[str]:
        """Sum the masked vectors, and return the survivors."""
        vectors = self._valid(replies, self._sharers, lambda site, vector: None)
        self._model, self._survivors, self._total = model, sorted(vectors), modular_sum(vectors)
        return self._survivors

    def confirmations(self, replies: Mapping[str, Confirmation]) -> dict[str, Confirmation]:
        statement = self._setting.survivors_statement(self._model, self._adverts, self._survivors)
        return self._valid(
            replies, self._survivors, lambda site, reply: self._setting.verify(site, reply.signature, statement)
        )

    def unmask(self, replies: Mapping[str, Opened]) -> NDArray[np.uint32]:
        """The sum of the survivors' vectors, modulo 2^32."""

        def check(site: str, opened: Opened) -> None:
            if set(opened.shares) != set(self._sharers):
                raise ProtocolError("shares are missing")

        setting, total = self._setting, self._total
        valid = self._valid(replies, self._survivors, check)
        openers = list(valid.items())[: primitives.shares_to_combine(setting.threshold, len(valid))]
        for site in self._sharers:
            seed = primitives.combine({setting.positions[opener]: opened.shares[site] for opener, opened in openers})
            if site in self._survivors:
                own = primitives.self_mask_key(seed, site, setting.context, self._model)
                primitives.apply_mask(total, own, add=False)
                continue
            private = primitives.masking_key(seed, site, setting.context)
            if private.public_key().public_bytes_raw() != self._adverts[site].masking_key:
                raise ProtocolError("the shares do not open a dropped site's key")
            for survivor in self._survivors:
                key = primitives.pair_mask_key(
                    private, self._adverts[survivor].masking_key, setting.context, self._model
                )
                primitives.apply_mask(total, key, add=site < survivor)
        return total

    def _valid(
        self, replies: Mapping[str, Reply], among: Mapping[str, object] | list[str], check: Callable[[str, Reply], None]
    ) -> dict[str, Reply]:
        valid = {}
        for site in sorted(replies.keys() & set(among)):
            try:
                check(site, replies[site])
            except ProtocolError:
                continue
            valid[site] = replies[site]
        self._setting.require_enough(valid, among)
        return valid


def modular_sum(vectors: Mapping[str, NDArray[np.uint32]]) -> NDArray[np.uint32]:
    first, *rest = vectors.values()
    total = first + rest.pop() if rest else first.copy()
    for vector in rest:
        total += vector
    return total
