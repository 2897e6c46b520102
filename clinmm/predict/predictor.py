"""A saved model, loaded once, and what it says about a site's stays."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, get_args

import polars as pl

from clinmm.data.embedded import Embedded, recorded
from clinmm.data.site import Cohort, input_problem, load_cohort
from clinmm.data.stays import Stays
from clinmm.data.store import SiteFolder, find_sites
from clinmm.data.tensors import build_inputs, visible
from clinmm.data.windows import Windows
from clinmm.evaluation.metrics import metrics_of
from clinmm.models.inputs import Inputs
from clinmm.models.saved import MANIFEST, load_model
from clinmm.models.scoring import among, at_step, run
from clinmm.predict.explanation import Explanation, explanations
from clinmm.predict.input_problems import ProblemFinder, problem_counts, warnings_by_stay
from clinmm.runtime.errors import ClinmmError, raise_problems
from clinmm.site_results.recalibration import Recalibration
from clinmm.statistics.estimates import Floats
from clinmm.study.features import MEASURED, names
from clinmm.study.table import duration

PASSES = 50
MOST_PASSES = 1000
STAY = ["subject_id", "prediction_time"]
_BATCH_STAYS = 4096
_PART_ROWS = 16_384


class ScoredSite(NamedTuple):
    """One site's cohort, its `predictions` with their site and warnings, and the counts of what was not used."""

    cohort: Cohort
    predictions: pl.DataFrame
    flow: dict[str, Any]


