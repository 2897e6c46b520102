"""The public feature dictionary. Normalising by it costs no privacy and treats every site alike."""

import math
import tomllib
from collections.abc import Mapping
from importlib.resources import files
from types import ModuleType
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, model_validator

from clinmm.study.table import Code, Table

Modality = Literal["vitals", "labs", "scales", "codes", "medication", "static", "notes", "images"]
MEASURED: tuple[Modality, ...] = ("vitals", "labs", "scales")
CODED: tuple[Modality, ...] = ("codes", "medication")
EMBEDDED: tuple[Modality, ...] = ("notes", "images")
Number = TypeVar("Number")
"""A float, or a tensor of them."""
MOST_EMBEDDED = 8
BOUND = 4.0
"""No normalised value is further from zero."""
HOURS_IN = {"h": 1.0, "d": 24.0, "a": 24 * 365.25}
READING_KEYS = ("history", "any_value")
"""They say which of a patient's events a feature reads, and not what its input means."""


class Feature(Table):
    """One input of a model. With a `range` it is a number; without, the presence of one of its codes."""

    modality: Modality
    codes: Annotated[list[Code], Field(min_length=1, max_length=1000)]
    unit: str | None = None
    range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    centre: float | None = None
    scale: Annotated[float, Field(gt=0)] | None = None
    """A static flag may have one too, and its input is then 1 / scale, at most `BOUND`, where it is on."""
    log: bool = False
    long_tail: bool = False
    """Takes the inverse hyperbolic sine of the scaled value, so that large values stay apart. Zero is allowed."""
    elapsed: bool = False
    history: bool = False
    """In a table of visits, the patient's earlier rows count too."""
    any_value: bool = False
    """A flag is on even where the value is 0 or no."""
    reference: bool = False
    """The level that a column's other levels are compared with. It is read, and its input is always 0."""
    normal: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    below: Code | None = None
    """The concept that a value under `normal` means."""
    above: Code | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.normal or self.below or self.above) and not (self.normal and self.modality in MEASURED):
            raise ValueError("below and above need normal = [lowest, highest], on vitals, labs or scales")
        if self.normal and self.normal[0] > self.normal[1]:
            raise ValueError("normal should be [lowest, highest]")
        if self.long_tail and (self.modality != "static" or self.log or not self.range):
            raise ValueError('long_tail = true needs a number of modality "static", without log')
        if self.reference and (self.modality != "static" or self.range):
            raise ValueError('reference = true needs modality "static", and no range')
        if self.range is None or self.centre is None or self.scale is None:
            has_flag_scale = self.modality == "static" and self.centre is None and (self.scale or 0) >= 1 / BOUND
            is_number = self.modality in MEASURED or self.log or self.elapsed or self.range
            if is_number or (self.scale and not has_flag_scale):
                raise ValueError("a number needs all of range, centre and scale")
            return self
        if self.modality in CODED + EMBEDDED:
            raise ValueError(f'a feature of modality "{self.modality}" takes no range, centre or scale')
        if not self.range[0] <= self.centre <= self.range[1]:
            raise ValueError("range should be [lowest, highest], with centre inside it")
        if self.log and self.range[0] <= 0:
            raise ValueError("log = true needs a range above zero")
        if self.elapsed and (self.modality != "static" or self.unit not in HOURS_IN):
            raise ValueError('elapsed = true needs modality "static" and a unit of "h", "d" or "a" (years)')
        return self

    def scaled(self, value: Number, library: ModuleType = math) -> Number:
        """Return a number's input, before it is held within `BOUND`. For a tensor, `library` is torch."""
        assert self.centre is not None
        assert self.scale
        distance: Any = distance_from(self.centre, value, library, log=self.log) / self.scale
        return library.asinh(distance) if self.long_tail else distance

    def unscaled(self, scaled: Number, library: ModuleType = math) -> Number:
        """Return the value that gives this input."""
        assert self.centre is not None
        assert self.scale
        distance: Any = library.sinh(scaled) if self.long_tail else scaled
        return value_at(self.centre, self.scale * distance, library, log=self.log)


def distance_from(centre: float, value: Any, library: ModuleType, *, log: bool) -> Any:
    """Return value - centre, or with `log` ln(value / centre). `library` is math, numpy or torch."""
    return library.log(value / centre) if log else value - centre


def value_at(centre: float, distance: Any, library: ModuleType, *, log: bool) -> Any:
    """Return the value at this distance from the centre: the inverse of `distance_from`."""
    return centre * library.exp(distance) if log else centre + distance


def names(features: Mapping[str, Feature], *modalities: Modality) -> list[str]:
    """The features of these modalities, in the order of a model's input columns."""
    return [name for modality in modalities for name in sorted(features) if features[name].modality == modality]


def built_in_dictionary(name: str) -> dict[str, Any]:
    """The unvalidated table of a dictionary that ships with clinmm."""
    known = {path.name.removesuffix(".toml"): path for path in (files(__package__) / "dictionaries").iterdir()}
    if name not in known:
        raise ValueError(f"should be a table of features or a built-in dictionary: {', '.join(sorted(known))}")
    own = tomllib.loads(known[name].read_text(encoding="utf-8"))
    if borrowed := own.pop("icu", None):
        own |= {key: feature for key, feature in built_in_dictionary("icu").items() if key in borrowed}
    return own
