"""Reading an export of REDCap, which has a row for each event of a record and each repeat of an instrument.

The rows that are known at the prediction are joined into one, and the label is brought to it from its own row.
"""

import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NoReturn

import meds
import polars as pl

from clinmm.data.importers.cells import date_code
from clinmm.data.importers.column_roles import IDENTIFIER, PATIENT_ID, Columns, missing_id_error
from clinmm.data.importers.header import words
from clinmm.data.importers.patient_rows import patient_rows
from clinmm.data.importers.recipe import NOT_READ
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.table_file import TableFile
from clinmm.data.importers.time_column import has_day_numbers, is_dated
from clinmm.runtime.errors import ClinmmError
from clinmm.study.words import listed

_KEYS = ("event name", "repeat instrument", "repeat instance", "data access group")
"""REDCap's own columns. An export of raw values has `redcap` before each."""
_OF_FORMS = r".+_complete|complete\?|(redcap_)?survey.(identifier|timestamp)"
_UNREAD = f"{NOT_READ}REDCap's record of its forms"
_ARM = r"_arm_(\d+)(_.*)?$"
_ONCE = "non_repeating"
"""The name of a record's first row, in a project with no events."""
_BASELINE = r"baseline|enrol|screen|admi[st]|random|inclusion|intake|(^|_)(day|week|month)_?0$|^(visit|event)_?[01]$"
_RECORD, _EVENT, _INSTRUMENT, _PART, _NUMBER = (f"\0{name}" for name in ("record", "event", "form", "part", "number"))
"""Columns that are added. A row's part is its repeating instrument, or else its event."""


def is_export(columns: Collection[str]) -> bool:
    """Whether a table with these columns has REDCap's events or repeating instruments."""
    event, instrument, instance, group = (_own(columns, key) for key in _KEYS)
    is_sure = event == "redcap_event_name" or group or "complete?" in columns
    return bool((event and is_sure) or (instance and (event or instrument)))


def own_columns(file: TableFile, asked: Columns, site: str | None) -> list[str]:
    """Return the columns that say whether each form is complete, which are not read unless an option names them."""
    kinds = file.job.recipe.columns
    named = (*asked.roles(), *asked.category, site)
    found = [name for name in file.columns if re.fullmatch(_OF_FORMS, name) and name not in named]
    is_redcap = is_export(file.columns) or _own(file.columns, _KEYS[-1]) or words(file.columns[0]) == "record id"
    if file.is_new and is_redcap:
        kinds |= dict.fromkeys(found, _UNREAD)
    return [name for name in found if kinds.get(name) == _UNREAD]


