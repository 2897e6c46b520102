"""The features of one column: a number, a flag, or a flag for each level of a category."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import meds
import numpy as np
import polars as pl

from clinmm.data.mapping.findings import MOST_REFUSED
from clinmm.data.mapping.mismatch import LEAST_VALUES, outlying_sites
from clinmm.data.mapping.units import find_conversion
from clinmm.data.missing_codes import missing_codes
from clinmm.drafting import leaks
from clinmm.drafting.candidate import REVEALS_SITE, Candidate
from clinmm.drafting.sample import Sample
from clinmm.drafting.scaling import scaling
from clinmm.study.spellings import NO, UNKNOWN, YES, is_sex, plain, sex_of

_Features = dict[str, dict[str, Any]]
_FEW_LEVELS, _MOST_LEVELS = 12, 30
_RARE, _RARE_AMONG_MANY = 0.002, 0.01
"""The shares of patients under which a column or a level is too rare to learn from."""
_OFTEN_BLANK = 0.05
_LEAST_RETURNING = 10
_AN_ID = r"(stay|hospital|ward|unit|patient|visit|encounter|admission|site|cent(re|er)|provider|case|record) ?id$"
_LEAST_ZEROS = 20
_LARGE_SAMPLE, _LEAST_FLAG_SCALE = 4000, 0.4


def draft_column(name: str, rows: pl.DataFrame, sample: Sample, *, has_window: bool) -> Candidate:
    """The features of one column. `rows` are its facts, joined to their stays and marked if `in_window`."""
    is_series = has_window and rows["has_changed"].any() and rows["in_window"].sum() > len(rows) / 2
    history = not is_series and _is_given_once(rows)
    rows = rows if is_series or history else rows.filter("is_current")
    numbers, words = rows.drop_nulls("value"), rows.filter(pl.col("value").is_null(), pl.col("code") != name)
    units = numbers["unit"].drop_nulls().value_counts().sort("count", "unit")["unit"]
    numbers = numbers.filter(unit=units[-1]) if len(units) > 1 else numbers
    numbers, codes, warning = _without_missing_codes(numbers)
    words = words.with_columns(value=pl.col("code").replace_strict(_levels(name, words), return_dtype=pl.String))
    answers = pl.concat([numbers.with_columns(pl.col("value").cast(pl.String).str.strip_suffix(".0")), words])
    if reason := _why_uninformative(answers, sample):
        return Candidate(name, left_out=reason + f", without {_listed(codes)}, taken to mean no value" * bool(codes))

    is_flag = len(numbers) and not (codes or is_series) and numbers["value"].is_in([0.0, 1.0]).all()
    is_often_blank = answers["stay"].n_unique() < (1 - _OFTEN_BLANK) * len(sample.stays)
    features: _Features = {}
    if is_flag and all(plain(word) in YES | NO | UNKNOWN for word in words["value"].unique()):
        features[name] = _flag([name], len(answers.filter(pl.col("value").is_in(["1", "yes"]))), sample)
        if is_often_blank and answers["value"].is_in(["0", "no"]).any():
            features[f"{name} recorded"] = {"modality": "static", "codes": [name], "any_value": True}
    else:
        if len(numbers) >= sample.min_patients() and numbers["value"].n_unique() > 1:
            features[name] = _number(name, numbers, codes, units[-1] if len(units) else None, is_series)
            counts = numbers["value"].value_counts(name="patients")["patients"]
            if len(counts) == 2 and not (is_series or features[name].get("log")):  # Such as 1 for no and 2 for yes.
                features[name]["scale"] = round(features[name]["scale"] * _flag_scale(min(counts), sample), 12)
        elif len(numbers) >= sample.min_patients():
            features[name] = {"modality": "static", "codes": [name], **({} if is_flag else {"any_value": True})}
        features |= _category(name, words, sample, has_reference=not (features or is_often_blank))
    if not features:
        return Candidate(name, left_out="each of its values is too rare")
    found = Candidate(name, {text: keys | {"history": True} if history else keys for text, keys in features.items()})
    if len(units) and "range" in features.get(name, {}):
        found = found.left_out_if(_why_units_differ(name, units[-1], sample))
    if re.search(_AN_ID, plain(name)) and numbers["value"].n_unique() > _FEW_LEVELS:
        found = found.left_out_if("its numbers are ids, and measure nothing")
    found = _screened(replace(found, warning=warning), numbers, answers, sample)
    return found.left_out_if(_why_scales_differ(numbers)) if "range" in features.get(name, {}) else found


def _why_scales_differ(numbers: pl.DataFrame) -> str:
    """Why the column is left out, if some site seems to record it in a unit that it does not state."""
    shares = {"p10": 0.1, "median": 0.5, "p90": 0.9}
    spreads = {
        str(site): {key: float(np.quantile(own["value"].to_numpy(), share)) for key, share in shares.items()}
        for (site,), own in numbers.select("site", "value").group_by("site")
        if len(own) >= LEAST_VALUES and own["value"].n_unique() > _FEW_LEVELS
    }
    for site, usual in sorted(outlying_sites(spreads).items()):
        return f"it is about {spreads[site]['median']:.3g} at {site} and {usual:.3g} elsewhere, as if in another unit"
    return ""


def _is_given_once(rows: pl.DataFrame) -> bool:
    """Whether patients with several rows have the column on their first alone, as with a fact from enrolment."""
    returning = rows.filter("is_cell").drop_nulls("first_row")
    on_first_alone = returning.filter(pl.col("last") == pl.col("first_row"))
    return len(returning) >= _LEAST_RETURNING and len(on_first_alone) > 0.9 * len(returning)


def _without_missing_codes(numbers: pl.DataFrame) -> tuple[pl.DataFrame, list[float], str]:
    """The real values, the codes for a missing value that lie outside them, and a warning for the author."""
    value = pl.col("value")
    is_blank_site = (value == 0).all().over("site") & (pl.len().over("site") >= _LEAST_ZEROS)
    others = numbers.filter(~is_blank_site)["value"]
    codes = [0.0] if len(others) < len(numbers) and others.n_unique() > 2 and (others > 0).all() else []
    values, counts = np.unique((others if codes else numbers["value"]).to_numpy(), return_counts=True)
    found = missing_codes(values, counts)
    codes += [code.value for code in found if code.side]
    said = []
    if codes:
        said.append(f"the range leaves out {_listed(codes)}, taken to mean no value")
    said += [f"{code.value:g} may mean no value, and `clinmm check` says what to do" for code in found if not code.side]
    is_code = value.cast(pl.Float32).is_in(pl.Series(codes, dtype=pl.Float32).implode())
    return numbers.filter(~is_code), codes, "; ".join(said)


def _listed(codes: list[float]) -> str:
    return " and ".join(f"{code:g}" for code in codes)


def _why_units_differ(name: str, unit: str, sample: Sample) -> str:
    """Why the column is left out, if some site has too many values that cannot be converted to its commonest unit."""
    own = sample.units.filter(code=name)
    refused = [other for other in own["unit"].unique().sort() if not find_conversion(other, unit)]
    count = pl.col("count")
    shares = own.group_by("site").agg(count.filter(pl.col("unit").is_in(refused)).sum() / count.sum())["count"]
    return f"it comes in several units ({', '.join([unit, *refused[:3]])})" if (shares > MOST_REFUSED).any() else ""


def _levels(name: str, words: pl.DataFrame) -> dict[str, str]:
    """Each code's level. The ways to write yes, no, male and female are each one level."""
    levels = {code: code.removeprefix(f"{name}//") for code in words["code"].unique()}
    if is_sex(name):
        return {code: sex_of(level, levels.values()) or level for code, level in levels.items()}
    if all(plain(level) in YES | NO | UNKNOWN and level.replace(" ", "").isalnum() for level in levels.values()):
        answers = dict.fromkeys(YES, "yes") | dict.fromkeys(NO, "no")
        merged = {code: answers.get(plain(level), level) for code, level in levels.items()}
        if {"yes", "no"} <= set(merged.values()):
            return merged
    return levels


