"""MSTGCA's intervention decoder. A plan is [B, length]: actions numbered from 1, and then zeros, which mean stop."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clinmm.models.layers import masked
from clinmm.tasks.multiclass.config import Interventions

STOP = 0
HISTORY_SIZE = 2.0
"""The size of "was chosen" beside inputs of unit scale. Order must be learned in as few steps as the rest."""


def conflicts(rules: Interventions) -> Tensor:
    """Return which actions may not stand in one plan, [1 + actions, 1 + actions]. None may stand twice."""
    number = {name: place for place, name in enumerate(rules.actions, 1)}
    table = torch.eye(1 + len(number), dtype=torch.bool)
    for group in rules.incompatible:
        members = torch.tensor([number[name] for name in group])
        table[members[:, None], members] = True
    table[STOP, STOP] = False
    return table


class Planner(nn.Module):
    """A decoder of plans, which chooses among the actions that fit those so far.

        p(i_t | i_<t, h, y) = softmax(W [h, y] + U [i_t-1, sum of i_<t])

    h [B, width] is the encoding and y [B, classes] the class probabilities. `hidden` adds a layer over both.
    """

    conflicts: Tensor

    def __init__(self, width: int, classes: int, rules: Interventions, hidden: int = 0) -> None:
        super().__init__()
        self.actions = rules.actions
        self.length = rules.length
        self.weight = rules.weight
        self.choices = 1 + len(rules.actions)
        self.register_buffer("conflicts", conflicts(rules), persistent=False)
        self.patient = nn.Linear(width + classes, self.choices + hidden)
        self.history = nn.Linear(2 * self.choices, self.choices + hidden, bias=False)
        self.output = nn.Linear(hidden, self.choices, bias=False) if hidden else None
        for layer in (self.patient, self.history):
            nn.init.zeros_(layer.weight[: self.choices])

    def loss(self, encoded: Tensor, logits: Tensor, plans: Tensor) -> Tensor:
        """Each real plan's negative log-likelihood for each action, its stop included. [B].

        What was really done is never masked, even where it breaks the study's rules.
        """
        chosen = F.one_hot(plans, self.choices).to(encoded.dtype)
        last = F.pad(chosen, (0, 0, 1, -1))
        so_far = last.cumsum(1)
        scores = self._scores(self._context(encoded, logits)[:, None], last, so_far)
        allowed = self._allowed(so_far) | chosen.bool()
        each = -(torch.log_softmax(scores + masked(allowed), -1) * chosen).sum(-1)
        counted = so_far[..., STOP] == 0
        return self.weight * (each * counted).sum(1) / counted.sum(1)

    def decode(self, encoded: Tensor, logits: Tensor) -> Tensor:
        """The likeliest allowed action at each turn. No weights and no inputs can make it hold a conflict."""
        context = self._context(encoded, logits)
        last = so_far = encoded.new_zeros(len(encoded), self.choices)
        plan = []
        for _ in range(self.length):
            scores = self._scores(context, last, so_far).nan_to_num().masked_fill(~self._allowed(so_far), -torch.inf)
            plan.append(torch.where(so_far[:, STOP] > 0, STOP, scores.argmax(-1)))
            last = F.one_hot(plan[-1], self.choices).to(encoded.dtype)
            so_far = so_far + last
        return torch.stack(plan, 1)

    def named(self, plans: Tensor) -> list[list[str]]:
        """Return each plan as the names of its actions."""
        return [[self.actions[number - 1] for number in plan if number] for plan in plans.tolist()]

    def is_valid(self, plans: Tensor) -> Tensor:
        """Return whether each plan [B] is free of conflicts."""
        pairs = self.conflicts.to(plans.device)[plans[:, :, None], plans[:, None, :]]
        return ~pairs.triu(1).flatten(1).any(1)

    def agreement(self, plans: Tensor, real: Tensor) -> Tensor:
        """Return the Dice overlap [B] of the two sets of actions. Two empty plans agree."""
        ours, theirs = (F.one_hot(each, self.choices)[..., 1:].any(1) for each in (plans, real))
        sizes = ours.sum(1) + theirs.sum(1)
        return torch.where(sizes > 0, 2 * (ours & theirs).sum(1) / sizes, 1.0)

    def _context(self, encoded: Tensor, logits: Tensor) -> Tensor:
        # The plan shapes the encoder, but may not bend the probabilities of the classes to its own ends.
        return self.patient(torch.cat([encoded, HISTORY_SIZE * logits.detach().softmax(-1)], -1))

    def _scores(self, context: Tensor, last: Tensor, so_far: Tensor) -> Tensor:
        joined = context + self.history(HISTORY_SIZE * torch.cat([last, so_far.clamp(max=1)], -1))
        scores = joined[..., : self.choices]
        return scores + self.output(F.gelu(joined[..., self.choices :])) if self.output else scores

    def _allowed(self, so_far: Tensor) -> Tensor:
        return so_far @ self.conflicts.to(so_far.dtype) == 0
