"""A site's side of one secure sum. Its keys are used once and never leave memory."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from numpy.typing import NDArray

from clinmm.secagg import primitives
from clinmm.secagg.messages import SEED_BYTES, Advert, Confirmation, Opened, ProtocolError, Sealed
from clinmm.secagg.primitives import Setting


class Contributor:
    """Send `advert`, then call share, receive, mask, confirm and open: each once, in that order.

    Any step out of turn, or any failed check, raises `ProtocolError` and ends this site's part for good.
    """

    def __init__(self, setting: Setting, site: str, signing_key: Ed25519PrivateKey) -> None:
        self._setting, self._site, self._signing_key = setting, site, signing_key
        self._self_seed, self._key_seed = os.urandom(SEED_BYTES), os.urandom(SEED_BYTES)
        self._sealing_key = X25519PrivateKey.generate()
        self._masking_key = primitives.masking_key(self._key_seed, site, setting.context)
        self._next: str | None = "share"
        sealing, masking = (key.public_key().public_bytes_raw() for key in (self._sealing_key, self._masking_key))
        signature = signing_key.sign(setting.keys_statement(site, sealing, masking))
        self.advert = Advert(sealing_key=sealing, masking_key=masking, signature=signature)

    def share(self, adverts: Mapping[str, Advert]) -> Sealed:
        """Check the peers' keys, and seal for each a share of the self mask's seed and of the masking key's."""
        with self._step("share", then="receive"):
            setting = self._setting
            setting.require_enough(adverts, among=setting.signing_keys)
            keys = {key for advert in adverts.values() for key in (advert.sealing_key, advert.masking_key)}
            if adverts.get(self._site) != self.advert or len(keys) != 2 * len(adverts):
                raise ProtocolError("this site's keys were replaced, or keys repeat")
            self._adverts = dict(adverts)
            peers = {site: advert for site, advert in adverts.items() if site != self._site}
            for site, advert in peers.items():
                setting.verify(
                    site, advert.signature, setting.keys_statement(site, advert.sealing_key, advert.masking_key)
                )
            self._agreed = {
                site: primitives.agree(self._sealing_key, advert.sealing_key) for site, advert in peers.items()
            }
            of_self, of_key = (
                primitives.split(seed, setting.threshold, len(setting.signing_keys))
                for seed in (self._self_seed, self._key_seed)
            )
            shares = {site: of_self[at] + of_key[at] for site, at in setting.positions.items()}
            self._held = {self._site: shares[self._site]}
            return Sealed(
                shares={site: primitives.seal(self._seal_key(self._site, site), shares[site]) for site in peers}
            )

    def receive(self, sealed: Sealed, model: bytes) -> None:
        """Take the shares of the peers who go on, and the hash of the model that this sum is for."""
        with self._step("receive", then="mask"):
            if self._site in sealed.shares:
                raise ProtocolError("a share claims to come from this site")
            self._setting.require_enough([self._site, *sealed.shares], among=self._adverts)
            self._model, self._pair_keys = model, {}
            for site, share in sealed.shares.items():
                self._held[site] = primitives.unseal(self._seal_key(site, self._site), share)
                public = self._adverts[site].masking_key
                self._pair_keys[site] = primitives.pair_mask_key(
                    self._masking_key, public, self._setting.context, model
                )

    def mask(self, vector: NDArray[np.uint32]) -> NDArray[np.uint32]:
        with self._step("mask", then="confirm"):
            masked = vector.copy()
            own = primitives.self_mask_key(self._self_seed, self._site, self._setting.context, self._model)
            primitives.apply_mask(masked, own, add=True)
            for site, key in self._pair_keys.items():
                primitives.apply_mask(masked, key, add=self._site < site)
            return masked

    def confirm(self, survivors: Sequence[str]) -> Confirmation:
        """Sign the one list of survivors that this site will ever unmask for."""
        with self._step("confirm", then="open"):
            self._setting.require_enough(survivors, among=self._held)
            if self._site not in survivors:
                raise ProtocolError("this site is not among the survivors")
            self._survivors = set(survivors)
            self._statement = self._setting.survivors_statement(self._model, self._adverts, self._survivors)
            return Confirmation(signature=self._signing_key.sign(self._statement))

    def open(self, confirmations: Mapping[str, Confirmation]) -> Opened:
        """Give up shares, once a threshold of survivors have signed the same list for the same model."""
        with self._step("open", then=None):
            self._setting.require_enough(confirmations, among=self._survivors)
            for site, confirmation in confirmations.items():
                self._setting.verify(site, confirmation.signature, self._statement)
            return Opened(
                shares={
                    site: held[:SEED_BYTES] if site in self._survivors else held[SEED_BYTES:]
                    for site, held in self._held.items()
                }
            )

    def _seal_key(self, sender: str, receiver: str) -> bytes:
        agreed = self._agreed[receiver if sender == self._site else sender]
        return primitives.derive(agreed, "seal", self._setting.context, sender, receiver)

    @contextmanager
    def _step(self, name: str, then: str | None) -> Iterator[None]:
        expected, self._next = self._next, None
        if name != expected:
            raise ProtocolError("a step came out of turn")
        yield
        self._next = then
