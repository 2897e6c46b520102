"""Checks on the arguments of the Python API, and its errors reworded from command-line options to those arguments."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from clinmm.data.importers.options import Options
from clinmm.runtime.errors import ClinmmError, file_problem

PathLike = str | os.PathLike[str]

_OTHERS = ("out", "overwrite", "recipe", "new_recipe", "labels", "data_until", "followed_until", "start_from", "accept")
_ARGUMENTS = {f"--{name.replace('_', '-')}": name for name in (*Options.model_fields, *_OTHERS)}
_ARGUMENTS |= {"--site-by": "site", "--class": "classes", "--data": "sites"}
_ARGUMENTS |= {"--patients": "patients", "--rate": "rate", "--auroc": "auroc"}
_SWITCHES = ("one_row_per_patient", "overwrite", "new_recipe", "accept")
_LISTS = ("positive", "unknown", "known", "competing", "exclude", "category", "classes", "predict_from", "label_from")
_PHRASES = {
    r"`clinmm check STUDY --data SITES`|`clinmm check`": "`study.check(sites)`",
    r"`clinmm plan`": "`study.plan(sites)`",
    r"`clinmm import( table| --out)?`": "`Sites.from_frame`",
    r"`clinmm new` without --from": "a built-in study, with `Study.load`",
    r"Leave out --from, and edit the file": "Use `Study.load` and `replace`",
    r"Edit the file from `clinmm new (\S+)`": r'Use `Study.load("\1")` and `replace`',
    r"--data SITES, a folder from": "sites=, from",
    r"--site-by file, or a table's column of sites": "site=",
    r"--set (\w+)\.(\w+)=([\d.]+\d)": r'`replace(\1={"\2": \3})`',
    r"A check with --unmapped lists them": "`study.check(sites).sites` lists them as unmapped",
}
_OPTION = rf"(?<![\w'\"/-])({'|'.join(_ARGUMENTS)})(?![\w-])"
_ANY_VALUE = r"""(?:'[^'\n]*'|"'"|[^\s'])+"""
_KNOWN_VALUE = r"(?:day-first|month-first|point|comma|shared|per-site|Europe/Berlin|YYYY-MM-DD|CODE)\b|\S+(?=: )"


def as_path(value: object, argument: str) -> Path:
    """Return an absolute path, which a later change of the working folder leaves valid."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ClinmmError(f"{argument} should be a path, but is {described(value)}.")
    return Path(value).expanduser().absolute()


def as_texts(values: object) -> list[str]:
    """Return one value, or each of several, as text."""
    several = isinstance(values, Iterable) and not isinstance(values, str)
    return [str(each) for each in (values if several else [values]) if each is not None]  # type: ignore[attr-defined]


def described(value: object) -> str:
    """Return a few words for a wrong argument, with nothing of a table's contents."""
    return repr(value) if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"


@contextmanager
def python_errors(out: str = "out=") -> Iterator[None]:
    """Raise every error that a user can act on as a `ClinmmError` in Python's terms. `out` is the word for --out."""
    try:
        yield
    except ClinmmError as error:
        raise ClinmmError(in_python_terms(str(error)).replace(" out=", f" {out}")) from None
    except OSError as error:
        raise ClinmmError(file_problem(error)) from None


def in_python_terms(text: str) -> str:
    """Return a command's message with each option written as an argument: `subject='mrn'` for `--subject mrn`."""
    for phrase, replacement in _PHRASES.items():
        text = re.sub(phrase, replacement, text)
    # What follows a colon is there to be pasted, so each of its options has a value.
    text = re.sub(rf"(?<=: ){_OPTION}.*", lambda found: _rewritten(found[0], _ANY_VALUE), text)
    return _rewritten(text, _KNOWN_VALUE)


def _rewritten(text: str, value: str) -> str:
    """Rewrite each run of options. One that is repeated becomes a list."""
    option = rf"{_OPTION}(?: (?!--)({value}))?"

    def arguments(run: re.Match[str]) -> str:
        values = defaultdict[str, list[str]](list)
        for flag, quoted in re.compile(option).findall(text, run.start(), run.end() + 2):
            values[_ARGUMENTS[flag]] += shlex.split(quoted) if quoted.startswith("'") else [quoted] * bool(quoted)
        return ", ".join(_argument(name, given) for name, given in values.items())

    return re.sub(rf"{option}(?: {option})*", arguments, text)


def _argument(name: str, values: list[str]) -> str:
    if name in _SWITCHES:
        return " ".join([f"{name}=True", *values])
    if not values or name in ("deal", "pool_below"):
        return f"{name}={''.join(values)}"
    return f"{name}={values if name in _LISTS else values[0]!r}"
