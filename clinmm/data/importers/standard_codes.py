"""Linking a source's own codes to standard codes and units."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import polars as pl

from clinmm.data.importers.job import Job
from clinmm.data.store import CODES

VENTILATION = "SNOMED/40617009"
GLASGOW_TOTAL = "LOINC/9269-2"
ICD = "^(ICD9|ICD10|CIM10|KCD7)"
"""Diagnoses and procedures alike. They are coded at discharge, and many tell how the stay went."""
_NATIONAL = re.compile(r"(?:ICD10(?!CM|PCS)[A-Z]*|CIM10|KCD7)/(...)")


class CodeInfo(NamedTuple):
    """The standard code and the unit of one of a source's codes, where they are known."""

    standard: str | None = None
    unit: str | None = None
    """What the source's documentation gives, for rows that name no unit."""


def loinc(number: str, unit: str) -> CodeInfo:
    return CodeInfo(f"LOINC/{number}", unit)


def icd_category(code: str) -> CodeInfo:
    """The three-character ICD-10-CM category of a code from a national edition of ICD-10, which shares them."""
    found = _NATIONAL.match(code)
    return CodeInfo(f"ICD10CM/{found[1]}" if found else None)


def with_code_info(events: pl.DataFrame, job: Job, info_of: Callable[[str], CodeInfo]) -> pl.DataFrame:
    """Record each code's description and standard code in the job, and return the events with units filled in."""
    names = pl.col("description") if "description" in events else pl.lit(None, pl.String)
    codes = events.select("code", description=names).drop_nulls("code").unique()
    codes = codes.sort("description", nulls_last=True).unique("code", keep="first")
    infos = [info_of(code) for code in codes["code"]]
    parents = pl.Series([[standard] if standard else None for standard, _ in infos], dtype=CODES["parent_codes"])
    job.describe(codes.with_columns(parent_codes=parents))
    if units := {code: unit for code, (_, unit) in zip(codes["code"], infos, strict=True) if unit}:
        usual = pl.col("code").replace_strict(units, default=None, return_dtype=pl.String)
        return events.with_columns(unit=pl.coalesce("unit", usual) if "unit" in events else usual)
    return events


def with_glasgow_totals(events: pl.DataFrame, job: Job, parts: Sequence[str]) -> pl.DataFrame:
    """Add the Glasgow coma score wherever its three `parts` were recorded together."""
    scores = events.filter(pl.col("code").is_in(parts)).drop_nulls("numeric_value")
    if scores.is_empty():
        return events
    scores = scores.group_by("subject_id", "time", "code").agg(pl.col("numeric_value").mean())
    totals = scores.group_by("subject_id", "time").agg(pl.col("numeric_value").sum(), parts=pl.len()).filter(parts=3)
    job.describe(pl.DataFrame({"code": [GLASGOW_TOTAL], "description": ["Glasgow coma score total"]}))
    totals = totals.drop("parts").with_columns(code=pl.lit(GLASGOW_TOTAL), unit=pl.lit("{score}"))
    return pl.concat([events, totals], how="diagonal")
