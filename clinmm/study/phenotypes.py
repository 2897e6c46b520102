"""The `[task.phenotypes]` table: named groups of codes, of which a stay may have any."""

from typing import Annotated

from pydantic import Field

from clinmm.study.features import Feature
from clinmm.study.table import Code, Table

MOST_PHENOTYPES = 50
_Name = Annotated[str, Field(min_length=1, max_length=100)]


class Phenotypes(Table):
    coded: list[Code] = Field(
        [], max_length=100, description="A stay with none of these codes was never coded, and so has no labels."
    )
    groups: dict[_Name, Annotated[list[Code], Field(min_length=1, max_length=1000)]] = Field(
        min_length=2, max_length=MOST_PHENOTYPES, description="Each phenotype's name, and the codes that mean it."
    )

    @property
    def names(self) -> list[str]:
        """In the order of a model's outputs."""
        return sorted(self.groups)

    @property
    def codes(self) -> list[str]:
        return [code for name in self.names for code in self.groups[name]]

    def without_leaks(self, features: dict[str, Feature]) -> dict[str, Feature]:
        """A feature that shares a code with a phenotype goes whole: its other codes may say the same."""
        own = {_stem(code) for code in self.codes}
        beginnings = {part for stem in own for part in _beginnings(stem)}

        def overlaps(code: str) -> bool:
            return _stem(code) in beginnings or not own.isdisjoint(_beginnings(_stem(code)))

        return {name: feature for name, feature in features.items() if not any(map(overlaps, feature.codes))}


def _stem(pattern: str) -> str:
    """Two patterns can match one code only if the stem of one begins the other's."""
    return (pattern.removesuffix("*") if pattern.endswith("*") else f"{pattern}//").replace(".", "").upper()


def _beginnings(stem: str) -> list[str]:
    return [stem[:length] for length in range(len(stem) + 1)]
