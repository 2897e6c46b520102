"""Making events for sources that give hours since admission, and no dates."""

from collections.abc import Mapping

import polars as pl

from clinmm.data.importers.source import ADMISSION
from clinmm.data.importers.standard_codes import CodeInfo
from clinmm.data.store import EVENTS
from clinmm.study.features import HOURS_IN


def events(
    rows: pl.DataFrame,
    code: str | pl.Expr,
    hours: float | pl.Expr | None,
    value: pl.Expr | None = None,
    unit: pl.Expr | None = None,
) -> pl.DataFrame:
    """An event for each row, this many hours after admission. Rows have `site` and `subject_id`."""
    offset = (hours if isinstance(hours, pl.Expr) else pl.lit(hours, pl.Float64)) * 3600
    columns = rows.with_columns(
        time=ADMISSION + pl.duration(seconds=offset.round().cast(pl.Int64)),
        code=pl.lit(code) if isinstance(code, str) else code,
        numeric_value=value,
        unit=unit,
        text_value=None,
    )
    return columns.select("site", *EVENTS).cast(dict(EVENTS))  # type: ignore[arg-type]


def measurements(rows: pl.DataFrame, variables: Mapping[str, CodeInfo], hours: pl.Expr) -> pl.DataFrame:
    """Events for rows of `variable` and `value`, given each variable's LOINC code and unit."""
    variable = pl.col("variable")
    code = variable.replace_strict({name: standard for name, (standard, _) in variables.items()})
    unit = variable.replace_strict({name: unit for name, (_, unit) in variables.items()})
    return events(rows.filter(variable.is_in(list(variables))), code, hours, pl.col("value"), unit)


def demographics(rows: pl.DataFrame) -> list[pl.DataFrame]:
    """Events for rows of `age` in years at admission and `gender` (1 male, 0 female). Either may be null."""
    sex = pl.when(pl.col("gender") == 1).then(pl.lit("GENDER//M")).otherwise(pl.lit("GENDER//F"))
    return [
        events(rows.filter(pl.col("age").is_between(0, 1000)), "MEDS_BIRTH", -pl.col("age") * HOURS_IN["a"]),
        events(rows.filter(pl.col("gender").is_in([0.0, 1.0])), sex, None),
    ]
