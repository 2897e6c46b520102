"""What a study takes ready-made: encoders of notes and images, and concept embeddings. Each is pinned by hash."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from clinmm.runtime.errors import ClinmmError
from clinmm.study.table import Code, Table

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]

WORDS, THUMBNAIL = "words", "thumbnail"
"""Encoders with no weights, which need no extra and no download."""
MINI_LM, DENSENET = "sentence-transformers/all-MiniLM-L6-v2", "timm/densenet121.tv_in1k"
KNOWN: dict[str, dict[str, Any]] = {
    WORDS: {"width": 256},
    THUMBNAIL: {"width": 144},
    MINI_LM: {
        "revision": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        "sha256": "9355d5a4f7e42fc9a07f0f50cf5bff42abe90932b0297811d02c563257d6edda",
        "width": 384,
    },
    DENSENET: {
        "revision": "f0d0f2698a02cb133b09d48396db6e1e46fe9f3b",
        "sha256": "6e7b94f9d340e94c26b0a89d3e59caca5e638bb65e3fefd1ab298cbe20a55cd5",
        "width": 1024,
    },
}
OPEN_ONTOLOGIES = "8115c209cc9e58af2a71f80b84f875ae9303a49f8af12da25b06360e9937068b"
"""The hash of the embeddings of HPO and ICD-10-CM, which every site builds for itself."""
CONCEPT_WIDTH = 128


class Pretrained(Table):
    encoder: str = Field(min_length=1, max_length=500)
    revision: Annotated[str, Field(min_length=1, max_length=100)] | None = Field(
        None, description="The encoder's commit on the Hugging Face Hub."
    )
    sha256: Digest | None = Field(None, description="The hash of its files, from `clinmm encoder`.")
    width: Annotated[int, Field(ge=1, le=4096)] | None = Field(None, description="The length of its embeddings.")

    @model_validator(mode="before")
    @classmethod
    def _pin_a_known_encoder(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = KNOWN.get(str(given.get("encoder", cls.model_fields["encoder"].default)), {})
        return known | given if given.get("revision") in (None, known.get("revision")) else given

    @property
    def has_weights(self) -> bool:
        return self.encoder not in (WORDS, THUMBNAIL)

    @property
    def is_pinned(self) -> bool:
        return bool(self.width and (self.sha256 or not self.has_weights))

    def pinned_width(self) -> int:
        if not (self.is_pinned and self.width):
            raise ClinmmError(
                f"The study names the encoder {self.encoder!r} without its sha256 and width, so sites could differ. "
                "Run `clinmm encoder NAME` with that name or folder, and copy the table that it prints into the study."
            )
        return self.width


class Notes(Pretrained):
    encoder: str = Field(
        MINI_LM, min_length=1, max_length=500, description=f"A BERT-family model by name or folder, or {WORDS}."
    )

    @model_validator(mode="after")
    def _reads_text(self) -> "Notes":
        if self.encoder in (THUMBNAIL, DENSENET):
            raise ValueError(f"{self.encoder} reads images. Name an encoder of text")
        return self


class Images(Pretrained):
    encoder: str = Field(
        DENSENET, min_length=1, max_length=500, description=f"A DenseNet-121 by name or folder, or {THUMBNAIL}."
    )
    pixels: int = Field(224, ge=32, le=1024, description="DenseNet reads each image resized to a square this wide.")

    @model_validator(mode="after")
    def _reads_images(self) -> "Images":
        if self.encoder in (WORDS, MINI_LM):
            raise ValueError(f"{self.encoder} reads text. Name an encoder of images")
        return self


class Knowledge(Table):
    sha256: Digest = Field(
        OPEN_ONTOLOGIES, description="The embeddings, from `clinmm knowledge`. By default, of HPO and ICD-10-CM."
    )
    codes: list[Code] = Field(
        ["ICD10CM/*", "ICD9CM/*", "SNOMED/*", "HP/*"], max_length=1000, description="The codes to link to concepts."
    )
    threshold: float = Field(0.7, gt=0, le=1, description="A link of lower confidence is dropped.")
    concepts: int = Field(48, ge=1, le=512, description="The most concepts that a stay keeps.")
