"""The cryptography of a secure sum. Every primitive comes from a library."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from operator import mul
from typing import Any

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir, _Element
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from clinmm.secagg.messages import Advert, ProtocolError

_NONCE = bytes(12)  # Each sealing key is for one direction of one sum, and seals one message.
_ZEROS = bytes(1 << 18)


def digest(*parts: bytes | memoryview | str) -> bytes:
    """A hash of a list, which no other list shares however its parts are cut."""
    total = hashlib.sha256(b"clinmm secagg 1")
    for part in parts:
        raw = part.encode() if isinstance(part, str) else part
        total.update(len(raw).to_bytes(8, "big"))
        total.update(raw)
    return total.digest()


@lru_cache(maxsize=1024)
def verify(key: bytes, signature: bytes, statement: bytes) -> None:
    """Only a success is remembered. In a simulation every site checks the same signatures."""
    try:
        Ed25519PublicKey.from_public_bytes(key).verify(signature, statement)
    except InvalidSignature:
        raise ProtocolError("a signature does not match") from None


@dataclass(frozen=True)
class Setting:
    """What all parties know before a sum begins."""

    context: bytes
    """Names the study, the training, the round and the attempt."""
    signing_keys: Mapping[str, bytes]
    threshold: int

    def __post_init__(self) -> None:
        if not max(1, len(self.signing_keys) / 2) < self.threshold <= len(self.signing_keys):
            raise ValueError("The threshold must be at least two, and more than half of the sites.")

    @cached_property
    def positions(self) -> dict[str, int]:
        """The point at which each site's shares are taken."""
        return {site: position for position, site in enumerate(sorted(self.signing_keys), 1)}

    def require_enough(self, sites: Iterable[str], among: Iterable[str]) -> None:
        chosen = set(sites)
        if len(chosen) < self.threshold or not chosen <= set(among):
            raise ProtocolError("too few sites, or one that does not belong")

    def verify(self, site: str, signature: bytes, statement: bytes) -> None:
        verify(self.signing_keys[site], signature, statement)

    def keys_statement(self, site: str, sealing_key: bytes, masking_key: bytes) -> bytes:
        return digest("keys", self.context, site, sealing_key, masking_key)

    def survivors_statement(self, model: bytes, adverts: Mapping[str, Advert], survivors: Iterable[str]) -> bytes:
        keys = digest(*(adverts[site].signature for site in sorted(adverts)))
        return digest("survivors", self.context, model, keys, *sorted(survivors))


def derive(secret: bytes, *purpose: bytes | str) -> bytes:
    return HKDF(hashes.SHA256(), 32, salt=None, info=digest(*purpose)).derive(secret)


def agree(private: X25519PrivateKey, public: bytes) -> bytes:
    try:
        return private.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        raise ProtocolError("a public key is not usable") from None


def seal(key: bytes, content: bytes) -> bytes:
    return AESGCM(key).encrypt(_NONCE, content, None)


def unseal(key: bytes, sealed: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(_NONCE, sealed, None)
    except InvalidTag:
        raise ProtocolError("a sealed share was altered or misrouted") from None


def split(seed: bytes, threshold: int, count: int) -> dict[int, bytes]:
    """Shares by position."""
    return dict(Shamir.split(threshold, count, seed, False))


def shares_to_combine(threshold: int, available: int) -> int:
    """The first 2^r - 1 positions have Lagrange weights of 1, which are far the quickest to multiply by."""
    return max(threshold, (1 << (available + 1).bit_length() - 1) - 1)


def combine(shares: Mapping[int, bytes]) -> bytes:
    """What `Shamir.combine` gives, in the library's own field, without its inversions each time."""
    weighted = zip(_lagrange_weights(tuple(shares)), shares.values(), strict=True)
    return bytes(sum((weight * _Element(share) for weight, share in weighted), _Element(0)).encode())


@lru_cache(maxsize=64)
def _lagrange_weights(positions: tuple[int, ...]) -> tuple[Any, ...]:
    """They depend only on which sites open, so they serve every secret of a sum, and most later sums."""

    def weight(own: int) -> Any:  # The library's type hints leave out multiplication.
        others = [_Element(each) for each in positions if each != own]
        differences = (other + _Element(own) for other in others)
        return reduce(mul, others, reduce(mul, differences, _Element(1)).inverse())

    return tuple(map(weight, positions))


def apply_mask(vector: NDArray[np.uint32], key: bytes, *, add: bool) -> None:
    """Add or subtract, in place and modulo 2^32, the AES-256-CTR stream of the whole key."""
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    words = len(_ZEROS) // 4
    for start in range(0, len(vector), words):
        part = vector[start : start + words]
        mask = np.frombuffer(stream.update(memoryview(_ZEROS)[: 4 * len(part)]), "<u4")
        (np.add if add else np.subtract)(part, mask, out=part)


def self_mask_key(seed: bytes, site: str, context: bytes, model: bytes) -> bytes:
    return derive(seed, "self mask", site, context, model)


def masking_key(seed: bytes, site: str, context: bytes) -> X25519PrivateKey:
    """A seed is as strong as the curve, and half as long to share as the key. No guess serves two sites or sums."""
    return X25519PrivateKey.from_private_bytes(derive(seed, "masking key", site, context))


def pair_mask_key(private: X25519PrivateKey, public: bytes, context: bytes, model: bytes) -> bytes:
    return derive(agree(private, public), "pair mask", context, model)
