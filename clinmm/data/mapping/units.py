"""Reading units as UCUM and as people spell them, and converting between them.

Only the words listed here are read. pint's own parser would take K/uL for kelvins, and a misreading is worse than a
refusal. pint supplies the sizes and the dimensions.
"""

import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product
from typing import Any

from clinmm.data.mapping.concepts import Concept

LONGEST = 60
_NONE = {"", "-", "?", "na", "n/a", "nan", "none", "null", "unk", "unknown", "no matching concept"}
_SCALES = {
    "degC": r"cel|c|(°|º|deg|degrees?) ?(c|celsius|centigrade)|celsius|centigrade",
    "degF": r"\[degf\]|f|(°|º|deg|degrees?) ?(f|fahrenheit)|fahrenheit",
    "kelvin": r"k|kelvin",
}
_PLAIN = re.compile(r"\[ph\]|ph|(ph )?units?|\{[^{}]*\}|score|points?")
_PREFIXES = {
    "kilo": "k",
    "deci": "d",
    "centi": "c",
    "milli": "m",
    "micro": "u|mc",
    "nano": "n",
    "pico": "p",
    "femto": "f",
}
_METRIC = {
    "gram": r"g|gms?|grams?",
    "liter": r"l|lit(er|re)s?",
    "mole": r"mol|moles?",
    "equivalent": r"eq|val|equivalents?",
    "osmole": r"osm|osmol|osmoles?",
    "enzyme_unit": r"u|iu|ie|ui|\[iu\]|units?",
    "katal": r"kat",
    "meter": r"m|met(er|re)s?",
    "second": r"s|sek|secs?|seconds?",
    "pascal": r"pa|pascals?",
    "calorie": r"cal",
    "joule": r"j",
}
_OTHERS = {
    "percent": r"%|percent|pct",
    "millimeter_Hg": r"mmhg|torr",
    "centimeter_H2O": r"cmh2o",
    "millibar": r"mbar",
    "pound": r"lbs?|\[lb_av\]|pounds?",
    "ounce": r"oz|\[oz_av\]|ounces?",
    "kilogram": r"kgs|kilos?",
    "inch": r"in|\[in_i\]|\[in_us\]|inch|inches",
    "foot": r"ft|\[ft_i\]|foot|feet",
    "milliliter": r"cc|mls",
    "microliter": r"cumm|cmm",
    "minute": r"mins?|minutes?",
    "hour": r"h|hrs?|hours?",
    "day": r"d|days?",
    "week": r"wks?|weeks?",
    "month": r"mo|months?",
    "year": r"a|y|yrs?|years?",
    "hertz": r"hz",
}
_COUNTS = {
    1.0: r"#|cells?|counts?|beats?|breaths?|br|insp|resp|fraction|ratio",
    1e3: r"k|th|tsd|thou|thous|thousands?",
    1e6: r"m|mil|mill|mio|millions?",
    1e9: r"g|gpt|giga|billions?",
    1e12: r"t|tpt|tera",
}
_RESPELLED = (
    (r"\bmm ?\[?hg\]?|millimeters? (of )?mercury( column)?", "mmhg"),
    (r"\bcm ?\[?h2[o0]\]?", "cmh2o"),
    (r"\{?1[.,]73[ _]?m\^?2\}?", "1.73m2"),
    (r"\b(international|enzyme) units?|\bi\.u\b\.?", "iu"),
    (r"\bcu\.? mm|cubic millimet(er|re)", "cumm"),
    (r"\{[^{}]*\}", ""),
    (r"^(b|br|r)pm$", "/min"),
    (r"\b(m?g)m? ?%", r"\1/dl"),
    (r"(^|\s)per\s", "/"),
    (r"^(k ?)?[x*] ?(?=1)", ""),
    (r"\b10 ?(?:\*\*|[*^e]) ?\+?(\d\d?)|\b10\((\d\d?)\)", r"1e\1\2 "),
)
_FACTOR = re.compile(r"(1e\d\d?|10*|24|1\.73)? ?(?:([a-z#%\[][a-z_\]]*|cmh2o)(?:\^?(-?[1-5]))?)?")


class UnitError(ValueError):
    """Values cannot be converted between two units. The message says why."""


@dataclass(frozen=True)
class Conversion:
    """A change of unit: value * factor + offset."""

    factor: float = 1.0
    offset: float = 0.0

    def __call__(self, value: Any) -> Any:
        return value * self.factor + self.offset


@dataclass(frozen=True)
class _ParsedUnit:
    size: Any
    cancelled: frozenset[str]
    """What a ratio such as mmol/mol is a ratio of. Ratios of different things do not convert by their size."""


