"""Inferring the task of a drafted study from the sites' data."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import meds
import numpy as np
import polars as pl

from clinmm.data.codes import matches
from clinmm.data.cohort import PERIOD_END
from clinmm.data.labels import label_names, read_labels
from clinmm.data.site import MOST_LOST
from clinmm.data.store import LABELS_FOLDER, UNLABELLED, SiteFolder
from clinmm.drafting.classes import ordered_classes
from clinmm.drafting.sample import Sample
from clinmm.drafting.scaling import round_outwards, scaling
from clinmm.runtime.errors import ClinmmError
from clinmm.study.table import duration
from clinmm.study.task import MOST_CLASSES, TaskConfig
from clinmm.tasks.regression.labels import NUMBER

_ADMISSIONS = {"ICU_ADMISSION": "ICU_DISCHARGE", "HOSPITAL_ADMISSION": "HOSPITAL_DISCHARGE"}
_MOST_GRADES = 10
"""Labels with more distinct numbers than this are a quantity, and not classes."""
_LONGEST_CHART = 14 * 24
"""In hours. A table's rows from longer ago are likely to be those of another stay."""
_HORIZONS = ("3652d", "1826d", "1095d", "730d", "365d", "180d", "90d", "60d", "30d", "28d", "14d", "7d", "1d", "1h")


def choose_task(sites: Sequence[SiteFolder], labels: str | None, order: Sequence[str]) -> dict[str, Any]:
    """The task for the labels that all sites have or, with none, for death in hospital after a day of care.

    A table with no label gets a task with no outcome.
    """
    names = [set(label_names(site)) for site in sites]
    if labels:
        return _labelled_task(sites, labels, order)
    if any(names):
        if len(shared := set.intersection(*names)) != 1:
            raise ClinmmError(
                f"{sites[0].path.parent}: the sites should share one set of labels, but have "
                f"{', '.join(sorted(set.union(*names)))}. Name one that every site has with --labels."
            )
        return _labelled_task(sites, shared.pop(), order)
    kinds = [_kinds_of_event(site) for site in sites]
    everywhere = set.intersection(*kinds)
    index = next((code for code in _ADMISSIONS if code in everywhere), None)
    if index is None and all((site.path / LABELS_FOLDER / UNLABELLED).is_dir() for site in sites):
        return {"kind": "none", "labels": "rows", "observe": "0m"}
    if index is None:
        raise ClinmmError(
            f"{sites[0].path}: there are no labels, and not every site has {' or '.join(_ADMISSIONS)} events, so what "
            "to predict is unknown. Import the table with --label, or start from `clinmm new` without --from."
        )
    outcome = meds.death_code
    if not any(outcome in own for own in kinds) and "SEPSIS_LABEL" in everywhere:
        outcome = "SEPSIS_LABEL"
    task = {"index": index, "observe": "24h", "outcome": outcome}
    discharge = next((code for code in ("HOSPITAL_DISCHARGE", _ADMISSIONS[index]) if code in everywhere), None)
    return task | ({"horizon": "discharge", "discharge": discharge} if discharge else {"horizon": "30d"})


def _labelled_task(sites: Sequence[SiteFolder], name: str, order: Sequence[str]) -> dict[str, Any]:
    by_site = [read_labels(site, name) for site in sites]
    labels = pl.concat(by_site)
    task: dict[str, Any] = {"labels": name, "observe": "0m"}
    if labels["boolean_value"].count():
        return task
    if len(labels.drop_nulls(["integer_value", "float_value"])):
        competing = labels["categorical_value"].drop_nulls().unique().sort().to_list()
        horizon = _horizon([own["float_value"].drop_nulls() for own in by_site], name)
        return {"kind": "survival", **task, "horizon": horizon} | ({"competing": competing} if competing else {})
    numbers = labels.select(NUMBER).to_series().drop_nulls()
    if not order and (labels["float_value"].count() or numbers.n_unique() > _MOST_GRADES):
        return {"kind": "regression", **task, "quantity": _quantity(numbers.filter(numbers.is_finite()), name)}
    value = pl.coalesce(pl.col("categorical_value").str.strip_chars(), pl.col("integer_value").cast(pl.String))
    counts = labels.select(value=value).drop_nulls().group_by(key=pl.col("value").str.to_lowercase())
    classes = counts.agg(pl.col("value").min(), pl.len()).sort("len", "key", descending=[True, False])
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise ClinmmError(
            f"{sites[0].path.parent}: the labels {name} are neither yes or no, nor from 2 to {MOST_CLASSES} classes. "
            "Import the table with --positive, or give label files that have boolean_value or categorical_value."
        )
    return {"kind": "multiclass", **task, "classes": ordered_classes(classes["value"].to_list(), order, name)}


