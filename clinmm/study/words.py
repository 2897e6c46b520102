"""A study's codes, lengths of time and units, as a reader who has never seen a study file would say them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

_PERIODS = {"m": "minute", "h": "hour", "d": "day"}
_UNITS = {"a": "years", "d": "days", "h": "hours", "1": "", "Cel": "°C", "[degF]": "°F", "[pH]": "", "{score}": ""}
_UNIT_PARTS = {"[Hg]": "Hg", "10*3": "thousand", "10*6": "million", "/uL": "/µL"}


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def listed(items: Iterable[str], most: int = 8) -> str:
    """The first `most` items, with commas between, and how many more there are."""
    texts = list(items)
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def task_in_words(task: Mapping[str, Any]) -> dict[str, Any]:
    """The same table, with MEDS_DEATH as death and 48h as 48 hours. A code of a vocabulary stays as it is."""
    changed = dict(task)
    for key in ("index", "outcome", "discharge"):
        if re.fullmatch("[A-Z]+(_[A-Z]+)+", task.get(key) or ""):
            words = task[key].removeprefix("MEDS_").split("_")
            changed[key] = " ".join(word if word in ("ICU", "ED") else word.lower() for word in words)
    for key in ("observe", "horizon"):
        if task.get(key):
            changed[key] = duration_in_words(task[key])
    return changed


def duration_in_words(text: str) -> str:
    found = re.fullmatch(r"([\d.]+) ?([mhd])", text)
    return f"{found[1]} {_PERIODS[found[2]]}{'s' * (found[1] != '1')}" if found else text


def unit_in_words(unit: str | None) -> str:
    """From UCUM."""
    text = _UNITS.get(unit or "1", unit or "")
    for code, words in _UNIT_PARTS.items():
        text = text.replace(code, words)
    return text.strip("{}")
