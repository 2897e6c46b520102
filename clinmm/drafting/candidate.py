"""The features that one column or code would give, and whether they can be trusted."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

_TOO_GOOD, _VERY_GOOD = 0.99, 0.9
NAMES_THE_SITE = "it tells which site a patient is at"


@dataclass(frozen=True)
class Candidate:
    """Its features are kept or left out together."""

    source: str
    """The column or code."""
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The keys of each `Feature`, by the text to name it after."""
    left_out: str = ""
    doubt: str = ""

    def unless(self, reason: str) -> Self:
        """Left out, if there is a reason. The first one stands."""
        return replace(self, left_out=self.left_out or reason)

    def judged(self, auroc: float, sure: bool) -> Self:
        """`auroc` is what it reaches alone, and `sure` is from `leaks.is_sure_of_an_outcome`."""
        if auroc >= _TOO_GOOD:
            return self.unless(f"alone it gives the outcome away (AUROC {auroc:.2f})")
        if sure:
            return self.unless("one of its values, or having none, all but always goes with the outcome")
        if auroc >= _VERY_GOOD:
            return replace(self, doubt=f"alone it has an AUROC of {auroc:.2f}, so it may be known only afterwards")
        return self
