"""A report as data, and its files: one self-contained page, with each figure and table beside it."""

import base64
import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import jinja2

from clinmm.report.statements import DISCLAIMER
from clinmm.runtime.files import new_file

REPORT, FIGURES, TABLES = "report.html", "figures", "tables"
REPORT_FILES = {REPORT, FIGURES, TABLES}
FORMULA = r"^(\s*[=+\-@]|\t|\r)"
"""The start of a text that a spreadsheet would run, unless an apostrophe comes before it."""


@dataclass(frozen=True)
class Text:
    """A paragraph."""

    text: str
    style: str = ""
    """A class of the page: finding, or small."""
    lead: str = ""
    """A heading on the paragraph's first line."""


@dataclass(frozen=True)
class Items:
    """A bulleted list, which is left out if it is empty."""

    items: Sequence[str]
    style: str = ""


@dataclass(frozen=True)
class Figure:
    name: str
    caption: str
    svg: bytes


@dataclass(frozen=True)
class Table:
    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | float | None]]
    totals: int = 0
    """How many of the last rows sum the others up."""
    marked: frozenset[tuple[int, int]] = frozenset()
    """The (row, column) of each cell to stress."""
    style: str = ""
    """A class of the page: prose, dense, or unbroken. With `file`, the table is not on the page."""


Block = Text | Items | Figure | Table


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    opening: list[Block]
    sections: list[Section]
    origin: str
    synthetic: bool
    warning: str = field(default="", kw_only=True)
    """Stands above all else, on a page that must not be shared."""

    def html(self) -> str:
        filters = {"svg": _data_url, "kind": lambda block: type(block).__name__, "parts": _parts}
        return render(__package__, "page.html", filters, page=self)

    def write(self, folder: Path) -> None:
        """Write the page, its figures and its tables. Each replaces a file of its name, and any other file stays."""
        files = {Path(REPORT): self.html().encode()}
        for block in (*self.opening, *(block for section in self.sections for block in section.blocks)):
            if isinstance(block, Figure):
                files[Path(FIGURES, f"{block.name}.svg")] = block.svg
            elif isinstance(block, Table):
                files[Path(TABLES, f"{block.name}.csv")] = csv_of(block)
        for name, content in files.items():
            with new_file(folder / name, overwrite=True) as draft:
                draft.write_bytes(content)


def csv_of(table: Table) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, row) for row in (table.header, *table.rows))
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel takes it for another encoding.


def render(package: str, template: str, filters: Mapping[str, Callable[..., object]], **values: object) -> str:
    """Render one of a package's templates, in which every value stays text. It may include head.html."""
    environment = _environment(package)
    environment.filters |= filters
    return environment.get_template(template).render(disclaimer=DISCLAIMER, **values)


@cache
def _environment(package: str) -> jinja2.Environment:
    """It compiles each template once, however many sites get a page."""
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader(__package__)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _inert(cell: str | float | None) -> str | float | None:
    return re.sub(FORMULA, r"'\1", cell) if isinstance(cell, str) else cell


def _parts(cell: str) -> tuple[str, ...]:
    """Split an estimate from its interval, which the page sets apart. Any other text has an empty second part."""
    found = re.fullmatch(r"([-+]?[\d.,]+%?) (\([-+\d.,% to]+\))", cell)
    return found.groups() if found else (cell, "")


def _data_url(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
