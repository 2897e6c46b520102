"""Which of the study's phenotypes a stay was coded with."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clinmm.data.codes import Patterns
from clinmm.data.cohort import STAY, follow_stays
from clinmm.data.mapping.findings import Finding
from clinmm.data.task_labels import TaskLabels, many_left_out
from clinmm.data.windows import join_next
from clinmm.study.schema import Study
from clinmm.study.words import listed
from clinmm.tasks.multilabel.config import Config


class Labels(TaskLabels):
    task: Config
    may_all_contrast = True

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self.phenotypes = self.task.phenotypes
        self.names = self.phenotypes.names
        if self.phenotypes.coded:
            self.unknown = "were never coded, or have no discharge or too little follow-up"
            self.keys = "task.observe, task.discharge and task.phenotypes.coded"

    def found(self, events: pl.DataFrame) -> pl.DataFrame:
        """Return the stays with their phenotypes. A code counts from the index event to the horizon, both included."""
        stays = follow_stays(events, self.task)
        if self.task.horizon == "discharge":  # After a death, the stay is still coded at its discharge.
            stays = stays.with_columns(end=pl.coalesce("discharge", "end"))
        groups = [*(self.phenotypes.groups[name] for name in self.names), self.phenotypes.coded]
        has, was_coded = np.split(_recorded(stays, events, groups), [-1], 1)
        is_coded = pl.Series(has.any(1) | was_coded[:, 0] | (not self.phenotypes.coded))
        label = pl.Series(has, dtype=pl.Array(pl.Boolean, len(self.names)))
        return stays.select(*STAY, label=pl.when(pl.col("label").is_not_null() & is_coded).then(label))

    def array(self, stays: pl.DataFrame) -> NDArray[np.float32]:
        """Return 1 or 0 for each phenotype, [B, phenotypes]."""
        return stays["label"].to_numpy().astype(np.float32)

    def contrast(self) -> pl.Expr:
        return pl.col("label").arr.any()

    def counts(self, stays: pl.DataFrame) -> dict[str, int]:
        totals = stays["label"].to_numpy().sum(0)
        return {f"with {name}": int(count) for name, count in zip(self.names, totals, strict=True)}

    def problem(self, stays: pl.DataFrame) -> str | None:
        if any(0 < count < len(stays) for count in self.counts(stays).values()):
            return None
        return (
            f"no phenotype tells any of its {len(stays):,} stays apart. "
            "Check task.phenotypes.groups against the site's codes, or move the folder out."
        )

    def findings(self, stays: pl.DataFrame, excluded: Counter[str], suspect: Counter[str]) -> Iterator[Finding]:
        if self.phenotypes.coded:
            remedy = "Check task.phenotypes.coded, and that diagnoses are timed within their stay."
            yield from many_left_out(excluded[self.unknown], stays, excluded, "were never coded or never ended", remedy)
        totals = stays["label"].to_numpy().sum(0)
        if len(stays) and (absent := [name for name, count in zip(self.names, totals, strict=True) if not count]):
            yield Finding(
                "outcome", f"No stay has {listed(absent)}.", "Check task.phenotypes against the site's codes."
            )


def _recorded(stays: pl.DataFrame, events: pl.DataFrame, groups: Sequence[Sequence[str]]) -> np.ndarray:
    """[stays, groups]: whether a code of the group has a time from the stay's `index_time` to its `end`."""
    patterns = Patterns((code, number) for number, codes in enumerate(groups) for code in codes)
    pairs = {(code, number) for code in events["code"].unique() for number in patterns.find(code)}
    of_code = pl.DataFrame(sorted(pairs), {"code": pl.String, "group": pl.Int64}, orient="row")
    coded = events.drop_nulls("time").join(of_code, on="code").select("subject_id", "group", "time").sort("time")
    asked = stays.select("subject_id", "index_time", "end").with_row_index("stay")
    asked = asked.join(coded.select("subject_id", "group").unique(), on="subject_id").sort("index_time")
    first = join_next(asked, "index_time", coded, "time", by=["group"]).filter(pl.col("time") <= pl.col("end"))
    found = np.zeros((len(stays), len(groups)), bool)
    found[first["stay"], first["group"]] = True
    return found
