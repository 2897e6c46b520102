"""The features that one column or code would give, and whether they can be trusted."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

_LEAK_AUROC, _SUSPECT_AUROC = 0.99, 0.9
REVEALS_SITE = "it tells which site a patient is at"


@dataclass(frozen=True)
class Candidate:
    """The features that one column or code would give. They are kept or left out together."""

    source: str
    """The column or code."""
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The keys of each `Feature`, by the text to name it after."""
    left_out: str = ""
    warning: str = ""

    def left_out_if(self, reason: str) -> Self:
        """The candidate, left out if `reason` is not empty. An earlier reason stays."""
        return replace(self, left_out=self.left_out or reason)

    def screened(self, auroc: float, determines: bool) -> Self:
        """The candidate, left out or with a warning if it alone has a high AUROC or `determines` the outcome."""
        if auroc >= _LEAK_AUROC:
            return self.left_out_if(f"alone it gives the outcome away (AUROC {auroc:.2f})")
        if determines:
            return self.left_out_if("one of its values, or having none, all but always goes with the outcome")
        if auroc >= _SUSPECT_AUROC:
            return replace(self, warning=f"alone it has an AUROC of {auroc:.2f}, so it may be known only afterwards")
        return self
