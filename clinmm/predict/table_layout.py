"""How a model's training table was read, so that new rows can be read in the same way."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from clinmm.data.codes import Patterns
from clinmm.data.importers.cells import date_code
from clinmm.data.importers.options import Options
from clinmm.data.importers.recipe import KINDS, RECIPE, FileFormat, Recipe
from clinmm.data.mapping.file import read_mapping
from clinmm.data.store import SiteFolder
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import read_json, write_json
from clinmm.study.schema import Study

LAYOUT = "table.json"
_NOTATION_OPTIONS = {"predict_from", "label_from", "dates", "decimal", "time_zone"}
_COLUMN_LISTS = ("other_decimal", "thousands", "timed", "day_numbers")


class TableLayout(BaseModel):
    """The part of an import's recipe that a model needs. It names the columns that the study reads, and no value."""

    columns: dict[str, str]
    """The kind of each column that the model reads, as in a recipe."""
    labelled: list[str] = []
    """Those of them that were read by their value labels."""
    subject: str | None = None
    time: str | None = None
    is_long: bool = False
    """Whether a prediction was made from rows of measurements."""
    options: Options = Options()
    notation: FileFormat = FileFormat()
    mapped_sites: list[str] = []
    """The sites whose mapping.toml changed what their cells mean."""

    @classmethod
    def of_sites(cls, sites: Sequence[SiteFolder], study: Study) -> Self | None:
        """Return the layout of sites that were imported from one table, and None for any others."""
        paths = [site.path / RECIPE for site in sites]
        if not all(path.is_file() and path.read_bytes() == paths[0].read_bytes() for path in paths):
            return None
        if (recipe := Recipe.read(paths[0])).source != "table":
            return None
        mappings = {site.name: read_mapping(site.path).entries for site in sites}
        patterns = [code for feature in study.features.values() for code in feature.codes] + study.task.codes
        patterns += [code for entries in mappings.values() for code in entries]
        columns = _columns_matched(recipe, [pattern.lower() for pattern in patterns])
        notation = _shared_notation(recipe.formats)
        time = recipe.options.time or notation.roles.get("time")
        named = {*columns, time}
        lists = {key: [name for name in getattr(notation, key) if name in named] for key in _COLUMN_LISTS}
        return cls(
            columns=columns,
            labelled=[name for name in recipe.labelled if name in columns],
            subject=recipe.options.subject or notation.roles.get("subject"),
            time=time,
            is_long=bool(recipe.options.code or any(_is_of_several_rows(each, recipe) for each in recipe.formats)),
            options=Options(**recipe.options.model_dump(include=_NOTATION_OPTIONS)),
            notation=notation.model_copy(
                update={"files": [], "sheet": None, "roles": {}, "not_totals": [], "record": None, **lists}
            ),
            mapped_sites=[name for name, entries in mappings.items() if entries],
        )

    @classmethod
    def of_study(cls, study: Study, present: Collection[str]) -> Self | None:
        """Return the layout that the features imply, if each is a cell of one row. `present` are a table's columns."""
        features = study.features.values()
        if not study.task.labels or any(each.modality != "static" or each.elapsed for each in features):
            return None
        columns: dict[str, str] = {}
        for feature in features:
            names = [code.partition("//")[0].lower() for code in feature.codes]
            is_level = feature.reference or all("//" in code for code in feature.codes)
            for name in [name for name in names if name in present] or names[:1]:
                columns[name] = columns.get(name, "category") if is_level else "number"
        return cls(columns=columns)

    @classmethod
    def read(cls, model: Path) -> Self | None:
        """Return the layout that is saved in a model's folder, if there is one."""
        try:
            return cls.model_validate(read_json(model / LAYOUT)) if (model / LAYOUT).exists() else None
        except ValidationError:
            raise ClinmmError(f"{model / LAYOUT}: altered since training. Copy the model folder again.") from None

    def write(self, model: Path) -> None:
        write_json(model / LAYOUT, self.model_dump(exclude_defaults=True))


def _is_of_several_rows(format: FileFormat, recipe: Recipe) -> bool:
    return bool("code" in format.roles or format.instruments or (recipe.beside and format.time_unit))


def _columns_matched(recipe: Recipe, patterns: Sequence[str]) -> dict[str, str]:
    """Return the kind of each column whose cells could become events that these lower-case patterns match."""
    index = Patterns((pattern, pattern) for pattern in patterns)

    def is_matched(column: str, kind: str) -> bool:
        codes = [date_code(column).lower()] if kind == "date" else [column, f"note//{column}", f"image//{column}"]
        return any(map(index.find, codes)) or any(pattern.startswith(f"{column}//") for pattern in patterns)

    return {name: kind for name, kind in recipe.columns.items() if kind in KINDS and is_matched(name, kind)}


def _shared_notation(formats: Sequence[FileFormat]) -> FileFormat:
    """Return what all of an import's files agree on. A cell that needs more than that is refused as ambiguous."""
    first, *others = (each.model_dump() for each in formats)
    return FileFormat(**{key: value for key, value in first.items() if all(each[key] == value for each in others)})
