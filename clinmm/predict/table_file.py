"""One prediction for each row of a table that is in a file."""

import re
from pathlib import Path

import polars as pl

from clinmm.data.importers import Columns, redcap
from clinmm.data.importers.job import Job
from clinmm.data.importers.patient_rows import TOTALS
from clinmm.data.importers.recipe import Recipe
from clinmm.data.importers.table_file import SUFFIXES, TableFile
from clinmm.predict.predictor import Predictor
from clinmm.predict.rows import predict_rows, warned
from clinmm.predict.table_layout import TableLayout
from clinmm.runtime.errors import ClinmmError

_IMPORT = "Import the file with `clinmm import`, as the training data were, and predict for those sites."


def predict_file(predictor: Predictor, path: Path, passes: int) -> pl.DataFrame:
    """Return each row's number from 1, its id if the table has the training table's column, and its prediction."""
    if not path.name.lower().endswith(SUFFIXES):
        raise ClinmmError(f"{path}: neither a folder of sites nor a table. Give a {', '.join(SUFFIXES)} file.")
    layout = TableLayout.read(predictor.folder)
    recipe = Recipe(columns=layout.columns, labelled=layout.labelled) if layout else Recipe()
    file = TableFile(path, Job(recipe=recipe), list(recipe.columns))
    layout = layout or TableLayout.of_study(predictor.study, file.columns)
    if layout is None or layout.is_long:
        raise ClinmmError(f"{path}: this model does not predict from one row of a table. {_IMPORT}")
    if layout.mapped_sites:
        raise ClinmmError(
            f"{path}: the mapping of {', '.join(layout.mapped_sites)} changed how cells were read. {_IMPORT}"
        )
    is_redcap = layout.options.predict_from and redcap.is_export(file.columns)
    table, numbers = _records(file, layout) if is_redcap else _read(file, layout)
    try:
        found = predict_rows(predictor, table.fill_nan(None), len(table), layout, None, passes)
    except ClinmmError as error:
        text = re.sub(r"(?<=The frame, row )\d+", lambda row: str(numbers[int(row[0])]), str(error))
        raise ClinmmError(text.replace("The frame", str(path))) from None
    ids = [table[layout.subject].alias("subject_id")] if layout.subject and layout.subject in table else []
    if ids:
        is_total = ids[0].cast(pl.String).str.to_lowercase().is_in(TOTALS).fill_null(False)
        found = found.with_columns(warned(pl.lit(is_total), "looks like a row of totals, and no patient"))
    note = [pl.lit("synthetic").alias("note")] * predictor.model.synthetic
    row = (numbers - 1).alias("row") if is_redcap else pl.int_range(1, pl.len() + 1).alias("row")
    return found.select(row, *ids, pl.all(), *note)


def _records(file: TableFile, layout: TableLayout) -> tuple[pl.DataFrame, pl.Series]:
    """As `_read`, for an export of REDCap. Each record's events are joined as those of the training table were."""
    options = file.job.recipe.options
    options.predict_from = layout.options.predict_from
    options.label_from = [name for name in layout.options.label_from if name in options.predict_from]
    others = filter(None, (layout.subject, layout.time, layout.notation.time_of_day))
    wanted = list(dict.fromkeys([*layout.columns, *others]))
    if not (batches := list(file.batches([name for name in file.columns if name != "complete?"]))):
        raise ClinmmError(f"{file.path}: has a header but no rows. Export it again.")
    subject = layout.subject if layout.subject in file.columns else None
    rows = redcap.Export(file, batches, Columns(subject, category=wanted), None).predictions
    return rows.table.select(name for name in wanted if name in rows.table), pl.Series(rows.numbers)


def _read(file: TableFile, layout: TableLayout) -> tuple[pl.DataFrame, pl.Series]:
    """Return the columns that the model reads, and each row's number in the file. Final blank lines are no rows."""
    file.require(list(layout.columns))
    others = (layout.subject, layout.time, layout.notation.time_of_day)
    wanted = [name for name in file.columns if name in layout.columns or name in others]
    has_lines = file.path.suffix.lower() != ".parquet"
    batches = list(file.batches(file.columns if has_lines else wanted, keep_empty=True))
    table = pl.concat([rows.table for rows in batches] or [pl.DataFrame()], how="vertical_relaxed")
    if has_lines and len(table):
        filled = table.select(pl.any_horizontal(pl.all().is_not_null())).to_series().arg_true()
        table = table.head(filled[-1] + 1 if len(filled) else 0)
    if table.is_empty():
        raise ClinmmError(f"{file.path}: has a header but no rows. Export it again.")
    return table[wanted], pl.concat([rows.numbers for rows in batches if rows.numbers is not None])
