"""Writing TOML with tomlkit, as whole documents or as the lines of a file that explains itself in comments."""

from collections.abc import Mapping
from typing import Any

import tomlkit
from tomlkit.items import Item


def toml_text(content: Mapping[str, Any]) -> str:
    """The content as a document, with a heading for each table."""
    return _filled(tomlkit.document(), content).as_string()


def toml_value(value: Any) -> str:
    """A text, a number, a list or a table, on one line."""
    return _inline(value).as_string()


def toml_line(key: str | list[str], value: Any) -> str:
    """`key = value` on one line. A list gives the parts of a dotted key."""
    return f"{tomlkit.key(key).as_string()} = {toml_value(value)}"


def toml_comment(text: str) -> str:
    """The text as a comment of one line, whatever characters it holds."""
    return tomlkit.comment("".join(c if c.isprintable() else " " for c in text)).as_string().rstrip()


def _filled(table: Any, content: Mapping[str, Any]) -> Any:
    """The table with the content, its tables last. Left to order the keys itself, tomlkit takes quadratic time."""
    keys = table if isinstance(table, tomlkit.TOMLDocument) else table.value
    keys.parsing(True)
    tables: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, Mapping):
            tables[key] = _filled(tomlkit.table(), value)
        elif value and isinstance(value, list) and all(isinstance(each, Mapping) for each in value):
            tables[key] = tomlkit.item([_filled(tomlkit.table(), each) for each in value])
        else:
            table.append(key, _inline(value))
    keys.parsing(False)
    for key, inner in tables.items():
        table.append(key, inner)
    return table


def _inline(value: Any) -> Item:
    if isinstance(value, Mapping):
        table = tomlkit.inline_table().add(tomlkit.ws(" "))
        table.update({key: _inline(each) for key, each in value.items()})
        return table.add(tomlkit.ws(" "))
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array
    return tomlkit.item(value)
