"""Plain tables: one row per patient, per visit, or (with `--code`) per measurement.

The label is never an event. It goes to MEDS label files, with the time of its row as the prediction time.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import polars as pl

from clinmm.data.importers import cells
from clinmm.data.importers.clock import Clock, day_number_columns, is_dated, with_dates
from clinmm.data.importers.export import find_files
from clinmm.data.importers.header import column_name, words
from clinmm.data.importers.job import Job
from clinmm.data.importers.layout import Columns, complete, is_identifier
from clinmm.data.importers.outcomes import Outcomes
from clinmm.data.importers.placing import folder_name
from clinmm.data.importers.rows import MISSING, Rows
from clinmm.data.importers.source import ADMISSION, Source, count_deaths
from clinmm.data.importers.stays import with_deaths_by_discharge
from clinmm.data.importers.tables import SUFFIXES, TableFile, table_name
from clinmm.data.store import LABEL_CODE
from clinmm.errors import ClinmmError
from clinmm.study.roster import Origin

VISIT = "VISIT"
"""The code of each row of a table of patients or visits."""
ROWS_AS_PATIENTS = "row numbers, since whoever imported the table declared that no patient has more than one row"
_TOTALS = ["total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt", "mean", "average", "median"]
_TIMELESS = r"(?i)^(gender|sex|race|ethnicity|blood[ _]?(type|group)|demographics?)(\b|_)"
_TEXT = "text_value"
"""Where MEDS keeps a note, beside the column of numbers."""
_UNITS = r"\b(ward|unit|icu|careunit|department|clinic)\b"


def table_source(columns: Columns, site_by: str | None = None) -> Source:
    columns, site = columns.checked(), column_name(site_by or "")
    if site in (*columns.roles(), *columns.exclude):
        raise ClinmmError(f"Two options name the column {site}. Give it to one of them.")
    reader = _Reader(columns)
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
    """The rows that have the outcome, a class or a number."""
    return len(events.filter((pl.col("numeric_value") == 1) | pl.col("text_value").is_not_null(), code=LABEL_CODE))


class _Reader:
    def __init__(self, columns: Columns) -> None:
        self._asked = columns
        self._outcomes = Outcomes(columns.label, columns.positive) if columns.label else None
        self._shape: tuple[bool, str] | None = None
        self._paths: list[Path] = []
        self._ids = ""
        self._rows, self._repeats = 0, False
        self._spellings: dict[str, str] = {}
        self._once: set[str] = set()
        """The codes of columns that repeat one fact on each of a patient's rows."""
        self._numbers, self._words = Counter[str](), Counter[str]()

    def read(self, paths: Sequence[Path], job: Job) -> Iterator[pl.DataFrame]:
        for path in [file for given in paths for file in _tables_in(given, job)]:
            self._paths.append(path)
            yield from self._read_file(path, job)

    def _read_file(self, path: Path, job: Job) -> Iterator[pl.DataFrame]:
        asked = self._asked
        named = [*asked.roles(), *asked.category, *filter(None, [job.site_by])]
        file = TableFile(path, job, named)
        file.require(asked.exclude)
        batches = file.batches([*named, *(name for name in file.columns if name not in asked.exclude)])
        if (first := next(batches, None)) is None:
            raise ClinmmError(f"{path}: has a header but no rows. Export it again.")
        columns = complete(asked, first, job.site_by)
        sample = replace(_of_patients(file, replace(first, job=Job()), columns.subject), job=job)
        day_numbers = day_number_columns(sample)
        sample = with_dates(sample, day_numbers)
        clock = Clock.of(sample, columns.time) if columns.time else None
        if clock and clock.is_order and not asked.time:
            raise ClinmmError(
                f"{path}: {clock.column} is a number with no unit. Put (hours), (days) or the like in its name, or "
                f"(date) for a spreadsheet's day numbers. If it only orders the rows, add --time {clock.column!r}."
            )
        self._ids = f"the column {columns.subject} of a table" if columns.subject else ROWS_AS_PATIENTS
        self._check_shape(path, columns, clock)
        others = self._other_columns(sample, columns, clock, job)
        for rows in chain([first], batches):
            rows = with_dates(_of_patients(file, rows, columns.subject), day_numbers)
            base = self._who_and_when(rows, columns, clock)
            known = base["time"].is_not_null()
            if columns.code:
                base = base.with_columns(code=self._codes(rows, columns.code))
                known |= base["code"].str.contains(_TIMELESS).fill_null(False)
            base, rows = job.keep(base, known, "rows with no time"), rows.filter(known)
            yield self._measurements(rows, base, columns) if columns.code else base.with_columns(code=pl.lit(VISIT))
            if self._outcomes or not columns.code:
                yield self._labels(rows, base, is_long=bool(columns.code))
            for column, is_date in others.items():
                events = self._column_events(rows, base, column, file.headers[column], is_date)
                if columns.code or is_date:
                    self._once.update(events["code"].unique())
                    events = _first_of_each(events)
                yield events

    def _check_shape(self, path: Path, columns: Columns, clock: Clock | None) -> None:
        times = "no times" if not clock else "an order" if clock.is_order else "times"
        self._shape = self._shape or (bool(columns.code), times)
        if self._shape != (bool(columns.code), times):
            raise ClinmmError(
                f"{path}: its rows or times are of another kind than {self._paths[0]}'s. Make them alike."
            )

    def _other_columns(self, sample: Rows, columns: Columns, clock: Clock | None, job: Job) -> dict[str, bool]:
        """The columns with no role that become events, and whether each holds dates."""
        taken, kept = (*columns.roles(), job.site_by, clock and clock.time_of_day, columns.code and _TEXT), {}
        skipped: dict[str, list[str]] = {}
        for column in (name for name in sample.table.columns if name not in taken):
            is_date = is_dated(sample, column)
            if column in columns.category:
                kept[column] = False
            elif is_identifier(sample, column):
                skipped.setdefault("they only name or number the rows", []).append(column)
            elif is_date and not (clock and clock.has_dates):
                skipped.setdefault("they are dates, and --time names no column of dates", []).append(column)
            elif columns.code and not _describes_patients(sample, str(columns.subject), column):
                skipped.setdefault("they do not hold one fact about each patient", []).append(column)
            else:
                kept[column] = is_date
        job.remarks += [f"Columns not read, as {why}: {', '.join(names)}." for why, names in skipped.items()]
        return kept

    def _who_and_when(self, rows: Rows, columns: Columns, clock: Clock | None) -> pl.DataFrame:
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
            time=clock.read(rows) if clock else ADMISSION + pl.duration(microseconds=order),
            site=rows.text(job.site_by) if job.site_by else None,
        )

    def _codes(self, rows: Rows, column: str) -> pl.Series:
        """Codes that differ only in letter case are spelled as the commonest. `NA` is a code: it is sodium."""
        codes = rows.table[column].cast(pl.String) if rows.table[column].dtype == pl.String else rows.text(column)
        changes: dict[str, str | None] = {}
        for code, _ in codes.drop_nulls().rename("code").value_counts().sort("count", "code", descending=True).rows():
            usual = self._spellings.setdefault(column_name(code), code)
            if code in MISSING and code.lower() != "na":
                changes[code] = None
            elif usual != code:
                changes[code] = usual
        return codes.replace(changes) if changes else codes

    def _measurements(self, rows: Rows, base: pl.DataFrame, columns: Columns) -> pl.DataFrame:
        events = base.with_columns(cells.values(rows, columns.value, base["code"])) if columns.value else base
        if _TEXT in rows.table and columns.value != _TEXT:
            events = events.with_columns(pl.coalesce(rows.text(_TEXT), pl.col(f"^{_TEXT}$")))
        return events.with_columns(unit=pl.coalesce("^unit$", rows.text(columns.unit))) if columns.unit else events

    def _labels(self, rows: Rows, base: pl.DataFrame, *, is_long: bool) -> pl.DataFrame:
        """With no label's column, the rows still say when to predict."""
        labels = base.select("subject_id", "time")
        if self._outcomes:
            labels = labels.with_columns(self._outcomes.read(rows))
        return (labels.unique() if is_long else labels).drop_nulls("time").with_columns(code=pl.lit(LABEL_CODE))

    def _column_events(self, rows: Rows, base: pl.DataFrame, column: str, header: str, is_date: bool) -> pl.DataFrame:
        if is_date:
            return base.with_columns(cells.dated_events(rows, column)).drop_nulls(["code", "time"]).drop("site")
        found = cells.values(rows, column, column, coded=column in self._asked.category or cells.is_coded(column))
        is_number = found["numeric_value"].is_not_null()
        self._numbers[column] += int(is_number.sum())
        self._words[column] += found["code"].count() - int(is_number.sum())
        rows.job.describe(pl.DataFrame({"code": [column], "description": [header]}))
        unit = pl.when(is_number).then(pl.coalesce("unit", pl.lit(cells.header_unit(header), pl.String)))
        return base.with_columns(found).with_columns(unit=unit).drop_nulls(["code", "time"])

    def finish(self, events: pl.DataFrame, job: Job) -> pl.DataFrame:
        assert self._shape
        is_long, times = self._shape
        if self._once:
            repeats = pl.col("code").is_in(self._once)
            events = pl.concat([events.filter(~repeats), _first_of_each(events.filter(repeats))])
        if self._outcomes:
            is_label = pl.col("code") == LABEL_CODE
            labels = self._outcomes.settled(events.filter(is_label))
            events = pl.concat([events.filter(~is_label), _last_of_each_run(labels) if is_long else labels])
        elif is_long:
            rows = events.filter(~pl.col("code").is_in(self._once)) if self._once else events
            ends = rows.group_by("subject_id").agg(pl.col("time").max()).drop_nulls()
            events = pl.concat([events, ends.with_columns(code=pl.lit(LABEL_CODE))], how="diagonal")
        if is_long:
            events = with_deaths_by_discharge(events)
        if times != "times":
            day = pl.col("time").rank("dense").over("subject_id").cast(pl.Int64) - 1
            events = events.with_columns(time=ADMISSION + pl.duration(days=day))
            self._repeats |= bool((events["time"] > ADMISSION).any())
        return events

    def conclude(self, job: Job) -> None:
        if self._outcomes:
            job.remarks.append(self._outcomes.conclude(", ".join(map(str, self._paths))))
        if self._outcomes and self._shape and self._shape[0]:
            job.remarks.append(
                "A prediction is made at the last row of each label, and sees all rows until then. "
                "Remove those from after the time when you would want it."
            )
        for column, count in self._words.items():
            if 0 < count < self._numbers[column]:
                job.remarks.append(f"{column} is mostly numbers. Its {count:,} other cells were stored as words.")
        job.patient_ids = self._ids
        job.rows_apart = self._shape == (False, "no times")
        if job.rows_apart and self._repeats:
            job.remarks.append("The rows have no order, so each prediction sees its own row alone. --time gives one.")


