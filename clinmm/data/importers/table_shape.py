"""The shape that the tables of one import have together, and whether each suits the options and the others."""

from clinmm.data.importers.column_roles import Columns
from clinmm.data.importers.job import Job
from clinmm.data.importers.plain_table import Clock, PlainTable
from clinmm.data.importers.prediction_times import QUESTION
from clinmm.runtime.errors import ClinmmError

_NO_MEASUREMENTS = "--predict-after is for measurements with times, one to a row. Leave it out."


class Shape:
    """What the tables that give the predictions are like, and what is beside them. Each table is `add`ed in turn."""

    def __init__(self, asked: Columns) -> None:
        self._asked = asked
        self._first: PlainTable | None = None
        self._is_redcap = False
        self.is_long = False
        """Whether each row is one measurement."""
        self.clock: Clock = "no times"
        self.clocks: set[Clock] = set()
        """Those of all tables that have times, where some are beside others."""
        self.has_others = False
        self.has_measurements = False
        """Whether a table beside has times."""

    @property
    def is_timed(self) -> bool:
        return self.clock in ("dates", "numbers")

    def add(self, table: PlainTable) -> None:
        """Raise unless the table suits the options, and the tables before it."""
        asked, columns, path = self._asked, table.columns, table.file.path
        self._is_redcap |= bool(table.format.record)
        if table.is_beside or table.has_others:
            self.has_others = True
            self.clocks |= {table.clock} - {"no times"}
            if len(self.clocks) > 1 or (table.is_beside and table.clock == "an order"):
                raise ClinmmError(
                    f"{path}: {columns.time} cannot be compared with the other tables' times. Give dates in all of "
                    "them, or in all of them numbers that count from one start, with a unit in the column's name."
                )
        if table.is_beside:
            self.has_measurements |= bool(columns.time)
            return
        if not self._first:
            self._first = table
            self.is_long = bool(columns.code)
            self.clock = table.clock
        is_alike = table.clock == self.clock or {table.clock, self.clock} == {"dates", "numbers"}
        if self.is_long != bool(columns.code) or not is_alike:
            first = self._first.file.path
            raise ClinmmError(f"{path}: its rows or times are of another kind than {first}'s. Make them alike.")
        if asked.follow_up and columns.code:
            raise ClinmmError(f"{path}: --follow-up needs one row for each patient or visit. Widen the table.")
        if asked.predict_after and not (columns.code and columns.time) and not table.has_others:
            raise ClinmmError(f"{path}: {_NO_MEASUREMENTS}")
        if asked.follow_up and asked.predict_after:
            raise ClinmmError(f"{path}: --follow-up counts from a patient's first row. Leave out --predict-after.")
        if columns.code and not columns.time and table.has_others:
            raise ClinmmError(f"{path}: beside other tables, its measurements need times. Name them with --time.")
        if columns.code and columns.time and columns.label and not asked.predict_after:
            raise ClinmmError(f"{path}: {QUESTION}")

    def conclude(self, where: str, job: Job) -> None:
        """Raise if an option suited no table, and remark on when the predictions are made."""
        asked = self._asked
        if asked.predict_after and not (self.is_long or self.has_measurements):
            raise ClinmmError(f"{where}: {_NO_MEASUREMENTS}")
        if (asked.predict_from or asked.label_from) and not (self._is_redcap or job.recipe.path):
            raise ClinmmError(f"{where}: has no events of REDCap. Leave out --predict-from and --label-from.")
        if self.has_measurements and self.is_timed and not (self.is_long or asked.predict_after):
            job.remarks.append(
                "Each prediction is made at its row's time, and sees the other tables up to then. "
                "To predict later, add such as: --predict-after 24h"
            )
