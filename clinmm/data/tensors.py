"""From events to model inputs. A stay's row depends on its own patient's past and on the study alone."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from clinmm.data.codes import Patterns
from clinmm.data.concepts import link_concepts
from clinmm.data.embedded import embedded, recorded
from clinmm.data.table_rows import with_rows
from clinmm.data.windows import TIME, Windows, is_recent
from clinmm.models.inputs import MOST_MEASUREMENTS, SLOTS, SUMMARIES, Inputs, Layout
from clinmm.study.encoders import reads_measurements
from clinmm.study.features import BOUND, CODED, HOURS_IN, MEASURED, Feature, names
from clinmm.study.schema import Study
from clinmm.study.spellings import NO, UNKNOWN, plain

_MICROSECONDS_IN_HOUR = 3600e6
_MOST_WINDOWS = 4096
"""Windows that overlap are built so many at a time, since each holds its own copy of its events."""
_SWITCHES = ("log", "long_tail", "history", "any_value", "reference")


def visible(events: pl.DataFrame, study: Study) -> pl.DataFrame:
    """Return the events without those whose codes the task hides from the model."""
    if not (groups := study.task.hidden_codes.values()):
        return events
    hidden = Patterns((code, code) for codes in groups for code in codes)
    return events.filter(~pl.col("code").is_in([code for code in events["code"].unique() if hidden.find(code)]))


def build_inputs(events: pl.DataFrame, stays: pl.DataFrame, study: Study, folder: Path) -> tuple[Inputs, Counter[str]]:
    """The inputs of each stay, and how many values of each feature were impossible or unreadable and so left out.

    The paths of images are relative to `folder`.
    """
    if study.task.every and len(stays) > _MOST_WINDOWS:
        slices = stays.iter_slices(_MOST_WINDOWS)
        parts = [build_inputs(events.join(own, "subject_id", "semi"), own, study, folder) for own in slices]
        return Inputs.join([inputs for inputs, _ in parts]), sum((left_out for _, left_out in parts), Counter[str]())
    layout, windows, size = Layout.of(study), Windows(stays, study.model.steps), len(stays)
    events = visible(events, study)
    described = _with_features(events, study.features)
    has_history = pl.col("modality").is_in(["codes", "static"])
    rows = pl.concat(windows.of(described.filter(has_history == flag), with_history=flag) for flag in (False, True))
    if lookback := study.cohort.lookback:
        rows = rows.filter(~pl.col("modality").is_in(CODED) | is_recent(lookback))
    rows, impossible = _normalised(_current(rows), "end" if study.task.window_trails else "start", study.unbounded)

    measured = rows.filter(pl.col("modality").is_in(MEASURED))
    values, seen, summaries = _series(measured, size, layout)
    measurements = _one_by_one(measured if reads_measurements(study.model.name) else measured.clear(), size)
    coded = rows.filter(pl.col("modality").is_in(CODED), value=1)
    codes = np.zeros((size, layout.steps, layout.coded), np.float32)
    codes[coded["stay"], coded["step"], coded["column"]] = 1
    static, known = _static(rows.filter(modality="static"), size, layout)
    texts, paths = recorded(events, windows, study, "notes"), recorded(events, windows, study, "images")
    notes, unread_notes = embedded(texts, windows, study, "notes", folder)
    images, unread_images = embedded(paths, windows, study, "images", folder)
    concepts = link_concepts(events, windows, rows, texts, study)
    patient = stays["subject_id"].to_numpy(writable=True)
    visits, earlier = (
        stays[name].to_numpy(writable=True) if name in stays else np.zeros((size, 0), np.int16)
        for name in ("visits", "earlier")
    )
    history = visits.reshape(size, layout.steps, layout.visit_size), earlier
    arrays = (patient, values, seen, summaries, codes, static, known, notes, images, *concepts, *history, *measurements)
    numbers = rows.filter(pl.col("modality") == "static", pl.col("low").is_not_null())
    last = _last_readings(measured, size, layout.measured), _last_readings(numbers, size, layout.static)
    return Inputs(*map(torch.from_numpy, (*arrays, np.hstack(last)))), impossible + unread_notes + unread_images


def _with_features(events: pl.DataFrame, features: Mapping[str, Feature]) -> pl.DataFrame:
    """Keep the events that the dictionary names, each beside its feature's row of the dictionary."""
    table = []
    local = events["code"].drop_nulls().unique()
    for group in (MEASURED, CODED, ("static",)):
        listed = names(features, *group)
        patterns = Patterns((code, column) for column, name in enumerate(listed) for code in features[name].codes)
        for code in local:
            for column in set(patterns.find(code)):
                feature = features[listed[column]]
                low, high = feature.range or (None, None)
                hours = HOURS_IN[feature.unit] if feature.elapsed and feature.unit else None
                numbers = (low, high, feature.centre, feature.scale, hours, _answer(code, feature))
                switches = (getattr(feature, key) for key in _SWITCHES)
                table.append((code, listed[column], feature.modality, column, *numbers, *switches))
    schema: dict[str, Any] = {
        "code": pl.String,
        "name": pl.Enum(list(features)),
        "modality": pl.Enum([*MEASURED, *CODED, "static"]),
        "column": pl.Int32,
        **dict.fromkeys(("low", "high", "centre", "scale", "hours", "answer"), pl.Float64),
        **dict.fromkeys(_SWITCHES, pl.Boolean),
    }
    events = with_rows(events).select("subject_id", "code", TIME, "is_cell", "expires", value="numeric_value")
    return events.join(pl.DataFrame(table, schema, orient="row"), on="code").drop("code")