def spelling(unit: str | None) -> str:
    """The unit in one spelling, whatever its case, spacing or typography. It is empty for no unit."""
    text = re.sub(r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", r"^\g<0>", re.sub(r"(?<=^[mµμunp])M$", "mol/L", (unit or "").strip()))
    text = unicodedata.normalize("NFKC", text.replace("º", "°")).casefold()
    text = text.translate({0x3BC: "u", 0xD7: "x", 0xB7: ".", 0x2212: "-"})
    text = re.sub(r" ?/ ?", "/", " ".join(text.split())).rstrip(".")
    return "" if text in _NONE else text


def is_unitless(unit: str | None) -> bool:
    """Whether the unit names a number that has only one scale, such as a pH or a score."""
    return bool(_PLAIN.fullmatch(spelling(unit)))


def is_unit(text: str) -> bool:
    """Whether the text is a unit that clinmm knows."""
    written = spelling(text)
    return bool(written) and bool(is_unitless(written) or _temperature(written) or _parse(written))


@lru_cache(maxsize=4096)
def conversion(source: str, target: str, concept: Concept | None = None) -> Conversion:
    """The conversion between two units. Raises `UnitError` unless there is exactly one.

    Converting between mass, moles and equivalents needs the `concept`.
    """
    have, want = spelling(source), spelling(target)
    if have == want or ({have, want} <= {"1", *filter(is_unitless, (have, want))}):
        return Conversion()
    if unknown := [unit for unit in (source, target) if not is_unit(unit)]:
        raise UnitError(f"clinmm does not know the unit {unknown[0]!r}")
    if (first := _temperature(have)) and (second := _temperature(want)):
        zero, one = (_registry().Quantity(value, first).m_as(second) for value in (0.0, 1.0))
        return Conversion(_rounded(one - zero), round(zero, 9))
    notes = [set(re.findall(r"\{([^{}]*)\}", unit)) for unit in (have, want)]
    comparable = not (is_unitless(have) or is_unitless(want) or (all(notes) and notes[0] != notes[1]))
    ratios = [a.size / b.size for a, b in product(_parse(have), _parse(want)) if a.cancelled == b.cancelled]
    for molar in ([1], _molar_factors(concept)) if comparable else ():
        scaled = [ratio * factor for ratio in ratios for factor in molar]
        factors = {_rounded(ratio.m_as("")) for ratio in scaled if ratio.dimensionless}
        if len(factors) == 1:
            return Conversion(factors.pop())
    if any((ratio * factor).dimensionless for ratio in ratios for factor in _molar_factors(_ANY_ION)) and comparable:
        raise UnitError(f"going from {source} to {target} needs a molar mass or a charge that clinmm does not know")
    raise UnitError(f"{source} cannot be converted to {target}")


def find_conversion(source: str, target: str, concept: Concept | None = None) -> Conversion | None:
    """The conversion between two units, or None if there is not exactly one."""
    with suppress(UnitError):
        return conversion(source, target, concept)
    return None


_ANY_ION = Concept("", grams_per_mole=1.0, charge=1)


def _rounded(number: float) -> float:
    return float(f"{number:.12g}")


def _molar_factors(concept: Concept | None) -> list[Any]:
    """The quantities that equal one for this analyte, such as 113.12 g/mol."""
    quantity, molar = _registry().Quantity, []
    if concept and concept.grams_per_mole:
        molar.append(quantity(concept.grams_per_mole, "gram / mole"))
    if concept and concept.charge:
        charge = quantity(concept.charge, "equivalent / mole")
        molar += [charge, *(mass / charge for mass in molar)]
    return [*molar, *(1 / factor for factor in molar)]


def _temperature(written: str) -> str | None:
    return next((name for name, words in _SCALES.items() if re.fullmatch(words, written)), None)


@lru_cache(maxsize=4096)
def _parse(written: str) -> list[_ParsedUnit]:
    """Each way to read a unit. There may be several: G/L is grams or 10^9 cells in a litre."""
    if len(written) > LONGEST:
        return []
    for pattern, replacement in _RESPELLED:
        written = re.sub(pattern, replacement, written)
    above, *below = written.split("/")
    terms = [(above, 1), *((part, -1) for part in below)]
    factors = [
        _factor(text, sign, counts=sign > 0 and bool(below))
        for part, sign in terms
        for text in re.split(r"[* ]|\.(?!73)", part.strip().removeprefix("(").removesuffix(")"))
        if text
    ]
    if len(factors) > 6 or not all(part.strip() for part in below):
        return []
    parsed = []
    for choice in product(*factors):
        size = _registry().Quantity(1.0)
        for factor in choice:
            size = size * factor
        kinds = {str(factor.dimensionality) for factor in choice if not factor.dimensionless}
        by_volume = kinds == {"[length] ** 3", "1 / [length] ** 3"}  # L/L is a plain fraction, as in haematocrit.
        parsed.append(_ParsedUnit(size, frozenset(kinds if size.dimensionless and not by_volume else ())))
    return parsed


def _factor(text: str, sign: int, *, counts: bool) -> list[Any]:
    if not (found := _FACTOR.fullmatch(text)):
        return []
    number, word, power = float(found[1] or 1), found[2] or "#", int(found[3] or 1)
    names = [name for name, words in _OTHERS.items() if re.fullmatch(words, word)] or [
        prefix + name
        for prefix, letters in {"": "", **_PREFIXES}.items()
        for name, words in _METRIC.items()
        if re.fullmatch(f"({letters}|{prefix})({words})", word)
    ]
    sizes = [_registry().Quantity(1.0, name) ** power for name in names]
    sizes += [
        _registry().Quantity(count)
        for count, words in _COUNTS.items()
        if (counts or count == 1) and not found[3] and re.fullmatch(words, word)
    ]
    return [(number * size) ** sign for size in sizes]


@cache
def _registry() -> Any:
    import pint

    registry: Any = pint.UnitRegistry()
    registry.define("equivalent = [equivalents]")
    registry.define("osmole = [osmoles]")
    return registry
