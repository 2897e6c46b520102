"""Columns that name or locate a person. A study is public, so none of their values may be written into one."""

import re
from collections.abc import Collection

from clinmm.study.spellings import plain

_NAMES = (
    r"\b((first|last|middle|given|family|maiden|full|sur|fore|patient|pt|contact) ?name|(vor|nach|familien)name"
    r"|(pre)?nom|apellidos?|initials|(tele|cell)?phone|tel|telefon\w*|fax|e ?mail|address|adresse|street|strasse"
    r"|zip( ?code)?|post(al)? ?code|plz|ssn)\b|^(name|mobile)$"
)
_VALUES = r"\S@\S+\.\w|^\+?\(?\d[\d ()./-]{8,}\d$"


def is_personal(column: str, codes: Collection[str]) -> bool:
    """By its name, or because one of its levels has the shape of an email address or a phone number."""
    return bool(re.search(_NAMES, plain(column))) or any(re.search(_VALUES, c.partition("//")[2]) for c in codes)
