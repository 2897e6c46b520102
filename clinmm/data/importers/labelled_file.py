"""Reading the files of Stata, SPSS and SAS through ReadStat, with their dates, missing codes and value labels.

A column of categories is read by its labels, and a column of numbers that labels only some by its numbers. The recipe
says which are which. A value that the file declares missing is an empty cell.
"""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import polars as pl

from clinmm.data.importers.header import Cells, column_name
from clinmm.data.importers.job import Job
from clinmm.data.importers.value_labels import ValueLabels
from clinmm.runtime.errors import ClinmmError

_READERS = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".por": "por", ".sas7bdat": "sas7bdat", ".xpt": "xport"}
SUFFIXES = tuple(_READERS)
CATALOGUE = ".sas7bcat"
_BATCH_CELLS = 4_000_000
_XPORT_RECORD = 80
_1960, _1582 = datetime(1960, 1, 1), datetime(1582, 10, 14)
_DAY, _MOMENT, _CLOCK = "%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%H:%M:%S"
_Formats = Sequence[tuple[str, datetime, float, str]]
_STATA: _Formats = (
    (r"%-?t?d.*", _1960, 86400, _DAY),
    (r"%-?tc_?h[^dnycj]*", _1960, 1e-3, _CLOCK),
    (r"%-?tc.*", _1960, 1e-3, _MOMENT),
)
_SPSS: _Formats = (
    ("[aejs]?date|qyr|moyr|wkyr", _1582, 1, _DAY),
    ("datetime|ymdhms", _1582, 1, _MOMENT),
    ("time", _1582, 1, _CLOCK),
)
_SAS: _Formats = (
    (
        "date|(ddmmyy|mmddyy|yymmdd|yymm|mmyy|yyq)[bcdnps]?|monyy|yymon|julian|(week|word)dat[ex]|(e|b|is)8601da"
        "|nldate[lmsw]?|[a-z]{3}df(dd|de|wdx|wkx)",
        _1960,
        86400,
        _DAY,
    ),
    ("datetime|dateampm|mdyampm|dtdate|(e|b|is)8601d[tnz]|nldatm[lmsw]?|[a-z]{3}dfdt", _1960, 1, _MOMENT),
    ("time|timeampm|hhmm|tod|(e|b|is)8601tm", _1960, 1, _CLOCK),
)
"""The display formats that make a number a time: their names, their origin, the seconds in a unit, and its spelling.

pyreadstat matches formats letter for letter, and so would leave `%tdDD/NN/CCYY` a number.
"""
_SAS_NUMBERS = r"|best|f|d|e|z|comma|commax|dollar|euro|percent|numx|\$(char|f|upcase|varying)?"


def read_labelled(path: Path, job: Job) -> Cells:
    """Return the file's cells, with dates as text in ISO form."""
    file = _File(path, job)
    return Cells([file.names], file.read)


