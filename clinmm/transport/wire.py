"""The base of every message between a site and its coordinator."""

from pydantic import BaseModel, ConfigDict


class Wire(BaseModel):
    """A message body: frozen, strictly typed, finite, and closed to unknown keys."""

    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False, ser_json_bytes="hex", val_json_bytes="hex"
    )
