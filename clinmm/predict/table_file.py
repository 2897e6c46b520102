"""One prediction for each row of a table that is in a file."""

import re
from pathlib import Path

import polars as pl

from clinmm.data.importers.job import Job
from clinmm.data.importers.table_file import SUFFIXES, TableFile
from clinmm.predict.predictor import Predictor
from clinmm.predict.rows import predict_rows
from clinmm.predict.table_layout import TableLayout
from clinmm.runtime.errors import ClinmmError

_IMPORT = "Import the file with `clinmm import`, as the training data were, and predict for those sites."


def predict_file(predictor: Predictor, path: Path, passes: int) -> pl.DataFrame:
    """Return each row's number from 1, its id if the table has the training table's column, and its prediction."""
    if not path.name.lower().endswith(SUFFIXES):
        raise ClinmmError(f"{path}: neither a folder of sites nor a table. Give a {', '.join(SUFFIXES)} file.")
    layout = TableLayout.read(predictor.folder)
    file = TableFile(path, Job(), list(layout.columns) if layout else ())
    layout = layout or TableLayout.of_study(predictor.study, file.columns)
    if layout is None or layout.is_long:
        raise ClinmmError(f"{path}: this model does not predict from one row of a table. {_IMPORT}")
    if layout.mapped_sites:
        raise ClinmmError(
            f"{path}: the mapping of {', '.join(layout.mapped_sites)} changed how cells were read. {_IMPORT}"
        )
    file.require(list(layout.columns))
    others = [name for name in (layout.subject, layout.time, layout.notation.time_of_day) if name in file.columns]
    batches = list(file.batches([*layout.columns, *filter(None, others)], keep_empty=True))
    if not sum(map(len, batches)):
        raise ClinmmError(f"{path}: has a header but no rows. Export it again.")
    table = pl.concat([rows.table for rows in batches], how="vertical_relaxed")
    numbers = pl.concat([rows.numbers for rows in batches if rows.numbers is not None])
    try:
        found = predict_rows(predictor, table.fill_nan(None), len(table), layout, None, passes)
    except ClinmmError as error:
        text = re.sub(r"(?<=The frame, row )\d+", lambda row: str(numbers[int(row[0])]), str(error))
        raise ClinmmError(text.replace("The frame", str(path))) from None
    ids = [table[layout.subject].alias("subject_id")] if layout.subject and layout.subject in table else []
    note = [pl.lit("synthetic").alias("note")] * predictor.model.synthetic
    return found.select(pl.int_range(1, pl.len() + 1).alias("row"), *ids, pl.all(), *note)