class _File:
    def __init__(self, path: Path, job: Job) -> None:
        self._path = path
        self._job = job
        self._kind = _READERS[path.suffix.lower()]
        if path.stat().st_size % _XPORT_RECORD and self._kind == "xport":
            raise ClinmmError(f"{path}: is cut short, or is no SAS transport file. Export it again.")
        about = _read(
            self._kind, path, job, metadataonly=True, **{"user_missing": True} if self._kind == "sav" else {}
        )[1]
        self.names: list[str] = about.column_names
        self._rows = about.number_rows
        self._types = about.readstat_variable_types
        self._formats = {
            name: (form or "").lower().rstrip(".0123456789") for name, form in about.original_variable_types.items()
        }
        labels = self._catalogue_labels() if self._kind in ("sas7bdat", "xport") else about.variable_value_labels
        labels = {name: _of_answers(name, own, about) for name, own in labels.items()}
        self._labels = {name: ValueLabels(column_name(name), own, job) for name, own in labels.items() if own}
        described = {"code": list(map(column_name, self.names)), "description": about.column_labels}
        job.describe(pl.DataFrame(described, {"code": pl.String, "description": pl.String}))

    def read(self, picked: Sequence[int]) -> Iterator[pl.DataFrame]:
        names = [self.names[index] for index in picked]
        step = _BATCH_CELLS // len(names)
        done = 0
        while not self._rows or done < self._rows:
            part = {"usecols": names, "row_offset": done, "row_limit": step, "disable_datetime_conversion": True}
            values = _read(self._kind, self._path, self._job, **part)[0]
            table = pl.DataFrame([self._column(name, values[name], part) for name in names])
            yield table
            done += len(table)
            if len(table) < step:
                break
        if done < (self._rows or 0):
            raise ClinmmError(f"{self._path}: ends after {done:,} of its {self._rows:,} rows. Export it again.")

    def _column(self, name: str, values: list[Any], part: dict[str, Any]) -> pl.Series:
        cells = pl.Series(name, values, pl.String if self._types[name] == "string" else pl.Float64)
        labels = self._labels.get(name)
        formats = {"dta": _STATA, "sav": _SPSS, "por": _SPSS}.get(self._kind, _SAS)
        found = next((each for each in formats if re.fullmatch(each[0], self._formats[name])), None)
        if not found or cells.dtype == pl.String:
            return labels.read(cells) if labels else cells
        times = _times(cells, *found[1:])
        if column_name(name) == self._job.recipe.options.label and self._kind not in ("xport", "por"):
            # Among dates of death a blank means none, which a missing code may or may not.
            coded = _read(self._kind, self._path, self._job, **part | {"usecols": [name], "user_missing": True})[0]
            is_code = pl.Series([value is not None and value == value for value in coded[name]]) & cells.is_null()
            times = times.set(is_code, "missing code")
        return times

    def _catalogue_labels(self) -> dict[str, dict[Any, str]]:
        """Return each column's labels from the catalogue beside a SAS file, which itself only names their formats."""
        beside = {other.name.lower(): other for other in self._path.parent.iterdir()}
        formats: dict[str, dict[Any, str]] = {}
        for stem in ("formats", self._path.stem.lower()):
            if catalogue := beside.get(stem + CATALOGUE):
                found = _read("sas7bcat", catalogue, self._job)[1].value_labels
                formats |= {name.lower(): labels for name, labels in found.items()}
        known = "|".join([_SAS_NUMBERS, *(pattern for pattern, *_ in _SAS)])
        if absent := [
            name for name, form in self._formats.items() if not (form in formats or re.fullmatch(known, form))
        ]:
            self._job.remarks.append(
                f"{self._path.name}: read as codes, since no formats{CATALOGUE} beside it has their labels: "
                f"{', '.join(absent)}."
            )
        return {name: formats[form] for name, form in self._formats.items() if form in formats}


def _of_answers(name: str, labels: dict[Any, str], about: Any) -> dict[Any, str]:
    """Return a column's labels without those of its missing codes: SPSS's ranges, and letters among numbers."""
    is_text = about.readstat_variable_types[name] == "string"
    missing = about.missing_ranges.get(name, ())
    return {
        code: label
        for code, label in labels.items()
        if is_text or not isinstance(code, str)
        if not any(span["lo"] <= code <= span["hi"] for span in missing)
    }


def _read(kind: str, path: Path, job: Job, **options: Any) -> tuple[dict[str, list[Any]], Any]:
    """Return the values of each column, and the file's metadata."""
    import pyreadstat

    options |= {"encoding": job.encoding} if job.encoding and kind != "por" else {}
    with path.open("rb") as file:
        try:
            return getattr(pyreadstat, f"read_{kind}")(file, output_format="dict", **options)
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
            remedy = "It may be cut short, or of another kind than its name says. Export it again"
            if isinstance(error, UnicodeError) or re.search("encoding|character set", str(error)):
                remedy = "Name the encoding of its text, such as --encoding windows-1252"
            raise ClinmmError(f"{path}: cannot be read ({error!s:.100}). {remedy}.") from None


def _times(numbers: pl.Series, origin: datetime, unit: float, spelling: str) -> pl.Series:
    """Return the times as text. A number that is no time of a calendar, or of a day, stays as it is."""
    seconds = (numbers * unit).round()
    least, most = (0, 86399) if spelling == _CLOCK else (-1e10, 2.6e11)
    valid = seconds.set(~seconds.is_between(least, most).fill_null(False), None)
    times = pl.select(pl.lit(origin) + pl.duration(seconds=pl.lit(valid).cast(pl.Int64))).to_series()
    return times.dt.strftime(spelling).fill_null(numbers.cast(pl.String)).alias(numbers.name)
