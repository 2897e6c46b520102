"""How a model did on some patients, and on average over sites. Both are indexed by `Measure`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, TypeAdapter

from clinmm.evaluation.records import Record
from clinmm.statistics.estimates import Estimate, Interval, Measure, PooledEstimate

_ESTIMATE = TypeAdapter(Estimate)


def _estimate_or_detail(value: Any) -> Any:
    is_estimate = isinstance(value, dict) and "estimate" in value and "se" in value
    return _ESTIMATE.validate_python(value) if is_estimate else value


class Performance(Record, extra="allow"):
    """A model's measures on one group of stays. `performance[measure]` is None where there is no estimate."""

    __pydantic_extra__: dict[str, Annotated[Any, AfterValidator(_estimate_or_detail)]]
    patients: int | None = None
    stays: int | None = None
    """Given where a patient may have several."""
    classes: list[int] | None = None
    """The number of stays in each of the task's classes."""
    not_estimated: str | None = None
    """Why the headline measure has no estimate."""
    caution: str | None = None

    def __getitem__(self, measure: Measure) -> Estimate | None:
        return self.details.get(measure.key)

    @property
    def has_estimates(self) -> bool:
        return any(isinstance(value, Estimate) for value in self.details.values())

    @property
    def details(self) -> dict[str, Any]:
        """The task's own keys: its estimates, and any curves or tables that its report draws."""
        return self.__pydantic_extra__


class Pooled(Record, extra="allow"):
    """Each measure's meta-analysis over the sites."""

    __pydantic_extra__: dict[str, PooledEstimate | None]
    not_estimated: str | None = None

    def __getitem__(self, measure: Measure) -> PooledEstimate | None:
        return self.__pydantic_extra__.get(measure.key)


BySite = Mapping[str, Performance]


def estimates_of(measure: Measure, by_site: BySite) -> dict[str, Estimate]:
    """Return one measure at each site that has an estimate of it."""
    return {site: one for site, performance in by_site.items() if (one := performance[measure])}


def every_estimate(
    measures: Sequence[Measure], by_site: BySite, pooled: Pooled | None
) -> Iterator[tuple[str | None, Measure, Interval]]:
    """Yield each site's estimates, and then the pooled ones, which have no site."""
    groups: list[tuple[str | None, Performance | Pooled]] = [*by_site.items(), (None, pooled or Pooled())]
    for site, group in groups:
        yield from ((site, measure, one) for measure in measures if (one := group[measure]))
