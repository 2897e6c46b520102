"""Choosing features, with their ranges, from a sample of patients."""

import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import meds
import numpy as np
import polars as pl
from numpy.typing import NDArray

from clinmm.data.codes import matches
from clinmm.drafting import leaks
from clinmm.drafting.sample import Sample
from clinmm.study.features import built_in_dictionary
from clinmm.study.table import duration
from clinmm.study.task import Task

MOST_NUMBERS, MOST_FLAGS = 100, 150
_LEAST_PATIENTS, _LEAST_SHARE = 5, 0.01
_TOO_GOOD, _VERY_GOOD = 0.99, 0.9
NOT_FEATURES = ["VISIT", "ICU_ADMISSION", "ICU_DISCHARGE", "HOSPITAL_DISCHARGE", meds.death_code]
_EMBEDDED = {"notes": "NOTE", "images": "IMAGE"}


@dataclass(frozen=True)
class Candidate:
    name: str
    keys: dict[str, Any]
    """Those of a `Feature`."""
    family: str
    """The column or code that it is from."""
    description: str = ""
    left_out: str = ""
    doubt: str = ""


def choose_features(sample: Sample, task: Task) -> list[Candidate]:
    """The built-in dictionary's features that the sites have, and then the commonest of their other codes."""
    unwanted = matches([*NOT_FEATURES, *_EMBEDDED.values(), *filter(None, (task.index, task.outcome, task.discharge))])
    is_spellable = ~pl.col("code").str.ends_with("*") & (pl.col("code").str.len_chars() <= 200)
    facts = sample.facts.filter(~unwanted, is_spellable).join(sample.stays, on="stay")
    window = duration(task.observe).total_seconds() / 3600
    facts = facts.with_columns(in_window=(pl.col("last") <= window).fill_null(False))
    known, facts = _from_dictionary(sample, facts)
    numbers = facts.drop_nulls("value")
    numbers = numbers if task.labels else numbers.filter(pl.col("in_window") | pl.col("last").is_null())
    flags = facts.join(facts.drop_nulls("value"), on="code", how="anti")
    found = [
        *(_number(rows, sample, window > 0) for rows in _commonest(numbers, sample, MOST_NUMBERS)),
        *_flags(flags.clear() if task.phenotypes else flags, sample, window > 0),  # Any code may restate a diagnosis.
    ]
    descriptions = dict(sample.codes.drop_nulls("description").select("code", "description").iter_rows())
    names = {candidate.name for candidate in known}
    for candidate in filter(None, found):
        code = candidate.keys["codes"][0]
        if task.labels and not candidate.left_out and leaks.is_named_like_an_outcome(candidate.family, task.labels):
            candidate = replace(candidate, left_out="by its name, it is known only after the outcome")
        described = descriptions.get(code, "")
        name = _fresh_name("age" if code == meds.birth_code else code if task.labels else described or code, names)
        known.append(replace(candidate, name=name, description="" if described.lower() == code else described))
    for modality, code in _EMBEDDED.items():
        if len(sample.facts.filter(matches([code]))):
            keys, why = {"modality": modality, "codes": [code]}, "they need a pretrained encoder at every site"
            known.append(Candidate(_fresh_name(modality, names), keys, modality, left_out=why))
    return known


def _from_dictionary(sample: Sample, facts: pl.DataFrame) -> tuple[list[Candidate], pl.DataFrame]:
    """The features that enough patients have, and the facts that none of the dictionary's takes."""
    local = facts.select(local="code").unique()
    parents = sample.codes.select(local="code", code="parent_codes").explode("code").drop_nulls()
    spellings = pl.concat([local.with_columns(code="local"), parents])
    found, taken = [], set[str]()
    for name, keys in built_in_dictionary("icu").items():
        codes = set(spellings.filter(matches(keys["codes"]))["local"])
        taken |= codes
        if facts.filter(pl.col("code").is_in(codes))["stay"].n_unique() >= _least(sample):
            found.append(Candidate(name, keys, name))
    return found, facts.filter(~pl.col("code").is_in(taken))


