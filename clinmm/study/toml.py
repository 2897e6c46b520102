"""Reading a TOML file that a person wrote, and saying what is wrong with it."""

import difflib
import re
import tomllib
from collections.abc import Sequence
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from clinmm.runtime.errors import MOST_PROBLEMS_SHOWN, ClinmmError
from clinmm.study.registry import METHODS, TASKS
from clinmm.study.table import Table

_UNIONS = {"task": TASKS, "training": METHODS}
# Each pattern is sought in the faulty line, followed by the parser's message on a line of its own.
_HINTS = (
    (r"\nCannot (overwrite|declare)|\nDuplicate", "A key or a [heading] may appear only once. Join the two."),
    (r"^[^#]*[\xa0\u2000-\u200d\u202f\u3000]", "It has a no-break or other special space. Type a plain one."),
    (r"^[^#]*[\u2018-\u201e]", 'Use "straight quotes".'),
    (r"\nUnescaped|\nInvalid hex", "Text with a backslash goes in 'single quotes'."),
    (r"^[^=\"'#\[\n]*[^\x00-\x20\w.=\"'#\[-][^=\n]*=|^[\w-]+ +\w[^=\n]*=", 'Put a key like this one in "quotes".'),
    ("", 'Lines read key = value, with text in "straight quotes", decimal points, and true or false in lower case.'),
)
MOST_DEPTH = 32
MOST_TOKENS = 600_000
LONGEST_WORD = 1000
_TOKEN = re.compile(
    r"""(?s)\"{3}.*?(?:"{3,5}|\Z)|'{3}.*?(?:'{3,5}|\Z)|"[^"\n]*"?|'[^'\n]*'?|#[^\n]*|[.,\[\]{}]|\n\s*|(\w[\w-]*)"""
)


def read_toml(text: str, source: object) -> dict[str, Any]:
    """Return the content of a TOML text. Raises with the line and a remedy if it is not valid, or past a limit."""
    if limit := _limit_passed(text):
        raise ClinmmError(f"{source}: {limit}. Check that it is the right file.")
    try:
        return tomllib.loads(text)
    except ValueError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = (text.split("\n")[int(at[1]) - 1] if at else text.rstrip().rpartition("\n")[2])[:200].strip(" \t")
        hints = (hint for pattern, hint in _HINTS if re.search(pattern, f"{line}\n{error}"))
        raise ClinmmError(f"{source}: not valid TOML: {error}, in {line!r}. {next(hints)}") from None


def _limit_passed(text: str) -> str | None:
    """The limit that the text passes, if any. tomllib's memory grows with the square of a dotted key's length."""
    depths = [0]
    dots = 0
    unescaped = text.replace("\\\\", "__").replace('\\"', "__")
    for count, token in enumerate(_TOKEN.finditer(unescaped), 1):
        mark = unescaped[token.start()]
        if mark in "[{":
            depths.append(depths[-1] + dots + 1)
        elif mark in "]}" and depths[-1]:
            depths.pop()
        dots = 0 if mark in "[]{},\n" else dots + (mark == ".")
        if depths[-1] + dots > MOST_DEPTH:
            return f"a dotted key, a list or a table is nested too deeply, past the limit of {MOST_DEPTH} levels"
        if token[1] and len(token[1]) > LONGEST_WORD:
            return f"a number or an unquoted key is longer than the limit of {LONGEST_WORD:,} characters"
        if count > MOST_TOKENS:
            return f"has more than the limit of {MOST_TOKENS:,} keys, values and separators"
    return None


def explain_problems(
    error: ValidationError, source: str, root: type[Table], overridden: Sequence[str] = ()
) -> list[str]:
    """Return a message for each of the problems. Those past the ones shown are only counted, and so are empty."""
    shown = error.errors(include_url=False)[:MOST_PROBLEMS_SHOWN]
    messages = [_explain_problem(problem, source, root, overridden) for problem in shown]
    return messages + [""] * (error.error_count() - len(shown))


def _explain_problem(problem: ErrorDetails, source: str, root: type[Table], overridden: Sequence[str]) -> str:
    """Return a validation error as a message with its remedy. `overridden` lists the keys that came from --set."""
    path = [str(part) for part in problem["loc"]]
    tables = _tables_in(root)
    for title, registry in _UNIONS.items():
        if title in tables and path[:1] == [title] and path[1:] and path[1] in registry:
            tables[title] = registry.part(path.pop(1), "Config")  # pydantic names the union's member after the table.
    key = ".".join(part[:200] for part in path)
    where = "--set" if any(f"{name}.".startswith(f"{key}.") for name in overridden) else source
    if problem["type"] == "extra_forbidden":
        return f"{where}: unknown key {key}. {_suggest(path, root, tables)}"
    if problem["type"] == "missing":
        return f"{where}: {key} is missing. Add it; `clinmm new` writes an example."
    if problem["type"] == "model_type":
        return f"{where}: {key} is a table. Set one of its keys, such as {key}.KEY, or write it under [{key}]."
    cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
    if problem["type"] in ("int_type", "float_type", "bool_type") and isinstance(problem["input"], str):
        cause += ", with no quotes"
    if isinstance(problem["input"], str | int | float):
        return f"{where}: {key} is {problem['input']!r:.80}, but {cause}."
    return ": ".join(filter(None, (where, key, cause))) + "."


def _suggest(path: list[str], root: type[Table], tables: dict[str, type[Table]]) -> str:
    *parents, leaf = path
    here = root
    for parent in parents:  # The name of a feature is no table.
        here = (tables if here is root else _tables_in(here)).get(parent, here)
    keys = list(here.model_fields)
    elsewhere = [f"{title}.{leaf}" for title, table in tables.items() if leaf in table.model_fields]
    for title, registry in _UNIONS.items():
        owners = [name for name in registry if title in tables and leaf in registry.part(name, "Config").model_fields]
        if owners and parents == [title]:
            return f'It needs {registry.key} = "{owners[0]}". Set that, or remove it.'
        if owners:
            elsewhere.append(f"{title}.{leaf}")
    if close := elsewhere or difflib.get_close_matches(leaf[:200].lower(), keys, n=1):
        return f"Did you mean {close[0]}?"
    return f"Remove it, or use one of: {', '.join(keys)}."


def _tables_in(table: type[Table]) -> dict[str, type[Table]]:
    return {
        title: kind
        for title, field in table.model_fields.items()
        for kind in (field.annotation, *get_args(field.annotation))
        if isinstance(kind, type) and issubclass(kind, Table)
    }
