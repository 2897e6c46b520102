"""The model that a study trains."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator

from clinmm.study.encoders import ENCODERS, known_encoder
from clinmm.study.features import Modality
from clinmm.study.table import Table

ModelName = Annotated[str, AfterValidator(known_encoder)]
Part = Literal["knowledge", "cross_modal", "temporal_attention", "graph", "dynamic_graph"]
TimeGraphPart = Literal["nodes", "edges", "learned_fusion", "multi_head", "deep_graph"]
HypergraphPart = Literal["hypergraph", "transition", "symptoms"]


class Model(Table):
    name: ModelName = Field("kstamm", description=f"One of {', '.join(ENCODERS)}.")
    size: Literal["compact", "paper"] = Field("compact", description="compact suits DP and a CPU; or paper.")
    steps: int = Field(12, ge=1, le=256, description="The observation window is cut into this many time steps.")
    graph: Literal["prototypes", "patients"] | None = Field(
        None,
        description="mstgca's graph: prototypes (the default under DP) or patients (the default without).",
    )
    direct: bool = Field(True, description="Give the head the per-feature summaries beside the encoder's output.")
    dropout: float = Field(0.2, ge=0, le=0.9, description="The share of hidden units dropped in training.")
    without: list[Literal[Part, TimeGraphPart, HypergraphPart, Modality]] = Field(
        [],
        max_length=100,
        description="Switch off modalities, knowledge, or parts of the encoder, such as cross_modal, graph or nodes.",
    )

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
