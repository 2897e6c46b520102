"""Reading units as UCUM and as people spell them, and converting between them.

Only the words listed here are read. pint's own parser would take K/uL for kelvins, and a misreading is worse than a
refusal. pint supplies the sizes and the dimensions. A unit of UCUM with no size here, such as [arb'U], is a kind of its
own, so that [arb'U]/L converts to [arb'U]/mL and to nothing else.
"""

import re
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product
from typing import Any

from clinmm.data.mapping.concepts import Concept

LONGEST = 60
_NONE = {"", "-", "?", "na", "n/a", "nan", "none", "null", "unk", "unknown", "no matching concept"}
_SCALES = {
    "degC": r"cel|c|\[degc\]|(°|º|deg|degrees?) ?(c|celsius|centigrade)|celsius|centigrade",
    "degF": r"\[degf\]|f|(°|º|deg|degrees?) ?(f|fahrenheit)|fahrenheit",
    "kelvin": r"k|kelvin",
}
_PLAIN = re.compile(r"\[(ph|score|\{[^{}]*\})\]|ph|(ph )?units?|\{[^{}]*\}|score|points?")
_PREFIXES = {
    "giga": "giga",
    "mega": "mega",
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
    "enzyme_unit": r"u|iu|ie|ui|\[i?u\]|units?",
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
    "pound": r"lbs?|\[lb_(av|us)\]|pounds?",
    "ounce": r"oz|\[oz_av\]|ounces?",
    "kilogram": r"kgs|kilos?",
    "inch": r"in|\[in_(i|us|br)\]|inch|inches",
    "foot": r"ft|\[ft_(i|us|br)\]|foot|feet",
    "milliliter": r"cc|mls",
    "microliter": r"cumm|cmm",
    "minute": r"mins?|minutes?",
    "hour": r"h|hrs?|hours?",
    "day": r"d|days?",
    "week": r"wks?|weeks?",
    "month": r"mo(_[jg])?|months?",
    "year": r"a(_[jgt])?|y|yrs?|years?",
    "hertz": r"hz",
}
_RARE_METRIC = {
    "becquerel": r"bq",
    "curie": r"ci",
    "gray": r"gy",
    "sievert": r"sv",
    "volt": r"v",
    "watt": r"w",
    "dyne": r"dyn",
    "dalton": r"da",
    "hertz": r"hz",
    "ohm": r"ohm",
    "electron_volt": r"ev",
    "meter_of_water": r"m\[h2o\]",
}
_RARE = {
    "hectoliter": r"hl",
    "hectopascal": r"hpa",
    "attogram": r"ag",
    "newton": r"n",
    "bar": r"bar",
    "atmosphere": r"atm",
    "1000 millimeter_Hg": r"m\[hg\]",
    "inch_Hg": r"\[in_i'hg\]",
    "psi": r"\[psi\]",
    "centipoise": r"cp|mpas",
    "kilocalorie": r"\[cal\]",
    "stone": r"\[stone_av\]",
    "grain": r"\[gr\]",
    "yard": r"\[yd_(i|us|br)\]",
    "mile": r"\[mi_(i|us|br)\]",
    "fluid_ounce": r"\[foz_us\]",
    "teaspoon": r"\[tsp_us\]",
    "tablespoon": r"\[tbs_us\]",
    "cup": r"\[cup_us\]",
    "pint": r"\[pt_us\]",
    "quart": r"\[qt_us\]",
    "gallon": r"\[gal_us\]",
    "ppm": r"\[ppm\]",
    "1e-3": r"\[ppth\]",
    "1e-9": r"\[ppb\]",
    "1e-12": r"\[pptr\]",
}
_OWN_KIND = (
    r"[a-z%]*\[[^\[\]]+\]|(cal|mo|bit)_.+|[hl]pf|ang|ar|att|au|d?b|bd|bi|bit|by|c|cd|circ|deg|erg|f|gb|gf|gon|k|ky|lm|lmb"
    r"|lx|mgu|mho|mx|np|oe|p|pc|r|rad|rem|sb|sph|sr|st|t|wb|''?"
)
"""The rest of UCUM. These three are tried only for a word that has no everyday meaning."""
_LOGARITHM = re.compile(r"\blg\(|\{log")
_COUNTS = {
    1.0: r"#|cells?|counts?|beats?|breaths?|br|insp|resp|fraction|ratio",
    1e3: r"k|th|tsd|thou|thous|thousands?",
    1e6: r"m|mil|mill|mio|millions?",
    1e9: r"gpt|giga|billions?",
    1e12: r"tpt|tera",
}
_RESPELLED = (
    (r"\bmm ?\[?hg\]?|millimeters? (of )?mercury( column)?", "mmhg"),
    (r"\bcm ?\[?h2[o0]\]?", "cmh2o"),
    (r"\{?1[.,]73[ _]?m\^?2\}?", "1.73m2"),
    (r"\b(international|enzyme) units?|\bi\.u\b\.?", "iu"),
    (r"\bcu\.? mm|cubic millimet(er|re)", "cumm"),
    (r"\([^(){}]*\}|(?<=\d)\([a-z]+\)$", ""),  # OMOP has annotations in the wrong brackets.
    (r"^/w$", "/wk"),
    (r"^t/l$", "tera/l"),
    (r"\[ ?(\d+) (\w+)\]", r"\1 [\2]"),
    (r"\[\{([^{}]*)\}\]", r"[\1]"),
    (r"(?<=/)\{[^{}]*\}(?=/|$)", "1"),
    (r"(?<=\})eq\b", ""),
    (r"\{[^{}]*\}", ""),
    (r"^(b|br|r)pm$", "/min"),
    (r"\b(m?g)m? ?%", r"\1/dl"),
    (r"(^|\s)per\s", "/"),
    (r"^(k ?)?[x*] ?(?=1)", ""),
    (r"\b10 ?(?:\*\*|[*^e]) ?\+?(-?\d\d?)|\b10\((\d\d?)\)", r" 1e\1\2 "),
    (r"^10[*^]$", "10"),
)
_FACTOR = re.compile(
    r"(1e-?\d\d?|[1-9]\d*(?:\.\d\d?)?)?(?:([a-z_%]*\[[^\[\]]+\]|[a-z#%][a-z_]*|cmh2o|''?)(?:\^?(-?[1-6]))?)?"
)
_LOST_POWER = re.compile(r"(?!10*(?!\d)|24|1e|1\.73|\d+\.\D)\d")
"""A number that may not begin a unit, since 109/L is what a spreadsheet leaves of 10⁹/L."""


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
    own_kinds: frozenset[tuple[str, int]] = frozenset()
    """Each unit in it that has no size, with its power."""


