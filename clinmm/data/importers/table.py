"""Importing plain tables, with one row per patient, per visit, or (with `--code`) per measurement.

The label is never an event. It goes to MEDS label files, with the time of its row as the prediction time.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import polars as pl

from clinmm.data.codes import VISIT
from clinmm.data.ids import ROWS_AS_PATIENTS
from clinmm.data.importers import cells
from clinmm.data.importers.code_spellings import CodeSpellings
from clinmm.data.importers.column_kinds import ColumnKinds
from clinmm.data.importers.column_roles import Columns, with_found_roles
from clinmm.data.importers.export import find_files
from clinmm.data.importers.follow_up import FollowUp
from clinmm.data.importers.header import words
from clinmm.data.importers.job import Job
from clinmm.data.importers.label_column import LabelColumn
from clinmm.data.importers.personal_data import is_personal_code
from clinmm.data.importers.prediction_times import QUESTION, after_first_rows, at_last_rows, wait_of
from clinmm.data.importers.recipe import FileFormat
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.site_assignment import RowDealer, folder_name
from clinmm.data.importers.source import ADMISSION, Source, count_deaths
from clinmm.data.importers.table_file import SUFFIXES, TableFile, table_name
from clinmm.data.importers.time_column import choose_time_unit, has_day_numbers, read_times, with_dates
from clinmm.data.store import LABEL_CODE
from clinmm.runtime.errors import ClinmmError
from clinmm.study.roster import Origin

TOTALS = ["total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt", "mean", "average", "median"]
_TIMELESS = r"(?i)^(gender|sex|race|ethnicity|blood[ _]?(type|group)|demographics?)(\b|_)"
_TEXT = "text_value"
"""Where MEDS keeps a note, beside the column of numbers."""
_ONCE = "\0once"
"""Begins the code of a fact that each of a patient's rows repeats, until `finish` has kept the first."""
_UNITS = r"\b(ward|unit|icu|careunit|department|clinic)\b"


def table_source(columns: Columns, job: Job, *, may_lack_label: bool = False) -> Source:
    """The `Source` that reads a table with these columns. One that is only to be predicted for `may_lack_label`."""
    columns.check()
    site = job.site_by or ""
    if site in (*columns.roles(), *columns.exclude):
        raise ClinmmError(f"Two options name the column {site}. Give it to one of them.")
    reader = _TableReader(columns, job, may_lack_label=may_lack_label)
    origin: Origin = "unit" if re.search(_UNITS, words(site)) else "hospital"
    return Source(
        "A table",
        reader.read,
        site_columns={site: origin},
        ids_may_be_local=True,
        outcome_name=f"{columns.label} rows" if columns.label else "deaths",
        count_outcomes=_count_labels if columns.label else count_deaths,
        finish=reader.finish,
        labels=(folder_name(columns.label) or "label") if columns.label else None,
        conclude=reader.conclude,
    )


def _count_labels(events: pl.DataFrame) -> int:
    """The number of rows that have the outcome, a class or a number."""
    is_other = pl.col("text_value").is_not_null() & pl.col("unit").is_null()
    return len(events.filter((pl.col("numeric_value") == 1) | is_other, code=LABEL_CODE))


