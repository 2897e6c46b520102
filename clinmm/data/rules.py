"""Applying a study's `[cohort]`. Each rule looks at one patient's records up to the prediction time."""

from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clinmm.data.codes import matches
from clinmm.data.cohort import period_bounds
from clinmm.data.windows import TIME, Windows, is_recent
from clinmm.models.readings import feature_values
from clinmm.statistics.estimates import Floats
from clinmm.study.cohort import NOT_FIRST, Rule
from clinmm.study.meds_names import BIRTH
from clinmm.study.schema import Study
from clinmm.study.table import duration


def with_rules(stays: pl.DataFrame, events: pl.DataFrame, study: Study) -> pl.DataFrame:
    """Return the stays with the first rule that each fails as the reason why it is `excluded`, if it had none."""
    criteria, excluded = study.cohort, pl.col("excluded")
    if criteria.stays == "first":
        is_later = pl.col("index_time") > pl.col("index_time").min().over("subject_id")
        stays = stays.with_columns(excluded=pl.when(is_later).then(pl.lit(NOT_FIRST)).otherwise(excluded))
    if not (reasons := criteria.reasons(study.features)):
        return stays
    rows = stays["excluded"].is_null().arg_true()
    open_stays = stays[rows]
    values = _rule_values(open_stays, events, study)

    def meets(rule: Rule) -> NDArray[np.bool_]:
        return _has_code(open_stays, events, rule) if rule.codes else _is_within(values[str(rule.feature)], rule, study)

    failed = [~_is_observed(open_stays, events, criteria.washout)] if criteria.washout else []
    failed += [*(~meets(rule) for rule in criteria.include), *map(meets, criteria.exclude)]
    first = np.argmax([*failed, np.ones(len(rows), bool)], 0)
    why = pl.Series([*reasons, None], dtype=pl.String).gather(first)
    return stays.with_columns(excluded=stays["excluded"].clone().scatter(rows, why)) if len(rows) else stays


def _rule_values(stays: pl.DataFrame, events: pl.DataFrame, study: Study) -> dict[str, Floats]:
    """A reference level needs its column's other levels, so every static flag is read beside the rules' features."""
    if not (named := {rule.feature for rule in study.cohort.rules if rule.feature}):
        return {}
    from clinmm.data.tensors import build_inputs  # It imports torch, which `plan` otherwise does without.

    features = {
        name: one
        for name, one in study.features.items()
        if name in named or (one.modality == "static" and not one.range)
    }
    nothing_else: dict[str, object] = {"notes": None, "images": None, "knowledge": None, "comparators": {}}
    part = study.model_copy(update={"features": features, **nothing_else})
    return feature_values(features, build_inputs(events, stays, part, Path())[0])


def _is_within(values: Floats, rule: Rule, study: Study) -> NDArray[np.bool_]:
    """Values are stored as float32, so one at the very end is compared as one. A missing value meets no rule."""
    if not study.features[str(rule.feature)].range:
        return values > 0
    with np.errstate(over="ignore"):
        low = np.float32(-np.inf if rule.min is None else rule.min)
        high = np.float32(np.inf if rule.max is None else rule.max)
    return (low <= values) & (values <= high)


def _has_code(stays: pl.DataFrame, events: pl.DataFrame, rule: Rule) -> NDArray[np.bool_]:
    """An event with the value 0 says no, as it does for a flag. One with no time is within no `within`."""
    coded = events.filter(matches(rule.codes or ()), pl.col("numeric_value").ne_missing(0))
    seen = Windows(stays, 1).of(coded.select("subject_id", TIME, value="code"), with_history=True)
    return np.isin(np.arange(len(stays)), seen.filter(is_recent(rule.within))["stay"].to_numpy())


def _is_observed(stays: pl.DataFrame, events: pl.DataFrame, washout: str) -> NDArray[np.bool_]:
    """Observation begins with the period that holds the stay. Where none has begun, it does with the first event."""
    timed, time = events.drop_nulls("time"), pl.col("time")
    at_birth = time == time.filter(matches([BIRTH])).min().over("subject_id")
    firsts = timed.filter(~at_birth.fill_null(False), ~matches([BIRTH]))
    firsts = firsts.group_by("subject_id").agg(first=time.min())
    found = (
        stays.select("subject_id", "index_time")
        .with_row_index()
        .sort("index_time")
        .join_asof(period_bounds(timed), left_on="index_time", right_on="time", by="subject_id", check_sortedness=False)
        .join(firsts, "subject_id", "left")
        .sort("index")
    )
    has_lapsed = pl.col("ends") & (time < pl.col("index_time"))
    start = pl.when(time.is_null()).then("first").when(~has_lapsed).then("start")
    is_long_enough = pl.col("index_time") - start.fill_null(pl.col("index_time")) >= duration(washout)
    return found.select(is_long_enough).to_series().to_numpy()
