"""The head that ranks the codes of the next visit."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from clinmm.models.head import TaskHead
from clinmm.models.inputs import Inputs
from clinmm.models.layers import Lookup, Shared
from clinmm.study.schema import Study
from clinmm.study.vocabulary import MOST_NEXT, RANKS
from clinmm.tasks.next_visit.config import Config

_STRETCH = 1e5
"""The released log-odds travel among the weights, times this. The noise of training then does not reorder them."""
_AT_FIRST = (2.0, 1.4, 0.5)
"""A code that a patient has had is likely again: the more so beside its rate if it is rare, and if they have few."""
_LEVEL = 0.3


class Head(TaskHead):
    """The log-odds [B, codes]: a linear layer, plus terms for the patient's own codes and for their neighbours.

    A few weights then say "what a patient had comes back", which the linear layer would have to learn code by code.
    """

    families: Tensor
    from_counts = ("released.weight",)

    def __init__(self, width: int, study: Study) -> None:
        assert isinstance(study.task, Config)
        families = study.task.visits.vocabulary.families
        super().__init__(width, len(families))
        self.register_buffer("families", torch.tensor([-1, *families]) + 1, persistent=False)
        self.has_graph = "graph" not in study.model.without
        self.released = Shared(len(families))
        self.terms = Shared(len(_AT_FIRST) + 2 + study.model.steps)
        self.recurs = Lookup(len(families) + 1, 1)

    def forward(self, encoded: Tensor, inputs: Inputs) -> Tensor:
        earlier, visits, known = inputs.earlier.long(), inputs.visits.long(), inputs.earlier > 0
        terms = self.terms(len(encoded))
        again, rare, few, near, level = terms[:, :5, None].unbind(1)
        rarity, fewness = -(self._log_odds()[earlier] + 3) / 2, -(known.sum(1, keepdim=True).clamp(min=1) / 4).log()
        own = again + rare * rarity + few * fewness + self.recurs(earlier).squeeze(-1)
        # Column 0 takes the empty slots, and is dropped.
        added = (_LEVEL * level).expand(-1, len(self.families)).scatter_add(1, earlier, own)
        added = added.scatter_add(1, visits.flatten(1), terms[:, 5:, None].expand_as(visits).flatten(1))
        if self.has_graph:
            had = torch.zeros_like(added).scatter(1, self.families[earlier], 1.0)
            added = added + near * had[:, self.families].scatter(1, earlier, 0.0)
        return self.linear(encoded) + added[:, 1:]

    def start_from(self, rates: Sequence[float]) -> None:
        log_odds = torch.tensor(rates).logit()
        with torch.no_grad():
            self.linear.bias.copy_(log_odds)
            self.released.weight.copy_(_STRETCH * log_odds)
            self.terms.weight[: len(_AT_FIRST)] = torch.tensor(_AT_FIRST)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy of every code, summed."""
        codes = labels[:, :MOST_NEXT].abs().long()
        return F.softplus(outputs).sum(1) - (outputs.gather(1, (codes - 1).clamp(min=0)) * (codes > 0)).sum(1)

    def reported(self, outputs: Tensor, inputs: Inputs, change: Tensor) -> tuple[Tensor, Tensor]:
        """Return [B, 3, R]: the likeliest codes, negative where new; their log-odds; and the baseline's codes.

        Under dropout, [B, passes]: the log-odds of the likeliest.
        """
        earlier, most = inputs.earlier.long(), RANKS[-1]
        log_odds, places = outputs.topk(most)
        is_known = (places.unsqueeze(-1) + 1 == earlier.unsqueeze(1)).any(-1)
        commonest = self._log_odds()[1:].argsort(descending=True, stable=True)[:most] + 1
        offered = torch.cat([earlier, commonest * (commonest[:, None] != earlier.unsqueeze(1)).all(-1)], 1)
        baseline = offered.gather(1, (offered == 0).byte().argsort(dim=1, stable=True)[:, :most])
        found = torch.stack([torch.where(is_known, places + 1, -places - 1), log_odds, baseline], 1)
        slopes = self.linear.weight[places[:, 0], : change.shape[-1]]
        return found, log_odds[:, :1] + (change * slopes.unsqueeze(1)).sum(-1)

    def _log_odds(self) -> Tensor:
        """Return each code's log-odds at the training sites, by its number. They are not trained."""
        return F.pad(self.released.weight.detach() / _STRETCH, (1, 0))
