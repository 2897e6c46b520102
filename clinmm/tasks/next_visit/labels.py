"""The codes of a patient's next visit."""

import math
from datetime import timedelta
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clinmm.data.task_labels import TaskLabels
from clinmm.tasks.next_visit.config import Config
from clinmm.tasks.next_visit.record_graphs import record_graphs
from clinmm.tasks.next_visit.visits import find_visits

_MOST_LATE = 0.1


class Labels(TaskLabels):
    task: Config
    unknown = "are their patient's last visit"
    keys = "task.index and task.visits.codes against the site's codes, and map its diagnoses in mapping.toml"
    columns = ("label", "earlier", "late")
    may_all_contrast = True
    most_doubtful = 2 * _MOST_LATE

    def found(self, events: pl.DataFrame) -> pl.DataFrame:
        return find_visits(events, self.study)

    def array(self, stays: pl.DataFrame) -> NDArray[np.float32]:
        """Return `label` and then `earlier`, as [B, MOST_NEXT + MOST_EARLIER]."""
        return np.hstack([stays[name].to_numpy() for name in ("label", "earlier")]).astype(np.float32)

    def contrast(self) -> pl.Expr:
        """Whether a new code follows."""
        return pl.col("label").arr.min() < 0

    def counts(self, stays: pl.DataFrame) -> dict[str, int]:
        return {"followed by a new code": int((stays["label"].to_numpy() < 0).any(1).sum())}

    def problem(self, stays: pl.DataFrame) -> str | None:
        late = stays["late"].drop_nulls().sort()
        if len(late) <= _MOST_LATE * len(stays):
            return None
        days = math.ceil(late[math.ceil(0.99 * len(late)) - 1] / timedelta(days=1))
        return (
            f"{len(late):,} of its {len(stays):,} visits have codes that were entered after they ended, and these "
            f'would count as the next visit\'s. Under [task.visits], set coded_within = "{days}d".'
        )

    def doubtful(self, stays: pl.DataFrame, events: pl.DataFrame) -> pl.Series:
        return stays.drop_nulls("late")["subject_id"]

    def described(self, stays: pl.DataFrame) -> dict[str, Any]:
        vocabulary, earlier = self.task.visits.vocabulary, stays["earlier"].to_numpy()
        row, place = np.nonzero(earlier)
        pairs = stays.select("subject_id")[row].with_columns(code=earlier[row, place] - 1).unique()
        patient, code = (column.cast(pl.Int64).to_numpy() for column in pairs)
        return {"graphs": record_graphs(patient, code, vocabulary.names, vocabulary.families)}