def _answer(code: str, feature: Feature) -> float | None:
    """What the cell `COLUMN//WORD` says to a flag that names the whole column: 0 for no, and None for unknown."""
    column, _, level = code.partition("//")
    if column not in feature.codes or code in feature.codes:
        return 1
    return 0 if (word := plain(level)) in NO else None if word in UNKNOWN else 1


def _current(rows: pl.DataFrame) -> pl.DataFrame:
    """Drop the cells that a later row had replaced by the prediction. A series keeps those in its window."""
    in_series = (pl.col("modality") != "static") & (pl.col("time") >= pl.col("start"))
    lasts = pl.col("history") | pl.col("hours").is_not_null()
    return rows.filter((pl.col("expires") > pl.col("until")) | in_series | lasts)


def _normalised(rows: pl.DataFrame, until: str, unbounded: set[str]) -> tuple[pl.DataFrame, Counter[str]]:
    """Return the rows with each value as `Feature.scaled` gives it, and the count of impossible ones by feature.

    Time elapses `until` the window's start, if that is an index event, and otherwise its end.
    """
    elapsed = (pl.col(until) - pl.col("time")) / _MICROSECONDS_IN_HOUR / pl.col("hours")
    elapsed = pl.when("log").then(elapsed.clip(pl.col("low"))).otherwise(elapsed)  # "Just now" has no logarithm.
    rows = rows.with_columns(value=pl.coalesce(elapsed, pl.col("value").cast(pl.Float64)))
    value, centre, is_flag = pl.col("value"), pl.col("centre"), pl.col("low").is_null()
    # Values are stored as float32, so a value at the very end of its range is compared as one.
    possible = value.cast(pl.Float32).is_between(pl.col("low").cast(pl.Float32), pl.col("high").cast(pl.Float32))
    impossible = Counter(dict(rows.filter(~possible)["name"].value_counts().iter_rows()))
    distance = pl.when("log").then((value / centre).log()).otherwise(value - centre) / pl.col("scale")
    distance = pl.when("long_tail").then(distance.arcsinh()).otherwise(distance)
    flag = (
        pl.when("reference")
        .then(0.0)
        .when("any_value")
        .then(1.0)
        .when(value == 0)
        .then(0.0)
        .when("is_cell")
        .then("answer")
        .otherwise(1.0)
    )
    distance = pl.when(pl.col("name").is_in(list(unbounded))).then(distance).otherwise(distance.clip(-BOUND, BOUND))
    normal = pl.when(is_flag).then(flag).when(possible).then(distance)
    return rows.with_columns(value=normal, reading=value.cast(pl.Float32)).drop_nulls("value"), impossible


class _Runs:
    """The readings of each (stay, feature) in order of time, with readings at one moment averaged."""

    def __init__(self, rows: pl.DataFrame, width: int) -> None:
        cell = (rows["stay"] * width + rows["column"]).to_numpy()
        order = np.argsort(cell, kind="stable")  # Rows come in order of time and value.
        moments = _starts(cell[order], rows["time"].to_numpy()[order])
        self.rows, self.value = order[moments], _means(rows["value"].to_numpy()[order], moments)
        self.cell, self.step = cell[self.rows], rows["step"].to_numpy()[self.rows]
        self.first = _starts(self.cell)
        self.last = np.append(self.first, len(self.cell))[1:] - 1


