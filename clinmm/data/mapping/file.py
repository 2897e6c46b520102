"""Reading and writing a site's mapping.toml."""

import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from clinmm.data.mapping.units import LONGEST, spelling
from clinmm.runtime.errors import MOST_PROBLEMS_SHOWN, ClinmmError, raise_problems
from clinmm.runtime.files import FORMAT, read_text
from clinmm.runtime.toml_writer import toml_value
from clinmm.study.table import Code, Table
from clinmm.study.toml import explain_problems, read_toml

NAME = "mapping.toml"
IGNORE = "ignore"
PENDING = "#? "
"""Begins a line that clinmm suggested and nobody has yet accepted."""
PENDING_START = r"[ \t]*#\?[ \t]*"
MOST_BYTES = 20_000_000
MOST_RULES = 50
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_Unit = Annotated[str, Field(max_length=LONGEST)]


class Rule(Table):
    """One rule for a code: where its events go and in what unit, perhaps only for some units or values."""

    to: Annotated[list[Code], Field(min_length=1, max_length=20)] | None = None
    unit: _Unit | None = None
    default_unit: _Unit | None = None
    factor: Annotated[float, Field(gt=0)] | None = None
    if_unit: _Unit | None = None
    if_below: float | None = None
    if_at_least: float | None = None

    @field_validator("to", mode="before")
    @classmethod
    def _one_or_several(cls, to: Any) -> Any:
        if not (to and isinstance(to, str | list)):
            raise ValueError(f'should be a feature or a code in quotes, or "{IGNORE}"')
        return [name.strip() if isinstance(name, str) else name for name in ([to] if isinstance(to, str) else to)]

    @model_validator(mode="after")
    def _has_an_effect(self) -> Self:
        if any(unit is not None and not spelling(unit) for unit in (self.unit, self.default_unit)):
            raise ValueError('the unit is empty. Name the unit, or "1" for a plain number')
        if self.factor and not self.unit:
            raise ValueError("factor needs unit too: the unit that the values are in once multiplied")
        if not (self.to or self.unit or self.default_unit):
            raise ValueError("a rule needs to, unit or default_unit")
        if self.ignores and len(self.to or ()) > 1:
            raise ValueError(f'"{IGNORE}" cannot be one of several')
        if self.if_below is not None and self.if_at_least is not None and self.if_below <= self.if_at_least:
            raise ValueError("no value is both below if_below and at least if_at_least. Write two rules")
        return self

    @property
    def ignores(self) -> bool:
        return IGNORE in map(str.casefold, self.to or ())

    @property
    def bounds(self) -> list[float]:
        """The values at which the rule starts or stops applying."""
        return [bound for bound in (self.if_at_least, self.if_below) if bound is not None]

    def covers(self, value: float | None) -> bool:
        """Whether the rule applies to an event with this value, or with none."""
        if value is None:
            return not self.bounds
        is_low_enough = self.if_below is None or value < self.if_below
        return is_low_enough and (self.if_at_least is None or value >= self.if_at_least)


@dataclass(frozen=True)
class MappingFile:
    """A site's mapping.toml: its text, and the rules for each code."""

    path: Path
    text: str
    entries: dict[str, list[Rule]]

    def lists(self, code: str) -> bool:
        """Whether the code has an entry, even one that is commented out."""
        return code in self.entries or toml_value(code) in self._commented

    def was_offered(self, code: str) -> bool:
        """Whether the code has an entry, or has had a suggestion."""
        return code in self.entries or toml_value(code) in self._pending or toml_value(code) in self._remembered

    def awaits(self, code: str) -> bool:
        """Whether a suggestion for this code has been neither accepted nor turned down."""
        return not self.was_offered(code) or toml_value(code) in self._pending

    @cached_property
    def _commented(self) -> set[str]:
        return set(re.findall(rf"^[ \t]*#[?# \t]*({_STRING}) *=", self.text, re.MULTILINE))

    @cached_property
    def _pending(self) -> set[str]:
        return set(re.findall(f"^{PENDING_START}({_STRING})", self.text, re.MULTILINE))

    @cached_property
    def _remembered(self) -> set[str]:
        lines = re.findall(rf"^[ \t]*#((?:[ \t]+{_STRING})+)[ \t]*$", self.text, re.MULTILINE)
        return set(re.findall(_STRING, "".join(lines)))