class _TableReader:
    """The state of one import of tables. Its `read`, `finish` and `conclude` are those of a `Source`."""

    def __init__(self, columns: Columns, job: Job, *, may_lack_label: bool) -> None:
        self._asked, self._may_lack_label = columns, may_lack_label
        self._label_column = LabelColumn(columns, job.recipe) if columns.label else None
        self._follow_up = FollowUp(columns.follow_up, columns.follow_up_unit) if columns.follow_up else None
        self._kinds, self._spellings = ColumnKinds(job), CodeSpellings(job)
        self._dealer = RowDealer(job.deal) if job.deal else None
        self._shape: tuple[bool, str] | None = None
        self._paths: list[Path] = []
        self._ids: dict[str, None] = {}
        self._rows, self._repeats, self._has_facts = 0, False, False
        self._words = Counter[str]()
        self._wait, self._predictions = wait_of(columns.predict_after), 0

    def read(self, paths: Sequence[Path], job: Job) -> Iterator[pl.DataFrame]:
        names = Counter[str]()
        for path in [file for given in paths for file in _tables_in(given, job)]:
            self._paths.append(path)
            names[name := table_name(path)] += 1
            yield from self._read_file(path, name if names[name] == 1 else f"{name} ({names[name]})", job)

    def _read_file(self, path: Path, name: str, job: Job) -> Iterator[pl.DataFrame]:
        asked = self._asked
        spare = [asked.label, asked.follow_up] if self._may_lack_label else []
        named = [name for name in filter(None, [*asked.roles(), *asked.category, job.site_by]) if name not in spare]
        file = TableFile(path, job, named, name=name)
        format = file.format
        if file.is_new and job.recipe.path:
            raise ClinmmError(f"{path}: the recipe has several formats, and none for this file. Name it as before.")
        file.require([*format.roles.values(), *filter(None, [format.time_of_day])])
        file.require([name for name in asked.exclude if not job.recipe.path])
        batches = file.batches([*named, *(name for name in file.columns if name not in asked.exclude)])
        if (first := next(batches, None)) is None:
            raise ClinmmError(f"{path}: has a header but no rows. Export it again.")
        columns = with_found_roles(asked, first, job.site_by, format, is_new=file.is_new)
        if file.is_new:
            _choose_layout(file, first, columns)
        if columns.time and not format.time_unit:
            raise ClinmmError(f"{path}: the recipe does not say what {columns.time} is in.")
        if format.time_unit == "order" and not asked.time:
            raise ClinmmError(
                f"{path}: {columns.time} is a number with no unit. Put (hours), (days) or the like in its name, or "
                "(date) for a spreadsheet's day numbers. If it only orders the rows, add: "
                f"--time {shlex.quote(str(columns.time))}"
            )
        self._ids[f"the column {columns.subject} of a table" if columns.subject else ROWS_AS_PATIENTS] = None
        self._check_shape(path, columns, format)
        if asked.follow_up and columns.code:
            raise ClinmmError(f"{path}: --follow-up needs one row for each patient or visit. Widen the table.")
        if asked.predict_after and not (columns.code and columns.time):
            raise ClinmmError(f"{path}: --predict-after is for measurements with times, one to a row. Leave it out.")
        if columns.code and columns.time and columns.label and not asked.predict_after:
            raise ClinmmError(f"{path}: {QUESTION}")
        taken = (*columns.roles(), job.site_by, format.time_of_day, columns.code and _TEXT)
        free = [name for name in file.columns if name not in (*taken, *asked.exclude)]
        for rows in chain([first], batches):
            rows = _patient_rows(file, rows, columns.subject)
            if file.is_new:
                unseen = [name for name in free if name not in format.day_numbers and self._kinds.is_open(name)]
                format.day_numbers += [name for name in unseen if has_day_numbers(rows, name)]
            rows = with_dates(rows, format.day_numbers)
            kinds = self._kinds.of(rows, free, columns, has_dates=format.time_unit == "dates")
            yield from self._events(rows, file, columns, kinds)

    def _events(self, rows: Rows, file: TableFile, columns: Columns, kinds: dict[str, str]) -> Iterator[pl.DataFrame]:
        job, base = rows.job, self._row_keys(rows, columns, file.format)
        if self._dealer and not columns.subject:
            base = base.with_columns(dealt=self._dealer.deal(_contents(rows, [*columns.roles(), *kinds])))
        known = base["time"].is_not_null()
        if columns.code:
            base = base.with_columns(code=self._spellings.read(rows, columns.code))
            known |= base["code"].str.contains(_TIMELESS).fill_null(False)
        base, rows = job.keep(base, known, "rows with no time"), rows.filter(known)
        yield self._measurements(rows, base, columns) if columns.code else base.with_columns(code=pl.lit(VISIT))
        if self._label_column or not columns.code:
            yield self._labels(rows, base, is_long=bool(columns.code))
        for column, kind in kinds.items():
            events = self._column_events(rows, base, column, file.headers[column], kind)
            if columns.code or kind == "date":
                self._has_facts = True
                events = _first_of_each(events).with_columns(code=_ONCE + pl.col("code"))
            yield events

    def _check_shape(self, path: Path, columns: Columns, format: FileFormat) -> None:
        times = "no times" if not columns.time else "an order" if format.time_unit == "order" else "times"
        self._shape = self._shape or (bool(columns.code), times)
        if self._shape != (bool(columns.code), times):
            raise ClinmmError(
                f"{path}: its rows or times are of another kind than {self._paths[0]}'s. Make them alike."
            )

    def _row_keys(self, rows: Rows, columns: Columns, format: FileFormat) -> pl.DataFrame:
        """Each row's `subject_id`, `time` and `site`."""
        job, numbers = rows.job, pl.Series(rows.numbers)
        if columns.subject:
            subject = rows.ids(columns.subject)
        else:
            subject = numbers.cast(pl.String)
            subject = subject if len(self._paths) == 1 else f"{table_name(rows.path)}-{len(self._paths)}-" + subject
        # Rows with no time are set apart here, and `finish` spaces them out.
        order = 0 if columns.code else pl.int_range(self._rows, self._rows + len(rows))
        self._rows += len(rows)
        return subject.to_frame("subject_id").with_columns(
            time=read_times(rows, columns.time, format)
            if columns.time
            else ADMISSION + pl.duration(microseconds=order),
            site=rows.text(job.site_by) if job.site_by else None,
        )

    def _measurements(self, rows: Rows, base: pl.DataFrame, columns: Columns) -> pl.DataFrame:
        if personal := [code for code in base["code"].drop_nulls().unique() if is_personal_code(code)]:
            wanted = ~base["code"].is_in(personal).fill_null(False)
            base, rows = rows.job.keep(base, wanted, "rows of names, addresses or other contacts"), rows.filter(wanted)
        events = base.with_columns(cells.values(rows, columns.value, base["code"])) if columns.value else base
        if _TEXT in rows.table and columns.value != _TEXT:
            events = events.with_columns(pl.coalesce(rows.text(_TEXT), pl.col(f"^{_TEXT}$")))
        return events.with_columns(unit=pl.coalesce("^unit$", rows.text(columns.unit))) if columns.unit else events

    def _labels(self, rows: Rows, base: pl.DataFrame, *, is_long: bool) -> pl.DataFrame:
        """A label event for each row. With no label column it has no value, and only says when to predict."""
        labels = base.select("subject_id", "time")
        if self._label_column:
            labels = labels.with_columns(self._label_column.read(rows))
        if self._follow_up:
            labels = labels.with_columns(self._follow_up.read(rows))
        return (labels.unique() if is_long else labels).drop_nulls("time").with_columns(code=pl.lit(LABEL_CODE))

    def _column_events(self, rows: Rows, base: pl.DataFrame, column: str, header: str, kind: str) -> pl.DataFrame:
        if kind == "date":
            return base.with_columns(cells.dated_events(rows, column)).drop_nulls(["code", "time"]).drop("site")
        found = cells.values(rows, column, column, kind)
        is_number = found["numeric_value"].is_not_null()
        self._words[column] += found["code"].count() - int(is_number.sum()) if kind == "number" else 0
        rows.job.describe(pl.DataFrame({"code": [column], "description": [header]}))
        unit = pl.when(is_number).then(pl.coalesce("unit", pl.lit(cells.header_unit(header), pl.String)))
        return base.with_columns(found).with_columns(unit=unit).drop_nulls(["code", "time"])

    def finish(self, events: pl.DataFrame, job: Job) -> pl.DataFrame:
        assert self._shape
        is_long, times = self._shape
        is_fact = pl.col("code").str.starts_with(_ONCE) if self._has_facts else pl.lit(False)
        if self._has_facts:
            events = pl.concat([events.filter(~is_fact), _first_of_each(events.filter(is_fact))])
        if times != "times":
            day = pl.col("time").rank("dense").over("subject_id").cast(pl.Int64) - 1
            events = events.with_columns(time=ADMISSION + pl.duration(days=day))
            self._repeats |= bool((events["time"] > ADMISSION).any())
        if self._label_column or is_long:
            is_label = pl.col("code") == LABEL_CODE
            labels = events.filter(is_label)
            events = events.filter(~is_label) if len(labels) else events
            labels = self._label_column.encoded(labels, is_long=is_long) if self._label_column else labels
            labels = self._follow_up.of_first_rows(labels, job) if self._follow_up else labels
            if is_long:
                labels = self._predictions_of(labels, events.filter(~is_fact) if self._has_facts else events, job)
            events = pl.concat([events, labels], how="diagonal")
        return events.with_columns(pl.col("code").str.strip_prefix(_ONCE)) if self._has_facts else events

    def _predictions_of(self, labels: pl.DataFrame, measurements: pl.DataFrame, job: Job) -> pl.DataFrame:
        if self._wait is not None:
            found = after_first_rows(labels, measurements, self._wait, job)
        elif self._label_column:
            found = at_last_rows(labels)
        else:
            ends = measurements.group_by("subject_id").agg(pl.col("time").max()).drop_nulls()
            found = ends.with_columns(code=pl.lit(LABEL_CODE))
        self._predictions += len(found)
        return found

    def conclude(self, job: Job) -> None:
        where = ", ".join(map(str, self._paths))
        if self._wait and not self._predictions:
            raise ClinmmError(f"{where}: every record ends before the prediction. Shorten --predict-after.")
        self._kinds.conclude(where)
        self._spellings.conclude()
        if self._label_column:
            job.remarks += self._label_column.conclude(where)
        if self._follow_up:
            job.remarks += self._follow_up.conclude(where)
        for column, count in self._words.items():
            if count:
                job.remarks.append(f"{column} is read as numbers. Its {count:,} other cells were stored as words.")
        job.patient_ids = ", or by ".join(self._ids)
        job.rows_apart = self._shape == (False, "no times")
        if job.rows_apart and self._repeats:
            job.remarks.append("The rows have no order, so each prediction sees its own row alone. --time gives one.")


