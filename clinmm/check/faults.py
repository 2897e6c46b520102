"""Finding the faults in each patient's record. Each is judged by that record, the study and the mapping alone."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import polars as pl

from clinmm.check.survey import Survey
from clinmm.data.embedded import Embedded, recorded
from clinmm.data.mapping.findings import counts_a_zero
from clinmm.data.mapping.icd_revisions import missed_revisions
from clinmm.data.mapping.mismatch import are_unlikely, is_possible
from clinmm.data.mapping.routes import Route
from clinmm.data.mapping.values import needs_a_time, numbered_columns
from clinmm.data.missing_codes import SUSPECTS
from clinmm.data.task_labels import labels_of
from clinmm.data.windows import Windows
from clinmm.models.inputs import Inputs
from clinmm.study.features import names
from clinmm.study.schema import Study

_FAULTS = pl.Schema({"subject_id": pl.Int64(), "fault": pl.String()})
_NO_VALUE = SUSPECTS[(SUSPECTS < 0) | (SUSPECTS > 500)]
"""The codes for no value that are not also temperatures in Fahrenheit."""


class FaultFinder(Survey):
    """A survey that also notes which of `clinmm.planning.approval.fault_names` each patient has."""

    def __init__(self, site: Path, study: Study) -> None:
        super().__init__(site, study)
        self._study = study
        self._target = labels_of(study)
        self._found = [_FAULTS.to_frame()]
        self._rows = pl.DataFrame()

    @property
    def faults(self) -> pl.DataFrame:
        """Each `subject_id` with each `fault` that it has."""
        return pl.concat(self._found).unique()

    def _count(self, rows: pl.DataFrame) -> None:
        super()._count(rows)
        self._rows = rows.select("subject_id", "route", "time", value="numeric_value")

    def note_stays(self, stays: pl.DataFrame, events: pl.DataFrame, inputs: Inputs) -> None:
        rows = self._rows.join(stays, "subject_id", "semi")
        found = [*self._of_events(rows), *self._of_values(rows), *self._of_stays(stays, events, inputs)]
        for modality in ("notes", "images"):
            found += self._of_files(stays, events, inputs, modality)
        self._found += [patients.unique().to_frame().with_columns(fault=pl.lit(fault)) for fault, patients in found]

    def _of_events(self, rows: pl.DataFrame) -> Iterator[tuple[str, pl.Series]]:
        study, value = self._study, pl.col("value")
        columns, revisions = numbered_columns(study), missed_revisions(self.router)
        tests: dict[str, tuple[Callable[[Route], bool], pl.Expr]] = {
            "untimed": (lambda route: needs_a_time(study, route), pl.col("time").is_null()),
            "numbered": (lambda route: route.code in columns and not route.is_read, value.is_finite()),
            "zero": (lambda route: counts_a_zero(study, route), value == 0),
            "revision": (lambda route: str(route.to).startswith(revisions), pl.lit(True)),
        }
        for fault, (concerns, holds) in tests.items():
            routes = [number for number in rows["route"].unique() if concerns(self._routes[number])]
            yield fault, rows.filter(pl.col("route").is_in(routes), holds)["subject_id"]

    def _of_values(self, rows: pl.DataFrame) -> Iterator[tuple[str, pl.Series]]:
        """Yield the patients with half or more of a feature's values under codes whose median cannot be right."""
        value, judged = pl.col("value"), []
        numeric = [number for number, route in enumerate(self._routes) if route.number]
        for (number,), own in rows.filter(pl.col("route").is_in(numeric), value.is_finite()).group_by("route"):
            route = self._routes[number]
            feature = self._study.features[str(route.number)]
            blanks = pl.Series(_NO_VALUE[~is_possible(feature, route.convert(_NO_VALUE))]).implode()
            medians = own.filter(~value.is_in(blanks)).group_by("subject_id").agg(value.quantile(0.5), pl.len())
            is_wrong = pl.Series(self._are_wrong(route, medians["value"].cast(pl.Float64).to_numpy()))
            judged.append(medians.with_columns(name=pl.lit(route.number), wrong=is_wrong * pl.col("len")))
        if judged:
            totals = pl.concat(judged).group_by("name", "subject_id").agg(pl.col("wrong", "len").sum())
            for (name,), own in totals.filter(2 * pl.col("wrong") >= pl.col("len")).group_by("name"):
                yield f"feature {name}", own["subject_id"]

    def _are_wrong(self, route: Route, medians: np.ndarray) -> np.ndarray:
        feature = self._study.features[str(route.number)]
        if route.refusal or feature.elapsed:
            return np.full(len(medians), bool(route.refusal))
        return are_unlikely(medians, route, feature)

    def _of_stays(self, stays: pl.DataFrame, events: pl.DataFrame, inputs: Inputs) -> Iterator[tuple[str, pl.Series]]:
        has_label = pl.col("label").is_not_null()
        is_lost = pl.col("lost").is_not_null() if "lost" in stays else has_label & False
        patients = (
            stays.with_columns(blank=inputs.are_blank().numpy())
            .group_by("subject_id")
            .agg(
                pl.col("blank").all(),
                lost=is_lost.sum() > has_label.sum(),
                uncounted=has_label.sum() > self._study.task.most_rows,
            )
        )
        for fault in ("blank", "lost", "uncounted"):
            yield fault, patients.filter(fault)["subject_id"]
        yield "labels", self._target.doubtful(stays.filter(has_label), events)

    def _of_files(
        self, stays: pl.DataFrame, events: pl.DataFrame, inputs: Inputs, modality: Embedded
    ) -> Iterator[tuple[str, pl.Series]]:
        """Yield the patients with a stay that has notes or images, none of which can be read."""
        for column, name in enumerate(names(self._study.features, modality)):
            rows = recorded(events, Windows(stays, 1), self._study, modality)
            having = rows.filter(column=column)["stay"].unique().to_numpy()
            is_read = getattr(inputs, modality)[:, :, column].flatten(1).any(1).numpy()
            yield f"feature {name}", stays["subject_id"][having[~is_read[having]]]
