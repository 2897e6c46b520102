"""All that the coordinator has learned in a study, and where it has got to. It is the checkpoint's record."""

from pydantic import BaseModel

from clinmm.planning.plan import Plan
from clinmm.transport.protocol import SignedCount, Summary


class Log(BaseModel):
    """What has happened in one training."""

    completed: int = 0
    skipped: int = 0
    saturated: int = 0
    asked: dict[str, int] = {}
    """The updates asked of each site, which is what it may have been charged for."""
    summed: dict[str, int] = {}
    given_up: str | None = None
    """Why a fold was not trained to its end."""
    calibrations: list[tuple[list[float], float] | None] = []
    """For each round of calibration that was asked for: its sums and their noise, or None if it was lost."""
    asked_to_calibrate: dict[str, int] = {}

    @property
    def rounds(self) -> int:
        return self.completed + self.skipped


class Progress(BaseModel):
    counts: dict[str, SignedCount] = {}
    training: int = 0
    """The index of the training under way."""
    logs: dict[int, Log] = {}
    in_flight: bool = False
    """Updates have been asked for and not yet summed. After a crash, that round must be skipped."""
    asked_to_evaluate: set[str] = set()
    summaries: dict[str, Summary] = {}
    unevaluated: dict[str, str] = {}
    gone: dict[str, str] = {}
    """Why each site that has left for good did so."""

    def heard_from(self) -> set[str]:
        """The sites that have released something."""
        return {*self.counts, *self.summaries}

    def rounds_done(self, plan: Plan) -> tuple[int, int]:
        """The rounds behind the study, and the rounds in all."""
        each, current = plan.study.training.rounds, self.logs.get(self.training, Log())
        return self.training * each + current.rounds, len(plan.trainings) * each