class Predictor:
    """A saved model that scores, follows and explains the stays of a site.

    `read` a site once, and then ask for its `predictions`, `trajectories` or `explanations`.
    """

    def __init__(self, model: str | Path, recalibration: str | Path | None = None) -> None:
        self.folder = Path(model, "model") if Path(model, "model", MANIFEST).is_file() else Path(model)
        self.model = load_model(self.folder)
        self.study = self.model.study
        self._network = self.model.network
        self._metrics = metrics_of(self.study)
        self.main_column = self._metrics.main_column
        self.recalibration = (
            Recalibration.read(Path(recalibration), self.model.hash, self._metrics) if recalibration else None
        )

    def read(self, site: str | Path) -> Cohort:
        """Return the stays of one site that the model's study asks about, whether or not their outcome is known.

        With `task.every`, each is at its first prediction time. The later ones are built as they are needed.
        """
        folder, *others = find_sites(Path(site))
        if others:
            raise ClinmmError(f"{folder.path.parent}: holds several sites. Read one, such as {folder.path}.")
        cohort = self.unchecked_cohort(folder)
        if problem := input_problem(cohort, self.study):
            raise ClinmmError(problem)
        return cohort

    def unchecked_cohort(self, folder: SiteFolder) -> Cohort:
        """Return the stays that `read` would, even if the model cannot score them."""
        return load_cohort(folder, self.study, mapper=ProblemFinder(folder.path, self.study), times="first")

    def score_sites(self, folders: Sequence[SiteFolder], passes: int = PASSES) -> Iterator[ScoredSite]:
        """Yield each site with its predictions. At the end, raise for all that could not be scored."""
        if self.recalibration and len(folders) > 1:
            raise ClinmmError(
                f"The recalibration fits {self.recalibration.site} alone. "
                f"Give that site's folder, and not {folders[0].path.parent}."
            )
        refusals = []
        for folder in folders:
            cohort = self.unchecked_cohort(folder)
            if refusal := input_problem(cohort, self.study):
                refusals.append(refusal)
                continue
            score = self._scorer(cohort, passes)
            parts = [(score(part), self._problems(part, start)) for start, part in self._parts(cohort)]
            table, problems = map(pl.concat, zip(*parts, strict=True))
            warning = warnings_by_stay(problems, len(table))
            table = table.with_columns(site=pl.lit(folder.name))
            if self.model.synthetic or any(each.origin == "synthetic" for each in folders):
                table = table.with_columns(note=pl.lit("synthetic"))
            yield ScoredSite(cohort, table.with_columns(warning), cohort.flow | problem_counts(problems))
        raise_problems(refusals)

    def predictions(self, cohort: Cohort, passes: int = PASSES) -> pl.DataFrame:
        """Return a row for each stay, in the cohort's order, or with `task.every` for each of its prediction times.

        `passes` of Monte Carlo dropout give the uncertainty.
        """
        score = self._scorer(cohort, passes)
        return pl.concat(score(part) for _, part in self._parts(cohort))

    def problems(self, cohort: Cohort) -> pl.DataFrame:
        """Return what the model could not use: the `stay`'s row in `predictions`, the `problem`, and its `name`."""
        return pl.concat(self._problems(part, start) for start, part in self._parts(cohort))

    def trajectories(self, cohort: Cohort, rows: Sequence[int] | None = None) -> pl.DataFrame:
        """Return the risk at each `step`, from the record up to its `time`, for the stays at these rows or for all.

        Only the last step is trained and validated.
        """
        self.check_follows()
        stays = cohort.stays.select(STAY).with_row_index("row")
        stays = stays if rows is None else stays[list(rows)].unique()
        table = stays.join(pl.concat(self._steps(cohort, stays)), on=STAY).sort("row", "step")
        return cohort.folder.with_source_ids(table.drop("row"))

    def explanations(
        self, cohort: Cohort, rows: Sequence[int], passes: int = PASSES, predictions: pl.DataFrame | None = None
    ) -> list[Explanation]:
        """Explain the stays at these rows of the cohort's `predictions`, which are computed if they are not given."""
        if not len(rows):
            return []
        table = self.predictions(cohort, passes) if predictions is None else predictions
        chosen = table[list(rows)]
        if self.study.task.every:
            trajectories = [self._up_to(table, *key) for key in chosen[STAY].rows()]
            cohort, rows = self._with_rows(cohort, rows)
        else:
            by_stay = self.trajectories(cohort, rows).partition_by(STAY, as_dict=True)
            trajectories = [by_stay[key] for key in chosen[STAY].rows()]
        return explanations(self.model, cohort, rows, chosen, trajectories, self._records(cohort, rows))

    def check_follows(self) -> None:
        """Raise unless the model's one risk can be followed through the steps of its window."""
        self.check_explains()
        if every := self.study.task.every:
            raise ClinmmError(f"This model's predictions already hold a risk every {every}. Leave out --trajectories.")

    def check_explains(self) -> None:
        """Raise unless the model's task has one risk that can be explained."""
        if not self._metrics.explains:
            raise ClinmmError(
                f"A {self.study.task.kind} model has no one risk to explain or to follow over time. "
                "Leave out --explain and --trajectories."
            )

    def _scorer(self, cohort: Cohort, passes: int) -> Callable[[Cohort], pl.DataFrame]:
        """Return the function that gives the predictions of one of the cohort's `_parts`."""
        if not 0 <= passes <= MOST_PASSES:
            raise ClinmmError(f"{passes} passes of dropout: give from 0 to {MOST_PASSES:,}.")
        if self.study.model.is_linear or not self.study.model.dropout:
            passes = 0
        mode = among(self._network, cohort.inputs)

        def score(part: Cohort) -> pl.DataFrame:
            tables = []
            for start in range(0, len(part.inputs), _BATCH_STAYS):
                outputs, plans, varied = run(self._network, part.inputs[start : start + _BATCH_STAYS], mode, passes)
                outputs, varied = self._recalibrated(outputs), self._recalibrated(varied, passes=True)
                columns = self._metrics.columns(outputs) | self._metrics.uncertainty(outputs, varied)
                if planner := self._network.planner:
                    columns["plan"] = pl.Series(planner.named(plans), dtype=pl.List(pl.String))
                tables.append(pl.DataFrame(columns))
            return part.folder.with_source_ids(part.stays.select(STAY)).hstack(pl.concat(tables))

        return score

    def _problems(self, part: Cohort, start: int) -> pl.DataFrame:
        assert isinstance(part.mapper, ProblemFinder)
        return part.mapper.problems(part).with_columns(pl.col("stay") + start)

    def _parts(self, cohort: Cohort, rows: Sequence[int] | None = None) -> Iterator[tuple[int, Cohort]]:
        """Yield the rows of `predictions` as cohorts that fit in memory, each after the number of rows before it.

        With `task.every`, `rows` may name the only ones that are wanted.
        """
        if not self.study.task.every:
            yield 0, cohort
            return
        start = 0
        for events, stays in self._shards(cohort):
            for whole in stays.iter_slices(_PART_ROWS):
                own = whole if rows is None else whole.filter((pl.int_range(pl.len()) + start).is_in(list(rows)))
                if len(own):
                    inputs, _ = build_inputs(events, own, self.study, cohort.folder.path)
                    yield start, replace(cohort, stays=own.select(cohort.stays.columns), inputs=inputs)
                start += len(whole)

    def _with_rows(self, cohort: Cohort, rows: Sequence[int]) -> tuple[Cohort, list[int]]:
        """Return the cohort followed by these rows of `predictions`, and their places. Its neighbours are the same."""
        parts = [cohort, *(part for _, part in self._parts(cohort, rows))]
        stays = pl.concat(part.stays for part in parts)
        places = {row: place for place, row in enumerate(sorted(set(rows)), len(cohort.stays))}
        longer = replace(cohort, stays=stays, inputs=Inputs.join([part.inputs for part in parts]))
        return longer, [places[row] for row in rows]

    def _up_to(self, predictions: pl.DataFrame, patient: Any, now: datetime) -> pl.DataFrame:
        """Return a patient's predictions over the `task.until` that ends now, in the form of `trajectories`."""
        time = pl.col("prediction_time")
        is_recent = time.is_between(now - duration(str(self.study.task.until)), now, "right")
        own = predictions.filter(pl.col("subject_id") == patient, is_recent).sort(time)
        step = pl.int_range(1, pl.len() + 1).alias("step")
        return own.select(
            "subject_id", pl.lit(now).alias("prediction_time"), step, time.alias("time"), self.main_column
        )

    def _shards(
        self, cohort: Cohort, wanted: pl.DataFrame | None = None
    ) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        """Yield the mapped events and the stays, a shard at a time: all, or those with the `STAY` of a `wanted` row."""
        finder = Stays(cohort.folder, self.study, "all")
        assert cohort.mapper
        for shard in cohort.folder.shards():
            own = shard if wanted is None else shard.filter(pl.col("subject_id").is_in(wanted["subject_id"].implode()))
            events = cohort.mapper.apply(own, count=False)
            stays = finder.of(events).filter(pl.col("excluded").is_null())
            yield events, stays if wanted is None else stays.join(wanted, STAY, "semi", maintain_order="left")

    def _records(self, cohort: Cohort, rows: Sequence[int]) -> list[pl.DataFrame]:
        """Return, for the stay at each row, the notes and images that the model read, with their `modality`."""
        study = self.study
        wanted = cohort.stays.select(STAY)[list(rows)]
        found: dict[tuple[Any, ...], pl.DataFrame] = {}
        for events, stays in self._shards(cohort, wanted) if study.notes or study.images else ():
            windows = Windows(stays, study.model.steps)
            shown = visible(events, study)
            read = pl.concat(
                recorded(shown, windows, study, each).with_columns(modality=pl.lit(each)) for each in get_args(Embedded)
            )
            found |= {stays[STAY].row(stay): own for (stay,), own in read.partition_by("stay", as_dict=True).items()}
        return [found.get(key, pl.DataFrame()) for key in wanted.rows()]

    def _steps(self, cohort: Cohort, wanted: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield each step's predictions. Its inputs are built from the events up to it, so nothing later reaches it."""
        study = self.study
        steps = study.model.steps
        observed = duration(study.task.observe)
        mode = among(self._network, cohort.inputs)
        for events, stays in self._shards(cohort, wanted):
            for step in range(steps) if observed else [steps - 1]:
                until = stays.with_columns(until=pl.col("index_time") + observed * (step + 1) // steps)
                inputs, _ = build_inputs(events, until, study, cohort.folder.path)
                predicted = pl.DataFrame(
                    self._metrics.columns(self._recalibrated(at_step(self._network, inputs, step, mode)))
                )
                for required in study.task.required_features:  # There is no prediction before its first measurement.
                    begun = inputs.seen[..., names(study.features, *MEASURED).index(required)].any(1)
                    predicted = predicted.select(
                        pl.when(pl.Series(begun.numpy())).then(pl.col(name)) for name in predicted.columns
                    )
                yield until.select(*STAY, step=pl.lit(step + 1), time="until").hstack(predicted)

    def _recalibrated(self, outputs: Floats, *, passes: bool = False) -> Floats:
        if not self.recalibration:
            return outputs
        rows = outputs.reshape(-1, *outputs.shape[2:]) if passes else outputs
        return self.recalibration.apply(self._metrics, rows).reshape(outputs.shape)