def _tables_in(path: Path, job: Job) -> list[Path]:
    found = find_files([path], SUFFIXES, job) if path.is_dir() else [path]
    if not found:
        raise ClinmmError(f"{path}: holds no table ({', '.join(SUFFIXES)}). Name the files themselves.")
    return found


def _choose_layout(file: TableFile, first: Rows, columns: Columns) -> None:
    """Record in the file's format which rows are totals, and the unit of its times."""
    format = file.format
    if not columns.subject:
        starts = first.text(_first_column(file, first))
        format.not_totals = sorted(starts.filter(_is_one_of(starts, TOTALS) & starts.is_duplicated()).unique())
    if columns.time:
        sample = replace(_patient_rows(file, replace(first, job=Job()), columns.subject), job=first.job)
        format.day_numbers = [columns.time] * has_day_numbers(sample, columns.time)
        format.time_unit, format.time_of_day = choose_time_unit(with_dates(sample, format.day_numbers), columns.time)


def _first_column(file: TableFile, rows: Rows) -> str:
    return next(name for name in file.columns if name in rows.table)


def _is_one_of(texts: pl.Series, words: list[str]) -> pl.Series:
    cases = (str.lower, str.upper, str.title, str.capitalize, str)
    return texts.is_in([case(word) + end for word in words for case in cases for end in ("", ":")])