def _why_uninformative(answers: pl.DataFrame, sample: Sample) -> str:
    """Why nothing could be learned from the column, if so. A blank is one more answer."""
    patients, filled = len(sample.stays), answers["stay"].n_unique()
    counts = answers["value"].value_counts(name="patients")["patients"]
    if not filled:
        return "it is never filled in by the time of a prediction"
    if len(counts) == 1 and filled == patients:
        return "it does not vary"
    if patients - max([patients - filled, *counts]) < sample.min_patients(_RARE):
        return "too few patients differ in it"
    if answers["site"].n_unique() < min(2, sample.stays["site"].n_unique()):
        return "only one site has it"
    return ""


def _number(name: str, numbers: pl.DataFrame, codes: list[float], unit: str | None, is_series: bool) -> dict[str, Any]:
    keys: dict[str, Any] = {"modality": "labs" if is_series else "static", "codes": [name]}
    if name == meds.birth_code:
        keys |= {"modality": "static", "unit": "a", "elapsed": True}
    elif unit:
        keys["unit"] = unit
    return keys | scaling(numbers["value"].to_numpy(), codes, is_static=not is_series)


def _category(name: str, words: pl.DataFrame, sample: Sample, *, has_reference: bool) -> _Features:
    """A flag for each level. Without a reference, which is the commonest level, the flags compare with a blank."""
    counts = words.group_by("value", "code").agg(patients=pl.col("stay").n_unique()).sort("value", "code")
    codes, patients = defaultdict(list), defaultdict[str, int](int)
    for level, code, count in counts.filter(pl.col("patients") >= sample.min_patients()).iter_rows():
        codes[level].append(code)
        patients[level] += count
    levels = sorted(codes, key=lambda level: -patients[level])
    is_open = len(levels) > _MOST_LEVELS or sum(patients.values()) < 0.9 * len(words)
    if is_open:  # Such as a diagnosis. The common levels compare with all the rest, which are not listed.
        levels = [level for level in levels[:_MOST_LEVELS] if patients[level] >= sample.min_patients(_RARE_AMONG_MANY)]
    elif len(levels) > _FEW_LEVELS:
        rare = [level for level in levels if patients[level] < sample.min_patients(_RARE)]
        codes["other levels"] = [code for level in rare for code in codes[level]]
        patients["other levels"] = sum(patients[level] for level in rare)
        levels = [level for level in levels if level not in rare] + ["other levels"] * bool(rare)
    features = {f"{name} {level}": _flag(codes[level], patients[level], sample) for level in sorted(levels)}
    if features and is_open:
        features[f"{name} other levels"] = {"modality": "static", "codes": [name], "reference": True}
    elif len(features) > 1 and has_reference:
        features[f"{name} {levels[0]}"] = {"modality": "static", "codes": codes[levels[0]], "reference": True}
    return features


