"""Every request that a coordinator can make of a site, and every reply.

No request carries code, a seed, or any value of the plan. No reply carries free text.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.releases import Name, evaluation_releases
from clinmm.planning.plan import Plan
from clinmm.runtime.codes import Code
from clinmm.secagg.messages import Advert, Confirmation, Opened, ProtocolError, Sealed, Signature, Wire
from clinmm.secagg.primitives import Setting, digest, verify
from clinmm.study.roster import FrozenStudy


class RoundId(Wire):
    training: int = Field(ge=0)
    round: int = Field(ge=0)
    attempt: int = Field(ge=0)

    def setting(self, frozen: FrozenStudy, plan: Plan) -> Setting:
        training = plan.trainings[self.training]
        context = digest(frozen.hash, str(self.training), str(self.round), str(self.attempt))
        return Setting(context, frozen.signing_keys(training.sites), training.threshold)


Counts = list[Annotated[float, Field(ge=-1e9, le=1e9)]]
"""Noised counts of patients."""


class SignedCount(Wire):
    """A site's patients in each class."""

    counts: Counts
    tallies: Counts = Field([])
    """For the coordinator alone, so they are neither signed nor passed on."""
    signature: Signature

    @property
    def patients(self) -> float:
        return max(1.0, sum(self.counts))

    def verify(self, frozen: FrozenStudy, site: str) -> None:
        if len(self.counts) != len(metrics_of(frozen.study).classes):
            raise ProtocolError("a count of the wrong shape")
        key = frozen.signing_keys((site,))[site]
        verify(key, self.signature, count_statement(frozen, site, self.counts))


def count_statement(frozen: FrozenStudy, site: str, counts: Counts) -> bytes:
    return digest("count", frozen.hash, site, json.dumps(counts))


def total_patients(counts: Mapping[str, SignedCount]) -> float:
    return sum(counts[site].patients for site in sorted(counts))


class Count(Wire):
    step: Literal["count"] = "count"


class Advertise(Wire):
    step: Literal["advertise"] = "advertise"
    round: RoundId


class Share(Wire):
    step: Literal["share"] = "share"
    round: RoundId
    adverts: dict[str, Advert]


class Upload(Wire):
    """Train from the weights in this message. The update comes back as the reply's vector."""

    step: Literal["upload"] = "upload"
    round: RoundId
    counts: dict[str, SignedCount]
    """From which each site works out its own weight, so that the coordinator cannot shrink it."""
    sealed: Sealed | None


class Confirm(Wire):
    step: Literal["confirm"] = "confirm"
    round: RoundId
    survivors: list[str]


class Open(Wire):
    step: Literal["open"] = "open"
    round: RoundId
    confirmations: dict[str, Confirmation]


class Evaluate(Wire):
    """Score the weights in this message."""

    step: Literal["evaluate"] = "evaluate"


Step = Annotated[Count | Advertise | Share | Upload | Confirm | Open | Evaluate, Field(discriminator="step")]


class Request(Wire):
    """A step of this round, and perhaps one of the next round's key exchange."""

    study: str = Field(pattern="^[0-9a-f]{64}$")
    steps: list[Step] = Field(min_length=1, max_length=2)


class Summary(Wire):
    """All that a site releases about a model that it scored, and about the patients that it scored."""

    releases: dict[Name, Counts]

    def fits(self, frozen: FrozenStudy) -> bool:
        planned = {name: release.cells for name, release in evaluation_releases(frozen.study).items()}
        return {name: len(counts) for name, counts in self.releases.items()} == planned


class Uploaded(Wire):
    uploaded: Literal[True]


class Refused(Wire):
    code: Code


Answer = SignedCount | Summary | Advert | Sealed | Uploaded | Confirmation | Opened | Refused


class Reply(Wire):
    answers: list[Answer] = Field(max_length=2)


def model_hash(weights: NDArray[np.float32], patients: float) -> bytes:
    """All that an update depends on. Sites that were sent different values cannot be unmasked together."""
    return digest(np.ascontiguousarray(weights).data.cast("B"), patients.hex())
