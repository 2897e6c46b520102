"""Opening the files of one import of tables, which may be alike, or be a table of patients with others beside it."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from clinmm.data.importers.column_roles import Columns, is_a_start
from clinmm.data.importers.header import words
from clinmm.data.importers.job import Job
from clinmm.data.importers.plain_table import PlainTable, named_columns, open_file, tables_of
from clinmm.data.importers.recipe import Recipe
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.table_file import TableFile
from clinmm.data.importers.time_column import is_dated
from clinmm.runtime.errors import ClinmmError

_PER_TABLE = ("subject", "time", "code", "value", "unit")


class TableSet:
    """The files by their names in the recipe. The tables that give the predictions are opened first."""

    def __init__(self, paths: Mapping[str, Path], asked: Columns, job: Job, *, may_lack_label: bool) -> None:
        self._paths = paths
        self._asked = asked
        self._job = job
        self._named = named_columns(asked, job.site_by, may_lack_label=may_lack_label)
        self._patients: list[pl.Series] = []
        self.has_dates = False
        """Whether a table that is still to be opened has dates for its times."""
        if not job.recipe.path and len(paths) > 1:
            job.recipe.beside = sorted({*job.recipe.beside, *self._find_beside()})
        self._beside = [name for name in paths if name in job.recipe.beside]
        if len(self._beside) == len(paths):
            raise ClinmmError(f"{', '.join(map(str, paths.values()))}: the table of the patients is missing. Add it.")

    def __iter__(self) -> Iterator[PlainTable]:
        job, asked = self._job, self._asked
        met: dict[str, None] = {}
        for name in sorted(self._paths, key=self._beside.__contains__):
            is_beside = name in self._beside
            file = open_file(self._paths[name], name, job, self._expected() if self._beside else self._named)
            met |= dict.fromkeys(file.columns)
            if self._beside:
                main, *others = self._tables_of(file, is_beside=is_beside, needs_start=self.has_dates and not is_beside)
            else:
                file.require([*self._named, *(() if job.recipe.path else asked.exclude)])
                main, *others = tables_of(file, asked, job.site_by)
            self.has_dates |= any(table.clock == "dates" for table in others)
            if is_beside:
                yield from (replace(each, is_beside=True, batches=self._listed(each)) for each in (main, *others))
            else:
                main = replace(main, has_others=bool(self._beside or others))
                yield replace(main, batches=self._listing(main)) if self._beside else main
                yield from others
        named = [*self._named, *(() if job.recipe.path else asked.exclude)]
        if absent := [name for name in named if not _own(name, list(met))]:
            raise ClinmmError(f"No table has a column {absent[0]}. Their columns are: {', '.join(list(met)[:60])}.")

    def _expected(self) -> list[str]:
        subject = self._asked.subject
        return [subject] if subject and "," not in subject else []

    def _tables_of(self, file: TableFile, *, is_beside: bool, needs_start: bool = False) -> list[PlainTable]:
        """Open one of several tables, with those options that name its own columns."""
        asked, site = self._asked, self._job.site_by
        own: dict[str, Any] = {role: _own(getattr(asked, role), file.columns) for role in _PER_TABLE}
        if asked.subject and not own["subject"]:
            raise ClinmmError(
                f"{file.path}: has no column {asked.subject}. Its columns are: {', '.join(file.columns[:60])}.\n"
                f"If the id has another name there, give both: --subject {_with(asked.subject, file.columns[0])}"
            )
        if not own["code"]:
            own |= {"value": None, "unit": None}
        if is_beside:
            outcomes = filter(None, (asked.label, asked.follow_up))
            own |= {"label": None, "follow_up": None, "predict_after": None, "exclude": [*asked.exclude, *outcomes]}
        if site and self._job.ids == "per-site":
            file.require([site])
        columns = replace(asked, one_row_per_patient=False, **own)
        return tables_of(file, columns, _own(site, file.columns), needs_start=needs_start)

    def _find_beside(self) -> list[str]:
        """Return the tables that add to another's patients. That is the one with the label, or else the widest."""
        job = self._job

        def trial(name: str) -> TableFile:
            recipe = Recipe(options=job.recipe.options.model_copy())
            scratch = replace(job, recipe=recipe, left_out=Counter(), remarks=[], descriptions=[], zone_examples={})
            return TableFile(self._paths[name], scratch, self._expected(), name=name)

        headers = {name: frozenset(trial(name).columns) for name in self._paths}
        if len(set(headers.values())) == 1 or self._asked.one_row_per_patient:
            return []
        examples = {header: name for name, header in headers.items()}
        tables = {header: self._tables_of(trial(name), is_beside=False)[0] for header, name in examples.items()}
        labelled = {header for header in tables if self._asked.label in header}

        def rank(header: frozenset[str]) -> tuple[bool, bool, bool]:
            return header not in labelled, bool(tables[header].columns.code), tables[header].clock != "no times"

        first = min(map(rank, tables))
        main = [tables[header] for header in tables if rank(header) == first]
        shared = {name for table in main for name in table.free}

        def is_beside(header: frozenset[str]) -> bool:
            table = tables[header]
            if table.columns.code:
                return not main[0].columns.code
            return (
                rank(header) != first and header not in labelled and 2 * len(shared & {*table.free}) <= len(table.free)
            )

        beside = [name for name, header in headers.items() if is_beside(header)]
        self.has_dates = any(tables[headers[name]].clock == "dates" for name in beside)
        return beside

    def _keys(self, table: PlainTable, rows: Rows) -> pl.Series:
        return rows.ids(str(table.columns.subject))

    def _listing(self, table: PlainTable) -> Iterator[Rows]:
        """Yield the rows of a table that gives the predictions, and remember its patients."""
        time = table.format.roles.get("time")
        if table.file.is_new and time and not table.columns.code and not is_a_start(time):
            raise ClinmmError(
                f"{table.file.path}: is {time} when the prediction is made? It would see the other tables up to then.\n"
                f"If so, add: --time {_with(self._asked.time, time)}\n"
                f"If it is when the outcome was seen, add: --exclude {shlex.quote(time)}"
            )
        for rows in table.batches:
            self._patients.append(self._keys(table, rows).unique())
            yield rows

    def _listed(self, table: PlainTable) -> Iterator[Rows]:
        """Yield the rows of a table beside that, less those of patients whom it does not have."""
        patients, count = pl.concat(self._patients).implode(), 0
        for rows in table.batches:
            if not count:
                self._check_roles(table, rows)
            is_listed = self._keys(table, rows).is_in(patients)
            rows.job.left_out[f"rows of {table.file.path.name} of an unlisted patient"] += int((~is_listed).sum())
            count += int(is_listed.sum())
            if is_listed.any():
                yield rows.filter(is_listed)
        if not count:
            main = ", ".join(path.name for name, path in self._paths.items() if name not in self._beside)
            raise ClinmmError(
                f"{table.file.path}: none of its {table.columns.subject} is a patient of {main}. Write the ids alike, "
                "with the same leading zeros. If these are other patients, give both tables the same columns."
            )

    def _check_roles(self, table: PlainTable, rows: Rows) -> None:
        """Raise if the table seems to have codes or times that no option names. With no time, a row is always seen."""
        columns, asked, path = table.columns, self._asked, table.file.path
        values = [name for name in table.free if re.fullmatch("(numeric )?value(num)?|result", words(name))]
        dated = [name for name in table.free if is_dated(rows, name)]
        others = [name for name in table.free if name not in (*values, *dated)]
        keys = [name for name in (columns.subject, table.site, columns.code) if name]
        repeats = rows.table.select(keys).is_duplicated().any() and (columns.value or not columns.code)
        if repeats and values and others and not (columns.code or values[0] in columns.category):
            value = f" --value {_with(asked.value, values[0])}"
            offers = " or ".join(f"--code {_with(asked.code, name)}{value}" for name in others[:4])
            raise ClinmmError(f"{path}: which column says what each {values[0]} measures? Name it, as in: {offers}")
        if not (columns.time or table.is_known) and (repeats or (columns.code and dated)):
            times = (dated or table.free or ["COLUMN"])[:4]
            offers = " or ".join(f"--time {_with(asked.time, name)}" for name in times)
            raise ClinmmError(
                f"{path}: when was each row known? With no time, a prediction would see rows from after it. "
                f"Name the column, as in: {offers}"
            )


def _with(option: str | None, name: str) -> str:
    """Return an option's value with one more column, quoted for a shell."""
    return shlex.quote(f"{option},{name}" if option else name)


def _own(option: str | None, columns: Sequence[str]) -> str | None:
    """Return the column that an option names among these. It may name one for each table, with commas between."""
    names = [option, *map(str.strip, option.split(","))] if option else []
    return next((name for name in names if name in columns), None)
