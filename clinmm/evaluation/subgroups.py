"""Subgroups by sex and by age, as far as a study's static features tell them, or by the categories that it lists."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from clinmm.runtime.errors import ClinmmError
from clinmm.study.features import HOURS_IN, Feature, names
from clinmm.study.schema import Study
from clinmm.study.spellings import NO, YES, age_unit, is_sex, plain, sex_flagged, sex_of
from clinmm.study.terms import levels_of

if TYPE_CHECKING:
    from clinmm.models.inputs import Inputs

MOST_SUBGROUPS = 40
_HOURS_IN = HOURS_IN | {"wk": 7 * 24.0, "mo": HOURS_IN["a"] / 12}
_OTHER_SEX = {"male": "Female", "female": "Male"}
_Static = list[tuple[str, Feature]]


@dataclass(frozen=True)
class Subgroup:
    """The patients whose value of one static feature lies in a range."""

    title: str
    column: int
    """Of the static inputs. The subgroups of one column do not overlap."""
    low: float
    high: float
    """It holds the scaled values from `low` up to, but not including, `high`."""
    if_unknown: bool = False
    levels: tuple[tuple[int, float], ...] = ()
    """For a category, each level's column and the value that it stands for. The last that a patient has counts."""

    def holds(self, inputs: "Inputs") -> NDArray[np.bool_]:
        value, known = inputs.static[:, self.column].numpy(), inputs.known[:, self.column].numpy()
        if self.levels:
            known = np.zeros_like(known)
        for column, number in self.levels:
            has_level = inputs.known[:, column].numpy()
            value, known = np.where(has_level, number, value), known | has_level
        return np.where(known, (np.float32(self.low) <= value) & (value < np.float32(self.high)), self.if_unknown)


def subgroups_of(study: Study) -> list[Subgroup]:
    """Return the subgroups that the study lists, or else those by sex and by age, as far as it has such features."""
    static = [(name, study.features[name]) for name in names(study.features, "static")]
    usual = {"sex": next(_by_sex(static), []), "age": next(_by_age(static, study.evaluation.ages), [])}
    if not (isinstance(listed := study.evaluation.subgroups, list) and listed):
        return [*usual["sex"], *usual["age"]]
    found: list[Subgroup] = []
    for name in listed:
        is_age = any(own == name and at == usual["age"][0].column for at, (own, _) in enumerate(static) if usual["age"])
        split = _by_category(static, name) or usual.get("age" if is_age else name.lower())
        if not split:
            raise ClinmmError(
                f"Study {study.name!r}: evaluation.subgroups lists {name!r:.80}, which is no category. List the "
                "column of one, a static feature that is yes or no, sex, or age."
            )
        if any(split[0].column == other.column for other in found):
            raise ClinmmError(f"Study {study.name!r}: evaluation.subgroups lists {name} under two names. Remove one.")
        found += split
    if len(found) > MOST_SUBGROUPS:
        raise ClinmmError(
            f"Study {study.name!r}: evaluation.subgroups makes {len(found)} groups, and the limit is {MOST_SUBGROUPS}. "
            "List fewer categories, or join some levels."
        )
    return found


def _by_category(static: _Static, name: str) -> list[Subgroup]:
    """A group for each level of a column and one for the rest, or else one with a flag and one without."""
    places = {own: at for at, (own, _) in enumerate(static)}
    features = dict(static)
    levels = levels_of(features, name)
    if len(levels) > 1:
        columns = tuple((places[level], float(number)) for number, level in enumerate(levels))
        first = columns[0][0]
        titles = [_source(features[level])[1] for level in levels]
        titles = [
            title if title and titles.count(title) == 1 else own for title, own in zip(titles, levels, strict=True)
        ]
        groups = [Subgroup(f"{name}: {title}", first, at, at + 1, levels=columns) for at, title in enumerate(titles)]
        return [*groups, Subgroup(f"{name}: not recorded", first, 0, 0, if_unknown=True, levels=columns)]
    flag = name if name in features else levels[0] if levels else None
    if not flag or features[flag].range:
        return []
    edge = -math.inf if features[flag].reference else 1e-6
    return [
        Subgroup(f"{flag}: yes", places[flag], edge, math.inf),
        Subgroup(f"{flag}: no or not recorded", places[flag], -math.inf, edge, if_unknown=True),
    ]


