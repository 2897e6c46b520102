"""How a study's code patterns match the codes of events, and the one spelling of each standard code."""

import re
from collections.abc import Iterable
from typing import Generic, TypeVar

import polars as pl

VISIT, UNIT, DISCHARGED_TO = "VISIT", "UNIT", "DISCHARGED_TO"
"""Each is followed by `//` and the source's own code: for a visit that is not a stay, for a unit that is not known to
be intensive care, and for a discharge disposition that is not known to mean life or death."""
_ICD = re.compile(
    r"(?:DIAGNOSIS//)?ICD[-_ /]{0,2}(9|10)[-_ ]?(?:CM)?(?://?|:) ?([A-Z0-9][A-Z0-9.]*) ?(\*|//.*)?", re.IGNORECASE
)
_LOINC = re.compile(r"LOINC(?://?|:) ?(\d+-\d) ?(\*|//.*)?", re.IGNORECASE)
_STANDARD = re.compile(r"(LOINC|SNOMED|RXNORM|ATC|CPT4|ICD\w+)/", re.IGNORECASE)
# Both revisions have codes that begin with E or V. Only the place of the dot, or a gap in ICD-9, tells them apart.
_SHAPES = {
    "9": re.compile(r"\d{1,3}\.\d{0,2}|\d{3,5}|E\d{3}\.\d?|E9\d{2,3}"),
    "10": re.compile(r"[A-DF-UW-Z]\d[0-9A-Z]\.?[0-9A-Z]{0,4}|E\d\d(\.[0-9A-Z]{0,4})?|E(0[4-9]|[1-7]\d)[0-9A-Z]{1,4}"),
}
_Value = TypeVar("_Value")


def canonical(code: str) -> str:
    """Return the standard spelling of a code or pattern: `ICD10CM/I509` for `icd-10/I50.9`."""
    if found := _ICD.fullmatch(code):
        category, dot, detail = found[2].upper().partition(".")
        if dot and category.isdigit():
            category = category.zfill(3)  # A spreadsheet turns 038.9 into 38.9.
        return f"ICD{found[1]}CM/{category}{detail}{found[3] or ''}"
    if found := _LOINC.fullmatch(code):
        return f"LOINC/{found[1]}{found[2] or ''}"
    return code


def end_code(start: str) -> str:
    """Return the code of a visit's or a unit's end: `VISIT_END//x` for `VISIT//x`."""
    family, separator, kind = start.partition("//")
    return f"{family}_END{separator}{kind}"


def is_standard(code: str) -> bool:
    return bool(_STANDARD.match(code))


def diagnoses(text: str, revision: str | None = None) -> list[str]:
    """The ICD codes in a text such as `428.0, I50.9`. With no revision given, one that fits both is left out."""
    parts = [part for part in re.split(r"[,;|\s]+", text.upper()) if re.fullmatch(r"[A-Z]?\d[0-9A-Z.]*", part)]
    if revision == "9":  # A spreadsheet turns 038 into 38.
        parts = [part.zfill(3) if part.isdigit() else part for part in parts]
    return [
        canonical(f"ICD{number}CM/{part}")
        for part in parts
        for number, shape in _SHAPES.items()
        if (number == revision if revision else shape.fullmatch(part))
    ]


def matches(patterns: Iterable[str]) -> pl.Expr:
    """Return whether an event's code matches any of the patterns.

    `A` matches the codes `A` and `A//anything`, as MEDS nests them. `A*` matches all that begin with `A`.
    """
    code = pl.col("code")
    return pl.any_horizontal(
        code.str.starts_with(pattern[:-1])
        if pattern.endswith("*")
        else (code == pattern) | code.str.starts_with(pattern + "//")
        for written in patterns
        for pattern in _spellings(written)
    )


class Patterns(Generic[_Value]):
    """Patterns with a value each. It agrees with `matches`, in a time that does not grow with their number."""

    def __init__(self, items: Iterable[tuple[str, _Value]]) -> None:
        self._whole: dict[str, list[_Value]] = {}
        self._starts: dict[str, list[_Value]] = {}
        for written, value in items:
            for pattern in _spellings(written):
                table = self._starts if pattern.endswith("*") else self._whole
                table.setdefault(pattern.removesuffix("*"), []).append(value)
        self._lengths = sorted({*map(len, self._whole), *map(len, self._starts)}, reverse=True)

    def find(self, code: str) -> list[_Value]:
        """The values of the patterns that match, the longest pattern first."""
        found: list[_Value] = []
        for length in self._lengths:
            if length == len(code) or code.startswith("//", length):
                found += self._whole.get(code[:length], ())
            if length <= len(code):
                found += self._starts.get(code[:length], ())
        return found


def _spellings(pattern: str) -> list[str]:
    return list(dict.fromkeys((pattern, canonical(pattern))))
