"""Reading a few entries of a long audit log, without verifying its chain."""

import json
from sqlite3 import Row
from typing import Any

from clinmm.privacy.ledger import Ledger

PAGE_LENGTH = 50
# Inside an entry's values a quotation mark is escaped, so no text that a person gave can match these.
_ROUTINE = """(instr(entry, '"event": "request"') OR instr(entry, '"event": "release"'))"""
_APPROVAL = '"event": "approved", "study": "{}"'


def newest(ledger: Ledger, before: int | None, *, everything: bool) -> tuple[list[dict[str, Any]], int | None]:
    """Return a page of entries, newest first, and the `before` of the next page, if there is one.

    Requests and releases, of which a study has hundreds, are there only with `everything`.
    """
    query = f"SELECT * FROM audit WHERE number < ? AND (? OR NOT {_ROUTINE}) ORDER BY number DESC LIMIT ?"
    rows = ledger.database.rows(query, before or 2**62, everything, PAGE_LENGTH + 1)
    shown = rows[:PAGE_LENGTH]
    return [_entry(row) for row in shown], shown[-1]["number"] if len(rows) > PAGE_LENGTH else None


def approval_of(ledger: Ledger, study: str) -> dict[str, Any] | None:
    """Return the entry of a study's latest approval."""
    query = "SELECT * FROM audit WHERE instr(entry, ?) ORDER BY number DESC LIMIT 1"
    row = ledger.database.row(query, _APPROVAL.format(study)) if ledger.state(study) else None
    return _entry(row) if row else None


def _entry(row: Row) -> dict[str, Any]:
    try:
        details = dict(json.loads(row["entry"]))
        head = {key: str(details.pop(key)) for key in ("time", "event")}
    except (ValueError, TypeError, KeyError):
        details = {"text": str(row["entry"])}
        head = {"time": "", "event": "damaged"}
    return {"number": row["number"], **head, "study": str(details.pop("study", "")), "details": details}
