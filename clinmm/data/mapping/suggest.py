"""Suggesting, from names alone, what the codes that a study does not read may be."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from clinmm.data.codes import canonical, diagnoses, is_standard
from clinmm.data.mapping.concepts import concept_of, concepts
from clinmm.data.mapping.file import Rule
from clinmm.data.mapping.mapper import Mapper, RouteUsage
from clinmm.data.mapping.mismatch import FAR, better_unit, distance_from_centre, quantile
from clinmm.data.mapping.routes import written_unit
from clinmm.data.mapping.units import Conversion, find_conversion, is_unit, is_unitless
from clinmm.study.features import Feature
from clinmm.study.meds_names import DEATH

# Words that do not change what is measured. Any other extra word, such as "urine" or "alarm", rules a name out.
_NEUTRAL = re.compile(
    r"in|of|or|by|the|and|serum|plasma|ser|plas|blood|bld|whole|total|level|value|result|count|automated|calculated|"
    r"calculation|measured|method|assay|lab|labs|chemistry|hematology|haematology|gas|routine|vital|vitals|signs?|"
    r"chart|chartevents|labevents|measurement|obs|observation"
)
_ASIDES = re.compile(r"\[[^\]]*\]|\(range[^)]*\)|\bnon.?invasive(?=.*(pressure|bp|stolic|mean))", re.IGNORECASE)
_DIAGNOSIS = re.compile(r"diag|icd|dx|condition", re.IGNORECASE)
_NOT_PRESENT = re.compile(
    r"\b(no|not|without|history|family|suspected|risk|screening|education|assessment|plan|procedure|situation)\b",
    re.IGNORECASE,
)
_MIMIC_ITEM = re.compile(r"(?:LAB|SUBJECT_FLUID_OUTPUT|PROCEDURE//START)//(\d{5,6})(?://|$)")
_LEAST_DIAGNOSES = 3
_Words = frozenset[str]


@dataclass(frozen=True)
class Suggestion:
    """A rule that may be right for a code, with the evidence by which a person can judge it."""

    code: str
    target: str
    rule: Rule
    evidence: str


def suggestions(mapper: Mapper) -> list[Suggestion]:
    """Suggestions for the codes that reach no feature and have no `to`. The mapper must keep all values."""
    names, router = _NameMatcher(mapper), mapper.router
    groups = defaultdict(list)
    for usage in mapper.usage:
        groups[usage.route.code].append(usage)
    # An entry for a code would also take those nested in it, such as pO2//venous.
    outer = {code[: at.start()] for code in groups for at in re.finditer("//", code)}
    free = {
        code: group
        for code, group in groups.items()
        if code not in outer and not any(each.route.features or each.route.by == "mapping" for each in group)
    }
    found = list(_diagnosis_columns(mapper, list(free)))
    for code, group in free.items():
        reached = {target for each in group for target in router.task.find(each.route.to or "")}
        description = mapper.descriptions.get(code)
        named = [match for text in _texts(code, description) for match in names.match(text)]
        named += names.match_diagnosis(description) if description and code.startswith("SNOMED/") else []
        for target, hint, reason in chain(_mimic_item(mapper, code), ((*match, "") for match in named)):
            feature = router.study.features.get(target)
            rule = _number(target, feature, group, hint) if feature and feature.range else _event(target, group)
            if rule and target not in reached:
                found.append(Suggestion(code, target, rule, reason + evidence(mapper, group)))
                break
    return sorted(found, key=lambda each: (each.target, each.code))


def _mimic_item(mapper: Mapper, code: str) -> Iterator[tuple[str, str | None, str]]:
    """Yield the feature that a bare item number would be in MIMIC-IV. Another source may use the same numbers."""
    if code not in mapper.descriptions and (item := _MIMIC_ITEM.match(code)):
        from clinmm.data.importers.mimic import items  # It brings in every importer.

        standard, unit = items.info_of(f"MIMIC/{item[1]}")
        for name in mapper.router.features.find(standard or "")[:1]:
            yield name, unit, f"if this is MIMIC-IV's item {item[1]}; "


def evidence(mapper: Mapper, group: list[RouteUsage]) -> str:
    """What a person needs in order to judge a code: its name, how common it is, and a typical value."""
    most = max(group, key=lambda each: each.numbers)
    code, events = most.route.code, sum(each.events for each in group)
    parts = [mapper.name_of(code), f"{events:,} event{'s' * (events > 1)}"]
    if len(most.values):
        unit = written_unit(code, most.route.recorded)
        parts.append(f"median {quantile(most.values, most.counts):g} {unit or 'with no unit'}")
    return "; ".join(filter(None, parts))


def likely_unit(usage: RouteUsage, name: str, feature: Feature) -> str | None:
    """The unit that a code's values suggest, for a person to confirm."""
    if not len(usage.values):
        return feature.unit
    return better_unit(quantile(usage.values, usage.counts), Conversion(), name, feature) or feature.unit


