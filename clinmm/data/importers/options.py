"""The options of `clinmm import`, as a recipe stores them and as a later import may change them."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from clinmm.data.importers.header import column_name

DecimalMark = Literal["point", "comma"]
DateOrder = Literal["day-first", "month-first"]
Role = Literal["subject", "time", "code", "value", "unit"]
ROLES: tuple[Role, ...] = ("subject", "time", "code", "value", "unit")
OUTDATES = {
    "label": ("positive", "unknown", "known", "competing", "label_from"),
    "follow_up": ("follow_up_unit",),
    "site_by": ("deal", "ids"),
    "deal": ("site_by", "ids", "pool_below"),
    "subject": ("one_row_per_patient",),
    "one_row_per_patient": ("subject",),
}
"""The options that a change to one leaves without meaning."""
_ADDED_TO = ("exclude", "category", "unknown", "known")
_NAMING_COLUMNS = (*ROLES, "label", "follow_up", "site_by", "exclude", "category")
STRICT = ConfigDict(strict=True, extra="forbid")


class Options(BaseModel):
    """The options of `clinmm import`, with columns' names as a table gives them."""

    model_config = STRICT

    site_by: str | None = None
    deal: int | None = None
    pool_below: int | None = None
    ids: Literal["shared", "per-site"] | None = None
    dates: DateOrder | None = None
    decimal: DecimalMark | None = None
    time_zone: str | None = None
    encoding: str | None = None
    cdm_schema: str | None = None
    vocabulary_schema: str | None = None
    cohort_schema: str | None = None
    cohort_table: str | None = None
    subject: str | None = None
    one_row_per_patient: bool = False
    time: str | None = None
    label: str | None = None
    positive: list[str] = []
    unknown: list[str] = []
    known: list[str] = []
    follow_up: str | None = None
    follow_up_unit: str | None = None
    competing: list[str] = []
    predict_after: str | None = None
    predict_from: list[str] = []
    label_from: list[str] = []
    code: str | None = None
    value: str | None = None
    unit: str | None = None
    exclude: list[str] = []
    category: list[str] = []

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """The options from these values, without the empty ones and with columns' names normalised."""

        def tidy(option: str, value: Any) -> Any:
            spell = column_name if option in _NAMING_COLUMNS else str
            if isinstance(value, str):
                return spell(value)
            return value if isinstance(value, int) else [spell(item) for item in value]

        return cls(**{option: tidy(option, value) for option, value in given.items() if value not in (None, "")})

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return self.model_dump(exclude_defaults=True)

    def updated(self, new: "Options") -> "Options":
        """These options overridden by `new` ones. Lists of exceptions, such as `exclude`, are added to."""
        given, named = new.given(), {new.label, new.follow_up, new.site_by, *(getattr(new, role) for role in ROLES)}
        changed = [option for option, value in given.items() if value != getattr(self, option)]
        outdated = {option for other in changed for option in OUTDATES.get(other, ())}
        kept = {option: value for option, value in self.given().items() if option not in outdated}
        for options, taken in (
            (("exclude", "category"), {*named, *new.exclude, *new.category}),
            (("positive", "unknown", "known", "competing"), {*new.positive, *new.unknown, *new.known, *new.competing}),
        ):
            for option in options:
                kept[option] = [item for item in kept.get(option, ()) if item not in taken]
        added = {option: sorted({*kept[option], *given.get(option, ())}) for option in _ADDED_TO}
        return Options.model_validate(kept | given | added)
