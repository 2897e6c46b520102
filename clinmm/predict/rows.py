"""One prediction for each row of a table, whose cells are read as those of the training table were."""

import shutil
import tempfile
from pathlib import Path

import polars as pl

from clinmm.data.importers.header import column_name
from clinmm.data.importers.in_memory import import_frame
from clinmm.data.importers.job import Job
from clinmm.data.importers.recipe import Recipe
from clinmm.data.importers.rows import NO_NUMBER, Rows
from clinmm.data.mapping.file import NAME
from clinmm.data.site import input_problem
from clinmm.data.store import find_sites
from clinmm.predict.input_problems import warnings_by_stay
from clinmm.predict.predictor import STAY, Predictor
from clinmm.predict.table_layout import TableLayout
from clinmm.runtime.errors import ClinmmError
from clinmm.study.schema import Study
from clinmm.study.table import duration

NO_TIME = "no time, so read without its dates and its patient's earlier rows"
SAME_MOMENT = "read together with another row of the same patient and time"
NO_STAY = "not in the study's cohort"
_ROW, _PATIENT = "clinmm row", "clinmm patient"
"""Columns that are added to the table. Each row's position becomes an event, which shows the stay that it went to."""
_MOST_ROWS = 2**24
"""An event's value is a float32, which holds every whole number up to this."""


def predict_rows(
    predictor: Predictor, table: pl.DataFrame, length: int, layout: TableLayout, mapping: Path | None, passes: int
) -> pl.DataFrame:
    """Return a prediction and a `warning` for each of the table's `length` rows, in their order.

    As in training, a row with an id and a time also sees its patient's earlier rows. Any other row stands alone.
    """
    if predictor.study.task.every:
        raise ClinmmError(
            "This model predicts again and again during a stay, and not once for a row. Import the table as a site, "
            "and predict for that."
        )
    if length > _MOST_ROWS:
        raise ClinmmError(f"The frame has {length:,} rows. Give at most {_MOST_ROWS:,} at a time.")
    if not length:
        return predict_rows(predictor, table.clear(1), 1, layout, mapping, passes).clear()
    present = set(map(column_name, table.columns))
    dates = [name for name, kind in layout.columns.items() if kind == "date"]
    if absent := [name for name in (*layout.columns, dates and layout.time) if name and name not in present]:
        raise ClinmmError(
            f"The frame lacks columns that the model reads: {', '.join(absent)}. "
            "Add them, with missing values where they are unknown."
        )
    table = _with_true_and_false(table, predictor.study).with_columns(pl.int_range(length, eager=True).alias(_ROW))
    parts, rest = [], pl.col(_ROW).is_not_null()
    if layout.time in present and (timed := _timed(table, layout)).any():
        parts.append(_predictions(predictor, _with_patients(table, layout), layout, mapping, passes))
        rest = pl.lit(~timed)
    if len(others := table.filter(rest)):
        columns = {name: kind for name, kind in layout.columns.items() if name not in dates}
        alone = layout.model_copy(update={"columns": columns, "time": None})
        found = _predictions(predictor, others.with_columns(pl.col(_ROW).alias(_PATIENT)), alone, mapping, passes)
        parts.append(found.with_columns(warned(pl.lit(bool(layout.time and layout.time in present)), NO_TIME)))
    return pl.concat(parts, how="vertical_relaxed").sort(_ROW).drop(_ROW)


def _with_true_and_false(table: pl.DataFrame, study: Study) -> pl.DataFrame:
    """Spell 1 and 0 as a column that held true and false did. pandas turns one with gaps into numbers."""
    codes = {code for feature in study.features.values() for code in feature.codes}
    spelled = []
    for column in table.select(pl.selectors.numeric()):
        name = column_name(column.name)
        if {f"{name}//TRUE", f"{name}//FALSE"} & codes and not {name, f"{name}//1", f"{name}//0"} & codes:
            spelled.append(_cells(table, name).text(name).replace({"1": "true", "0": "false"}).alias(column.name))
    return table.with_columns(spelled)


def _cells(table: pl.DataFrame, name: str) -> Rows:
    """Return one column as the importer meets it."""
    (column,) = (column for column in table if column_name(column.name) == name)
    if column.dtype == pl.String:
        column = column.str.strip_chars().replace("", None)
    return Rows(Path("The frame"), column.to_frame(name), Job())


def _timed(table: pl.DataFrame, layout: TableLayout) -> pl.Series:
    texts = _cells(table, str(layout.time)).text(str(layout.time))
    return (~texts.str.to_lowercase().is_in(NO_NUMBER)).fill_null(False)


def _with_patients(table: pl.DataFrame, layout: TableLayout) -> pl.DataFrame:
    """Number the patients. A row with no id is a patient of its own."""
    patient = -1 - table[_ROW]
    if layout.subject and layout.subject in map(column_name, table.columns):
        patient = _cells(table, layout.subject).ids(layout.subject).rank("dense").cast(pl.Int64).fill_null(patient)
    return table.with_columns(patient.alias(_PATIENT))


def _predictions(
    predictor: Predictor, table: pl.DataFrame, layout: TableLayout, mapping: Path | None, passes: int
) -> pl.DataFrame:
    """Import the rows as one site and score it. Where the layout has a time, rows that lack one are left out."""
    study = predictor.study
    with tempfile.TemporaryDirectory(prefix="clinmm-") as scratch:
        recipe, sites = Path(scratch, "recipe.toml"), Path(scratch, "sites")
        recipe.write_text(_recipe(layout).text(), encoding="utf-8")
        try:
            import_frame(table, sites, recipe=recipe)
        except ClinmmError as error:
            raise ClinmmError(str(error).partition(f"\nThis import follows {recipe}")[0]) from None
        (site,) = find_sites(sites)
        if mapping:
            shutil.copyfile(mapping, site.path / NAME)
        cohort = predictor.unchecked_cohort(site)
        # Rows that are all empty still get their predictions, each with a warning.
        if not (len(cohort.inputs) and cohort.inputs.are_blank().all()) and (problem := input_problem(cohort, study)):
            raise ClinmmError(problem.replace(str(site.path), "The frame"))
        warning = warnings_by_stay(predictor.problems(cohort), len(cohort.stays))
        scored = predictor.predictions(cohort, passes).with_columns(warning)
        events = pl.concat(shard.filter(code=_ROW) for shard in site.shards())
    wait = duration("0m" if study.task.labels else study.task.observe)
    rows = events.select(
        pl.col("numeric_value").cast(pl.Int64).alias(_ROW), "subject_id", prediction_time=pl.col("time") + wait
    )
    rows = rows.join(scored, STAY, "left")
    rows = rows.with_columns(warned(pl.len().over(STAY) > 1, SAME_MOMENT))
    return rows.with_columns(warned(pl.col(scored.columns[len(STAY)]).is_null(), NO_STAY)).drop(STAY)


def _recipe(layout: TableLayout) -> Recipe:
    return Recipe(
        source="table",
        options=layout.options.model_copy(update={"subject": _PATIENT, "time": layout.time}),
        formats=[layout.notation if layout.time else layout.notation.model_copy(update={"time_of_day": None})],
        columns=layout.columns | {_ROW: "number"},
    )


def warned(where: pl.Expr, text: str) -> pl.Expr:
    added = pl.concat_str("warning", pl.lit(text), separator="; ", ignore_nulls=True)
    return pl.when(where).then(added).otherwise("warning").alias("warning")
