"""What clinmm knows about common measurements and events: their names, their usual units and their chemistry."""

import re
import tomllib
import unicodedata
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from pydantic import TypeAdapter

from clinmm.data.codes import canonical
from clinmm.study.features import Feature


@dataclass(frozen=True)
class Concept:
    """A common measurement or event, as concepts.toml describes it."""

    name: str
    codes: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    units: tuple[str, ...] = ()
    grams_per_mole: float | None = None
    charge: int | None = None


def name_key(name: str) -> str:
    """The name in one spelling, for lookup: `heart_rate` for `Heart rate`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


@cache
def concepts() -> dict[str, Concept]:
    """All concepts, by name and by each standard code."""
    table = tomllib.loads((files(__package__) / "concepts.toml").read_text(encoding="utf-8"))
    known = TypeAdapter(list[Concept]).validate_python([{"name": name, **row} for name, row in table.items()])
    return {key: concept for concept in known for key in (concept.name, *concept.codes)}


def concept_of(name: str, feature: Feature) -> Concept | None:
    """The concept of a feature's standard codes, or else of its name. None if its codes disagree."""
    known = concepts()
    by_code = {known[code] for code in map(canonical, feature.codes) if code in known}
    if not by_code:
        return known.get(name_key(name))
    return by_code.pop() if len(by_code) == 1 else None
