"""What the parties to a secure sum tell each other."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

SEED_BYTES = 16
"""The length of a shared secret, and of each share of it."""
Share = Annotated[bytes, Field(min_length=SEED_BYTES, max_length=SEED_BYTES)]
Key = Annotated[bytes, Field(min_length=32, max_length=32)]
Signature = Annotated[bytes, Field(min_length=64, max_length=64)]


class ProtocolError(Exception):
    """A message broke the protocol. The party that raises it takes no further part in this sum."""


class Wire(BaseModel):
    """A message body: frozen, strictly typed, finite, and closed to unknown keys."""

    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False, ser_json_bytes="hex", val_json_bytes="hex"
    )


class Advert(Wire):
    """A site's two public keys for one sum, signed with its roster key."""

    sealing_key: Key
    masking_key: Key
    signature: Signature


class Sealed(Wire):
    """Encrypted shares: by receiver when a site sends them, and by sender when it gets them."""

    shares: dict[str, Annotated[bytes, Field(min_length=48, max_length=48)]]


class Confirmation(Wire):
    signature: Signature


class Opened(Wire):
    """One share for each site: of its self-mask seed if it survived, of its key's seed if not. Never both."""

    shares: dict[str, Share]