class Export:
    """An export, held whole. `predictions` has a row for each, and `columns` the options with its patient's id."""

    def __init__(self, file: TableFile, batches: Sequence[Rows], asked: Columns, site: str | None) -> None:
        self._file = file
        self._options = file.job.recipe.options
        numbers = pl.concat([rows.numbers for rows in batches if rows.numbers is not None])
        self._rows = replace(batches[0], table=pl.concat([rows.table for rows in batches]), numbers=numbers)
        self._keys = [_own(self._rows.table.columns, key) for key in _KEYS]
        record = self._record_column(asked)
        self._rows = patient_rows(file, self._rows, record)
        ids = [name for name in self._rows.table.columns if re.fullmatch(PATIENT_ID, words(name))]
        self._fixed = [name for name in dict.fromkeys([record, asked.subject, *ids, site]) if name]
        self._table = self._with_parts(record, str(asked.label))
        if file.is_new and not asked.subject and not ids:
            file.format.roles["subject"] = record
        self.columns = replace(asked, subject=asked.subject or file.format.roles.get("subject"))
        if record not in (self.columns.subject, *ids, *asked.roles(), site):
            self._table = self._table.drop(record)
            file.job.recipe.columns[record] = f"{NOT_READ}they only name or number the rows or the patients"
        self._outcomes = [name for name in (asked.label, asked.follow_up) if name and name in self._table]
        self._label_from = self._choose_label_from(asked.label)
        self._predict_from = self._choose_predict_from()
        self.label_rows: dict[int, int] = {}
        """The number of the row that has each prediction's label, by that of the prediction's own."""
        self.predictions = self._as_rows(self._joined(asked.label))
        self.has_dated_instruments = any(self._date_of(self._as_rows(own)) for own in self._repeats().values())

    def instruments(self, *, has_dates: bool) -> dict[str, Rows]:
        """Return the rows of each repeating instrument that is read. If the prediction `has_dates`, theirs decide."""
        job, format = self._file.job, self._file.format
        found = {}
        for name, own in self._repeats().items():
            rows = self._as_rows(own)
            if self._file.is_new and ((date := has_dates and self._date_of(rows)) or name in self._predict_from):
                format.instruments[name] = date or ""
                format.day_numbers += [date] if date and has_day_numbers(rows, date) else []
            if name in format.instruments:
                found[name] = rows
            else:
                job.left_out[f"rows of the repeating instrument {name}"] += len(own)
                job.remarks.append(
                    f"The instrument {name} repeats, and no date shows which rows precede the prediction. "
                    f"If all do, add: {_flags('--predict-from', [*self._predict_from, name])}"
                )
        read = {name for rows in (self.predictions, *found.values()) for name in rows.table.columns}
        for name in self._rows.table.columns if self._file.is_new else ():
            if name not in (*read, *self._keys):
                job.recipe.columns.setdefault(name, f"{NOT_READ}empty in the rows that the predictions see")
        return found

    def _record_column(self, asked: Columns) -> str:
        """Return the column that names each row's record. REDCap puts it first, and --subject may be another."""
        rows, format = self._rows, self._file.format
        names = [name for name in rows.table.columns if name not in self._keys and not name.startswith("unnamed ")]
        names.sort(key=lambda name: words(name) != "record id")
        if not format.record and asked.subject and not rows.text(asked.subject).has_nulls():
            is_key = not rows.table.select(asked.subject, *filter(None, self._keys)).is_duplicated().any()
            format.record = asked.subject if is_key else None
        if not format.record and not re.fullmatch(f"{IDENTIFIER}|{PATIENT_ID}", words(names[0])) and not asked.subject:
            raise missing_id_error(rows, names, may_be_rows=False)
        format.record = format.record or names[0]
        self._file.require([format.record])
        return format.record

    def _with_parts(self, record: str, label: str) -> pl.DataFrame:
        """Return the table with the added columns, and with a record's ids and site on all of its rows."""
        rows = self._rows
        blank = pl.Series(dtype=pl.String).clear(len(rows))
        event, instrument, instance, group = (rows.text(name) if name else blank for name in self._keys)
        event, instrument = (
            cells.replace({text: _name(text) for text in cells.drop_nulls().unique()}) for cells in (event, instrument)
        )
        group = group if self._file.job.ids == "per-site" else blank
        keys = pl.DataFrame({"record": rows.ids(record), "group": group, "a": event, "b": instrument, "c": instance})
        cause = (
            "has two rows of one event and instance. Export it again with all of REDCap's own columns. If each site "
            "numbers its own records, add --ids per-site"
        )
        rows.refuse(keys.is_duplicated(), record, cause)
        added = {
            _RECORD: keys.select(pl.struct("record", "group").rank("dense")).to_series(),
            _EVENT: event.str.replace(_ARM, "").fill_null(_ONCE),
            _INSTRUMENT: instrument,
            _NUMBER: rows.numbers,
        }
        # R writes NA for a blank, which must not replace an earlier event's value. A label's ? means unknown.
        table = rows.table.with_columns(rows.text(name) for name in rows.table.select(pl.col(pl.String)).columns)
        if label in table:
            table = table.with_columns(rows.text(label).set(rows.table[label].cast(pl.String).eq_missing("?"), "?"))
        table = table.drop(name for name in self._keys if name and name not in self._fixed)
        table = table.with_columns(**added).with_columns(pl.coalesce(_INSTRUMENT, _EVENT).alias(_PART))
        if (arm := event.str.extract(_ARM)).count():
            table = table.with_columns(redcap_arm="arm " + arm)
            self._file.headers["redcap_arm"] = "Arm"
        return table.with_columns(pl.col(self._fixed).drop_nulls().first().over(_RECORD))

    def _choose_label_from(self, label: str | None) -> list[str]:
        if self._options.label_from or label not in self._outcomes:
            return self._named("--label-from", self._options.label_from)
        filled = self._table.filter(self._rows.text(str(label)).is_not_null())
        if filled.is_empty():
            raise ClinmmError(f"{self._file.path}: the column {label} is empty. Name another with --label.")
        parts = filled[_PART].unique(maintain_order=True).to_list()
        if len(parts) > 1 or filled[_RECORD].is_duplicated().any():
            offers = " or ".join(_flags("--label-from", [part]) for part in reversed(parts))
            self._ask(
                f"{label} is filled in on several rows of a record, or in several events. Where is the outcome?\n"
                f"Of the events or instruments that you name, a record's last value is taken. Add such as: {offers}"
            )
        self._options.label_from = parts
        return parts

    def _choose_predict_from(self) -> list[str]:
        """Return the parts that a prediction sees. Unasked, that is the only event, or a baseline before the label."""
        if self._options.predict_from:
            return self._named("--predict-from", self._options.predict_from)
        table = self._table
        is_label = pl.col(_PART).is_in(self._label_from)
        is_earlier = (pl.col(_NUMBER) < pl.col(_NUMBER).filter(is_label).min().over(_RECORD)) | (not self._label_from)
        plain = table.filter(pl.col(_INSTRUMENT).is_null())
        events = plain[_PART].unique(maintain_order=True).to_list()
        earlier = table.filter(is_earlier, pl.col(_INSTRUMENT).is_null())[_PART].unique(maintain_order=True).to_list()
        if len(events) == 1 and self._label_from in ([], events):
            chosen = events
        elif len(earlier) == 1 and re.search(_BASELINE, earlier[0]):
            chosen = earlier
        else:
            chosen = []
        if not chosen or plain.filter(pl.col(_PART) == chosen[0])[_RECORD].is_duplicated().any():
            lines = [f"what is known when the prediction is made? The export has: {listed(self._parts(), 40)}."]
            if earlier:
                offers = " or ".join(
                    _flags("--predict-from", earlier[: count + 1]) for count in range(len(earlier))[:2]
                )
                lines.append(f"Name each event or instrument that comes before it, as in: {offers}")
            if self._label_from:
                own = _flags("--predict-from", [*earlier[:1], *self._label_from])
                lines.append(f"To predict each label from its own row, if all of that is known first, add: {own}")
            self._ask("\n".join(lines))
        self._options.predict_from = chosen
        return chosen

    def _joined(self, label: str | None) -> pl.DataFrame:
        """Return a row for each prediction. Of the rows that it sees, a later one's cells replace an earlier one's."""
        table, job, part = self._table, self._file.job, pl.col(_PART)
        own = set(self._label_from) & set(self._predict_from)
        if own and own != set(self._label_from):
            self._ask("--predict-from names some of --label-from's events. Name all of them, or none.")
        is_seen = part.is_in(self._predict_from) & pl.col(_INSTRUMENT).is_null() & ~part.is_in(own)
        last = pl.all().drop_nulls().last()
        seen = table.filter(is_seen).drop(self._outcomes).group_by(_RECORD, maintain_order=True).agg(last)
        labels = table.filter(part.is_in(self._label_from))
        if own:
            found = _filled(labels, seen)
        else:
            given = labels.select(_RECORD, *self._outcomes).group_by(_RECORD).agg(last)
            found = seen.join(given, _RECORD, "left", maintain_order="left")
            if label in self._outcomes:  # Among dates a blank means no outcome, which needs the row to be there.
                has_row = found[_RECORD].is_in(given[_RECORD].implode())
                found = found.with_columns(found[str(label)].set(~has_row, "?"))
                sources = labels.drop_nulls(label).group_by(_RECORD).agg(pl.col(_NUMBER).last())
                self.label_rows = dict(seen.select(_RECORD, own=_NUMBER).join(sources, _RECORD)["own", _NUMBER].rows())
        if found.is_empty() or (len(labels) and not labels[_RECORD].is_in(found[_RECORD].implode()).any()):
            self._ask(
                f"no record has both {listed(self._predict_from)} and a label. Check --subject and --predict-from."
            )
        is_used = is_seen | part.is_in(self._label_from) | self._is_repeat()
        job.left_out["rows of events that the predictions do not see"] += len(table.filter(~is_used))
        lost = table[_RECORD].n_unique() - found[_RECORD].n_unique()
        job.left_out[f"records with no row of {listed(own or self._predict_from)}"] += lost
        self._table = table.filter(pl.col(_RECORD).is_in(found[_RECORD].implode()))
        return found

    def _is_repeat(self) -> pl.Expr:
        """Whether a row is of an instrument that repeats within an event that the predictions see."""
        is_seen = pl.col(_EVENT).is_in(self._predict_from)
        return pl.col(_INSTRUMENT).is_not_null() & ~pl.col(_PART).is_in(self._label_from) & is_seen

    def _repeats(self) -> dict[str, pl.DataFrame]:
        parts = self._table.filter(self._is_repeat()).drop("redcap_arm", *self._outcomes, strict=False)
        return {name: own for (name,), own in parts.partition_by(_PART, as_dict=True).items()}

    def _as_rows(self, table: pl.DataFrame) -> Rows:
        """Return the table without the added columns and, in a new recipe, without the empty ones."""
        kept = (*self._fixed, *self.columns.roles(), *self.columns.category)
        cells = [column for column in table if not column.name.startswith("\0")]
        cells = [column for column in cells if column.count() or column.name in kept or not self._file.is_new]
        return replace(self._rows, table=pl.DataFrame(cells), numbers=table[_NUMBER])

    def _date_of(self, rows: Rows) -> str | None:
        """Return an instrument's column of dates, if it has just one."""
        names = [name for name in rows.table.columns if name not in self._fixed and date_code(name) != meds.birth_code]
        dated = [name for name in names if is_dated(rows, name) or has_day_numbers(rows, name)]
        return dated[0] if len(dated) == 1 else None

    def _parts(self) -> list[str]:
        return self._table[_PART].unique(maintain_order=True).to_list()

    def _named(self, option: str, given: Iterable[str]) -> list[str]:
        names = [re.sub(_ARM, "", _name(text)) for text in given]
        if not self._file.job.recipe.path and (absent := [name for name in names if name not in self._parts()]):
            self._ask(
                f"has no event or repeating instrument {absent[0]}. Give {option} one of: {listed(self._parts(), 40)}."
            )
        return names

    def _ask(self, text: str) -> NoReturn:
        raise ClinmmError(f"{self._file.path}: {text}")


def _own(columns: Iterable[str], key: str) -> str | None:
    return next((name for name in columns if words(name).removeprefix("redcap ") == key), None)


def _name(text: str) -> str:
    """Return an event's name as a raw export spells it: `day_30_arm_1_drug` for `Day 30 (Arm 1: Drug)`."""
    return words(text.lower()).replace(" ", "_")


def _flags(option: str, names: Iterable[str]) -> str:
    return " ".join(f"{option} {shlex.quote(name)}" for name in dict.fromkeys(names))


def _filled(rows: pl.DataFrame, records: pl.DataFrame) -> pl.DataFrame:
    """Return the rows with each blank cell filled from their record's."""
    theirs = rows.select(_RECORD).join(records, _RECORD, "left", maintain_order="left")
    return rows.with_columns(rows[column.name].fill_null(column) for column in theirs)
