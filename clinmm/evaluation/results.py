"""The results that all sites share, as stored in results.json. Every figure in them comes from released values."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from clinmm.evaluation.metrics import metrics_of
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import read_json
from clinmm.statistics.estimates import Measure


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Estimate(Record):
    estimate: float
    se: float
    low: float
    high: float


class PooledEstimate(Record):
    estimate: float
    low: float
    high: float
    prediction_low: float
    prediction_high: float
    tau: float
    i_squared: float
    sites: int


class Performance(Record, extra="allow"):
    __pydantic_extra__: dict[str, Annotated[Estimate | Any, Field(union_mode="left_to_right")]]
    patients: int | None = None

    def __getitem__(self, measure: Measure) -> Estimate | None:
        return self.__pydantic_extra__.get(measure.key)


class Pooled(Record, extra="allow"):
    __pydantic_extra__: dict[str, PooledEstimate | None]
    not_estimated: str | None = None

    def __getitem__(self, measure: Measure) -> PooledEstimate | None:
        return self.__pydantic_extra__.get(measure.key)


class Row(NamedTuple):
    """One estimate with its 95% interval. A pooled one has no site."""

    site: str | None
    measure: str
    estimate: float
    low: float
    high: float


class Results(Record):
    """What the coordinator learned from a study."""

    study: dict[str, Any]
    synthetic: bool
    seeded: bool
    stopped: str | None
    held_out: dict[str, Performance]
    pooled: Pooled

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path, 2))
        except ValidationError:
            raise ClinmmError(
                f"{path}: altered, or not from a study. Copy it again from the run or the export that made it."
            ) from None

    def rows(self) -> list[Row]:
        """Return every estimate, one to a row: each held-out site's, and then the pooled ones."""
        by_site: dict[str | None, Performance | Pooled] = {**self.held_out, None: self.pooled}
        measures = metrics_of(self.study).measures
        return [
            Row(site, measure.key, one.estimate, one.low, one.high)
            for site, performance in by_site.items()
            for measure in measures
            if (one := performance[measure])
        ]
