"""The fixed codes with which a site or a coordinator says no. Their numbers are stable."""

from enum import IntEnum

from clinmm.runtime.errors import ClinmmError

PROTOCOL_VERSION = 3
"""Rises whenever two versions of clinmm could not run a study together."""


class Code(IntEnum):
    # From a site.
    MALFORMED = 101
    NOT_APPROVED = 102
    NOT_IN_PLAN = 103
    ALREADY_RELEASED = 104
    PROTOCOL = 105
    SITE_FAULT = 106
    POLICY = 107
    BUDGET = 108
    ALTERED = 109
    PACKAGE = 110
    APPROVE_AGAIN = 111
    # From the coordinator.
    NOT_ENROLLED = 201
    REVOKED = 202
    INVITATION_USED = 203
    INVITATION_EXPIRED = 204
    WRONG_SITE = 205
    VERSION = 206
    BAD_REQUEST = 207
    TOO_MANY_CALLS = 208


class RefusalError(ClinmmError):
    """Only the code is ever sent. The text is for the machine that refused."""

    def __init__(self, code: Code, text: str = "") -> None:
        super().__init__(text or code.name)
        self.code = code