def _horizon(days: Sequence[pl.Series], name: str) -> str:
    """The longest usual horizon that a tenth of all patients were followed to, and a twentieth at most sites."""
    at_sites = np.quantile([own.quantile(0.95) or 0 for own in days], 0.2, method="lower")
    longest = min(pl.concat(days).quantile(0.9) or 0, at_sites)
    if not (horizon := next((each for each in _HORIZONS if duration(each) / timedelta(days=1) <= longest), None)):
        raise ClinmmError(f"The labels {name} have hardly any follow-up. Check --follow-up and --follow-up-unit.")
    return horizon


def _quantity(numbers: pl.Series, name: str) -> dict[str, Any]:
    """The scaling of a numeric label. Its range is tight, since the noise on a released error grows with it."""
    if numbers.n_unique() < 2:
        raise ClinmmError(f"The labels {name} have one value at most, so there is nothing to predict. Import others.")
    found = scaling(numbers.to_numpy())
    low, high = np.quantile(numbers.to_numpy(), [0.002, 0.998])
    low, high = min(low, found["centre"]), max(high, found["centre"])
    if found.get("log"):
        return found | {"range": [round_outwards(0.9 * low, -1, 0.9 * low), round_outwards(1.1 * high, 1, high / 10)]}
    margin = found["scale"] / 10
    ends = round_outwards(low - margin, -1, found["scale"]), round_outwards(high + margin, 1, found["scale"])
    return found | {"range": [max(ends[0], 0.0) if low >= 0 and found["centre"] > 0 else ends[0], ends[1]]}


def with_window(task: dict[str, Any], sample: Sample) -> dict[str, Any]:
    """The task with, if it has labels, an observation window that holds nine tenths of patients' measurements.

    A table's rows are a series only if they are less than a day apart. Otherwise each describes a visit of its own.
    """
    gaps = sample.stays["previous_row"].drop_nulls()
    measured = sample.facts.drop_nulls("value").filter(pl.col("first") > 0, pl.col("code") != meds.birth_code)
    measured = measured if (gaps < 24).sum() > len(gaps) / 2 else measured.filter(~pl.col("is_cell"))
    if "labels" not in task or measured["stay"].n_unique() < 0.02 * len(sample.stays):
        return task
    hours = measured.group_by("stay").agg(pl.col("first").max())["first"].quantile(0.9) or 0
    hours = min(hours, _LONGEST_CHART) if measured["is_cell"].any() else hours
    return task | {"observe": f"{math.ceil(hours)}h" if hours <= 96 else f"{min(math.ceil(hours / 24), 3650)}d"}


def check_follow_up(task: TaskConfig, sites: Sequence[SiteFolder], built_in: str | None) -> None:
    """Raise if the task has a fixed horizon, and neither it nor the sites say when follow-up ends."""
    if not task.needs_follow_up or task.data_until or task.followed_until:
        return
    if lacking := [site.name for site in sites if not _has_periods(site)]:
        missing = "" if built_in else "no discharges, and "
        raise ClinmmError(
            f"{lacking[0]} has {missing}nothing that says how long patients were followed, so nobody is known to be "
            f"without the outcome after {task.horizon}. Add --data-until YYYY-MM-DD if all were followed until that "
            "day, or --followed-until CODE if each was followed until their last event of that code."
        )


def _has_periods(site: SiteFolder) -> bool:
    """Whether nearly every patient who lives has the end of an observation period."""
    patients = ended = 0
    for events in site.shards():
        dead = events.filter(matches([meds.death_code]))
        patients += events["subject_id"].n_unique() - dead["subject_id"].n_unique()
        ended += events.filter(code=PERIOD_END).join(dead, on="subject_id", how="anti")["subject_id"].n_unique()
    return patients - ended <= MOST_LOST * patients


def _kinds_of_event(site: SiteFolder) -> set[str]:
    return {code.partition("//")[0] for shard in site.shards() for code in shard["code"].unique()}
