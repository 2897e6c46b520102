"""What results of format 1 hold in place of Table 1: the shares who have a feature, and have it above its centre."""

from clinmm.evaluation.records import Record


class Share(Record):
    estimate: float
    se: float


class Characteristic(Record):
    """One feature at each site. A share is None where too few patients support it."""

    modality: str
    unit: str | None
    centre: float | None
    recorded: dict[str, Share | None]
    """The share of patients with a record."""
    above: dict[str, Share | None]
    """The share of those whose value is above the centre."""