def spelling(unit: str | None) -> str:
    """The unit in one spelling, whatever its case, spacing or typography. It is empty for no unit."""
    text = re.sub(r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", r"^\g<0>", re.sub(r"(?<=^[mµμunp])M$", "mol/L", (unit or "").strip()))
    text = re.sub(r"\b[MG](?=Bq|Hz|eV)", lambda found: {"M": "mega", "G": "giga"}[found[0]], text)
    text = unicodedata.normalize("NFKC", text.replace("º", "°")).casefold()
    text = text.translate({0x3BC: "u", 0xD7: "x", 0xB7: ".", 0x2212: "-"})
    text = re.sub(r" ?/ ?", "/", " ".join(text.split())).rstrip(".")
    return "" if text in _NONE else text


def is_unitless(unit: str | None) -> bool:
    """Whether the unit names a number that has only one scale, such as a pH or a score."""
    return bool(_PLAIN.fullmatch(spelling(unit)))


def is_unit(text: str, *, rare: bool = True) -> bool:
    """Whether the text is a unit that clinmm knows. Where it may be any word, as in 1 st, omit the `rare` ones."""
    written = spelling(text)
    return bool(written) and bool(is_unitless(written) or _temperature(written) or _parse(written, rare))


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
    pairs = product(_parse(have), _parse(want))
    ratios = [a.size / b.size for a, b in pairs if (a.cancelled, a.own_kinds) == (b.cancelled, b.own_kinds)]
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
def _parse(written: str, rare: bool = True) -> list[_ParsedUnit]:
    """Each way to read a unit. There may be several: G/L is grams or 10^9 cells in a litre."""
    if len(written) > LONGEST:
        return []
    if _LOGARITHM.search(written):  # No factor converts it.
        return [_ParsedUnit(_registry().Quantity(1.0), frozenset(), frozenset({(written, 1)}))]
    for pattern, replacement in _RESPELLED:
        written = re.sub(pattern, replacement, written)
    if written == "g/l":
        return [*_parse("gram/l"), *_parse("giga/l")]
    above, *below = (re.sub(r"^\((.*)\)$", r"\1", part.strip()).strip() for part in written.split("/"))
    # OMOP's own /100.{cells} shows that all up to the next slash is meant to be below the line.
    factors = [
        _factor(text, sign, counts=sign > 0 and bool(below), rare=rare)
        for part, sign in [(above, 1), *((part, -1) for part in below)]
        for text in re.split(r"[* ]|(?<!\d)\.|\.(?!\d)", part)
        if text
    ]
    if len(factors) > 6 or not all(below) or _LOST_POWER.match(above):
        return []
    parsed = []
    for choice in product(*factors):
        size, own_kinds = _registry().Quantity(1.0), Counter[str]()
        for factor, own_kind in choice:
            size = size * factor
            own_kinds.update(own_kind)
        kinds = {str(factor.dimensionality) for factor, _ in choice if not factor.dimensionless}
        by_volume = kinds == {"[length] ** 3", "1 / [length] ** 3"}  # L/L is a plain fraction, as in haematocrit.
        cancelled = frozenset(kinds if size.dimensionless and not by_volume else ())
        parsed.append(_ParsedUnit(size, cancelled, frozenset(own_kinds.items())))
    return parsed


def _factor(text: str, sign: int, *, counts: bool, rare: bool) -> list[tuple[Any, dict[str, int]]]:
    """Each way to read one factor of a unit: its size, and the power of its own kind if it is one."""
    if not (found := _FACTOR.fullmatch(text)):
        return []
    number, word, power = float(found[1] or 1), found[2] or "#", int(found[3] or 1)
    quantity = _registry().Quantity
    sizes = [quantity(name) ** power for name in _names(word, _OTHERS, _METRIC)]
    sizes += [
        quantity(count)
        for count, words in _COUNTS.items()
        if (counts or count == 1) and not found[3] and re.fullmatch(words, word)
    ]
    if rare and not sizes:
        sizes = [quantity(name) ** power for name in _names(word, _RARE, _RARE_METRIC)]
        if not sizes and re.fullmatch(_OWN_KIND, word):
            return [(quantity(number**sign), {word.strip("[]"): sign * power})]
    return [((number * size) ** sign, {}) for size in sizes]


def _names(word: str, whole: dict[str, str], metric: dict[str, str]) -> list[str]:
    """pint's names for a word: one of `whole`, or else of `metric` with or without a prefix."""
    return [name for name, words in whole.items() if re.fullmatch(words, word)] or [
        prefix + name
        for prefix, letters in {"": "", **_PREFIXES}.items()
        for name, words in metric.items()
        if re.fullmatch(f"({letters}|{prefix})({words})", word)
    ]


@cache
def _registry() -> Any:
    import pint

    registry: Any = pint.UnitRegistry()
    registry.define("equivalent = [equivalents]")
    registry.define("osmole = [osmoles]")
    registry.define("meter_of_water = 100 centimeter_H2O")
    return registry
