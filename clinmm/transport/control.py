"""What a site and a coordinator tell each other outside of a study's rounds. None of it comes from patients."""

from typing import Annotated, Literal

from pydantic import Field

from clinmm.runtime.codes import Code
from clinmm.study.roster import Origin
from clinmm.transport.wire import Wire

SERVICE = "clinmm.Control"
MOST_MESSAGE_BYTES = 128 << 20
MOST_CONTROL_BYTES = 1 << 20
"""Of a request outside the rounds."""
MOST_STUDIES = 1000
MOST_NEW_CHARGES = 100
SITE_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"

Hash = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Version = Annotated[str, Field(pattern=r"^[\w.+-]{1,40}$")]
Stage = Literal["waiting", "running", "finished", "cancelled", "stopped"]
ACTIVE: tuple[Stage, ...] = ("waiting", "running")
ApprovalStatus = Literal["pending", "approved", "withdrawn", "restored", "ended"] | Code
"""A site's position on a study. Only a coordinator that was restored hears that an open one has "ended"."""
FINAL_STANCES = {
    "withdrawn": "withdrew",
    "restored": "was restored from a backup",
    "ended": "had closed the study before the coordinator was restored",
}
"""Those with which a site leaves a study for good, each with the report's words for it."""


class Invitation(Wire):
    """The file that `invite` writes. Its certificate is good only for enrolling, once."""

    format: Literal[1]
    site: str = Field(pattern=f"^{SITE_NAME}$")
    address: str
    expires: str
    authority: str
    certificate: str
    key: str


class Enrol(Wire):
    protocol: int
    public_key: str = Field(max_length=1000)
    signing_key: Hash
    origin: Origin


Reserved = tuple[
    Annotated[float, Field(ge=1e-3, le=1e9)],
    float,
    Annotated[float, Field(gt=0, le=1)],
    Annotated[int, Field(ge=0, le=10**9)],
]
"""The fields of a `Mechanism`."""


class Charge(Wire):
    """What a site signs about a study that it has released to. The coordinator keeps the latest, and shows it back."""

    hash: Hash
    name: str = Field(max_length=100)
    epsilon: Annotated[float, Field(ge=0, le=100)] | None
    delta: Annotated[float, Field(ge=0, le=1)] | None
    mechanisms: Annotated[list[Reserved], Field(max_length=100)] | None = None
    releases: int = Field(0, ge=0, lt=2**32)
    """How many the site's ledger held."""
    signature: bytes = Field(b"", max_length=64)
    """Empty where the coordinator has only its own record."""


class Enrolled(Wire):
    certificate: str
    charges: list[Charge]


class CheckIn(Wire):
    protocol: int
    version: Version
    running: bool | None
    """Whether the site's client is serving studies. None from any other command, which is no sign of life."""
    stances: dict[Hash, ApprovalStatus] = Field(max_length=MOST_STUDIES)
    charges: list[Charge] = Field([], max_length=MOST_NEW_CHARGES)
    """Those of which the coordinator's last reply had only an older one, or none."""


class CheckInReply(Wire):
    version: Version
    time: float
    node: int = Field(ge=0, lt=2**64)
    heartbeat: float = Field(ge=0.05, le=600)
    studies: dict[Hash, Stage] = Field(max_length=MOST_STUDIES)
    charges: list[Charge] = Field(max_length=MOST_STUDIES)
    certificate: str | None
    """A renewal, once the site's certificate is past half of its life."""


class Fetch(Wire):
    hash: Hash


class StudyText(Wire):
    text: str


class ModelFiles(Wire):
    files: dict[str, bytes]


def stance_text(stance: ApprovalStatus) -> str:
    return f"refused ({stance.name})" if isinstance(stance, Code) else stance