def _tables_in(path: Path, job: Job) -> list[Path]:
    found = find_files([path], SUFFIXES, job) if path.is_dir() else [path]
    if not found:
        raise ClinmmError(f"{path}: holds no table ({', '.join(SUFFIXES)}). Name the files themselves.")
    return found


def _of_patients(file: TableFile, rows: Rows, subject: str | None) -> Rows:
    """Without the rows that are not a patient's, such as units under the header or a total at the end."""
    column = subject or next(name for name in file.columns if name in rows.table)
    ids = rows.text(column)

    def is_one_of(words: list[str]) -> pl.Series:
        cases = (str.lower, str.upper, str.title, str.capitalize, str)
        return ids.is_in([case(word) + end for word in words for case in cases for end in ("", ":")])

    unwanted = {
        "rows of totals": is_one_of(_TOTALS) & (bool(subject) or ids.is_unique()),
        "repeats of the header": is_one_of([file.headers[column]]),
        "rows with no patient id": ids.is_null() & bool(subject),
    }
    for reason, which in unwanted.items():
        rows.job.left_out[reason] += int(which.sum())
    gone = pl.select(pl.any_horizontal(*unwanted.values())).to_series().fill_null(False)
    return rows.filter(~gone) if gone.any() else rows


def _describes_patients(sample: Rows, subject: str, column: str) -> bool:
    """Whether the column differs between patients, and seldom within one."""
    pairs = pl.DataFrame({"who": sample.text(subject), "what": sample.text(column)}).drop_nulls().unique()
    return pairs["what"].n_unique() > 1 and len(pairs) <= 1.5 * pairs["who"].n_unique()


def _first_of_each(events: pl.DataFrame) -> pl.DataFrame:
    keys = [name for name in ("subject_id", "code", "numeric_value", "text_value") if name in events]
    is_date = pl.all_horizontal(True, *(pl.col(name).is_null() for name in keys[2:]))
    return events.sort("time").filter(pl.struct(*keys, pl.when(is_date).then("time")).is_first_distinct())


def _last_of_each_run(labels: pl.DataFrame) -> pl.DataFrame:
    """Measurements repeat their patient's label. One prediction is made for each run of a value, at its end."""
    value = pl.coalesce(pl.col("numeric_value").cast(pl.String), "text_value")
    labels = labels.filter(value.is_not_null() | (value.count().over("subject_id") == 0))
    labels = labels.sort("subject_id", "time", value)
    return labels.filter(
        pl.col("subject_id").ne_missing(pl.col("subject_id").shift(-1)) | value.ne_missing(value.shift(-1))
    )
