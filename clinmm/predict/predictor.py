"""A saved model, loaded once, and what it says about a site's stays."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from clinmm.data.site import Cohort, input_problem, load_cohort
from clinmm.data.stays import Stays
from clinmm.data.store import find_sites
from clinmm.data.tensors import build_inputs
from clinmm.evaluation.metrics import metrics_of
from clinmm.models.saved import load_model
from clinmm.models.scoring import among, at_step, run
from clinmm.predict.explanation import Explanation, explanations
from clinmm.predict.input_problems import InputWatcher
from clinmm.runtime.errors import ClinmmError
from clinmm.site_results.recalibration import Recalibration
from clinmm.statistics.estimates import Floats
from clinmm.study.features import MEASURED, names
from clinmm.study.table import duration

PASSES, MOST_PASSES = 50, 1000
STAY = ["subject_id", "prediction_time"]
_AT_ONCE = 4096


class Predictor:
    """`read` a site once, and then ask for its `predictions`, `trajectories` or `explanations`."""

    def __init__(self, model: str | Path, recalibration: str | Path | None = None) -> None:
        self.model = load_model(Path(model))
        self.study, self._network, self._kind = self.model.study, self.model.network, metrics_of(self.model.study)
        self.main_column = self._kind.main_column
        self.recalibration = (
            Recalibration.read(Path(recalibration), self.model.hash, self._kind) if recalibration else None
        )

    def read(self, site: str | Path) -> Cohort:
        """The stays of one site that the model's study asks about, whether or not their outcome is known."""
        folder, *others = find_sites(Path(site))
        if others:
            raise ClinmmError(f"{folder.path.parent}: holds several sites. Read one, such as {folder.path}.")
        cohort = load_cohort(folder, self.study, mapper=InputWatcher(folder.path, self.study))
        if problem := input_problem(cohort, self.study):
            raise ClinmmError(problem)
        return cohort

    def predictions(self, cohort: Cohort, passes: int = PASSES) -> pl.DataFrame:
        """A row for each stay, in the cohort's order. `passes` of Monte Carlo dropout give the uncertainty."""
        if not 0 <= passes <= MOST_PASSES:
            raise ClinmmError(f"{passes} passes of dropout: give from 0 to {MOST_PASSES:,}.")
        if self.study.model.name == "logistic" or not self.study.model.dropout:
            passes = 0
        mode, parts = among(self._network, cohort.inputs), []
        for start in range(0, len(cohort.inputs), _AT_ONCE):
            outputs, plans, varied = run(self._network, cohort.inputs[start : start + _AT_ONCE], mode, passes)
            outputs, varied = self._corrected(outputs), self._corrected(varied, passes=True)
            columns = self._kind.columns(outputs) | self._kind.uncertainty(outputs, varied)
            if planner := self._network.planner:
                columns["plan"] = pl.Series(planner.named(plans), dtype=pl.List(pl.String))
            parts.append(pl.DataFrame(columns))
        return cohort.folder.with_source_ids(cohort.stays.select(STAY)).hstack(pl.concat(parts))

    def problems(self, cohort: Cohort) -> pl.DataFrame:
        """What the model could not use in a cohort from `read`: the `stay`'s row, the `problem`, and its `name`."""
        assert isinstance(cohort.mapper, InputWatcher)
        return cohort.mapper.problems(cohort)

    def trajectories(self, cohort: Cohort, rows: Sequence[int] | None = None) -> pl.DataFrame:
        """A row for each `step` of the stays at these rows, or of all: the risk from the record up to that `time`."""
        self.check_explains()
        stays = cohort.stays.select(STAY).with_row_index("row")
        stays = stays if rows is None else stays[list(rows)].unique()
        table = stays.join(pl.concat(self._steps(cohort, stays["subject_id"])), on=STAY).sort("row", "step")
        return cohort.folder.with_source_ids(table.drop("row"))

    def explanations(self, cohort: Cohort, rows: Sequence[int], passes: int = PASSES) -> list[Explanation]:
        """For the stays at these rows of `predictions`."""
        if not len(rows):
            return []
        predictions = self.predictions(cohort, passes)[list(rows)]
        by_stay = self.trajectories(cohort, rows).partition_by(STAY, as_dict=True)
        return explanations(self.model, cohort, rows, predictions, [by_stay[key] for key in predictions[STAY].rows()])

    def check_explains(self) -> None:
        if not self._kind.explains:
            raise ClinmmError(
                f"A {self.study.task.kind} model has no one risk to explain or to follow over time. "
                "Leave out --explain and --trajectories."
            )

    def _steps(self, cohort: Cohort, patients: pl.Series) -> Iterator[pl.DataFrame]:
        """Inputs are built anew for each step from the events up to it, so nothing later can reach it."""
        study, steps, observed = self.study, self.study.model.steps, duration(self.study.task.observe)
        finder, mode = Stays(cohort.folder, study), among(self._network, cohort.inputs)
        assert cohort.mapper
        for shard in cohort.folder.shards():
            events = cohort.mapper.apply(shard.filter(pl.col("subject_id").is_in(patients.implode())), count=False)
            stays = finder.of(events).filter(pl.col("excluded").is_null())
            for step in range(steps) if observed else [steps - 1]:
                until = stays.with_columns(until=pl.col("index_time") + observed * (step + 1) // steps)
                inputs, _ = build_inputs(events, until, study, cohort.folder.path)
                said = pl.DataFrame(self._kind.columns(self._corrected(at_step(self._network, inputs, step, mode))))
                for required in study.task.required_features:  # There is no prediction before its first measurement.
                    begun = inputs.seen[..., names(study.features, *MEASURED).index(required)].any(1)
                    said = said.select(pl.when(pl.Series(begun.numpy())).then(pl.col(name)) for name in said.columns)
                yield until.select(*STAY, step=pl.lit(step + 1), time="until").hstack(said)

    def _corrected(self, outputs: Floats, *, passes: bool = False) -> Floats:
        if not self.recalibration:
            return outputs
        rows = outputs.reshape(-1, *outputs.shape[2:]) if passes else outputs
        return self.recalibration.apply(self._kind, rows).reshape(outputs.shape)