def _flag(codes: list[str], patients: int, sample: Sample) -> dict[str, Any]:
    keys, scale = {"modality": "static", "codes": codes}, _flag_scale(patients, sample)
    return keys | {"scale": scale} if scale < 1 else keys


def _flag_scale(patients: int, sample: Sample) -> float:
    """The scale of a flag that so many patients have. A rare one has a small gradient, and so is scaled up.

    That scales up the noise on its weight too, which only a large cohort can afford.
    """
    if len(sample.stays) < _LARGE_SAMPLE:
        return 1
    share = min(patients / len(sample.stays), 0.5)
    return round(max(2 * math.sqrt(share * (1 - share)), _LEAST_FLAG_SCALE), 1)


def _screened(found: Candidate, numbers: pl.DataFrame, answers: pl.DataFrame, sample: Sample) -> Candidate:
    stays = sample.stays
    filled = stays.with_columns(value=pl.col("stay").is_in(answers["stay"].implode()))
    levels = answers.with_columns(code="value").filter(pl.len().over("value") >= sample.min_patients(_RARE))
    is_number = "range" in next(iter(found.features.values()))
    if is_number:
        auroc, reveals_site = leaks.best_auroc(numbers), leaks.reveals_site(numbers)
    else:
        among = answers if answers["value"].n_unique() > 1 else stays.join(answers["stay", "value"], "stay", "left")
        commonest = levels["value"].value_counts().sort("count", "value")["value"].tail(_FEW_LEVELS)
        reveals_site = any(leaks.reveals_site(among.with_columns(pl.col("value").eq_missing(c))) for c in commonest)
        auroc = leaks.best_auroc_by_code(stays, levels)
    # A time until death may be one number for all survivors, so all the other values count as one too.
    splits = [filled, answers, answers.with_columns(pl.col("value") == pl.col("value").mode().min())]
    determines = not sample.is_quantity and any(leaks.determines_outcome(split, stays) for split in splits)
    return found.left_out_if(REVEALS_SITE * reveals_site).screened(max(auroc, leaks.best_auroc(filled)), determines)
