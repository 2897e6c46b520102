"""What every table of a study file has in common."""

import re
from datetime import timedelta
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

_SECONDS = {"m": 60, "h": 3600, "d": 86400}
_LONGEST = timedelta(days=36525)


class Table(BaseModel):
    """Frozen, strictly typed, and closed to unknown keys."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)


def duration(text: str) -> timedelta:
    """Read a length of time such as `90m`, `48h` or `30d`."""
    match = re.fullmatch(r"(\d{1,8}(?:\.\d{1,6})?) ?([mhd])", text)
    if not match:
        raise ValueError('should be a length of time in minutes, hours or days, such as "90m", "48h" or "30d"')
    length = timedelta(seconds=float(match[1]) * _SECONDS[match[2]])
    if length > _LONGEST:
        raise ValueError("should be at most 100 years")
    return length


def _checked_duration(text: str) -> str:
    duration(text)
    return text


class AnyOf(list[str]):
    """Several codes, any of which counts. A sentence has them with "or" between."""

    def __str__(self) -> str:
        return " or ".join(self)


def _one_or_several(given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        codes = validate(given)
    except ValidationError:
        raise ValueError("should be a code of 1 to 200 characters, or a list of up to 1,000 codes") from None
    if isinstance(codes, str):
        return codes
    return AnyOf(dict.fromkeys(codes)) if len(set(codes)) > 1 else codes[0]


Duration = Annotated[str, AfterValidator(_checked_duration)]
Code = Annotated[str, Field(min_length=1, max_length=200)]
Codes = Annotated[Code | Annotated[list[Code], Field(min_length=1, max_length=1000)], WrapValidator(_one_or_several)]