def _texts(code: str, description: str | None) -> Iterator[str]:
    """Yield the texts to match. A description overrides the code: `LAB//K` may be "Potassium, urine"."""
    if description and description != code:
        yield description
        return
    yield code.replace("//", " ")
    if "//" in code:
        yield code.partition("//")[2].replace("//", " ")


def _words(text: str) -> list[str]:
    """The text's meaningful words. They may match in any order, so each number is marked with its position."""
    words = [word for word in re.findall(r"[^\W_]+|[%<>+]", text.casefold()) if not _NEUTRAL.fullmatch(word)]
    return [f"{word}#{at}" if word.isdigit() else word for at, word in enumerate(words)]


class _NameMatcher:
    """Matches texts against the names and synonyms of a study's features and of its task's codes."""

    def __init__(self, mapper: Mapper) -> None:
        study = mapper.router.study
        occurring = {code for each in mapper.usage for code in mapper.router.task.find(each.route.to or "")}
        known = {name: concept_of(name, feature) for name, feature in study.features.items()}
        # A site with dates of death may still record the moment of a death in hospital only as a kind of discharge.
        wanted = [code for code in study.task.codes if code not in occurring or code == DEATH]
        known |= {code: concepts().get(code) for code in wanted}
        self._diagnoses = {name for name, feature in study.features.items() if _is_diagnosis(feature)}
        self._by_word: dict[str, list[tuple[str, _Words]]] = defaultdict(list)
        for target, concept in known.items():
            for name in (target, *((concept.name, *concept.names) if concept else ())):
                if words := _words(name):
                    self._by_word[words[-1]].append((target, frozenset(words)))

    def match(self, text: str) -> Iterator[tuple[str, str | None]]:
        """The targets whose names account for every word, each with the unit that the text ends in, if any."""
        text = _ASIDES.sub(" ", text[:300])
        for spelled in dict.fromkeys((text, re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", text))):
            words = _words(spelled)
            for cut in range(len(words), max(len(words) - 3, 0), -1):
                name, unit = frozenset(words[:cut]), "/".join(words[cut:])
                covered: dict[str, _Words] = defaultdict(frozenset)
                for target, part in (entry for word in sorted(name) for entry in self._by_word.get(word, ())):
                    covered[target] |= part if part <= name else frozenset()
                for target in covered:
                    if covered[target] == name and (not unit or is_unit(unit)):
                        yield target, unit or None

    def match_diagnosis(self, text: str) -> Iterator[tuple[str, None]]:
        """Yield the diagnoses whose names are in the text, such as chronic kidney disease in "... stage 3"."""
        words = frozenset(() if _NOT_PRESENT.search(text) else _words(text[:300]))
        for target, part in (entry for word in sorted(words) for entry in self._by_word.get(word, ())):
            if target in self._diagnoses and part <= words:
                yield target, None


def _is_diagnosis(feature: Feature) -> bool:
    return not feature.range and any(canonical(code).startswith("ICD") for code in feature.codes)


def _number(name: str, feature: Feature, group: list[RouteUsage], hint: str | None) -> Rule | None:
    most = max(group, key=lambda each: each.numbers)
    if not len(most.values):
        is_age = feature.elapsed and "MEDS_BIRTH" in feature.codes
        return Rule(to=[name]) if is_age and not hint and "birth" in most.route.code.casefold() else None
    bare = next(
        (each for each in group if each.numbers and not written_unit(each.route.code, each.route.recorded)), None
    )
    needs_unit = bare and feature.unit and not is_unitless(feature.unit)
    default = (hint or likely_unit(bare, name, feature)) if bare and needs_unit else None
    unit = written_unit(most.route.code, most.route.recorded) or default
    concept = concept_of(name, feature)
    convert = find_conversion(unit, feature.unit, concept) if unit and feature.unit and is_unit(unit) else Conversion()
    if not convert:
        return None
    median = quantile(most.values, most.counts)
    fits = distance_from_centre(feature, convert(median)) < FAR or better_unit(median, convert, name, feature)
    return Rule(to=[name], default_unit=default) if fits else None


def _event(target: str, group: list[RouteUsage]) -> Rule | None:
    values = {value for each in group for value in each.values}
    return Rule(to=[target], if_at_least=1 if 0 in values else None) if values <= {0, 1} else None


def _diagnosis_columns(mapper: Mapper, codes: list[str]) -> Iterator[Suggestion]:
    """Yield a suggestion for each family of codes such as `diag_1//428`, whose last parts are ICD codes."""
    if not any(map(_is_diagnosis, mapper.router.study.features.values())):
        return
    families = defaultdict(list)
    for code in codes:
        family, slash, last = code.rpartition("/")
        if slash and _DIAGNOSIS.search(family) and "proc" not in family.casefold() and not is_standard(canonical(code)):
            families[family[:-1] if family.endswith("/") else f"{family}/*"].append(last)
    for family, parts in families.items():
        shaped = [part for part in parts if diagnoses(part)]
        if len(shaped) >= max(_LEAST_DIAGNOSES, 0.7 * len(parts)):
            yield Suggestion(family, "ICD", Rule(to=["ICD"]), f"{len(parts):,} codes such as {', '.join(shaped[:3])}")
