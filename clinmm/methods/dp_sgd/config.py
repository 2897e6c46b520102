"""The keys of `[training]` for DP-SGD."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from clinmm.study.model import Model
from clinmm.study.schema import MethodConfig, Privacy, Study
from clinmm.study.task import TaskConfig
from clinmm.study.words import counted


class Config(MethodConfig):
    method: Literal["dp-sgd"] = Field("dp-sgd", description="dp-sgd: noised gradient steps, summed over the sites.")
    strategy: Literal["fedadam", "fedavg", "fedprox"] = Field("fedadam", description="fedadam, fedavg or fedprox.")
    local_steps: Annotated[int, Field(ge=1, le=1000)] | None = Field(
        None, description="Gradient steps at a site in a round: by default 1 for fedadam, and 3 otherwise."
    )
    final_rounds: int = Field(
        0, ge=0, le=10_000, description="Under DP, rounds at all sites after the folds' models are averaged."
    )
    sampling_rate: float = Field(0.25, ge=1e-4, le=1, description="Each patient's chance of being in a step.")
    learning_rate: float = Field(0.2, ge=1e-6, le=100, description="The step size at a site.")
    server_learning_rate: float = Field(0.025, gt=0, le=10, description="fedadam's step size at the coordinator.")
    sparsity: float = Field(1.0, ge=0, le=100, description="Scales the pull to zero on summaries of features.")
    proximal: float = Field(0.1, ge=0, le=100, description="fedprox's pull towards the round's starting model.")

    @model_validator(mode="after")
    def _choose_local_steps(self) -> Self:
        vars(self)["local_steps"] = self.local_steps or (1 if self.strategy == "fedadam" else 3)
        return self

    def for_privacy(self, privacy: Privacy, task: TaskConfig) -> Self:
        """Each patient of a study over time brings many rows, which repay more rounds unless noise adds up in them."""
        is_open = task.every and not privacy.enabled and "rounds" not in self.model_fields_set
        return self.model_copy(update={"rounds": 2 * self.rounds}) if is_open else self

    def check(self, study: Study) -> None:
        sound = study.aggregation.secure and self.local_steps == 1 and study.model.graph != "patients"
        if study.privacy.enabled and study.privacy.noise == "shared" and not sound:
            raise ValueError('privacy.noise = "shared" needs secure aggregation, one local step, and no patients graph')

    def first_final_round(self, privacy: Privacy) -> int:
        return max(0, self.rounds - self.final_rounds) if privacy.enabled else 0

    def describe(self, privacy: Privacy, model: Model, task: TaskConfig) -> str:
        name = f"Fed{self.strategy.removeprefix('fed').capitalize()}"
        clip = privacy.clip * (1 if model.graph == "patients" else task.clip_factor)
        noise = f", with each gradient clipped to a norm of {clip:.3g} and Gaussian noise added" * privacy.enabled
        return (
            f"Each model was trained by federated gradient descent ({name}) for {self.rounds} rounds. In a round each "
            "site took "
            f"{counted(self.local_steps or 1, 'gradient step')} of size {self.learning_rate:g} on a Poisson sample of "
            f"{100 * self.sampling_rate:g}% of its patients ({task.rows_text} of each){noise}."
        )
