"""The `[task]` table for several phenotypes: named groups of codes, of which a stay may have any."""

from typing import Annotated, Literal

from pydantic import Field

from clinmm.study.features import Feature
from clinmm.study.table import Code, Table
from clinmm.study.task import KINDS, Name, TaskConfig

MOST_PHENOTYPES = 50


class Phenotypes(Table):
    """The `[task.phenotypes]` table."""

    coded: list[Code] = Field(
        [], max_length=100, description="A stay with none of these codes was never coded, and so has no labels."
    )
    groups: dict[Name, Annotated[list[Code], Field(min_length=1, max_length=1000)]] = Field(
        min_length=2, max_length=MOST_PHENOTYPES, description="Each phenotype's name, and the codes that mean it."
    )

    @property
    def names(self) -> list[str]:
        """The phenotypes' names, in the order of a model's outputs."""
        return sorted(self.groups)

    @property
    def codes(self) -> list[str]:
        return [code for name in self.names for code in self.groups[name]]

    def without_leaks(self, features: dict[str, Feature]) -> dict[str, Feature]:
        """Return the features that share no code with a phenotype. One's other codes may say the same."""
        own = {_stem(code) for code in self.codes}
        beginnings = {part for stem in own for part in _beginnings(stem)}

        def overlaps(code: str) -> bool:
            return _stem(code) in beginnings or not own.isdisjoint(_beginnings(_stem(code)))

        return {name: feature for name, feature in features.items() if not any(map(overlaps, feature.codes))}


class Config(TaskConfig):
    kind: Literal["multilabel"] = Field(description=KINDS)
    phenotypes: Phenotypes

    @property
    def codes(self) -> list[str]:
        return list(dict.fromkeys([*super().codes, *self.phenotypes.codes, *self.phenotypes.coded]))

    @property
    def hidden_codes(self) -> dict[str, list[str]]:
        return self.phenotypes.groups

    def adapt_features(self, features: dict[str, Feature]) -> dict[str, Feature]:
        if not (kept := self.phenotypes.without_leaks(features)):
            raise ValueError("every one shares a code with a phenotype, and would give it away. Add others")
        return kept

    def check_cohort(self) -> None:
        if self.outcome or self.labels or not self.index:
            raise ValueError("phenotypes are the codes after an index event, so give index, and no outcome or labels")


def _stem(pattern: str) -> str:
    """Two patterns can match one code only if the stem of one begins the other's."""
    return (pattern.removesuffix("*") if pattern.endswith("*") else f"{pattern}//").replace(".", "").upper()


def _beginnings(stem: str) -> list[str]:
    return [stem[:length] for length in range(len(stem) + 1)]
