"""Pairwise masks (Kursawe et al., 2011), which hide each site's upload and cancel in the sum over a round's sites.

Every two sites of a round derive the same stream of words. One adds it and the other subtracts it, modulo 2^32. No
secret is ever shared or opened, so a round that lacks one upload is lost. Every primitive comes from `cryptography`.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from clinmm.privacy.query import Training
from clinmm.runtime.codes import Code, RefusalError

_PUBLIC_BYTES, SIGNATURE_BYTES = 32, 64
KEY_BYTES = _PUBLIC_BYTES + SIGNATURE_BYTES
"""A signed key is an X25519 public key, followed by its signature under the site's key in the roster."""
_ZEROS = memoryview(bytes(1 << 18))
_FROM_ZERO = modes.CTR(bytes(16))
"""Each key gives one stream only, so all can start at the same counter."""


def digest(*parts: bytes | memoryview | str) -> bytes:
    """Return a hash of a list, which no other list shares however its parts are cut."""
    total = hashlib.sha256(b"clinmm masks 1")
    for part in parts:
        raw = part.encode() if isinstance(part, str) else part
        total.update(len(raw).to_bytes(8, "big"))
        total.update(raw)
    return total.digest()


def list_digest(keys: Mapping[str, bytes]) -> bytes:
    """Return a hash of a round's sites and their keys."""
    return digest(json.dumps({site: key.hex() for site, key in keys.items()}, sort_keys=True))


@lru_cache(maxsize=1024)
def is_signed(signing_key: bytes, signature: bytes, *statement: bytes | str) -> bool:
    """Return whether the owner of this Ed25519 key signed the `digest` of the statement."""
    try:
        Ed25519PublicKey.from_public_bytes(signing_key).verify(signature, digest(*statement))
    except InvalidSignature:
        return False
    return True


def is_sites_key(key: bytes, study: str, site: str, signing_key: bytes) -> bool:
    return is_signed(signing_key, key[_PUBLIC_BYTES:], "key", study, site, key[:_PUBLIC_BYTES])


class Masks:
    """A site's masks in one study. Its private key never leaves memory, so no restart or backup can reuse a mask."""

    def __init__(self, study: str, site: str, signing_key: Ed25519PrivateKey, roster: Mapping[str, bytes]) -> None:
        """`roster` has the public signing key of each site, from the approved study."""
        self.site = site
        self._study = study
        self._roster = roster
        self._private = X25519PrivateKey.generate()
        public = self._private.public_key().public_bytes_raw()
        self.key = public + signing_key.sign(digest("key", study, site, public))
        self._agreed: dict[str, tuple[bytes, bytes]] = {}
        """For each other site, its latest key and the secret that this site shares with that key."""

    def check(self, keys: Mapping[str, bytes], training: Training) -> None:
        """Refuse a round's list unless it has this site's present key, and enough genuine keys of its training."""
        if not training.masked and not keys:
            return
        belongs = training.masked and keys.keys() <= set(training.sites) and keys.get(self.site) == self.key
        distinct = {key[:_PUBLIC_BYTES] for key in keys.values()}
        if not belongs or not max(2, training.threshold) <= len(distinct) == len(keys):
            raise RefusalError(Code.PROTOCOL)
        for site, key in keys.items():
            if site != self.site:
                self._secret(site, key)

    def apply(self, words: NDArray[np.uint32], keys: Mapping[str, bytes], context: bytes) -> None:
        """Mask the words in place. Masks cancel only among sites that were given the same `context`."""
        for site, key in keys.items():
            if site != self.site:
                stream_key = HKDF(hashes.SHA256(), 32, salt=None, info=context).derive(self._secret(site, key))
                add_stream(words, stream_key, subtract=site < self.site)

    def _secret(self, site: str, key: bytes) -> bytes:
        if site not in self._agreed or self._agreed[site][0] != key:
            if not is_sites_key(key, self._study, site, self._roster[site]):
                raise RefusalError(Code.PROTOCOL)
            try:
                self._agreed[site] = key, self._private.exchange(X25519PublicKey.from_public_bytes(key[:_PUBLIC_BYTES]))
            except ValueError:  # A point of low order, whose secret anyone would know.
                raise RefusalError(Code.PROTOCOL) from None
        return self._agreed[site][1]


def add_stream(words: NDArray[np.uint32], key: bytes, *, subtract: bool) -> None:
    """Add or subtract the AES-256-CTR stream of the whole key, in place and modulo 2^32."""
    stream = Cipher(algorithms.AES(key), _FROM_ZERO).encryptor()
    length = len(_ZEROS) // 4
    mask = np.empty(min(length, len(words)), "<u4")
    for start in range(0, len(words), length):
        part = words[start : start + length]
        stream.update_into(_ZEROS[: 4 * len(part)], mask.data.cast("B"))
        (np.subtract if subtract else np.add)(part, mask[: len(part)], out=part)
