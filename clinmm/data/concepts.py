"""Each stay's concepts: from its codes, its abnormal values and its notes. What does not link adds nothing."""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clinmm.data.codes import matches
from clinmm.data.windows import TIME, Windows, is_recent
from clinmm.knowledge.base import KnowledgeBase
from clinmm.knowledge.store import load_knowledge
from clinmm.study.features import Feature
from clinmm.study.pretrained import CONCEPT_WIDTH
from clinmm.study.schema import Study

_LINKS = {"row": pl.Int64, "confidence": pl.Float64}


def link_concepts(
    events: pl.DataFrame, windows: Windows, readings: pl.DataFrame, notes: pl.DataFrame, study: Study
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Return `Inputs.concepts` and `Inputs.concept_rows`: each stay's surest concepts, and of those the latest."""
    most = study.knowledge.concepts if study.knowledge else 0
    vectors, rows = np.zeros((len(windows), most, CONCEPT_WIDTH), np.float32), np.full((len(windows), most), -1)
    if not study.knowledge:
        return vectors, rows
    base = load_knowledge(study.knowledge)
    coded = events.filter(matches(study.knowledge.codes)) if study.knowledge.codes else events.clear()
    coded = windows.of(coded.select("subject_id", TIME, value="code"), with_history=True)
    coded = coded.filter(is_recent(study.cohort.lookback))
    coded = pl.concat([coded.select("stay", "time", "value"), *_abnormal(readings, study.features)])
    links = pl.concat([_by_code(coded, base), _by_mention(notes, base)])
    kept = (
        links.filter(pl.col("confidence") >= study.knowledge.threshold)
        .group_by("stay", "row")
        .max()
        .sort("stay", "confidence", "time", "row", descending=[False, True, True, False])
        .with_columns(slot=pl.int_range(pl.len()).over("stay"))
        .filter(pl.col("slot") < most)
    )
    stay, slot, row, confidence = (kept[name].to_numpy() for name in ("stay", "slot", "row", "confidence"))
    vectors[stay, slot], rows[stay, slot] = base.vectors(row) * confidence[:, None], row
    return vectors, rows


def _abnormal(readings: pl.DataFrame, features: Mapping[str, Feature]) -> Iterator[pl.DataFrame]:
    """Yield the concept of each step whose median reading is abnormal. One stray reading among many gives none."""
    medians = readings.group_by("stay", "name", "step").agg(pl.col("reading").median(), pl.col("time").max())
    for (name,), own in medians.group_by("name"):
        if normal := features[name].normal:
            reading, (low, high) = pl.col("reading"), (pl.lit(end, pl.Float32) for end in normal)
            below, above = (pl.lit(concept, pl.String) for concept in (features[name].below, features[name].above))
            concept = pl.when(reading < low).then(below).when(reading > high).then(above)
            yield own.select("stay", "time", value=concept).drop_nulls()


def _by_code(coded: pl.DataFrame, base: KnowledgeBase) -> pl.DataFrame:
    found = [(code, *link) for code in coded["value"].unique() if (link := base.link_code(code))]
    return coded.join(pl.DataFrame(found, {"value": pl.String, **_LINKS}, orient="row"), on="value").drop("value")


def _by_mention(notes: pl.DataFrame, base: KnowledgeBase) -> pl.DataFrame:
    found = [
        (stay, time, *link)
        for stay, time, text in notes.select("stay", "time", "value").iter_rows()
        for link in set(base.link_text(text))
    ]
    return pl.DataFrame(found, {"stay": pl.Int64, "time": pl.Int64, **_LINKS}, orient="row")
