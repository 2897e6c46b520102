"""The recipe of an import: its options, and every choice that was made by looking at a whole file.

Under one recipe a cell is read the same whatever the other rows hold, which the privacy guarantee needs. An import that
follows a recipe never changes a choice in it. It may add one that no earlier row depended on, such as a new site.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, PrivateAttr, ValidationError, field_validator

from clinmm.data.importers.options import OUTDATES, ROLES, STRICT, DateOrder, DecimalMark, Options, Role
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import FORMAT, read_text
from clinmm.runtime.toml_writer import toml_text
from clinmm.study.toml import read_toml
from clinmm.study.words import listed

RECIPE = Path("metadata", "recipe.toml")
AFRESH = "To make its choices afresh, add --new-recipe and give every option again."
NOT_READ = "not read: "
"""Begins the entry of a column that gives no events. The reason follows."""
KINDS = {
    "number": "Numbers",
    "category": "Categories",
    "words": "Words, notes or images",
    "date": "Dates",
}
TimeUnit = Literal["dates", "order", "seconds", "minutes", "hours", "days", "weeks", "months", "years"]
_MOST_SHOWN = 60
_HEADING = (
    "# How `clinmm import` read this site. A refresh, or an import with --recipe, reads every cell the same way.\n"
)


class FileFormat(BaseModel):
    """How a file is laid out, and how it writes numbers and times. The lists name columns."""

    model_config = STRICT

    files: list[str] = []
    """Those that have this format. They are not named where all have the same."""
    sheet: str | None = None
    decimal: DecimalMark = "point"
    other_decimal: list[str] = []
    thousands: list[str] = []
    """With separators, so that the other mark in 1,250 or 1.250 is one."""
    dates: DateOrder | None = None
    timed: list[str] = []
    """With times of day. In any other column, midnight stands for a date."""
    day_numbers: list[str] = []
    roles: dict[Role, str] = {}
    """The columns that were taken unasked."""
    time_unit: TimeUnit | None = None
    time_of_day: str | None = None
    not_totals: list[str] = []
    """Words such as `Average` that are a category of the first column, and do not begin a row of totals."""

    record: str | None = None
    """The column that names each row's record, in an export of REDCap."""
    instruments: dict[str, str] = {}
    """Its repeating instruments that are read, each with its column of dates if that decides what is seen."""

    def sentences(self, options: Options) -> Iterator[str]:
        """Yield the format as the command prints it."""
        if self.sheet:
            yield f"The sheet is {self.sheet}."
        if self.roles:
            yield f"Taken by name: {', '.join(f'{name} for --{role}' for role, name in self.roles.items())}."
        if self.time_unit == "order":
            yield "The time only orders each patient's rows, which are put a day apart. A unit may go in its name."
        elif self.time_unit:
            hours = f", with the time of day in {self.time_of_day}" if self.time_of_day else ""
            yield f"The time is in {self.time_unit}{hours}."
        for name, date in self.instruments.items():
            yield f"Of the instrument {name}, a prediction sees {f'rows by their {date}' if date else 'all rows'}."
        yield f"The decimal mark is a {options.decimal or self.decimal}."
        if self.dates and not options.dates:
            yield f"Dates are {self.dates}."
        for text, names in (
            ("The other decimal mark", [] if options.decimal else self.other_decimal),
            ("Thousands separators", self.thousands),
            ("Times of day, so that midnight is not a bare date", self.timed),
            ("A spreadsheet's day numbers (45292 is 2024-01-01)", self.day_numbers),
            ("Categories, not rows of totals", self.not_totals),
        ):
            if names:
                yield f"{text}: {listed(names, _MOST_SHOWN)}."


class Label(BaseModel):
    """How the label's column is read."""

    model_config = STRICT

    kind: Literal["yes or no", "date", "classes", "number"]
    values: list[str] | None = None
    """The classes, or the values that mean no outcome, where they are few enough to list."""