def read_mapping(site: Path) -> MappingFile:
    """The site's mapping, which is empty if it has none. An error depends on the file alone, never on patients."""
    path = site / NAME
    if path.exists() or path.is_symlink():
        return parse_mapping(read_text(path, MOST_BYTES), path)
    for other in site.glob("[Mm][Aa][Pp]*"):
        if other.name.lower() in (NAME, f"{NAME}.txt", f"{NAME}.toml", "mappings.toml"):
            raise ClinmmError(f"{other}: clinmm reads only a file called {NAME}. Rename it.")
    return MappingFile(path, "", {})


def parse_mapping(text: str, path: Path) -> MappingFile:
    """The mapping in this text. Raises with all of its problems at once."""
    content = read_toml(text, path)
    # A site may have a code called format, and no feature is called by a number.
    if re.fullmatch(r"[\d.]+", str(content.get("format"))) and str(version := content.pop("format")) != str(FORMAT):
        raise ClinmmError(f"{path}: written in format {version}, which this clinmm cannot read. Upgrade clinmm.")
    entries: dict[str, list[Rule]] = {}
    problems = []
    for code, entry in content.items():
        where = f"{path}, {toml_value(code)}"
        rules = entries.setdefault(code.strip(), [])
        if isinstance(entry, list) and entry and all(isinstance(rule, dict) for rule in entry):
            written = entry
        else:
            written = [entry if isinstance(entry, dict) else {"to": entry}]
        if len(written) > MOST_RULES:
            problems.append(f"{where}: has more than the limit of {MOST_RULES} rules. Join some of them.")
            continue
        for rule in written:
            if inner := [key for key, value in rule.items() if isinstance(value, dict) or "/" in key]:
                problems.append(
                    f"{where}: {toml_value(inner[0])} is inside this entry. Put each code in quotes, on a line of its "
                    "own above any [heading]."
                )
                continue
            try:
                rules.append(Rule.model_validate(rule))
            except ValidationError as error:
                is_shown = len(problems) < MOST_PROBLEMS_SHOWN
                problems += explain_problems(error, where, Rule) if is_shown else [""] * error.error_count()
    raise_problems(problems)
    return MappingFile(path, text, entries)


def carry_mappings(earlier: Path, draft: Path) -> None:
    """Copy each site's mapping into the import that is about to replace `earlier`."""
    for path in sorted(earlier.glob(f"*/{NAME}")):
        if not (site := draft / path.parent.name).is_dir():
            raise ClinmmError(
                f"{path} would be lost, since this import has no site called {site.name}. "
                "Move the file out, or choose another --out."
            )
        shutil.copy2(path, site / NAME, follow_symlinks=False)


def entry_line(code: str, *rules: Rule) -> str:
    """The line of mapping.toml that gives a code these rules. The code is always in quotes, by which it is found."""

    def shortest(item: Any) -> Any:
        if isinstance(item, list):
            return shortest(item[0]) if len(item) == 1 else [*map(shortest, item)]
        if isinstance(item, dict):
            return (
                shortest(item["to"])
                if [*item] == ["to"] and len(rules) == 1
                else {k: shortest(v) for k, v in item.items()}
            )
        if isinstance(item, float):
            return int(item) if item.is_integer() and abs(item) < 1e12 else float(f"{item:.12g}")
        return item

    return f"{toml_value(code)} = {toml_value(shortest([rule.model_dump(exclude_none=True) for rule in rules]))}"
