"""A study's codes, lengths of time and units, as a reader who has never seen a study file would say them."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from clinmm.study.task import TaskConfig

_PERIODS = {"m": "minute", "h": "hour", "d": "day"}
_UNITS = {"a": "years", "d": "days", "h": "hours", "1": "", "Cel": "°C", "[degF]": "°F", "[pH]": "", "{score}": ""}
_UNIT_PARTS = {"[Hg]": "Hg", "10*3": "thousand", "10*6": "million", "/uL": "/µL"}


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def listed(items: Iterable[str], most: int = 8) -> str:
    """The first `most` items, with commas between, and how many more there are."""
    texts = list(items)
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def task_in_words(task: "TaskConfig") -> "TaskConfig":
    """Return a copy to make sentences from, with MEDS_DEATH as death and 48h as 48 hours."""
    codes = {key: code_in_words(code) for key in ("index", "outcome", "discharge") if (code := getattr(task, key))}
    times = {"observe": duration_in_words(task.observe), "horizon": duration_in_words(task.horizon)}
    return task.model_copy(update=codes | times)


def code_in_words(code: str | list[str]) -> str:
    """A code of a vocabulary stays as it is."""
    if isinstance(code, list):
        return " or ".join(map(code_in_words, code))
    if not re.fullmatch("[A-Z]+(_[A-Z]+)+", code):
        return code
    return " ".join(word if word in ("ICU", "ED") else word.lower() for word in code.removeprefix("MEDS_").split("_"))


def duration_in_words(text: str) -> str:
    found = re.fullmatch(r"([\d.]+) ?([mhd])", text)
    return f"{found[1]} {_PERIODS[found[2]]}{'s' * (found[1] != '1')}" if found else text


def unit_in_words(unit: str | None) -> str:
    """From UCUM."""
    text = _UNITS.get(unit or "1", unit or "")
    for code, words in _UNIT_PARTS.items():
        text = text.replace(code, words)
    return text.strip("{}")