def _least(sample: Sample) -> int:
    return max(min(_LEAST_PATIENTS, len(sample.stays) // 4), math.ceil(_LEAST_SHARE * len(sample.stays)))


def _commonest(facts: pl.DataFrame, sample: Sample, most: int) -> Iterator[pl.DataFrame]:
    """The facts of each common code. One that only one site has could not help at another."""
    counts = facts.group_by("code").agg(patients=pl.col("stay").n_unique(), sites=pl.col("site").n_unique())
    least_sites = min(2, sample.stays["site"].n_unique())
    counts = counts.filter(pl.col("patients") >= _least(sample), pl.col("sites") >= least_sites)
    chosen = counts.sort("patients", "code", descending=[True, False]).head(most)["code"]
    return iter(facts.filter(pl.col("code").is_in(chosen.implode())).sort("code", "stay").partition_by("code"))


def _number(rows: pl.DataFrame, sample: Sample, has_window: bool) -> Candidate | None:
    code, units = rows["code"][0], rows["unit"].drop_nulls().value_counts().sort("count", "unit")["unit"]
    if len(units) > 1:
        rows = rows.filter(unit=units[-1])
    if rows["value"].n_unique() == 1:
        return None
    is_series = has_window and rows["has_changed"].any() and rows["in_window"].sum() > len(rows) / 2
    keys: dict[str, Any] = {"modality": "labs" if is_series else "static", "codes": [code]}
    if code == meds.birth_code:
        keys |= {"modality": "static", "unit": "a", "elapsed": True}
    elif len(units):
        keys["unit"] = units[-1]
    candidate = Candidate("", keys | scaling(rows["value"].to_numpy()), code)
    if len(units) > 1:
        return replace(candidate, left_out=f"it comes in several units ({', '.join(units[-4:])})")
    if leaks.names_the_site(rows):
        return replace(candidate, left_out="it tells which site a patient is at")
    measured = sample.stays.with_columns(value=pl.col("stay").is_in(rows["stay"].implode()))
    return _judged(candidate, max(leaks.separation(rows), leaks.separation(measured)))


def _flags(facts: pl.DataFrame, sample: Sample, has_window: bool) -> Iterator[Candidate]:
    """The categories of one column stand or fall together."""
    families: dict[str, list[pl.DataFrame]] = {}
    for rows in _commonest(facts, sample, min(MOST_FLAGS, max(30, len(sample.stays) // 20))):
        if rows["stay"].n_unique() <= len(sample.stays) - _least(sample):
            families.setdefault(rows["code"][0].rpartition("//")[0] or rows["code"][0], []).append(rows)
    for family, levels in families.items():
        auroc = leaks.separation_by_code(sample.stays, pl.concat(levels))
        for rows in levels:
            modality = "codes" if has_window and rows["last"].count() else "static"
            candidate = Candidate("", {"modality": modality, "codes": [rows["code"][0]]}, family)
            if leaks.names_the_site(sample.stays.with_columns(value=pl.col("stay").is_in(rows["stay"].implode()))):
                yield replace(candidate, left_out="it tells which site a patient is at")
            else:
                yield _judged(candidate, auroc)


def _judged(candidate: Candidate, auroc: float) -> Candidate:
    if auroc >= _TOO_GOOD:
        return replace(candidate, left_out=f"alone it gives the outcome away (AUROC {auroc:.2f})")
    if auroc >= _VERY_GOOD:
        return replace(candidate, doubt=f"alone it has an AUROC of {auroc:.2f}, so it may be known only afterwards")
    return candidate


def scaling(values: NDArray[np.float64]) -> dict[str, Any]:
    """Round figures. The range is well beyond the sample's, to keep real extremes and to name no patient's."""
    low, middle, high = np.quantile(values, [0.025, 0.5, 0.975])
    least, most = float(values.min()), float(values.max())
    if least > 0 and high - middle > 4 * (middle - low) > 0:
        span = [10.0 ** math.floor(math.log10(least) - 0.5), 10.0 ** math.ceil(math.log10(most) + 0.5)]
        scale = _rounded(float(np.log(values.clip(low, high)).std()), 2)
        return {"range": span, "centre": _rounded(middle, 2), "scale": scale, "log": True}
    spread = (most - least) / 2 if len(np.unique(values)) == 2 or low == high else float(values.clip(low, high).std())
    margin = 5 * (most - least)
    digit = 10.0 ** math.floor(math.log10(margin))
    span = [math.floor((least - margin) / digit) * digit, math.ceil((most + margin) / digit) * digit]
    span[0] = max(span[0], 0) if least >= 0 else span[0]
    centre = round(float(values.clip(low, high).mean()), 1 - math.floor(math.log10(spread)))
    return {"range": [_rounded(end, 12) for end in span], "centre": centre, "scale": _rounded(spread, 2)}


def _rounded(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")


def _fresh_name(text: str, taken: set[str]) -> str:
    text = text.replace("<", " under ").replace(">", " over ")
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    name = stem = "_".join(re.findall("[a-z0-9]+", plain))[:50].rstrip("_") or "feature"
    count = 1
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    taken.add(name)
    return name