def _source(feature: Feature) -> tuple[str, str]:
    """The column of its first code, and the level."""
    column, _, level = feature.codes[0].partition("//")
    return column, level


def _by_sex(static: _Static) -> Iterator[list[Subgroup]]:
    """Each way to split by sex, the clearest first. A code that does not say which sex it is keeps its own name."""
    levels = [level for _, feature in static for column, level in [_source(feature)] if is_sex(column)]
    unnamed = []
    for at, (name, feature) in enumerate(static):
        column, level = _source(feature)
        sex = sex_flagged(column) if not level or plain(level) in YES | NO else None
        sex = _OTHER_SEX[sex].lower() if sex and plain(level) in NO else sex
        sex = sex or (sex_of(level, levels) if is_sex(column) else None) or sex_flagged(name)
        first = 1 if feature.range and (feature.centre or 0) > 1 else 0  # A number is 1 or 2, or else 0 or 1.
        sex = _OTHER_SEX[sex].lower() if sex and first else sex
        # A reference level's input is 0 wherever it is known.
        edge = feature.scaled(first + 0.5) if feature.range else -math.inf if feature.reference else 1e-6
        if sex:
            titles = sex.capitalize(), f"{_OTHER_SEX[sex]} or unknown"
        elif is_sex(column):
            own = f"{column.capitalize()} {level or first + 1}"
            titles = own, f"Not {own.lower()}, or unknown"
        else:
            continue
        split = [Subgroup(titles[0], at, edge, math.inf), Subgroup(titles[1], at, -math.inf, edge, if_unknown=True)]
        if sex:
            yield split
        else:
            unnamed.append(split)
    yield from unnamed


def _by_age(static: _Static, ages: list[int]) -> Iterator[list[Subgroup]]:
    """Each way to split by age: a number, the plainest name first, and then bands such as `60-69`."""
    bands: dict[str, list[tuple[int, float]]] = {}
    for at, (name, feature) in sorted(enumerate(static), key=lambda each: len(each[1][0])):
        column, level = _source(feature)
        named = age_unit(column) or age_unit(name)
        if feature.range and (named or (feature.elapsed and "MEDS_BIRTH" in feature.codes)):
            unit = feature.unit if feature.unit in _HOURS_IN else age_unit(f"age {feature.unit or ''}")
            hours = _HOURS_IN[(unit if feature.unit else named) or "a"]
            yield _split(at, ages, [feature.scaled(years * HOURS_IN["a"] / hours) for years in ages])
        elif not feature.range and age_unit(column) == "a" and (start := _start_of_band(level)) is not None:
            bands.setdefault(column, []).append((at, start))
    for levels in bands.values():
        starts = sorted({start for _, start in levels})[1:]
        # A band cannot be divided, so a subgroup begins with the first band that starts at its age or later.
        if cuts := sorted({min((s for s in starts if s >= age), default=starts[-1]) for age in ages if starts}):
            yield _split(levels[0][0], [int(cut) for cut in cuts], cuts, tuple(levels))


def _start_of_band(level: str) -> float | None:
    if re.match(r"(?i)\W*(<|≤|under|below|unter|up to|bis)", level):
        return 0
    return float(found[0]) if (found := re.search(r"\d+", level)) else None


def _split(
    column: int, ages: list[int], edges: list[float], levels: tuple[tuple[int, float], ...] = ()
) -> list[Subgroup]:
    titles = [f"Under {ages[0]}", *(f"{low} to {high - 1}" for low, high in pairwise(ages)), f"{ages[-1]} and over"]
    ends = pairwise([-math.inf, *edges, math.inf])
    return [Subgroup(title, column, *pair, levels=levels) for title, pair in zip(titles, ends, strict=True)]
