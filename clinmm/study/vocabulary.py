"""The public list of codes that a next visit is predicted over, and the families that their spelling puts them in."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from pydantic import Field, field_validator

from clinmm.study.table import Code, Duration, Table

RANKS = (10, 20)
"""Recall is reported among so many of the likeliest codes."""
MOST_CODES = 5000
MOST_EARLIER = 128
"""Of a patient's distinct codes so far, a model is told so many: the most often recorded."""
MOST_NEXT = 100
"""The codes of one visit that count as its label."""
_ICD = re.compile(r"ICD[-_ ]?(9|10)[-_ ]?(?:CM)?(?://?|:) ?(.*?) ?\*?", re.IGNORECASE)
_CATEGORIES = {
    "9": [
        *(f"{n:03}" for n in range(1, 1000)),
        *(f"V{n:02}" for n in range(1, 92)),
        *(f"E{n:03}" for n in range(1000)),
    ],
    "10": [f"{letter}{n:02}" for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ" for n in range(100)],
}
_SHAPES = {"9": r"(\d{3}|V\d\d|E\d{3})(\.?\d{1,2})?", "10": r"[A-Z]\d[0-9A-Z](\.?[0-9A-Z]{1,4})?"}


class Vocabulary(NamedTuple):
    """The codes to predict, with each one's pattern and family. They are numbered from 1, and 0 stands for none."""

    names: tuple[str, ...]
    patterns: tuple[str, ...]
    families: tuple[int, ...]


class Visits(Table):
    """The `[task.visits]` table: the codes that are read and predicted visit by visit."""

    codes: list[Code] = Field(
        max_length=MOST_CODES, description='The codes to predict. "ICD10CM/I00-I99" stands for each category in it.'
    )
    coded_within: Duration = Field("0h", description="How long after a visit's end its codes may still be recorded.")
    codes_per_visit: int = Field(24, ge=1, le=MOST_NEXT, description="The encoder reads so many of a visit's codes.")

    @property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_of(tuple(self.codes))

    @field_validator("codes")
    @classmethod
    def _are_enough(cls, entries: list[str]) -> list[str]:
        if (size := len(vocabulary_of(tuple(entries)).names)) <= RANKS[-1]:
            raise ValueError(f"gives {size} codes, and recall among the {RANKS[-1]} likeliest needs more than that")
        return entries


@lru_cache(maxsize=8)
def vocabulary_of(entries: tuple[str, ...]) -> Vocabulary:
    """Expand entries to codes. Each is a pattern, an ICD code with its subdivisions, or a range of ICD categories."""
    patterns: dict[str, str] = {}
    for entry in entries:
        patterns |= {pattern.removesuffix("*"): pattern for pattern in _patterns(entry.strip())}
        if len(patterns) > MOST_CODES:
            raise ValueError(f"gives more than {MOST_CODES:,} codes. Use categories, or narrower ranges")
    return Vocabulary(tuple(patterns), tuple(patterns.values()), families_of(list(patterns)))


def _patterns(entry: str) -> list[str]:
    if not (icd := _ICD.fullmatch(entry)):
        return [entry]
    revision, known = icd[1], _CATEGORIES[icd[1]]
    ends = re.split(r" ?[-\u2010-\u2014] ?", icd[2].upper())
    if len(ends) == 1 and re.fullmatch(_SHAPES[revision], ends[0]):
        return [f"ICD{revision}CM/{ends[0].replace('.', '')}*"]
    if len(ends) == 2 and set(ends) <= set(known) and (found := known[known.index(ends[0]) : known.index(ends[1]) + 1]):
        return [f"ICD{revision}CM/{category}*" for category in found]
    raise ValueError(
        f"has {entry!r}, which is neither an ICD code nor a range of categories. "
        'Write them as "ICD10CM/I50", "ICD10CM/I00-I99" or "ICD9CM/001-139"'
    )


def families_of(codes: Sequence[str]) -> tuple[int, ...]:
    """Return each code's family, numbered from 0. Codes that share one are neighbours in the disease graph."""
    numbers: dict[str, int] = {}
    return tuple(numbers.setdefault(_family(code), len(numbers)) for code in codes)


def _family(code: str) -> str:
    """ICD's ten categories that differ in their last character, ATC's second level, or a MEDS code's parent."""
    if icd := _ICD.fullmatch(code):
        category = icd[2].upper()
        return f"ICD{icd[1]}CM/{category[: 3 if icd[1] == '9' and category.startswith('E') else 2]}"
    if code.startswith("ATC/"):
        return code[: len("ATC/C07")]
    return code.rpartition("//")[0] if code.count("//") > 1 else code
