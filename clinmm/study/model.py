"""The model that a study trains."""

import math
import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, field_validator, model_validator

from clinmm.study.encoders import ENCODERS, installed_encoders, known_encoder
from clinmm.study.features import BOUND, Modality
from clinmm.study.registry import TASKS
from clinmm.study.table import Table
from clinmm.study.terms import MOST_TERMS, TermOptions

INPUTS = (*get_args(Modality), "knowledge")
ModelName = Annotated[str, AfterValidator(known_encoder)]
AnyModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
FeatureNames = Annotated[list[str], Field(min_length=1, max_length=5000)]


def _known_part(part: str) -> str:
    of_encoders = [name for entry in ENCODERS.values() for name in entry.parts]
    of_heads = [name for kind in TASKS for name in TASKS.part(kind, "Config").head_parts]
    if part not in (known := dict.fromkeys([*INPUTS, *of_encoders, *of_heads])):
        raise ValueError(f"should be one of {', '.join(known)}")
    return part


class Model(Table):
    name: AnyModelName = Field("kstamm", description=f"One of {', '.join(ENCODERS)}; or an installed encoder.")
    package: str | None = Field(
        None, description="For an installed encoder, its package as NAME==VERSION: by default the one on this machine."
    )
    size: Literal["compact", "paper"] = Field("compact", description="compact suits DP and a CPU; or paper.")
    steps: int = Field(12, ge=1, le=256, description="The observation window is cut into this many time steps.")
    graph: Literal["prototypes", "patients"] | None = Field(
        None,
        description="mstgca's graph: prototypes (the default under DP) or patients (the default without).",
    )
    direct: bool = Field(True, description="Give the head the per-feature summaries beside the encoder's output.")
    dropout: float = Field(0.2, ge=0, le=0.9, description="The share of hidden units dropped in training.")
    without: list[Annotated[str, AfterValidator(_known_part)]] = Field(
        [],
        max_length=100,
        description="Switch off modalities, knowledge, or parts of the encoder, such as cross_modal, graph or nodes.",
    )

    features: FeatureNames | None = Field(
        None, description="The features that it reads: by default all but those that are a comparator's feature."
    )
    family: Literal["logistic", "linear", "poisson", "hazards"] | None = Field(
        None, description="For a glm of a number: linear (the default) or poisson."
    )
    terms: list[TermOptions] = Field(
        [],
        max_length=MOST_TERMS,
        description='For a glm: splines, caps and interactions, such as [{ feature = "age", knots = [40, 60, 80] }].',
    )

    @property
    def is_linear(self) -> bool:
        """Whether its only weights are those of the head."""
        return self.name in ("logistic", "glm", "none")

    @property
    def method(self) -> str | None:
        """The only method that fits it, if it has one."""
        return ENCODERS[self.name].method if self.name in ENCODERS else None

    @property
    def input_bound(self) -> float:
        """The furthest that a scaled input lies from zero. A term in its own unit takes any value in its range."""
        return math.inf if self.name == "glm" else BOUND

    @model_validator(mode="after")
    def _terms_are_a_glms(self) -> Self:
        if self.name != "glm" and (self.terms or self.family):
            raise ValueError('terms and family apply only to name = "glm"')
        return self

    @model_validator(mode="before")
    @classmethod
    def _pin_package(cls, table: Any) -> Any:
        """Once pinned, a study can be read, and refused with a reason, where the package is missing."""
        if not isinstance(table, dict) or not isinstance(name := table.get("name", "kstamm"), str):
            return table
        if name in ENCODERS and table.get("package"):
            raise ValueError(f"{name} is built in, so it takes no package. Remove model.package")
        if name in ENCODERS or table.get("package"):
            return table
        if name not in (installed := installed_encoders()):
            known = ", ".join(ENCODERS | installed)
            raise ValueError(
                f"name is {name!r:.80}, but should be one of {known}, or an encoder that you first install"
            )
        if len(installed[name]) > 1:
            raise ValueError(f"{' and '.join(sorted(installed[name]))} each offer {name}. Set model.package to one")
        return table | {"package": installed[name][0]}

    @field_validator("package")
    @classmethod
    def _is_pinned(cls, package: str | None) -> str | None:
        if package is not None and not re.fullmatch(r"\w[\w.-]{0,99}==\w[\w.+!-]{0,49}", package, re.ASCII):
            raise ValueError('should be a name and an exact version, such as "my-encoder==1.0"')
        return package

    @field_validator("without", mode="before")
    @classmethod
    def _split(cls, parts: Any) -> Any:
        """A shell leaves `--set model.without=["graph","notes"]` as `[graph,notes]`."""
        return [part.strip() for part in parts.strip("[]").split(",")] if isinstance(parts, str) else parts

    @field_validator("without")
    @classmethod
    def _keep_a_branch(cls, parts: list[str]) -> list[str]:
        if {"nodes", "edges"} <= set(parts):
            raise ValueError("switch off nodes or edges, and not both")
        return parts
