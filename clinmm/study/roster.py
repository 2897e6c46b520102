"""A study frozen together with its sites and their keys. Its hash is what a site approves."""

import hashlib
import json
import secrets
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal, Self

from pydantic import AwareDatetime, Field, model_validator

from clinmm.study.schema import MOST_SITES, Study
from clinmm.study.table import Table

Origin = Literal["hospital", "unit", "pool", "pool of units", "artificial", "synthetic"]
FORMAT = 2
"""Raise it whenever the same study would get another plan, or other labels. An older one may be read, but not run."""
EARLIEST_DEADLINE = datetime(2000, 1, 1, tzinfo=UTC)
LATEST_DEADLINE = datetime(2200, 1, 1, tzinfo=UTC)


class Member(Table):
    """What is public about a site."""

    name: str = Field(min_length=1, max_length=255)
    origin: Origin
    signing_key: str = Field(pattern="^[0-9a-f]{64}$", description="An Ed25519 public key, in hex.")
    trains: bool = True
    """Otherwise the site only validates the final model."""


class FrozenStudy(Table):
    format: int = Field(1, ge=1, le=FORMAT)
    study: Study
    roster: list[Member] = Field(min_length=1, max_length=MOST_SITES)
    submission: str = Field(max_length=100)
    """Tells apart two submissions of the same study, which are approved and charged separately."""
    model_hash: str | None = Field(pattern="^[0-9a-f]{64}$")
    """The saved model to validate, in a study with no training."""
    approve_by: AwareDatetime | None = Field(None, strict=False, gt=EARLIEST_DEADLINE, lt=LATEST_DEADLINE)
    """The offer lapses then, unless every site has approved."""
    _text: str

    @model_validator(mode="after")
    def _sites_are_distinct(self) -> Self:
        if (
            not len(self.roster)
            == len({member.name for member in self.roster})
            == len({member.signing_key for member in self.roster})
        ):
            raise ValueError("every site needs a name and a key of its own")
        if self.model_hash and self.sites:
            raise ValueError("a saved model is validated, and not trained")
        return self

    @property
    def sites(self) -> tuple[str, ...]:
        """Those that train."""
        return tuple(sorted(member.name for member in self.roster if member.trains))

    @property
    def validators(self) -> tuple[str, ...]:
        return tuple(sorted(member.name for member in self.roster if not member.trains))

    @property
    def is_overdue(self) -> bool:
        """Whether its deadline for approval has passed."""
        return self.approve_by is not None and self.approve_by < datetime.now(UTC)

    @property
    def deadline_text(self) -> str | None:
        """Its deadline for approval, in this machine's time zone."""
        return f"{self.approve_by.astimezone():%Y-%m-%d %H:%M %Z}" if self.approve_by else None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a study as it was submitted. Raises `ValueError` if the text is not one."""
        try:
            frozen = cls.model_validate(json.loads(text))
        except RecursionError:
            raise ValueError("nested too deeply") from None
        frozen._text = text
        return frozen

    @property
    def text(self) -> str:
        return self._text

    @cached_property
    def hash(self) -> str:
        """Of the submitted text's content, so that no later version's keys or defaults can change it."""
        content = json.loads(self._text)
        content["roster"].sort(key=lambda member: member["name"])
        return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()

    @cached_property
    def signing_keys(self) -> dict[str, bytes]:
        return {member.name: bytes.fromhex(member.signing_key) for member in self.roster}


def freeze(
    study: Study, roster: list[Member], model_hash: str | None = None, approve_by: datetime | None = None
) -> FrozenStudy:
    """Write every default into the study, so that it means the same at every site."""
    submission = secrets.token_hex(8)
    draft = FrozenStudy(
        format=FORMAT, study=study, roster=roster, submission=submission, model_hash=model_hash, approve_by=approve_by
    )
    return FrozenStudy.parse(draft.model_dump_json())


def numbered_sites(count: int) -> list[str]:
    """Return names for so many sites, for a plan that is made before they are known."""
    return [f"site-{number + 1:0{len(str(count))}}" for number in range(count)]