class Recipe(BaseModel):
    """The options and inferred choices of an import, as each site's recipe.toml stores them."""

    model_config = STRICT

    source: str = ""
    """The format's name."""
    options: Options = Options()
    formats: list[FileFormat] = []
    columns: dict[str, str] = {}
    """How each column with no role is read: as one of `KINDS`, or `NOT_READ` with the reason."""
    beside: list[str] = []
    """The tables that only add to the records of another table's patients."""
    labelled: list[str] = []
    """The columns that are read by their value labels, and not by their codes."""
    label: Label | None = None
    codes: list[str] = []
    """The spelling of codes that may come in another letter case."""
    sites: list[str] = []
    pools: dict[str, list[str]] | None = None
    """The sites in each pool. None until --pool-below has made them."""
    stand_ins: list[str] = []
    """The absent tables that another stands in for."""

    _path: Path | None = PrivateAttr(None)
    _used: dict[str, FileFormat] = PrivateAttr(default_factory=dict)

    @field_validator("columns")
    @classmethod
    def _known_kinds(cls, columns: dict[str, str]) -> dict[str, str]:
        for name, kind in columns.items():
            if kind not in KINDS and not kind.startswith(NOT_READ):
                raise ValueError(f'{name} should be one of {", ".join(KINDS)}, or "{NOT_READ}a reason"')
        return columns

    @field_validator("pools")
    @classmethod
    def _plain_pools(cls, pools: dict[str, list[str]] | None) -> dict[str, list[str]] | None:
        sites = [site for sites in (pools or {}).values() for site in sites]
        if len(set(sites)) < len(sites) or any(re.search(r"^$|^[_.]|[/\\:\0]|.{201}", name) for name in pools or {}):
            raise ValueError("a site may be in one pool only, and a pool needs a name that a folder can have")
        return pools

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a recipe.toml."""
        text = read_text(path, 20_000_000)
        try:
            content = read_toml(text, f"{path}: not a recipe, or damaged")
        except ClinmmError as error:
            raise ClinmmError(f"{error} {AFRESH}") from None
        if (version := content.pop("format", None)) != FORMAT:
            later = isinstance(version, int)
            raise ClinmmError(f"{path}: {'needs a later clinmm. Upgrade it' if later else 'is not a recipe'}.")
        try:
            recipe = cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            raise ClinmmError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}. {AFRESH}") from None
        if not recipe.source or (recipe.source == "table" and not recipe.formats):
            raise ClinmmError(f"{path}: cut short. {AFRESH}")
        recipe._path = path
        return recipe

    @property
    def path(self) -> Path | None:
        """Where the recipe was read from. None while this import is making its choices."""
        return self._path

    def with_options(self, given: Options) -> "Recipe":
        """The recipe with these options. If the id, time, code or --predict-from changes, other choices are dropped."""
        before, options = self.options, self.options.updated(given)
        named = {*options.exclude, *options.category, options.label, options.follow_up, options.site_by}
        for found in (format.roles for format in self.formats):
            now = {role: getattr(options, role) or found.get(role) for role in ROLES}
            was = {role: getattr(before, role) or found.get(role) for role in ROLES}
            if now != was or options.predict_from != before.predict_from or named.intersection(found.values()):
                return Recipe(source=self.source, options=options)
        of_label = ("label", "follow_up", *OUTDATES["label"])
        same_label = all(getattr(options, name) == getattr(before, name) for name in of_label)
        changes: dict[str, object] = {"options": options, "label": self.label if same_label else None}
        changes["sites"] = self.sites if options.site_by == before.site_by else []
        if (options.site_by, options.pool_below) != (before.site_by, before.pool_below):
            changes["pools"] = None
        return self.model_copy(update=changes)

    def format_of(self, name: str) -> tuple[FileFormat, bool]:
        """The format of the file or table with this name, and whether its choices are still to be made."""
        if name in self._used:
            return self._used[name], False
        known = next((format for format in self.formats if name in format.files or not format.files), None)
        self._used[name] = known.model_copy(deep=True) if known else FileFormat()
        return self._used[name], known is None

    def close(self) -> None:
        """Record the formats of the files that were read, each format once."""
        earlier = {name: format for format in self.formats for name in format.files}
        groups = defaultdict(list)
        for name, format in sorted((earlier | self._used).items()):
            groups[format.model_dump_json(exclude={"files"})].append(name)
        self.formats = [
            FileFormat.model_validate_json(text).model_copy(update={"files": names if len(groups) > 1 else []})
            for text, names in groups.items()
        ]

    def text(self) -> str:
        """The content of recipe.toml."""
        content = self.model_dump(exclude_defaults=True)
        for stored, format in zip(content.get("formats", ()), self.formats, strict=True):
            stored["decimal"] = format.decimal
        return _HEADING + toml_text({"format": FORMAT, **content})

    def sentences(self) -> Iterator[str]:
        """Yield the recipe as the command prints it."""
        if options := [
            f"--{option.replace('_', '-')}" + ("" if item is True else f" {shlex.quote(str(item))}")
            for option, value in self.options.given().items()
            for item in (value if isinstance(value, list) else [value])
        ]:
            yield f"Options: {' '.join(options)}"
        for format in self.formats:
            sentences = format.sentences(self.options)
            yield from [f"In {listed(format.files, _MOST_SHOWN)}: {' '.join(sentences)}"] if format.files else sentences
        by_kind = defaultdict(list)
        for name, kind in self.columns.items():
            by_kind[kind].append(name)
        yield from (
            f"{title}: {listed(by_kind.pop(kind), _MOST_SHOWN)}." for kind, title in KINDS.items() if kind in by_kind
        )
        for reason, names in by_kind.items():
            yield f"Not read ({reason.removeprefix(NOT_READ)}): {', '.join(names)}."
        if self.beside:
            yield f"Tables that add to the patients' records: {listed(self.beside, _MOST_SHOWN)}."
        if self.labelled:
            yield f"Read by their value labels: {listed(self.labelled, _MOST_SHOWN)}."
        if self.label:
            yield {
                "yes or no": "The label is yes or no.",
                "date": "The label is a date, which means the outcome. A blank means none.",
                "classes": "The label is a class.",
                "number": "The label is a number.",
            }[self.label.kind]
        if self.codes:
            yield f"Codes whose spelling is fixed: {len(self.codes):,}."
        if self.sites:
            yield f"The sites' names: {listed(self.sites, _MOST_SHOWN)}."
        for name, sites in (self.pools or {}).items():
            yield f"{name} joins {listed(sites)}."
        if self.stand_ins:
            yield f"Another table stands in for: {listed(self.stand_ins, _MOST_SHOWN)}."


def earlier_recipe(place: Path) -> Recipe | None:
    """The recipe in a file, in a site, or in a folder of sites. The first release stored none."""
    paths = [path for path in (place, place / RECIPE, *sorted(place.glob(f"*/{RECIPE}"))) if path.is_file()]
    if other := next((path for path in paths[1:] if path.read_bytes() != paths[0].read_bytes()), None):
        raise ClinmmError(f"{paths[0]} and {other} differ. Name the one to follow with --recipe.")
    return Recipe.read(paths[0]) if paths else None