def _patient_rows(file: TableFile, rows: Rows, subject: str | None) -> Rows:
    """The rows without those that are no patient's, such as units under the header or a total at the end."""
    column = subject or _first_column(file, rows)
    ids = rows.text(column)
    unwanted = {
        "rows of totals": _is_one_of(ids, TOTALS) & ~ids.is_in(file.format.not_totals),
        "repeats of the header": _is_one_of(ids, [file.headers[column]]),
        "rows with no patient id": ids.is_null() & bool(subject),
    }
    for reason, which in unwanted.items():
        rows.job.left_out[reason] += int(which.sum())
    gone = pl.select(pl.any_horizontal(*unwanted.values())).to_series().fill_null(False)
    return rows.filter(~gone) if gone.any() else rows


def _contents(rows: Rows, columns: Sequence[str]) -> pl.Series:
    """What each row holds in these columns, as one text that does not depend on their order or on empty ones."""
    filled = [f"{name}=" + cells.category(rows.text(name)) for name in sorted(columns) if name in rows.table]
    return pl.select(pl.concat_str(*filled, pl.repeat("", len(rows)), separator="\n", ignore_nulls=True)).to_series()


def _first_of_each(events: pl.DataFrame) -> pl.DataFrame:
    keys = [name for name in ("subject_id", "code", "numeric_value", "text_value") if name in events]
    is_date = pl.all_horizontal(True, *(pl.col(name).is_null() for name in keys[2:]))
    return events.sort("time").filter(pl.struct(*keys, pl.when(is_date).then("time")).is_first_distinct())
