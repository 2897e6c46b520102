"""All that the coordinator has learned in a study, and where it has got to. It is the checkpoint's record."""

import secrets
from collections import Counter
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from clinmm.methods.method import Summed
from clinmm.planning.plan import Plan
from clinmm.transport.protocol import SignedCount, Summary


class Log(BaseModel):
    """What has happened in one training."""

    start: str = ""
    """The hash of its first weights."""
    rounds: int = 0
    """Those that are over or passed over, of all of the method's queries."""
    completed: int = 0
    skipped: int = 0
    saturated: int = 0
    summed: Counter[str] = Counter()
    """These four count the rounds of the method's first query, and the last does so by site."""
    given_up: str | None = None
    """Why a fold was not trained to its end."""
    details: dict[str, Any] = {}
    """What the method says of the finished training."""

    def count(self, summed: Summed | None, *, is_reported: bool) -> None:
        """Note that a round is over."""
        self.rounds += 1
        if is_reported and summed:
            self.completed += 1
            self.saturated += summed.saturated
            self.summed.update(summed.sites)
        elif is_reported:
            self.skipped += 1


class Progress(BaseModel):
    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    counts: dict[str, SignedCount] = {}
    seed: int = Field(default_factory=lambda: secrets.randbits(32))
    """Of the random weights with which every training begins. It is public, as they are."""
    training: int = 0
    """The index of the training under way."""
    logs: dict[int, Log] = {}
    open_round: dict[str, bytes] = {}
    """The list of a round that was asked for and is not over. After a crash, it must be asked for in the same words."""
    asked: dict[str, Counter[str]] = {}
    """By site and query, the rounds that were asked for. That is what a site may have been charged for."""
    asked_to_evaluate: set[str] = set()
    unaccounted: set[str] = set()
    """The sites that have not said where they are since the coordinator started. They may have released anything."""
    reached: dict[int, int] = {}
    """By training, the round after the last that any site said it had answered."""
    summaries: dict[str, Summary] = {}
    unevaluated: dict[str, str] = {}
    gone: dict[str, str] = {}
    """Why each site that has left for good did so."""

    def rounds_done(self, plan: Plan) -> tuple[int, int]:
        """Return the rounds behind the study, and the rounds in all."""
        each = plan.study.training.rounds
        total = sum(each - training.first_round for training in plan.trainings)
        if self.training not in self.logs:
            return min(self.training * each, total), total
        within = min(self.logs[self.training].rounds, each) - plan.trainings[self.training].first_round
        return self.training * each + within, total
