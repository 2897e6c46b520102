"""Every request that a coordinator can make of a site, and every reply.

No request carries code, a seed, or any value of the plan. No reply carries free text.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from clinmm.privacy.masking import KEY_BYTES, SIGNATURE_BYTES, is_signed
from clinmm.runtime.codes import Code
from clinmm.study.roster import FrozenStudy
from clinmm.transport.control import Charge
from clinmm.transport.wire import Wire

Counts = list[Annotated[float, Field(ge=-1e9, le=1e9)]]
"""Noised counts of patients."""
SignedKey = Annotated[bytes, Field(min_length=KEY_BYTES, max_length=KEY_BYTES)]


class SignedCount(Wire):
    """A site's stays in each class."""

    counts: Counts
    tallies: Counts = Field([])
    """For the coordinator alone, so they are neither signed nor passed on."""
    signature: bytes = Field(min_length=SIGNATURE_BYTES, max_length=SIGNATURE_BYTES)

    @property
    def stays(self) -> float:
        return max(1.0, sum(self.counts))

    def is_genuine(self, frozen: FrozenStudy, site: str, classes: int) -> bool:
        statement = count_statement(frozen, site, self.counts)
        return len(self.counts) == classes and is_signed(frozen.signing_keys[site], self.signature, *statement)


def count_statement(frozen: FrozenStudy, site: str, counts: Counts) -> tuple[str, ...]:
    return "count", frozen.hash, site, json.dumps(counts)


def total_stays(counts: Mapping[str, SignedCount]) -> float:
    return sum(counts[site].stays for site in sorted(counts))


class Locate(Wire):
    """Say how far this site has got, which a coordinator that was restored cannot know."""

    step: Literal["locate"] = "locate"


class Count(Wire):
    step: Literal["count"] = "count"


class Advertise(Wire):
    """Send the key from which this site's masks are derived."""

    step: Literal["advertise"] = "advertise"


class Upload(Wire):
    """Answer a round's query at the weights in this message. The upload comes back as the reply's vector."""

    step: Literal["upload"] = "upload"
    training: int = Field(ge=0)
    round: int = Field(ge=0)
    counts: dict[str, SignedCount]
    """From which each site works out its own weight, so that the coordinator cannot shrink it."""
    keys: dict[str, SignedKey]
    """The sites in this sum. Empty where the training has no masks."""


class Evaluate(Wire):
    """Score the weights in this message."""

    step: Literal["evaluate"] = "evaluate"


Step = Annotated[Locate | Count | Advertise | Upload | Evaluate, Field(discriminator="step")]


class Request(Wire):
    study: str = Field(pattern="^[0-9a-f]{64}$")
    step: Step
    charge: Charge | None = None
    """The last that this site signed, from which an old copy of its home learns what it is before it answers."""


class Position(Wire):
    """The rounds that a site has answered. All of it follows from the requests."""

    reached: dict[int, Annotated[int, Field(ge=0)]]
    """By training, the round after the last that it answered."""
    runs: dict[str, Annotated[int, Field(ge=0)]]
    """By query, how often it has been released."""


class Advert(Wire):
    key: SignedKey


class Summary(Wire):
    """All that a site releases about a model that it scored, and about the patients that it scored."""

    releases: dict[str, Counts]


class Uploaded(Wire):
    uploaded: Literal[True]


class Refused(Wire):
    code: Code


Answer = Uploaded | SignedCount | Summary | Advert | Position | Refused


class Reply(Wire):
    answer: Answer
    charge: Charge | None = None
