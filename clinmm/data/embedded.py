"""Each stay's notes or images, and their embeddings by time step."""

from collections import Counter
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clinmm.data.codes import matches
from clinmm.data.windows import TIME, Windows
from clinmm.pretrained.embedding import embed
from clinmm.study.features import names
from clinmm.study.schema import Study

Embedded = Literal["notes", "images"]


def recorded(events: pl.DataFrame, windows: Windows, study: Study, modality: Embedded) -> pl.DataFrame:
    """The rows of `Windows.of`, with the text or the path as `value`, and the feature's `column`."""
    listed = names(study.features, modality)
    written = events.filter(pl.col("text_value").str.strip_chars() != "") if listed else events.clear()

    def rows(of: pl.DataFrame, column: int) -> pl.DataFrame:
        return of.select("subject_id", TIME, value="text_value").with_columns(column=column)

    parts = [rows(written.filter(matches(study.features[name].codes)), column) for column, name in enumerate(listed)]
    return windows.of(pl.concat([rows(written.clear(), 0), *parts]), with_history=False)


def embedded(
    rows: pl.DataFrame, windows: Windows, study: Study, modality: Embedded, folder: Path
) -> tuple[NDArray[np.float32], Counter[str]]:
    """Return `Inputs.notes` or `Inputs.images`, and how many of each feature were unreadable and so are missing."""
    listed, table = names(study.features, modality), study.notes if modality == "notes" else study.images
    sums = np.zeros((len(windows), windows.steps, len(listed), table.pinned_width() if table else 0), np.float32)
    if table is None:
        return sums, Counter()
    counts, distinct = np.zeros((*sums.shape[:-1], 1), np.float32), rows["value"].unique(maintain_order=True).to_list()
    owners = dict(rows.group_by("value").agg(pl.col("subject_id").unique()).iter_rows())
    vectors = dict(zip(distinct, embed(table, distinct, folder, owners), strict=True))
    unreadable: Counter[str] = Counter()
    for stay, step, column, value in rows.select("stay", "step", "column", "value").iter_rows():
        if (vector := vectors[value]) is None:
            unreadable[listed[column]] += 1
        else:
            sums[stay, step, column] += vector
            counts[stay, step, column] += 1
    return np.divide(sums, counts, out=sums, where=counts > 1), unreadable
