"""A pandas or Polars frame as a table that the importer can read."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from clinmm.api.arguments import described
from clinmm.data.importers.cells import IMAGE_FILE
from clinmm.data.importers.header import column_name
from clinmm.runtime.errors import ClinmmError

Frame = Any
"""A pandas `DataFrame`, or a Polars `DataFrame` or `LazyFrame`. clinmm never imports pandas itself."""


def is_frame(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return isinstance(value, pl.DataFrame | pl.LazyFrame) or bool(pandas and isinstance(value, pandas.DataFrame))


def headers(frame: Frame) -> list[str]:
    """Return the names of the columns. A pandas index that has a name counts as one, since it often holds the id."""
    if not is_frame(frame):
        raise ClinmmError(f"frame should be a pandas or Polars DataFrame, but is {described(frame)}.")
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.collect_schema().names()
    return [name for name, _ in _pandas_columns(frame)]


def as_table(frame: Frame, is_wanted: Callable[[str], bool]) -> tuple[pl.DataFrame, int]:
    """Return the columns whose lower-case names are wanted, and the number of rows."""
    wanted = [name for name in headers(frame) if is_wanted(column_name(name))]
    names = list(map(column_name, wanted))
    if twice := [name for name in names if names.count(name) > 1]:
        raise ClinmmError(f"The frame has two columns called {twice[0]}. Rename or remove one.")
    frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
    if isinstance(frame, pl.DataFrame):
        columns = [frame.get_column(name) for name in wanted]
    else:
        columns = [_from_pandas(values).alias(name) for name, values in _pandas_columns(frame) if name in wanted]
    return pl.DataFrame([_readable(column) for column in columns]), len(frame)


def _pandas_columns(frame: Frame) -> list[tuple[str, Any]]:
    levels = [(at, name) for at, name in enumerate(frame.index.names) if name is not None and name not in frame]
    index = [(str(name), frame.index.get_level_values(at).to_series()) for at, name in levels]
    return index + [(str(name), values) for name, values in frame.items()]


def _from_pandas(values: Any) -> pl.Series:
    """Keep the column's type where Arrow has a plain one. Mixed cells and intervals become text, as in a CSV file."""
    values = values.astype(object) if values.dtype == "category" else values
    try:
        array = pa.array(values, from_pandas=True)
        if not isinstance(array.type, pa.BaseExtensionType):
            return pl.Series(array)
    except (pa.ArrowException, OverflowError, TypeError):
        pass
    cells = zip(values, values.isna(), strict=True)
    return pl.Series([None if is_missing else str(cell) for cell, is_missing in cells], dtype=pl.String)


def _readable(column: pl.Series) -> pl.Series:
    """Return the column with null for NaN, text for categories, and paths of images from the working folder."""
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object, pl.Duration):
        raise ClinmmError(
            f"The frame's column {column.name} holds {column.dtype.base_type()} values. "
            "Turn it into numbers, text or dates, or drop it."
        )
    if column.dtype.is_float():
        return column.fill_nan(None)
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return column
    texts = column.cast(pl.String)
    images = texts.filter(texts.str.contains(IMAGE_FILE)).unique()
    return texts.replace({path: str(Path(path).absolute()) for path in images}) if len(images) else texts