def _starts(*keys: NDArray[Any]) -> NDArray[np.intp]:
    """Where each run of equal keys begins."""
    begins = np.arange(len(keys[0])) == 0
    for key in keys:
        begins[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(begins)


def _means(values: NDArray[np.float64], starts: NDArray[np.intp]) -> NDArray[np.float64]:
    return np.add.reduceat(values, starts) / np.diff(starts, append=len(values))


def _series(
    rows: pl.DataFrame, size: int, layout: Layout
) -> tuple[NDArray[np.float32], NDArray[np.bool_], NDArray[np.float32]]:
    runs = _Runs(rows, layout.measured)
    values = np.zeros((size, layout.steps, layout.measured), np.float32)
    seen = np.zeros(values.shape, bool)
    starts = _starts(runs.cell, runs.step)
    stay, column = np.divmod(runs.cell[starts], layout.measured)
    values[stay, runs.step[starts], column] = _means(runs.value, starts)
    seen[stay, runs.step[starts], column] = True
    for step in range(1, layout.steps):
        values[:, step] = np.where(seen[:, step], values[:, step], values[:, step - 1])

    before, length = (pl.col("end") - pl.col("time")).cast(pl.Float64), (pl.col("end") - pl.col("start")).clip(1)
    slot, share = rows.select(
        (before * SLOTS / length).floor().clip(0, SLOTS - 1), (1 - before / length).alias("share")
    )
    slots = np.diff(np.searchsorted(_starts(runs.cell, slot.to_numpy()[runs.rows]), np.append(0, runs.last + 1)))
    computed = {
        "mean": _means(runs.value, runs.first),
        "first": runs.value[runs.first],
        "last": runs.value[runs.last],
        "lowest": np.minimum.reduceat(runs.value, runs.first),
        "highest": np.maximum.reduceat(runs.value, runs.first),
        "often": np.log1p(slots),
        "latest": share.to_numpy()[runs.rows[runs.last]].clip(0, 1),
        "measured": np.ones(len(runs.first)),
    }
    summaries = np.zeros((size * layout.measured, len(SUMMARIES)), np.float32)
    summaries[runs.cell[runs.first]] = np.stack([computed[name] for name in SUMMARIES], axis=1)
    return values, seen, summaries.reshape(size, layout.measured, len(SUMMARIES))


def _last_readings(rows: pl.DataFrame, size: int, width: int) -> NDArray[np.float32]:
    runs = _Runs(rows.select("stay", "column", "time", "step", value=pl.col("reading").cast(pl.Float64)), width)
    readings = np.zeros(size * width, np.float32)
    readings[runs.cell[runs.last]] = runs.value[runs.last]
    return readings.reshape(size, width)


def _one_by_one(rows: pl.DataFrame, size: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """`Inputs.measurement_counts` and `Inputs.measurements`. Readings of a feature at one moment are averaged."""
    position = (pl.col("time") - pl.col("start")) / (pl.col("end") - pl.col("start")).clip(1)
    rows = rows.select("stay", "time", "column", "value", position=position.clip(0, 1))
    rows = rows.sort("stay", "time", "column", "value")
    moments = _starts(*(rows[name].to_numpy() for name in ("stay", "time", "column")))
    rows = rows[moments].with_columns(value=_means(rows["value"].to_numpy(), moments))
    rows = _thinned(rows, MOST_MEASUREMENTS)
    table = rows.select(pl.col("position", "column", "value").cast(pl.Float32)).to_numpy(order="c", writable=True)
    return np.bincount(rows["stay"].to_numpy(), minlength=size), table


def _thinned(rows: pl.DataFrame, most: int) -> pl.DataFrame:
    """In a stay over the limit each feature gets an equal share, and keeps every k-th reading back from its last."""
    if np.bincount(rows["stay"].to_numpy(), minlength=1).max() <= most:
        return rows
    share = most // pl.col("column").n_unique().over("stay")
    stride = (pl.len().over("stay", "column") - 1) // share + 1
    later = pl.int_range(pl.len()).reverse().over("stay", "column")
    return rows.filter((pl.len().over("stay") <= most) | (later % stride == 0))


def with_measurements_up_to(inputs: Inputs, most: int) -> Inputs:
    """Return the inputs with each stay's single measurements thinned to this many. Its summaries stay as they are."""
    if not (inputs.measurement_counts > most).any():
        return inputs
    stay = torch.repeat_interleave(inputs.measurement_counts)
    rows = pl.DataFrame({"stay": stay.numpy(), "column": inputs.measurements[:, 1].numpy()}).with_row_index()
    kept = torch.tensor(_thinned(rows, most)["index"].to_numpy(), dtype=torch.int64)
    counts = torch.bincount(stay[kept], minlength=len(inputs))
    return replace(inputs, measurement_counts=counts, measurements=inputs.measurements[kept])


def _static(rows: pl.DataFrame, size: int, layout: Layout) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    runs = _Runs(rows, layout.static)
    static, known = np.zeros(size * layout.static, np.float32), np.zeros(size * layout.static, bool)
    latest, mean = rows.select("low", "scale")[runs.rows[runs.last]], pl.lit(pl.Series(runs.value[runs.last]))
    flag = (mean > 0) / pl.col("scale").fill_null(1)  # Any one of a flag's codes turns it on.
    value = pl.when(pl.col("low").is_null()).then(flag).otherwise(mean)
    static[runs.cell[runs.last]] = latest.select(value).to_series().to_numpy()
    known[runs.cell[runs.last]] = True
    return static.reshape(size, layout.static), known.reshape(size, layout.static)
