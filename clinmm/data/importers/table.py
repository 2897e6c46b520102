"""Importing plain tables, with one row per patient, per visit, or (with `--code`) per measurement.

The label is never an event. It goes to MEDS label files, with the time of its row as the prediction time.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from clinmm.data.codes import VISIT
from clinmm.data.ids import ROWS_AS_PATIENTS
from clinmm.data.importers import cells
from clinmm.data.importers.code_spellings import CodeSpellings
from clinmm.data.importers.column_kinds import ColumnKinds
from clinmm.data.importers.column_roles import Columns
from clinmm.data.importers.export import find_files
from clinmm.data.importers.follow_up import FollowUp
from clinmm.data.importers.header import words
from clinmm.data.importers.job import Job
from clinmm.data.importers.label_column import LabelColumn
from clinmm.data.importers.labelled_file import CATALOGUE
from clinmm.data.importers.personal_data import is_personal_code
from clinmm.data.importers.plain_table import TEXT, PlainTable
from clinmm.data.importers.prediction_times import (
    after_first_rows,
    at_last_rows,
    beside_measurements,
    wait_of,
)
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.site_assignment import RowDealer, folder_name
from clinmm.data.importers.source import ADMISSION, Source, count_deaths
from clinmm.data.importers.table_file import SUFFIXES, table_name
from clinmm.data.importers.table_set import TableSet
from clinmm.data.importers.table_shape import Shape
from clinmm.data.importers.time_column import has_day_numbers, read_times, with_dates
from clinmm.data.store import LABEL_CODE
from clinmm.runtime.errors import ClinmmError
from clinmm.study.roster import Origin

_TIMELESS = r"(?i)^(gender|sex|race|ethnicity|blood[ _]?(type|group)|demographics?)(\b|_)"
_ONCE = "\0once"
"""Begins the code of a fact that each of a patient's rows repeats, until `finish` has kept the first."""
_CELL = "\0cell"
"""Begins the code of a patient's or a visit's cell among several tables, until `finish` has given it its time."""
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
        self._shape = Shape(columns)
        self._paths: list[Path] = []
        self._names: set[str] = set()
        self._ids: dict[str, None] = {}
        self._rows, self._repeats, self._has_facts = 0, False, False
        self._words = Counter[str]()
        self._wait, self._predictions = wait_of(columns.predict_after), 0

    def read(self, paths: Sequence[Path], job: Job) -> Iterator[pl.DataFrame]:
        names = Counter[str]()
        files = {}
        for path in [file for given in paths for file in _tables_in(given, job)]:
            names[name := table_name(path)] += 1
            files[name if names[name] == 1 else f"{name} ({names[name]})"] = path
        self._names.update(files)
        tables = TableSet(files, self._asked, job, may_lack_label=self._may_lack_label)
        for table in tables:
            self._shape.add(table)
            self._paths += [table.file.path] * (table.file.path not in self._paths[-1:])
            subject = table.columns.subject
            if not table.is_beside:
                self._ids[f"the column {subject} of a table" if subject else ROWS_AS_PATIENTS] = None
            format, free = table.format, table.free
            for rows in table.batches:
                if table.file.is_new:
                    unseen = [name for name in free if name not in format.day_numbers and self._kinds.is_open(name)]
                    format.day_numbers += [name for name in unseen if has_day_numbers(rows, name)]
                rows = with_dates(rows, format.day_numbers)
                has_dates = "dates" in (table.clock, *self._shape.clocks) or tables.has_dates
                yield from self._events(rows, table, self._kinds.of(rows, free, table.columns, has_dates=has_dates))

    def _events(self, rows: Rows, table: PlainTable, kinds: dict[str, str]) -> Iterator[pl.DataFrame]:
        job, columns, base = rows.job, table.columns, self._row_keys(rows, table)
        if self._dealer and not columns.subject:
            base = base.with_columns(dealt=self._dealer.deal(_contents(rows, [*columns.roles(), *kinds])))
        is_timeless = table.is_beside and not columns.time
        known = base["time"].is_not_null() | is_timeless
        if columns.code:
            base = base.with_columns(code=self._spellings.read(rows, columns.code))
            if not known.all():
                known |= base["code"].str.contains(_TIMELESS).fill_null(False)
        base, rows = job.keep(base, known, "rows with no time"), rows.filter(known)
        mark = _CELL * (table.has_others or is_timeless)
        if columns.code:
            yield self._measurements(rows, base, columns)
        elif not table.is_beside:
            yield base.with_columns(code=pl.lit(mark + VISIT))
        if not table.is_beside and (self._label_column or not columns.code):
            own = replace(rows, numbers=pl.Series(rows.numbers).replace(table.label_rows)) if table.label_rows else rows
            yield self._labels(own, base, is_long=bool(columns.code))
        for column, kind in kinds.items():
            events = self._column_events(rows, base, column, table.file.headers[column], kind)
            events = events if is_timeless else events.drop_nulls("time")
            if columns.code or kind == "date":
                self._has_facts = True
                events = _first_of_each(events).with_columns(code=_ONCE + pl.col("code"))
            elif mark:
                events = events.unique(["subject_id", "site", "code"], keep="last") if table.is_known else events
                events = events.with_columns(code=mark + pl.col("code"))
            yield events

    def _row_keys(self, rows: Rows, table: PlainTable) -> pl.DataFrame:
        """Each row's `subject_id`, `time` and `site`."""
        columns, numbers = table.columns, pl.Series(rows.numbers)
        if columns.subject:
            subject = rows.ids(columns.subject)
        else:
            subject = numbers.cast(pl.String)
            subject = subject if len(self._paths) == 1 else f"{table_name(rows.path)}-{len(self._paths)}-" + subject
        # Rows with no time are set apart here, and `finish` spaces them out.
        order = 0 if columns.code else pl.int_range(self._rows, self._rows + len(rows))
        self._rows += len(rows)
        nominal = pl.lit(None, pl.Datetime("us")) if table.is_beside else ADMISSION + pl.duration(microseconds=order)
        return subject.to_frame("subject_id").with_columns(
            time=read_times(rows, columns.time, table.format) if columns.time else nominal,
            site=rows.text(table.site) if table.site else None,
        )

    def _measurements(self, rows: Rows, base: pl.DataFrame, columns: Columns) -> pl.DataFrame:
        if personal := [code for code in base["code"].drop_nulls().unique() if is_personal_code(code)]:
            wanted = ~base["code"].is_in(personal).fill_null(False)
            base, rows = rows.job.keep(base, wanted, "rows of names, addresses or other contacts"), rows.filter(wanted)
        events = base.with_columns(cells.values(rows, columns.value, base["code"])) if columns.value else base
        if TEXT in rows.table and columns.value != TEXT:
            events = events.with_columns(pl.coalesce(rows.text(TEXT), pl.col(f"^{TEXT}$")))
        return events.with_columns(unit=pl.coalesce("^unit$", rows.text(columns.unit))) if columns.unit else events

    def _labels(self, rows: Rows, base: pl.DataFrame, *, is_long: bool) -> pl.DataFrame:
        """A label event for each row. With no label column it has no value, and only says when to predict."""
        labels = base.select("subject_id", "time", "site")
        if self._label_column:
            labels = labels.with_columns(self._label_column.read(rows))
        if self._follow_up:
            labels = labels.with_columns(self._follow_up.read(rows))
        return (labels.unique() if is_long else labels).drop_nulls("time").with_columns(code=pl.lit(LABEL_CODE))

    def _column_events(self, rows: Rows, base: pl.DataFrame, column: str, header: str, kind: str) -> pl.DataFrame:
        if kind == "date":
            dated = base.with_columns(cells.dated_events(rows, column)).drop_nulls(["code", "time"])
            # A birth must not decide a patient's first site. But a site that numbers its own is a part of the id.
            return dated if rows.job.ids == "per-site" else dated.drop("site")
        found = cells.values(rows, column, column, kind)
        is_number = found["numeric_value"].is_not_null()
        self._words[column] += found["code"].count() - int(is_number.sum()) if kind == "number" else 0
        rows.job.describe(pl.DataFrame({"code": [column], "description": [header]}))
        unit = pl.when(is_number).then(pl.coalesce("unit", pl.lit(cells.header_unit(header), pl.String)))
        return base.with_columns(found).with_columns(unit=unit).drop_nulls("code")

    def finish(self, events: pl.DataFrame, job: Job) -> pl.DataFrame:
        shape = self._shape
        is_long = shape.is_long
        is_fact = pl.col("code").str.starts_with(_ONCE) if self._has_facts else pl.lit(False)
        if self._has_facts:
            events = pl.concat([events.filter(~is_fact), _first_of_each(events.filter(is_fact))])
        if not (shape.is_timed or shape.has_measurements):
            day = pl.col("time").rank("dense").over("subject_id").cast(pl.Int64) - 1
            events = events.with_columns(time=ADMISSION + pl.duration(days=day))
            self._repeats |= bool((events["time"] > ADMISSION).any())
        if self._label_column or is_long or shape.has_others:
            is_label = pl.col("code") == LABEL_CODE
            labels = events.filter(is_label)
            events = events.filter(~is_label) if len(labels) else events
            labels = self._label_column.encoded(labels, is_long=is_long) if self._label_column else labels
            if is_long:
                labels = self._predictions_of(labels, events.filter(~is_fact) if self._has_facts else events, job)
            elif shape.has_others:
                events, labels = self._joined(events, labels, job)
            labels = self._follow_up.of_first_rows(labels, job) if self._follow_up else labels
            self._predictions += len(labels)
            events = pl.concat([events, labels], how="diagonal")
        marks = [_ONCE] * self._has_facts + [_CELL] * shape.has_others
        for mark in marks:
            events = events.with_columns(pl.col("code").str.strip_prefix(mark))
        return events

    def _joined(self, events: pl.DataFrame, labels: pl.DataFrame, job: Job) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the events and labels of several tables, with cells that have no time put on a patient's one row."""
        moment, is_cell, rows = pl.col("time"), pl.col("code").str.starts_with(_CELL), labels
        needs_time = is_cell & moment.is_null()
        is_timed = self._shape.is_timed
        if self._shape.has_measurements:
            measured = events.filter(~is_cell, ~pl.col("code").str.starts_with(_ONCE)).drop_nulls("time")
            labels, rows = beside_measurements(labels, measured, self._asked.predict_after, job, is_timed=is_timed)
        if self._shape.has_measurements and not is_timed:
            needs_time = is_cell
            has_calendar = pl.col("subject_id").is_in(measured["subject_id"].unique().implode())
            events = events.filter(is_cell | moment.is_null() | has_calendar)  # A birth would give a false age.
        only = rows.filter(~pl.col("subject_id").is_duplicated()).select("subject_id", row="time")
        events = events.join(only, on="subject_id", how="left")
        return events.with_columns(time=pl.when(needs_time).then("row").otherwise(moment)).drop("row"), labels

    def _predictions_of(self, labels: pl.DataFrame, measurements: pl.DataFrame, job: Job) -> pl.DataFrame:
        if self._wait is not None:
            return after_first_rows(labels, measurements, self._wait, job)
        if self._label_column:
            return at_last_rows(labels)
        ends = measurements.group_by("subject_id").agg(pl.col("time").max()).drop_nulls()
        return ends.with_columns(code=pl.lit(LABEL_CODE))

    def conclude(self, job: Job) -> None:
        where = ", ".join(map(str, self._paths))
        if absent := [name for name in job.recipe.beside if name not in self._names]:
            raise ClinmmError(f"{where}: the recipe also reads a table called {absent[0]}. Add it.")
        shape = self._shape
        shape.conclude(where, job)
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
        job.rows_apart = shape.clock == "no times" and not (shape.is_long or shape.has_measurements)
        if job.rows_apart and self._repeats:
            job.remarks.append("The rows have no order, so each prediction sees its own row alone. --time gives one.")


def _tables_in(path: Path, job: Job) -> list[Path]:
    if path.suffix.lower() == CATALOGUE:  # It is found beside its table.
        return []
    found = find_files([path], SUFFIXES, job) if path.is_dir() else [path]
    if not found:
        raise ClinmmError(f"{path}: holds no table ({', '.join(SUFFIXES)}). Name the files themselves.")
    return found


def _contents(rows: Rows, columns: Sequence[str]) -> pl.Series:
    """What each row holds in these columns, as one text that does not depend on their order or on empty ones."""
    filled = [f"{name}=" + cells.category(rows.text(name)) for name in sorted(columns) if name in rows.table]
    return pl.select(pl.concat_str(*filled, pl.repeat("", len(rows)), separator="\n", ignore_nulls=True)).to_series()


def _first_of_each(events: pl.DataFrame) -> pl.DataFrame:
    values = [name for name in ("numeric_value", "text_value") if name in events]
    keys = ["subject_id", "code", *["site"] * ("site" in events), *values]
    is_date = pl.all_horizontal(True, *(pl.col(name).is_null() for name in values))
    return events.sort("time").filter(pl.struct(*keys, pl.when(is_date).then("time")).is_first_distinct())
